"""Opsets 7 and 8, IR version 3, and forms that the standard forbids or leaves open but that files have."""

import numpy as np
import pytest
from onnx_support import assert_agrees, by_runtime, floats, integers, model

import tensorglass as tg


def agrees(graph, opset, *calls, backend="interpreter"):
    assert_agrees(model(graph, opset), *calls, backend=backend)


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(("spatial", "shape"), [(1, [3]), (0, [3, 2, 4])])
def test_batch_normalisation(opset, spatial, shape):
    graph = f"""(float[n, 3, 2, 4] x, float{shape} s, float{shape} b, float{shape} m, float{shape} v) => (y) {{
        y = BatchNormalization<spatial={spatial}>(x, s, b, m, v) }}"""
    agrees(graph, opset, (floats(2, 3, 2, 4), *(abs(floats(*shape, seed=seed)) for seed in range(4))))


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "node",
    [
        "Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)",
        'Upsample<scales=[1.0, 1.0, 1.7, 3.0], mode="linear">(x)',
        "MaxPool<kernel_shape=[2, 3], pads=[1, 0, 0, 1]>(x)",
        "AveragePool<kernel_shape=[2, 3], pads=[1, 0, 0, 1], count_include_pad=1>(x)",
        *(f"{name}(x, z, x)" for name in ("Max", "Min", "Sum", "Mean")),
        *(f"{name}(x, z)" for name in ("Greater", "Less", "PRelu", "MatMul")),
        "Flatten<axis=2>(x)",
        "Cast<to=6>(x)",
    ],
)
def test_ops_that_changed_by_opset_9(node, opset):
    graph = f"(float[1, 2, 4, 4] x, float[1, 2, 4, 4] z) => (y) {{ y = {node} }}"
    agrees(graph, opset, (floats(1, 2, 4, 4), floats(1, 2, 4, 4, seed=1)))


@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_a_scan_with_a_batch_axis(lengths, backend):
    graph = f"""(float[b, 2] start, float[b, t, 2] x, float[b, t, 2] z, int64[b] lengths) => (last, all) {{
        last, all = Scan<num_scan_inputs=2, directions=[0, 1],
            body = g(float[2] state, float[2] p, float[2] q) => (float[2] next, float[2] shown) {{
                scaled = Mul(state, p) next = Add(scaled, q) shown = Neg(next) }}>({lengths}, start, x, z) }}"""
    agrees(graph, 8, (floats(3, 2), floats(3, 4, 2), floats(3, 4, 2, seed=1), integers(4, 1, 3)), backend=backend)


def test_an_earlier_opset_is_refused_if_the_op_has_changed_since():
    module = tg.load(model("(float[2, 3] x, float[2] z) => (y) { y = Add<broadcast=1, axis=0>(x, z) }", 6))
    with pytest.raises(tg.Error, match=r"onnx\.Add is of opset 6, but the oldest that is supported is 7"):
        tg.compile(module)
    agrees("(float[2] x) => (y) { y = Neg(x) }", 6, (floats(2),))


@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<"])
def test_a_pool_ignores_pads_beside_auto_pad(pool, auto_pad):
    node = f'{pool}kernel_shape=[4], strides=[2], pads=[3, 1], auto_pad="{auto_pad}">(x)'
    agrees(f"(float[1, 2, 7] x) => (y) {{ y = {node} }}", 11, (floats(1, 2, 7),))


def test_a_convolution_takes_pads_beside_auto_pad_only_if_they_agree():
    def convolution(attributes):
        return model(f"(float[1, 1, n] x, float[1, 1, 2] k) => (y) {{ y = Conv<{attributes}>(x, k) }}", 8)

    inputs = floats(1, 1, 5), floats(1, 1, 2)
    actual = tg.compile(tg.load(convolution('pads=[0, 1], auto_pad="SAME_UPPER"')), "interpreter")(*inputs)
    np.testing.assert_allclose(actual, by_runtime(convolution("pads=[0, 1]"), *inputs)[0], atol=1e-6)
    with pytest.raises(tg.Error, match=r"pads is \[1, 0\], but auto_pad SAME_UPPER means \[0, 1\]"):
        tg.compile(tg.load(convolution('pads=[1, 0], auto_pad="SAME_UPPER"')), "interpreter")(*inputs)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        (
            """If<then_branch = g(float[2] k = {3, 4}) => (float[2] t) { t = Mul(x, k) },
                  else_branch = g() => (float[2] e) { e = Neg(x) }>(c)""",
            8,
        ),
        (
            """Loop<body = g(int64 i, bool go, float[2] s, float[2] k = {3, 4}) => (bool on, float[2] t) {
                on = Identity(go) t = Mul(s, k) }>(n, c, x)""",
            8,
        ),
        ("Scan<num_scan_inputs=1, body = g(float s, float k = {3}) => (float t) { t = Mul(s, k) }>(x)", 9),
        ('Scan<num_scan_inputs=1, body = g(float s, float k = {3}) => (float t) { t = Mul(s, k) }>("", m)', 8),
    ],
)
def test_a_subgraph_whose_initialiser_is_also_its_input(node, opset):
    proto = model(f"(float[2] x, bool c, int64 n, float[2, 3] m) => (y) {{ y = {node} }}", opset)
    proto.ir_version = 3
    assert_agrees(proto, (floats(2), np.array(True), np.array(2), floats(2, 3)), backend="interpreter")


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = Squeeze(x, none)", 13),
        ("y = Squeeze<axes: ints = []>(x)", 11),
        ("y = Unsqueeze(x, none)", 13),
        ("y = ReduceSum(x, none)", 13),
        ("y = ReduceL1<noop_with_empty_axes=1>(x, none)", 18),
        ("y = ReduceMax<axes: ints = []>(x)", 11),
        ("y = Slice(x, none, none, none, none)", 13),
        ("y = Pad(x, none, , none)", 18),
        ("y = Resize<axes: ints = []>(x, , scales)", 18),
        ('y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, , scales)', 18),
        ("z, y = Split<axis=1>(x, none)", 13),
        ("z, y = Split<axis=1, split: ints = []>(x)", 11),
        ("s = SplitToSequence<axis=1, keepdims=0>(x, none) y = ConcatFromSequence<axis=0>(s)", 13),
    ],
)
def test_empty_inputs_and_attributes(nodes, opset):
    graph = f"(float[a, b, c] x, int64[n] none) => (y) <float[3] scales = {{1, 2, 1}}> {{ {nodes} }}"
    agrees(graph, opset, (floats(1, 4, 1), integers()))
