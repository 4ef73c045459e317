"""ONNX's arithmetic where its own node tests do not go: older opsets, symbolic sizes, accuracy traps and bad input."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import assert_agrees, floats, integers, model

import tensorglass as tg

SPECIAL = np.float32([-np.inf, -3, -1, -0.0, 0, 0.25, 2, 1e30, np.inf, np.nan])


def run(graph, *inputs, opset=21, backend="interpreter"):
    return tg.compile(tg.load(model(graph, opset)), backend)(*inputs)


def agrees(graph, *calls, opset=21, backend="interpreter", **options):
    """The interpreter suffices where only the expansion is in question, and it needs no compilation."""
    return assert_agrees(model(graph, opset), *calls, backend=backend, **options)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


ON_ONE_TENSOR = [
    (9, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis=-2>(x)"),
    (11, "y = Hardmax<axis=0>(x)"),
    (13, "y = Softmax<axis=1>(x)"),
    (13, "y = Hardmax<axis=1>(x)"),
    (9, "y = Clip<min=-0.5>(x)"),
    (9, "y = Dropout(x)"),
    (9, "y = Relu(x)"),
    (9, "y = LeakyRelu(x)"),
    (9, "y = Selu(x)"),
    (9, "y = HardSigmoid(x)"),
    (9, "y = Softsign(x)"),
    (9, "y = Shrink<bias=0.25>(x)"),
    (10, "y = ThresholdedRelu(x)"),
    (12, "y = Celu<alpha=2.0>(x)"),
    (9, "y = ReduceL1<axes=[0, 2]>(x)"),
    (11, "y = ReduceL2<axes=[-1], keepdims=0>(x)"),
    (13, "y = ReduceLogSumExp<axes=[1]>(x)"),
    (13, "y = ReduceMean(x)"),
    (18, "y = ReduceSumSquare<noop_with_empty_axes=1>(x)"),
    (11, "y = ReduceProd<axes=[0]>(x)"),
    (9, "y = ArgMin<axis=2>(x)"),
    (12, "r = Round(x)  y = ArgMax<axis=2, select_last_index=1, keepdims=0>(r)"),
    (11, "a = Constant<value=int32 {2}>()  y = CumSum<exclusive=1, reverse=1>(x, a)"),
    (14, "a = Constant<value=int64 {1}>()  y = CumSum<exclusive=1>(x, a)"),
    (9, "y = MeanVarianceNormalization<axes=[0, 2]>(x)"),
    (9, "y = LpNormalization<axis=1, p=1>(x)"),
    (9, "c = Constant<value=float[4] {1, 2, 3, 4}>()  y = InstanceNormalization(x, c, c)"),
    (9, "c = Constant<value=float[4] {1, 2, 3, 4}>()  y = BatchNormalization(x, c, c, c, c)"),
    (21, "c = Constant<value=float[4] {1, 2, 3, 4}>()  y = GroupNormalization<num_groups=2>(x, c, c)"),
    (9, "t = Transpose<perm=[0, 2, 1]>(x)  y = MatMul(t, x)"),
    (12, 'y = Einsum<equation="bij,bik,b...l->l...kj">(x, x, x)'),
    (12, 'p = Einsum<equation="bij,bkj->bik">(x, x)  y = Einsum<equation="...ii">(p)'),
    (11, "s = SplitToSequence<axis=1, keepdims=0>(x)  t = SequenceErase(s)  y = ConcatFromSequence<axis=-1>(t)"),
]


@pytest.mark.parametrize(("opset", "nodes"), ON_ONE_TENSOR)
def test_ops_of_each_version_take_any_sizes(opset, nodes):
    calls = [(floats(batch, 4, length),) for batch, length in ((2, 5), (1, 40), (3, 2))]
    agrees(f"(float[b, 4, n] x) => (y) {{ {nodes} }}", *calls, opset=opset)


def test_attention_of_any_length_needs_no_further_compilation(compilations):
    graph = """(float[b, n, 16] q, float[b, n, 8] k, float[b, 2, m, 4] past) => (y, keys, values) {
        y, keys, values = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, k, , past, past)
    }"""
    calls = [(floats(b, n, 16), floats(b, n, 8), floats(b, 2, m, 4)) for b, n, m in ((2, 3, 5), (3, 7, 2), (4, 2, 9))]
    agrees(graph, *calls, opset=23, backend="cpu")
    assert len(compilations) == 1


BY_BODIES = {
    "(float[b, 2, n, 4] x, float[b, n, 2] c) => (y) { y = RotaryEmbedding(x, c, c) }": lambda b, n: (
        floats(b, 2, n, 4),
        floats(b, n, 2),
    ),
    "(float[b, 3, n] x, int64[b, n] t) => (y) { y = SoftmaxCrossEntropyLoss<ignore_index=7>(x, t) }": lambda b, n: (
        floats(b, 3, n),
        np.resize(integers(2, 7, 0, 1), (b, n)),
    ),
    """(float[b, n, 8] x) => (y, state) {
        y, state = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(x, x, x)
    }""": lambda b, n: (floats(b, n, 8),),
    "(float[b, 2, n] x, float[2, 1, 3] w) => (y, state) { y, state = CausalConvWithState(x, w) }": lambda b, n: (
        floats(b, 2, n),
        floats(2, 1, 3),
    ),
    "(uint8[b, n] x) => (y) { y = Pack<bits=3>(x) }": lambda b, n: (codes(np.uint8, b, n) % 8,),
    "(int64 n) => (y) { y = HannWindow(n) }": lambda b, n: (np.int64(n + 2),),
    "(float[b, n] x) => (y) { y = LogCumSumExp<axis=1>(x) }": lambda b, n: (floats(b, n) * 100,),
}


def assert_as_reference(proto, *calls):
    program, reference = tg.compile(tg.load(proto), "interpreter"), ReferenceEvaluator(proto)
    for inputs in calls:
        expected = reference.run(None, {x.name: np.asarray(v) for x, v in zip(proto.graph.input, inputs, strict=True)})
        actual = program(*inputs) if expected[1:] else [program(*inputs)]
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("graph", BY_BODIES)
def test_the_newest_ops_take_any_sizes(graph):
    assert_as_reference(model(graph, 29), *(BY_BODIES[graph](*sizes) for sizes in ((2, 5), (1, 1), (3, 4))))


@pytest.mark.parametrize(
    ("format", "elements", "length"),
    [
        *[("q4_1", 32, 20), ("q5_0", 32, 22), ("q8_0", 32, 34), ("q8_1", 32, 36), ("mxfp4", 32, 17)],
        *[("q2_k", 256, 84), ("q3_k", 256, 110), ("q4_k", 256, 144), ("q5_k", 256, 176), ("q6_k", 256, 210)],
        *[("q8_k", 256, 292), ("iq4_xs", 256, 136), ("tq2_0", 256, 66), ("iq4_nl", 32, 18)],
    ],
)
def test_packed_formats(format, elements, length):
    graph = f'(uint8[n] x) => (y) {{ y = DequantizePacked<format="gguf:{format}", shape=[3, {2 * elements}]>(x) }}'
    with np.errstate(all="ignore"):
        assert_as_reference(model(graph, 29), (codes(np.uint8, 6 * length),))


# Accuracy


def test_clip_without_an_upper_bound(backend):
    graph = "(double[3] x) => (y) <double low = {0.5}> { r = Relu(x)  y = Clip(r, low) }"
    np.testing.assert_array_equal(run(graph, np.float64([-2, 0.75, 3]), backend=backend), [0.5, 0.75, 3])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5])
def test_a_constant_exponent_keeps_the_special_cases_of_a_power(exponent):
    actual = run(f"(float[n] x) => (y) <float e = {{{exponent}}}> {{ y = Pow(x, e) }}", SPECIAL)
    with np.errstate(all="ignore"):
        expected = np.power(SPECIAL, np.full_like(SPECIAL, exponent))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def test_a_power_of_mixed_dtypes_rounds_neither_operand(backend):
    graph = "(float[2] x, int64[2] n, float[2] e) => (y, z) { y = Pow(x, n)  z = Pow(n, e) }"
    y, z = run(graph, np.float32([-1, 2]), integers(2**24 + 1, 9), np.float32([1, 0.5]), backend=backend)
    assert (y.tolist(), z.tolist()) == ([-1, 512], [2**24 + 1, 3])


@pytest.mark.parametrize(
    ("node", "exact"),
    [
        ("Softplus(x)", lambda x: np.logaddexp(x, 0)),
        ("Mish(x)", lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("Elu(x)", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("ReduceLogSumExp<keepdims=0>(x)", np.logaddexp.reduce),
        ("LogSoftmax(x)", lambda x: x - x.max() - np.log1p(np.exp(np.sort(x)[:-1] - x.max()).sum())),
    ],
)
def test_exponentials_neither_overflow_nor_cancel(node, exact):
    x = np.float32([-60, -1e-9, 1e-9, 170, 200])
    actual = run(f"(float[n] x) => (y) {{ y = {node} }}", x, backend="cpu")
    np.testing.assert_allclose(actual, exact(x.astype(np.float64)), rtol=1e-5)


def test_a_sum_of_exponentials_takes_infinities():
    x = np.float32([[-np.inf, -np.inf], [np.inf, 1], [-np.inf, 2], [np.nan, np.inf]])
    actual = run("(float[4, 2] x) => (y) { y = ReduceLogSumExp<axes=[1], keepdims=0>(x) }", x, opset=13)
    np.testing.assert_array_equal(actual, [-np.inf, np.inf, 2, np.nan])


@pytest.mark.parametrize(
    "node",
    [
        "LayerNormalization(x, one)",
        "InstanceNormalization(x, one, zero)",
        "GroupNormalization<num_groups=1>(x, one, zero)",
        "MeanVarianceNormalization<axes=[2]>(x)",
    ],
)
@pytest.mark.parametrize(("name", "dtype", "offset"), [("float", np.float32, 1e6), ("float16", np.float16, 4e4)])
def test_a_variance_survives_a_large_mean(node, name, dtype, offset):
    graph = f"({name}[1, 1, 8] x, {name}[1] one, {name}[1] zero) => (y) {{ y = {node} }}"
    signs = np.resize([-1, 1], (1, 1, 8))
    actual = run(graph, (offset + 320 * signs).astype(dtype), np.ones(1, dtype), np.zeros(1, dtype))
    np.testing.assert_allclose(actual, signs.astype(dtype), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("nodes", "value", "expected"),
    [
        ("y = ReduceMean(x)", 300, 300),
        ("y = ReduceL2(x)", 100, 30_000),
        ("y = Mean(x, x)", 60_000, 60_000),
        ("y = Softmax(x)", 1, 1 / 90_000),
        ("y = LpNormalization(x)", 300, 1 / 300),
        ("y = RMSNormalization(x, x)", 300, 300),
        ("y = Gemm<alpha=0.001, transB=1>(x, x)", 10, 9000),
        ("y = Gelu(x)", -3.5, -0.000814),
    ],
)
def test_half_precision_does_not_overflow_or_cancel_on_the_way(nodes, value, expected):
    actual = run(
        f"(float16[1, n] x) => (y) {{ {nodes} }}", np.full((1, 90_000), value, np.float16), opset=23, backend="cpu"
    )
    np.testing.assert_allclose(actual.flat[0], np.float16(expected), rtol=2e-3, strict=True)


def test_a_running_sum_is_not_quadratic():
    x = np.ones(2_000_000, np.int64)
    actual = run("(int64[n] x) => (y) <int64 axis = {0}> { y = CumSum(x, axis) }", x, backend="cpu")
    np.testing.assert_array_equal(actual, np.arange(1, x.size + 1))
    assert x.max() == 1


def test_determinants_of_any_size_need_pivots():
    singular, exchanged = np.ones((1, 3, 3), np.float32), np.eye(4, dtype=np.float32)[None, [1, 2, 3, 0]]
    calls = (floats(3, 6, 6),), (singular,), (exchanged,), (floats(2, 1, 1),)
    agrees("(float[b, n, n] x) => (y) { y = Det(x) }", *calls, backend="cpu")


def test_integers_keep_their_own_rules():
    graph = """(int32[n] a, int32[n] b) => (floored, cut, mean, length, short) {
        floored = Mod(a, b)  cut = Mod<fmod=1>(a, b)  mean = ReduceMean(a)  length = ReduceL2(a)  short = Cast<to=3>(a)
    }"""
    agrees(graph, (np.int32([7, -7, 7, -700, 6]), np.int32([3, 3, -3, -3, -3])))
    assert run("(int32[2] x) => (y) { y = ReduceMean(x) }", np.int32([2**31 - 1, 2**31 - 3])) == 2**31 - 2
    agrees("(uint8[n] x) => (y) { y = Shrink<lambd=1.5, bias=1.0>(x) }", (np.uint8([0, 1, 2, 255]),))


def test_infinity_saturates_to_a_float_without_one_only_in_later_versions():
    graph, x = "(float[2] x) => (y) { narrow = Cast<to=18>(x)  y = Cast<to=1>(narrow) }", np.float32([np.inf, -1e9])
    np.testing.assert_array_equal(run(graph, x, opset=23), [np.nan, -240])
    np.testing.assert_array_equal(run(graph, x, opset=24), [240, -240])


@pytest.mark.parametrize(("mode", "powers"), [("up", [1, 2, 2, 4]), ("down", [1, 1, 1, 2]), ("nearest", [1, 1, 2, 4])])
def test_rounding_to_a_power_of_two(mode, powers):
    graph = f'(float[n] x) => (y) {{ narrow = Cast<to=24, round_mode="{mode}">(x)  y = Cast<to=1>(narrow) }}'
    actual = run(graph, np.float32([1, 1.25, 1.5, 3, np.inf, 1e-44, np.nan]), opset=24)
    np.testing.assert_array_equal(actual, [*powers, 2.0**127, 2.0**-127, np.nan])


# Products, quantisation and signals


@pytest.mark.parametrize(
    "shapes", [((1, 2, 3), (4, 3, 5)), ((4, 2, 3), (1, 3, 5)), ((2, 0, 3), (2, 3, 1)), ((2, 2, 0), (2, 0, 3))]
)
def test_a_symbolic_batch_may_turn_out_to_broadcast_or_be_empty(shapes):
    agrees("(float[a, m, k] x, float[b, k, n] w) => (y) { y = MatMul(x, w) }", tuple(floats(*x) for x in shapes))


@pytest.mark.parametrize("node", ["Softmax(x)", "LogSoftmax(x)", "Hardmax(x)", "CumSum(x, a)", "LpNormalization(x)"])
@pytest.mark.parametrize("sizes", ["2, 0", "b, n"])
def test_an_empty_axis_gives_an_empty_result(node, sizes):
    assert run(f"(float[{sizes}] x) => (y) <int64 a = {{1}}> {{ y = {node} }}", floats(2, 0)).shape == (2, 0)


def test_local_response_of_an_even_size_reaches_further_forwards():
    graph = "(float[1, 3, 1] x) => (y) { y = LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(x) }"
    np.testing.assert_allclose(run(graph, np.float32([[[1], [2], [3]]])).ravel(), [1 / 5, 2 / 13, 3 / 9], rtol=1e-6)


def test_a_dynamically_quantised_layer():
    graph = """(float[b, 6] x, int8[6, 3] w, int8[3] zeros) => (y, scale) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero, zeros)
    }"""
    weights = codes(np.int8, 6, 3) // 2, np.int8([1, -2, 3])
    agrees(graph, (floats(4, 6), *weights), (np.zeros((2, 6), np.float32), *weights), opset=11, backend="cpu")


def test_a_quantised_convolution_pads_with_its_zero_point():
    graph = """(uint8[b, 4, n, 5] x, uint8[2, 2, 3, 3] w) => (y)
    <float xs = {0.02}, uint8 xz = {120}, float[2] ws = {0.01, 0.003}, uint8 wz = {128}, float ys = {0.1},
     int32[2] bias = {1000, -3000}> {
        y = QLinearConv<group=2, pads=[1, 1, 1, 1]>(x, xs, xz, w, ws, wz, ys, xz, bias)
    }"""
    agrees(graph, (codes(np.uint8, 2, 4, 6, 5), codes(np.uint8, 2, 2, 3, 3)), opset=10)


def test_the_last_block_of_a_quantised_axis_may_be_short():
    graph = """(float[b, 7] x, float[b, 3] scale, int8[b, 3] zero) => (q, y) {
        q = QuantizeLinear<block_size=3>(x, scale, zero)
        y = DequantizeLinear<block_size=3>(q, scale, zero)
    }"""
    agrees(graph, *((floats(b, 7), abs(floats(b, 3)) / 50, codes(np.int8, b, 3)) for b in (1, 4)))


def test_a_spectrogram_of_any_length():
    graph = """(float[b, n, 1] x) => (y, mel, spectrum)
    <int64 step = {5}, int64 size = {16}, int64 bands = {6}, int64 rate = {16000},
     float low = {20}, float high = {7600}> {
        window = HannWindow(size)
        y = STFT(x, step, window)
        mel = MelWeightMatrix(bands, size, rate, low, high)
        spectrum = DFT<onesided=1>(x, size)
    }"""
    agrees(graph, (floats(2, 16, 1),), (floats(1, 43, 1),), opset=17, backend="cpu")


def test_a_sequence_is_read_at_a_position_that_is_an_input(compilations):
    graph = "(float[n] x, int64 at) => (y) { z = Neg(x)  s = SequenceConstruct(x, z, x)  y = SequenceAt(s, at) }"
    program = agrees(graph, *((floats(3), np.int64(at)) for at in (0, 1, -2)), backend="cpu")
    assert len(compilations) == 1
    with pytest.raises(tg.Error, match="out of range"):
        program(floats(3), np.int64(3))


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("y = MatMul(x, x)", "equal contracting dimensions"),
        ("y = Gemm<transB=1>(x, x, x)", "onnx.Gemm cannot take"),
        ("y = Softmax<axis=2>(x)", "no axis 2"),
        ("y = Det(x)", "square matrices"),
        ('y = Einsum<equation="ij,jk">(x)', "has 2 terms"),
        ('y = Einsum<equation="ijk">(x)', "does not fit"),
        ('y = Einsum<equation="ij->k">(x)', "only those of the terms"),
        ('y = Einsum<equation="i.j">(x)', "at most one ellipsis"),
        ('y = Einsum<equation="ii">(x)', "sizes 2 and 3"),
        ("y = Cast<to=8>(x)", "strings"),
        ("y = Cast<to=99>(x)", "99 is not the number of an element type"),
        ("y = Clip(x, x)", "onnx.Clip cannot take"),
        ("y = GroupNormalization<num_groups=2>(x, x, x)", "3 channels do not make 2 equal groups"),
        ("y = BatchNormalization(x, x, x, x, x)", "3 channels, but 6 values"),
        ("y = QuantizeLinear(x, x)", r"must have the shape \[3\]"),
        ("i = Cast<to=6>(x)  y = LeakyRelu(i)", "needs floats"),
        ("on = Constant<value=bool {1}>()  y = Dropout(x, , on)", "random numbers"),
        ("s = SequenceEmpty()  y = SequenceErase(s)", "out of range for a sequence of length 0"),
        ("y = DFT<axis=0>(x)", "no attribute axis"),
        ("i = Cast<to=2>(x)  y = Pack(i)", "onnx.Pack cannot take"),
        ("y = DFT(x)", "last axis of size 1 or 2"),
    ],
)
def test_bad_input_is_explained(nodes, complaint):
    with pytest.raises(tg.Error, match=complaint):
        run(f"(float[2, 3] x) => (y) {{ {nodes} }}", floats(2, 3), opset=29)


@pytest.mark.parametrize("sizes", ["2, 0", "b, n"])
def test_an_empty_axis_has_no_greatest_element(sizes, backend):
    with pytest.raises(tg.Error, match="no element to choose"):
        run(f"(float[{sizes}] x) => (y) {{ y = ArgMax<axis=1>(x) }}", floats(2, 0), backend=backend)


def test_random_numbers_have_their_distributions_and_follow_the_seed():
    proto = model("""(float[n] x) => (a, b, c, d, fixed) {
        a = RandomNormalLike<mean = 1.0, scale = 2.0>(x)  b = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
        c = RandomUniform<shape = [200, 200], low = -1.0, high = 3.0>()  d = Bernoulli(x)
        fixed = RandomUniformLike<seed = 1.5>(x)
    }""")
    program, x = tg.compile(tg.load(proto)), np.full(40_000, 0.3, np.float32)
    a, b, c, d, fixed = drawn = program(x, random_seed=7)
    figures = [a.mean(), a.std(), (a > 3).mean(), np.corrcoef(a, b)[0, 1], np.corrcoef(a[1:], a[:-1])[0, 1]]
    np.testing.assert_allclose(
        [*figures, c.min(), c.mean(), c.max(), d.mean()], [1, 2, 0.159, 0, 0, -1, 1, 3, 0.3], atol=0.03
    )
    for actual, expected in zip(tg.compile(tg.load(proto), "interpreter")(x, random_seed=7), drawn, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    first, second = program(x), program(x)
    assert (first[0] != second[0]).mean() > 0.99 and (first[4] == fixed).all()
