"""ONNX's convolutions, pooling, resampling and recurrent layers, in the forms that its own tests lack."""

import numpy as np
import pytest
from onnx_support import assert_agrees, floats, integers, model

import tensorglass as tg


def run(graph, *inputs, opset=21):
    return tg.compile(tg.load(model(graph, opset)), "cpu")(*inputs)


def images(rank, channels=4):
    """Of several sizes, which leave different remainders for a stride."""
    return [floats(batch, channels, *range(side, side + rank)) for batch, side in ((1, 5), (2, 6), (0, 7))]


def typed(rank):
    return f"float[n, 4, {', '.join('dhw'[-rank:])}]"


@pytest.mark.parametrize(
    ("node", "weights", "opset"),
    [
        ("Conv<group=2, dilations=[2], pads=[2, 0], strides=[2]>", (6, 2, 3), 9),
        ('Conv<auto_pad="SAME_LOWER", strides=[2, 3]>', (6, 4, 2, 3), 11),
        ('Conv<auto_pad="VALID">', (6, 4, 1, 2, 3), 22),
        ("ConvTranspose<group=2, strides=[3], pads=[1, 2], output_padding=[2], dilations=[2]>", (4, 3, 3), 9),
        ('ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>', (4, 6, 3), 11),
    ],
)
def test_convolutions_of_any_size(node, weights, opset):
    rank = len(weights) - 2
    graph = f"({typed(rank)} x, float{list(weights)} k, float[6] b) => (y) {{ y = {node}(x, k, b) }}"
    assert_agrees(model(graph, opset), *((x, floats(*weights), floats(6)) for x in images(rank)[:2]))


@pytest.mark.parametrize(
    ("node", "rank", "outputs", "opset"),
    [
        ("MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>", 1, "y", 9),
        ("MaxPool<kernel_shape=[2, 2], strides=[3, 2], pads=[1, 0, 1, 1], ceil_mode=1>", 2, "y, i", 12),
        ("MaxPool<kernel_shape=[2, 1, 2], dilations=[2, 1, 1], storage_order=1>", 3, "y, i", 12),
        ("AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>", 1, "y", 19),
        ('AveragePool<kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER">', 2, "y", 9),
        ("LpPool<kernel_shape=[2], p=3>", 1, "y", 11),
        ("GlobalAveragePool", 3, "y", 9),
        ("GlobalMaxPool", 1, "y", 9),
        ("GlobalLpPool<p=1>", 2, "y", 9),
    ],
)
def test_pooling_of_any_size(node, rank, outputs, opset):
    graph = f"({typed(rank)} x) => ({outputs}) {{ {outputs} = {node}(x) }}"
    assert_agrees(model(graph, opset), *((x.round(),) for x in images(rank)))


@pytest.mark.parametrize("opset", [10, 19, 22])
def test_an_average_never_counts_what_its_last_window_overhangs(opset):
    rounding_up = "ceil_mode=1, count_include_pad=1"
    padded = f"AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], {rounding_up}>"
    actual = run(f"(float[1, 1, 4] x) => (y) {{ y = {padded}(x) }}", np.ones((1, 1, 4), np.float32), opset=opset)
    np.testing.assert_allclose(actual, [[[2 / 3, 1, 0.5]]], rtol=1e-6)
    plain = f"AveragePool<kernel_shape=[2, 2], strides=[2, 2], {rounding_up}>"
    actual = run(f"(float[1, 1, 3, 3] x) => (y) {{ y = {plain}(x) }}", np.ones((1, 1, 3, 3), np.float32), opset=opset)
    assert actual.tolist() == [[[[1, 1], [1, 1]]]]


def test_the_average_of_padding_alone_is_zero():
    graph = "(float[1, 1, 1] x) => (y) { y = AveragePool<kernel_shape=[2], dilations=[2], pads=[1, 1]>(x) }"
    assert_agrees(model(graph), (floats(1, 1, 1),))


def test_padding_is_never_the_greatest():
    graph = "(uint8[1, 1, 3] x) => (y, i) { y, i = MaxPool<kernel_shape=[2], pads=[1, 1]>(x) }"
    assert run(graph, np.zeros((1, 1, 3), np.uint8))[1].tolist() == [[[0, 0, 1, 2]]]


def test_overlapping_blocks_add_up():
    graph = """(float[1, 2, 3] x) => (y) <int64[1] image = {6}, int64[1] block = {2}> {
        y = Col2Im<strides=[2], dilations=[2], pads=[1, 0]>(x, image, block) }"""
    assert run(graph, np.float32([[[1, 2, 3], [10, 20, 30]]])).tolist() == [[[0, 12, 0, 23, 0, 30]]]


