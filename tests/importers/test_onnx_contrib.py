"""ONNX Runtime's contrib ops, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_support import assert_agrees, by_runtime, floats, model

import tensorglass as tg

F32, I32, U8, S8 = np.float32, np.int32, np.uint8, np.int8


def one_node(op, inputs, outputs=1, fed=None, **attributes):
    """A model of one node. `fed` gives the declared shapes of some inputs by position, and the rest are constants."""
    fed = {0: np.shape(inputs[0])} if fed is None else fed
    names = ["" if value is None else f"in{position}" for position, value in enumerate(inputs)]
    results = [f"out{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    parameters, constants = [], []
    for position, value in enumerate(inputs):
        if position in fed:
            number = helper.np_dtype_to_tensor_dtype(value.dtype)
            parameters.append(helper.make_tensor_value_info(names[position], number, fed[position]))
        elif value is not None:
            constants.append(numpy_helper.from_array(np.asarray(value), names[position]))
    declared = [helper.make_empty_tensor_value_info(name) for name in results if name]
    graph = helper.make_graph([node], "test", parameters, declared, constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def check(op, *inputs, backend="interpreter", tolerance=1e-5, **settings):
    proto = one_node(op, inputs, **settings)
    call = [inputs[position] for position in settings.get("fed", [0])]
    assert_agrees(proto, call, backend=backend, tolerance=tolerance)


def run(op, *inputs, **settings):
    return tg.compile(tg.load(one_node(op, inputs, **settings)), "interpreter")(inputs[0])


def codes(*shape, dtype=U8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return np.abs(floats(*shape, seed=9)) / 100 + F32(0.003)


# Activations, products and normalisations

X, ROW = floats(2, 3, 8), floats(8)
IMAGE, KERNEL = floats(2, 4, 7, 6), floats(6, 2, 3, 3)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X * 3], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("FusedMatMul", [X, floats(5, 8)], {"transB": 1, "alpha": 0.3}),
        ("FusedMatMul", [ROW, floats(8, 5)], {"transA": 1}),
        ("FusedMatMul", [floats(5, 2, 3, 4), floats(2, 3, 5, 6)], {"transA": 1, "transBatchA": 1}),
        ("FusedMatMul", [floats(2, 3, 4, 5), floats(6, 2, 3, 5)], {"transB": 1, "transBatchB": 1}),
        ("FusedConv", [IMAGE, KERNEL, floats(6), floats(2, 6, 5, 4)], {"group": 2, "activation": "Relu"}),
        ("FusedConv", [IMAGE, KERNEL], {"group": 2, "activation": "Clip", "activation_params": [-1.0, 2.0]}),
        (
            "FusedConv",
            [IMAGE, KERNEL],
            {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2], "activation": "Tanh"},
        ),
        ("SimplifiedLayerNormalization", [X, ROW], {"outputs": 2}),
        ("SimplifiedLayerNormalization", [X, floats(3, 8)], {"axis": 1, "epsilon": 0.1}),
        ("SkipLayerNormalization", [X, X[::-1], ROW, -ROW, ROW * 2], {"outputs": 4}),
        ("SkipLayerNormalization", [X, X[0], ROW], {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, X[:1], ROW, -ROW], {"outputs": 4}),
        ("SkipSimplifiedLayerNormalization", [X, X, ROW], {"outputs": ["y", "", "", "sum"]}),
    ],
)
def test_fused_ops(op, inputs, attributes):
    check(op, *inputs, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [(name, []) for name in ["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"]]
    + [(name, ["alpha"]) for name in ["LeakyRelu", "Elu", "ThresholdedRelu"]]
    + [("Selu", ["alpha", "gamma"]), ("HardSigmoid", ["alpha", "beta"])],
)
def test_fused_gemm(activation, parameters):
    given = {f"activation_{name}": value for name, value in zip(parameters, [0.3, 0.6], strict=False)}
    check("FusedGemm", X[0], floats(5, 8), floats(5), transB=1, alpha=0.5, beta=2.0, activation=activation, **given)


IDS, SEGMENTS, PADDING = I32([[1, 6, 0], [4, 4, 2]]), I32([[0, 1, 1], [0, 0, 1]]), I32([[1, 1, 0], [1, 1, 1]])


@pytest.mark.parametrize("position_ids", [None, I32([[3, 1, 2]]), I32([[3, 1, 2], [0, 0, 4]])])
@pytest.mark.parametrize("is_full", [True, False])
def test_embeddings(is_full, position_ids):
    segment_ids, segments, mask = (SEGMENTS, floats(2, 8), PADDING) if is_full else (None, None, None)
    inputs = IDS, segment_ids, floats(7, 8), floats(5, 8), segments, ROW, -ROW, mask, position_ids
    check("EmbedLayerNormalization", *inputs, outputs=3)


@pytest.mark.parametrize("dtype", [U8, S8])
def test_quantised_embeddings(dtype):
    tables = [codes(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate([(7, 8), (5, 8), (2, 8), (8,), (8,)])]
    check("QEmbedLayerNormalization", IDS, SEGMENTS, *tables, PADDING, *scales(5), *codes(5, dtype=dtype), outputs=2)


# Attention

MASKS = {
    "none": lambda keys: None,
    "ends": lambda keys: I32([keys - 1, 0]),
    "ends and starts": lambda keys: I32([keys, keys - 1, 2, 1]),
    "keys": lambda keys: I32([[0, 0, *[1] * (keys - 2)], [0] * keys]),
    "queries and keys": lambda keys: (floats(2, 3, keys) > 0).astype(I32),
}
WEIGHTS, BIAS = floats(8, 24) / 3, floats(24)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 2])
def test_attention(mask, unidirectional, past):
    """The penalty is small, so that a wrong use of it shows, and rows that are all padding keep their precision."""
    cache = floats(2, 2, 2, past, 4) if past else None
    inputs = X, WEIGHTS, BIAS, MASKS[mask](past + 3), cache
    check("Attention", *inputs, outputs=2, num_heads=2, unidirectional=unidirectional, mask_filter_value=-3.0)


def test_attention_with_other_widths_and_a_bias():
    inputs = X, WEIGHTS, BIAS, PADDING, None, floats(1, 2, 3, 3)
    check("Attention", *inputs, num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.7)


def test_attention_at_symbolic_sizes():
    fed = {0: ["batch", "length", 8], 3: ["batch"]}
    proto = one_node("Attention", [X, WEIGHTS, BIAS, I32([3, 2])], fed=fed, num_heads=2)
    assert_agrees(proto, (X, I32([3, 2])), (floats(3, 7, 8), I32([7, 1, 4])), backend="interpreter")
    assert str(tg.check(tg.load(proto)).entry.result.type) == "f32[batch, length, 8]"


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantised_attention(columns):
    inputs = codes(2, 3, 8), codes(8, 24), BIAS, F32(0.01), scales(*columns), PADDING, U8(120), codes(*columns)
    check("QAttention", *inputs, num_heads=2)
    check("QAttention", *inputs[:5], None, *inputs[6:], floats(2, 2, 2, 3, 4), outputs=2, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "queries and keys"])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(mask, unidirectional):
    settings = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    past = floats(2, 2, 2, 4), floats(2, 2, 2, 4, seed=1)
    inputs = X, floats(2, 3, 8, seed=1), floats(2, 3, 8, seed=2), BIAS, MASKS[mask](5), floats(2, 1, 3, 5), *past
    check("MultiHeadAttention", *inputs, outputs=3, **settings)
    keys = 3 if unidirectional else 5
    check("MultiHeadAttention", X, floats(2, keys, 8), floats(2, keys, 12), floats(28), MASKS[mask](keys), **settings)


def test_cross_attention_on_cached_heads():
    check("MultiHeadAttention", X, floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), BIAS, num_heads=2, scale=0.2)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.int64([2]), np.int64([[3, 1, 2], [0, 0, 6]])])
@pytest.mark.parametrize(
    ("shape", "pairs", "attributes"),
    [((2, 3, 16), 4, {}), ((2, 5, 3, 8), 4, {}), ((2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4})],
)
def test_rotary_embedding(shape, pairs, attributes, positions, interleaved):
    tables = floats(7, pairs), floats(7, pairs, seed=1)
    check("RotaryEmbedding", floats(*shape), positions, *tables, interleaved=interleaved, **attributes)


GROUPED = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2}
STEPS = {
    "prompt": (5, 0, [5, 5]),
    "padded prompt": (5, 0, [5, 3]),
    "prompt into a buffer": (5, 9, [5, 5]),
    "token": (1, 6, [7, 7]),
    "ragged token in a buffer": (1, 9, [7, 4]),
    "second prompt": (3, 4, [7]),
}
"""The number of new positions, the length of the past, and the length of each sequence afterwards."""


def grouped_inputs(length, past, ends, features=32):
    batch = len(ends)
    new = [floats(batch, length, heads * features, seed=seed) for seed, heads in enumerate([4, 2, 2])]
    cache = [floats(batch, 2, past, features, seed=seed) for seed in range(2)]
    return [*new, *cache, I32(ends) - 1, I32(max(ends))]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "feature", ["plain", "packed", "window", "rotary", "partial rotary", "positions", "bias", "sink", "smooth"]
)
def test_group_query_attention(step, feature):
    length, past, ends = STEPS[step]
    inputs = grouped_inputs(length, past, ends)
    tables = [floats(12, 16), floats(12, 16, seed=1)]
    more_inputs, attributes = {
        "window": ([], {"local_window_size": 3, "scale": 0.1}),
        "rotary": (tables, {"do_rotary": 1}),
        "partial rotary": ([table[:, :8] for table in tables], {"do_rotary": 1, "rotary_interleaved": 1}),
        "positions": ([*tables, codes(len(ends), length).astype(np.int64) % 7], {"do_rotary": 1}),
        "bias": ([None] * 3 + [floats(1, 4, length, max(ends))], {"softcap": 1.5}),
        "sink": ([None] * 4 + [floats(4)], {}),
        "smooth": ([], {"smooth_softmax": 1}),
    }.get(feature, ([], {}))
    if feature == "packed":
        inputs[:3] = np.concatenate(inputs[:3], axis=2), None, None
    proto = one_node("GroupQueryAttention", inputs + more_inputs, **GROUPED, **attributes)
    results = tg.compile(tg.load(proto), "interpreter")(inputs[0])
    for actual, expected in zip(results, by_runtime(proto, inputs[0]), strict=True):
        assert actual.shape == expected.shape
        for row, end in enumerate(ends):  # what lies past the end of a sequence is unspecified
            np.testing.assert_allclose(actual[row, ..., :end, :], expected[row, ..., :end, :], atol=2e-5)


def decoder():
    new, cache = ["batch", "length", None], ["batch", 2, "past", 8]
    fed = {0: [*new[:2], 32], 1: [*new[:2], 16], 2: [*new[:2], 16], 3: cache, 4: cache, 5: ["batch"], 6: []}
    return one_node("GroupQueryAttention", grouped_inputs(1, 1, [2], 8), fed=fed, **GROUPED)


def test_decoding_at_symbolic_sizes():
    steps = [(5, 0, [5]), (1, 5, [6]), (1, 6, [7]), (3, 7, [10]), (1, 9, [4, 7])]
    assert_agrees(decoder(), *(grouped_inputs(*step, 8) for step in steps), backend="interpreter")


def test_a_total_length_from_the_shape_of_a_mask_stays_symbolic():
    """The builder of language models computes both lengths from the mask in this way."""
    graph = """(float[b, s, 64] qkv, float[b, 2, past, 8] k, float[b, 2, past, 8] v, int64[b, total] mask)
        => (y, keys, values) <int64[1] axes = {1}, int64 one = {1}> {
        ones = ReduceSum(mask, axes)  last = Sub(ones, one)  lengths = Cast<to = 6>(last)
        shape = Shape(mask)  width = Gather(shape, one)  size = Cast<to = 6>(width)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            qkv, "", "", k, v, lengths, size)
    }"""
    proto = model(graph, domains=', "com.microsoft" : 1')
    assert "f32[b, 2, total, 8]" in str(tg.check(tg.load(proto)).entry.result.type)
    calls = [
        (floats(1, length, 64), floats(1, 2, past, 8), floats(1, 2, past, 8, seed=1), np.ones((1, past + length), int))
        for length, past in [(5, 0), (1, 5), (1, 6)]
    ]
    assert_agrees(proto, *calls, backend="interpreter")


def test_decoding_natively_ignores_the_unused_part_of_a_cache():
    inputs = grouped_inputs(1, 9, [4, 7], 8)
    for cache in inputs[3:5]:
        cache[0, :, 3:] = np.nan
    program = assert_agrees(decoder(), inputs)
    inputs[5] = I32([3, 7])
    with pytest.raises(tg.Error, match="seqlens_k is negative, or beyond"):
        program(*inputs)


# Weights in blocks


def test_a_partial_block_of_four_bits():
    weights, block_scales = np.full((2, 2, 256), 0x99, U8), np.full(4, 0.25, F32)
    result = run("MatMulNBits", np.ones((1, 600), F32), weights, block_scales, K=600, N=2, block_size=512)
    assert result.tolist() == [[150, 150]]


@pytest.mark.parametrize(
    ("bits", "zeros"), [(bits, zeros) for bits in (2, 4, 8) for zeros in ("none", "packed")] + [(4, "float")]
)
@pytest.mark.parametrize("depth", [96, 77])
def test_matmul_n_bits(bits, zeros, depth):
    zero_points = {"none": None, "packed": codes(5, -(-3 * bits // 8)), "float": floats(5, 3) + 8}[zeros]
    inputs = floats(2, 3, depth), codes(5, 3, 4 * bits), scales(5, 3), zero_points, None, floats(5)
    check("MatMulNBits", *inputs, K=depth, N=5, bits=bits, block_size=32)


def test_matmul_n_bits_with_reordered_blocks():
    a, weights, sizes = floats(3, 64), codes(5, 4, 8), {"K": 64, "N": 5, "block_size": 16}
    check("MatMulNBits", a, weights, scales(20), None, (codes(64) % 4).astype(I32), **sizes)
    # With g_idx, ONNX Runtime ignores packed zero points. So it gets the same model with its blocks in order.
    zeros = codes(5, 2)
    in_order = one_node("MatMulNBits", [a, weights, np.roll(scales(5, 4), 2, axis=1), zeros[:, ::-1]], **sizes)
    actual = run("MatMulNBits", a, weights, scales(5, 4), zeros, np.repeat(I32([2, 3, 0, 1]), 16), **sizes)
    np.testing.assert_allclose(actual, by_runtime(in_order, a)[0], atol=1e-5)


def test_matmul_n_bits_natively_at_symbolic_sizes():
    inputs = floats(3, 77), codes(19, 3, 16), scales(19, 3), codes(19, 2)
    proto = one_node("MatMulNBits", inputs, fed={0: ["rows", 77]}, K=77, N=19, block_size=32, accuracy_level=1)
    assert_agrees(proto, [inputs[0]], [floats(7, 77)])


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    inputs = floats(3, 21), codes(53), scales(7)
    check("MatMulBnb4", *inputs, K=21, N=5, block_size=16, quant_type=quant_type, tolerance=1e-6)


INDICES = np.int64([[4, -1, 0], [2, 99, -99]])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_bytes(bits, has_zeros):
    zeros = codes(5, -(-3 * bits // 8)) if has_zeros else None
    inputs = codes(5, 5 * bits), INDICES, scales(5, 3), zeros
    backend = "cpu" if bits == 4 and has_zeros else "interpreter"
    check("GatherBlockQuantized", *inputs, fed={1: ["b", "n"]}, bits=bits, block_size=16, backend=backend)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("gather_axis", [0, 1, -1])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_four_bits(dtype, gather_axis, has_zeros):
    zeros = codes(5, 3, 6).astype(dtype) if has_zeros else None
    inputs = codes(5, 37, 6).astype(dtype), INDICES, scales(5, 3, 6), zeros
    check("GatherBlockQuantized", *inputs, fed={1: [2, 3]}, block_size=16, gather_axis=gather_axis)


# Mixtures of experts

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED_SWIGLU = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


@pytest.mark.parametrize("normalises", [0, 1])
@pytest.mark.parametrize(
    "activation", [{}, *({"activation_type": name} for name in ["gelu", "silu", "identity"]), SWIGLU, CLAMPED_SWIGLU]
)
def test_experts(activation, normalises):
    width = 10 if "swiglu_fusion" in activation else 5
    inputs = X, floats(6, 4), floats(4, width, 8), floats(4, width), floats(4, 8, 5), floats(4, 8)
    check("MoE", *inputs, k=2, normalize_routing_weights=normalises, **activation)


def quantised_experts(bits, block_size, has_zeros):
    layers, zeros = [], []
    for rows, depth in [(64, 64), (64, 32)]:
        blocks = [depth // block_size] if block_size else []
        layers += [codes(4, rows, depth * bits // 8), scales(4, rows, *blocks) * F32(16 / 2**bits), floats(4, rows)]
        zeros += [codes(4, rows, -(-blocks[0] * bits // 8))] if has_zeros else [None]
    return [floats(3, 64), floats(3, 4), *layers, None, None, None, *zeros]


@pytest.mark.parametrize(
    ("bits", "block_size", "has_zeros"),
    [(2, 0, False), (4, 0, False), (8, 0, False), (2, 32, False), (4, 32, False), (2, 16, True), (4, 16, True)],
)
def test_quantised_experts(bits, block_size, has_zeros):
    attributes = CLAMPED_SWIGLU | ({"block_size": block_size} if block_size else {})
    check("QMoE", *quantised_experts(bits, block_size, has_zeros), k=2, expert_weight_bits=bits, **attributes)


def test_experts_in_blocks_of_bytes():
    """For these ONNX Runtime quantises the activations too, so it gets the dequantised weights instead."""
    inputs = quantised_experts(8, 16, True)
    x, logits, *layers = inputs
    plain = [x, logits]
    for (weights, block_scales, bias), zeros in zip([layers[:3], layers[3:6]], layers[-2:], strict=True):
        plain += [(F32(weights) - zeros.repeat(16, 2)) * block_scales.repeat(16, 2), bias]
    (expected,) = by_runtime(one_node("MoE", plain, k=2, normalize_routing_weights=1, **SWIGLU), x)
    actual = run("QMoE", *inputs, k=2, expert_weight_bits=8, block_size=16, **SWIGLU)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_experts_natively_at_symbolic_sizes():
    inputs = quantised_experts(4, 16, True)
    proto = one_node("QMoE", inputs, fed={0: ["tokens", 64], 1: ["tokens", 4]}, k=2, block_size=16, **SWIGLU)
    assert_agrees(proto, inputs[:2], (floats(7, 64), floats(7, 4)))


# Tensors of 8 bits


@pytest.mark.parametrize("dtype", [U8, S8])
@pytest.mark.parametrize("columns", [(), (5,)])
def test_quantised_products(dtype, columns):
    a = codes(3, 8)
    b = codes(8, 5, dtype=dtype) // 2  # with more bits, ONNX Runtime's sums saturate on some processors
    b_scale, b_zero = scales(*columns), codes(*columns, dtype=dtype) // dtype(2)
    check("DynamicQuantizeMatMul", X, b, b_scale, b_zero, floats(5))
    check("DynamicQuantizeMatMul", X, b, b_scale)
    check("MatMulIntegerToFloat", a, b, F32(0.1), b_scale, U8(99), b_zero, floats(5))
    gemm = F32(0.1), U8(99), b.T, b_scale, b_zero, I32([900, -700, 0, 50, 3000])
    check("QGemm", a.T, *gemm, transA=1, transB=1, alpha=0.7)
    check("QGemm", a, *gemm, F32(0.317), U8(130), transB=1)


def test_sums_of_bytes_do_not_saturate():
    result = run("MatMulIntegerToFloat", np.full((1, 64), 255, U8), np.full((64, 1), 127, S8), F32(1), F32(1))
    assert result.tolist() == [[255 * 127 * 64]]


@pytest.mark.parametrize("dtype", [U8, S8])
def test_quantised_elementwise_ops_and_pools(dtype):
    shift = np.iinfo(dtype).min
    x = codes(2, 3, 7, 6, dtype=dtype), F32(0.0313), dtype(121 + shift)
    y = codes(7, 1, dtype=dtype), F32(0.0171), dtype(140 + shift)
    result = F32(0.0437), dtype(117 + shift)
    check("QLinearAdd", *x, *y, *result)
    check("QLinearMul", *x, *y, *result)
    check("QLinearSigmoid", *x, F32(1 / 256), dtype(shift))
    check("QLinearSigmoid", *x[:2], None, F32(1 / 100), dtype(0))
    check("QLinearLeakyRelu", *x, *result, alpha=0.2)
    check("QLinearWhere", floats(6) > 0, *x, *y, *result)
    check("QLinearConcat", *result, *x, x[0][:, :2], *y[1:], axis=-3, fed={2: x[0].shape})
    for opset, scale in [(11, 1 / 256), (13, 1 / 256), (13, 0.0093)]:
        check("QLinearSoftmax", *x, F32(scale), dtype(shift), axis=2, opset=opset)
    for channels_last in (0, 1):
        check("QLinearGlobalAveragePool", *x, F32(0.0041), result[1], channels_last=channels_last)
        window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "channels_last": channels_last}
        for ceil_mode, count_include_pad in np.ndindex(2, 2):
            check("QLinearAveragePool", *x, *result, **window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


@pytest.mark.parametrize("dtype", [U8, S8, np.uint16, np.int16])
def test_quantise_and_dequantise(dtype):
    check("QuantizeLinear", X, F32(0.01), dtype(3))
    check("QuantizeLinear", X, scales(8), codes(8, dtype=dtype), axis=2)
    check("DequantizeLinear", codes(2, 3, 8, dtype=dtype), scales(3), codes(3, dtype=dtype))


@pytest.mark.parametrize(("direction", "columns"), [("forward", ()), ("bidirectional", (16,))])
def test_dynamically_quantised_lstm(direction, columns):
    count = 2 if direction == "bidirectional" else 1
    weights = [codes(count, depth, 16, dtype=S8) // 2 for depth in (8, 4)]
    states = floats(count, 3, 4), floats(count, 3, 4, seed=1)
    parameters = [scales(count, *columns), np.zeros((count, *columns), S8)] * 2
    inputs = floats(5, 3, 8), *weights, floats(count, 32), None, *states, floats(count, 12), *parameters
    check("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=4, direction=direction)


# Half precision, and what is refused


def test_half_precision():
    x, row = np.float16(X * 300), np.float16(ROW)  # the squares overflow f16
    check("SkipLayerNormalization", x, x, row, row, outputs=4, tolerance=1e-3)
    check("SimplifiedLayerNormalization", x, row, outputs=2, tolerance=1e-3)
    inputs = np.float16(floats(3, 64)), codes(5, 2, 16), np.float16(scales(5, 2))
    check("MatMulNBits", *inputs, K=64, N=5, block_size=32, tolerance=2e-3)
    halves = [np.float16(each) if each.dtype == F32 else each for each in grouped_inputs(1, 6, [7, 7])]
    check("GroupQueryAttention", *halves, **GROUPED, tolerance=2e-3)


def test_an_attribute_called_opset_survives_a_local_function():
    body = "{ y = com.microsoft.QLinearSoftmax <opset = 13, axis = 0> (x, s, z, s, z) }"
    function = f'<domain: "local", opset_import: ["com.microsoft" : 1]> F (x, s, z) => (y) {body}'
    graph = "(uint8[2, 2] x, float s, uint8 z) => (y) { y = local.F(x, s, z) }"
    program = tg.compile(tg.load(model(graph, functions=function, domains=', "local" : 1')), "interpreter")
    assert program(np.zeros((2, 2), U8), F32(1 / 256), U8(0)).tolist() == [[128, 128], [128, 128]]


FOUR_BITS = [floats(1, 32), codes(2, 1, 16), scales(2)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "complaint"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, "the attribute approximate is not supported"),
        ("Gelu", [X, X], {}, "too many inputs"),
        ("Gelu", [X], {"outputs": 2}, "cannot give 2 outputs"),
        ("BiasGelu", [X], {}, "its input bias cannot be left out"),
        ("QuickGelu", [X], {"alpha": [1.0]}, "alpha must be of the kind FLOAT"),
        ("Attention", [X, WEIGHTS, BIAS], {}, "needs the attribute num_heads"),
        ("Attention", [X, WEIGHTS, BIAS], {"num_heads": 0}, "among 0 heads"),
        ("Attention", [X, WEIGHTS, BIAS], {"num_heads": 2, "do_rotary": 1}, "do_rotary is supported only as 0"),
        ("GroupQueryAttention", [*grouped_inputs(1, 1, [2]), *[None] * 5, ROW], GROUPED, "input k_scale is not"),
        ("MultiHeadAttention", [X[:, :2], X, X], {"num_heads": 2, "unidirectional": 1}, "more new keys than queries"),
        ("FusedConv", [IMAGE, KERNEL], {"group": 2, "activation": "Mish"}, "the activation Mish is not supported"),
        ("MatMulNBits", FOUR_BITS, {"K": 32, "N": 3, "block_size": 32}, "weights must have 3 rows of 16 elements"),
        ("MatMulNBits", FOUR_BITS, {"K": 32, "N": 2, "block_size": 0}, "block_size must be a power of 2"),
        ("MatMulNBits", FOUR_BITS, {"K": 32, "N": 2, "block_size": 32, "bits": 3}, "bits is supported only as"),
        ("EmbedLayerNormalization", [-IDS, None, X[0], X[0], None, ROW, ROW], {}, "an index is out of range"),
        ("Tokenizer", [X], {}, "the op com.microsoft.Tokenizer"),
    ],
)
def test_refusals(op, inputs, attributes, complaint):
    with pytest.raises(tg.Error, match=complaint):
        run(op, *inputs, **attributes)