@pytest.mark.parametrize(
    ("node", "scales", "opset"),
    [
        ("Upsample(x, s)", "2, 1.5", 9),
        ('Upsample<mode="linear">(x, s)', "2, 3", 9),
        ("Resize(x, s)", "0.6, 1.7", 10),
        ("Resize(x, , s)", "2, 3", 13),
        ('Resize<mode="linear", antialias=1>(x, , s)', "0.4, 1.5", 18),
        (
            'Resize<mode="cubic", exclude_outside=1, coordinate_transformation_mode="align_corners">(x, , s)',
            "2, 0.5",
            19,
        ),
    ],
)
def test_resizing_by_scales(node, scales, opset):
    graph = f"({typed(2)} x) => (y) <float[4] s = {{1, 1, {scales}}}> {{ y = {node} }}"
    assert_agrees(model(graph, opset), (floats(1, 4, 5, 10),), (floats(2, 4, 8, 7),))


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resizing_to_sizes_that_vary(policy):
    graph = f"""({typed(2)} x, int64[2] s) => (y) {{
        y = Resize<mode="linear", axes=[2, 3], keep_aspect_ratio_policy="{policy}">(x, , , s) }}"""
    assert_agrees(model(graph), (floats(1, 4, 5, 10), integers(7, 4)), (floats(2, 4, 8, 3), integers(5, 9)))


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "zeros"), ("nearest", "border")])
def test_sampling_on_grids_of_any_size(mode, padding):
    graph = f"""({typed(2)} x, float[n, a, b, 2] g) => (y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}">(x, g) }}"""
    assert_agrees(model(graph, 16), *((x, 2 * floats(len(x), 3, 2, 2)) for x in images(2)[:2]))


def test_a_tie_is_rounded_before_it_is_reflected():
    graph = """(float[1, 1, 1, 4] x, float[1, 1, 13, 2] g) => (y) {
        y = GridSample<mode="nearest", padding_mode="reflection">(x, g) }"""
    assert_agrees(model(graph), (floats(1, 1, 1, 4), np.float32([[[[at / 2, 0] for at in range(-6, 7)]]])))


def test_regions_of_any_number_and_size():
    graph = """(float[2, 3, 8, 9] x, float[n, 4] r, int64[n] b, float[n, 5] both) => (y, z) {
        y = RoiAlign<output_height=2, output_width=3>(x, r, b)
        z = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, both) }"""
    both = np.float32([[1, 0.5, 1, 3, 4], [0, -3, 2, 14, 12], [1, 20, 20, 22, 23]])
    calls = [(floats(2, 3, 8, 9), part[:, 1:], part[:, 0].astype(np.int64), part) for part in (both, both[:1])]
    assert_agrees(model(graph, 10), *calls)


@pytest.mark.parametrize(
    ("node", "gates", "more"),
    [
        ('RNN<activations=["LeakyRelu", "Softsign"], activation_alpha=[0.3],', 1, ""),
        ("GRU<linear_before_reset=1, clip=0.8,", 3, ""),
        ("LSTM<input_forget=1, clip=0.8,", 4, ", h, p"),
    ],
)
def test_recurrent_layers_on_sequences_of_any_length(node, gates, more):
    shapes = {"w": [2, 3 * gates, 2], "r": [2, 3 * gates, 3], "b": [2, 6 * gates], "p": [2, 9]}
    graph = f"""(float[t, n, 2] x, int32[n] lengths, float[2, n, 3] h,
        {", ".join(f"float{shape} {name}" for name, shape in shapes.items())}) => (y, last) {{
        y, last = {node} direction="bidirectional", hidden_size=3>(x, w, r, b, lengths, h{more}) }}"""
    calls = [
        (
            floats(max(each), len(each), 2),
            np.int32(each),
            floats(2, len(each), 3),
            *(floats(*s) for s in shapes.values()),
        )
        for each in ([4, 2, 0], [7])
    ]
    assert_agrees(model(graph, 9), *calls)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Conv<strides=[1]>(x, k)", "each of 2 spatial axes"),
        ("Conv<strides=[0, 1]>(x, k)", "must be positive"),
        ("Conv<dilations=[3, 1]>(x, k)", "larger than the padded input"),
        ("Conv<kernel_shape=[2, 2]>(x, k)", "the weights must have the shape"),
        ("Conv<group=2>(x, k)", "input features"),
        ("Conv(x, k, s)", "the bias must have the shape"),
        ('Conv<auto_pad="SAME">(x, k)', "auto_pad cannot be SAME"),
        ("ConvTranspose<group=3>(x, k)", "do not divide into 3 groups"),
        ("MaxPool<kernel_shape=[2, 2], pads=[-1, 0, 0, 0]>(x)", "pads cannot be negative"),
        ("GlobalMaxPool(s)", "spatial axes"),
        ("Resize(x)", "either scales or sizes"),
        ("Resize(x, , s)", "a scale cannot be 0"),
        ('Resize<mode="area">(x, , s)', "no mode area"),
        ("GridSample(x, k)", "the grid must have the shape"),
        ("LSTM(x, k, k)", "three axes"),
    ],
)
def test_bad_forms_are_refused(node, cause):
    graph = f"(float[1, 2, 5, 5] x, float[2, 2, 3, 3] k) => (y) <float[4] s = {{1, 1, 0, 2}}> {{ y = {node} }}"
    with pytest.raises(tg.Error, match=cause):
        run(graph, floats(1, 2, 5, 5), floats(2, 2, 3, 3))
