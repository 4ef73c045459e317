"""ONNX's ops that move, index and choose elements, in the forms that its own tests lack."""

import numpy as np
import pytest
from onnx_support import assert_agrees, floats, integers, model

import tensorglass as tg


def run(graph, *inputs, opset=21):
    return tg.compile(tg.load(model(graph, opset)), "cpu")(*inputs)


@pytest.mark.parametrize(
    ("node", "constant", "opset"),
    [
        ("Pad<pads=[1, -1, 0, 2], value=1.5>(x)", [0], 9),
        ('Pad<mode="reflect">(x, c)', [2, -1, 1, 1], 11),
        ('Pad<mode="edge">(x, c)', [0, 3, -1, 0], 13),
        ('Pad<mode="wrap">(x, c)', [1, 2, 0, 3], 19),
        ("Tile(x, c)", [2, 3], 9),
        ("Tile(x, c)", [0, 1], 13),
        ("Trilu<upper=0>(x, c)", [-1], 14),
        ("EyeLike<k=1, dtype=7>(x)", [0], 9),
        ("CenterCropPad(x, c)", [4, 5], 18),
        ("GatherND(x, c)", [-1, 2], 11),
    ],
)
def test_movement_at_any_size(node, constant, opset):
    declared = f"int64[{len(constant)}] c = {{{', '.join(map(str, constant))}}}"
    graph = f"(float[n, m] x) => (y) <{declared}> {{ y = {node} }}"
    assert_agrees(model(graph, opset), (floats(3, 4),), (floats(6, 7),))


def test_pads_that_vary():
    graph = '(float[n] x, int64[2] p) => (y) { y = Pad<mode="reflect">(x, p) }'
    assert_agrees(model(graph), (floats(5), integers(2, 3)), (floats(6), integers(-2, 1)), (floats(4), integers(0, 0)))


def test_a_reflection_goes_on_beyond_one_period():
    graph = '(float[n] x, int64[2] p) => (y) { y = Pad<mode="reflect">(x, p) }'
    for x in floats(3), floats(1):
        np.testing.assert_array_equal(run(graph, x, integers(7, 5)), np.pad(x, (7, 5), "reflect"))


def test_negative_classes_count_from_the_end_only_in_later_versions():
    graph = "(int64[n] x) => (y) <int64 depth = {2}, int64[2] values = {0, 1}> { y = OneHot(x, depth, values) }"
    assert run(graph, integers(-1, 0), opset=9).tolist() == [[0, 0], [1, 0]]
    assert run(graph, integers(-1, 0), opset=11).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("GatherElements<axis=1>(x, i)", 11),
        ("Scatter<axis=1>(x, i, u)", 9),
        ('ScatterElements<axis=-1, reduction="mul">(x, i, u)', 16),
    ],
)
def test_elements_at_any_size_and_out_of_range(node, opset):
    graph = f"(float[n, m] x, int64[a, b] i, float[a, b] u) => (y) {{ y = {node} }}"
    indices = integers([0, -1], [2, 1])
    calls = (floats(2, 3), indices, floats(2, 2)), (floats(4, 5), indices[:1], floats(1, 2))
    program = assert_agrees(model(graph, opset), *calls, (floats(2, 3), indices[:, :0], floats(2, 0)))
    for index in 3, -4:
        with pytest.raises(tg.Error, match="out of range"):
            program(floats(2, 3), integers([0, index]), floats(1, 2))


@pytest.mark.parametrize("node", ["GatherND(x, i)", 'ScatterND<reduction="add">(x, i, u)'])
def test_vectors_of_indices_at_any_size_and_out_of_range(node):
    graph = f"(float[n, m, 2] x, int64[a, 2] i, float[a, 2] u) => (y) {{ y = {node} }}"
    indices = integers([0, -1], [1, 1], [0, 2])
    program = assert_agrees(model(graph), *((floats(2, 3, 2), indices[:n], floats(n, 2)) for n in (3, 1, 0)))
    with pytest.raises(tg.Error, match="out of range"):
        program(floats(2, 3, 2), integers([2, 0]), floats(1, 2))


@pytest.mark.parametrize(
    ("name", "values", "mean"),
    [
        ("int8", np.int8([-128, -127, -127]), -128),
        ("int64", np.int64([2**63 - 1, 2**63 - 1, 2**63 - 3]), 2**63 - 2),
        ("uint64", np.uint64([2**64 - 1] * 3), 2**64 - 1),
        ("double", np.float64([1.5 * 2.0**1023] * 3), 1.5 * 2.0**1023),
    ],
)
def test_a_scattered_mean_does_not_overflow(name, values, mean):
    graph = f'({name}[1] x, int64[2] i, {name}[2] u) => (y) {{ y = ScatterElements<reduction="mean">(x, i, u) }}'
    assert run(graph, values[:1], integers(0, -1), values[1:], opset=29).tolist() == [mean]


def test_top_k_keeps_the_order_of_ties():
    graph = "(float[n, m] x, int64[1] k) => (y, i) { y, i = TopK<axis=0, largest=0>(x, k) }"
    calls = [(floats(n, 3).round(), integers(k)) for n, k in ((9, 4), (20, 20), (3, 0))]
    with pytest.raises(tg.Error, match="cannot be chosen"):
        assert_agrees(model(graph), *calls)(floats(2, 3), integers(3))
    assert_agrees(model("(float[n] x) => (y, i) { y, i = TopK<k=2>(x) }", 9), (floats(5),))


@pytest.mark.parametrize(
    ("outputs", "node"),
    [("y", "NonZero(x)"), ("y, f, i, c", "Unique<sorted=0>(x)"), ("y, f, i, c", "Unique<axis=0>(x)")],
)
def test_sizes_that_depend_on_data(outputs, node):
    graph = f"(float[n, m] x) => ({outputs}) {{ {outputs} = {node} }}"
    assert_agrees(model(graph, 11), (abs(floats(9, 2)).round(),), (np.zeros((2, 3), np.float32),))


@pytest.mark.parametrize(
    ("node", "shape"), [("NonZero(x)", (2, 0)), ("Unique(x)", (0,)), ("Unique<axis=0>(x)", (0, 3))]
)
def test_nothing_is_chosen_from_nothing(node, shape):
    assert run(f"(float[n, m] x) => (y) {{ y = {node} }}", floats(0, 3)).shape == shape


def test_a_condition_may_be_of_another_length_but_cannot_choose_what_is_not_there():
    graph = "(float[n, m] x, bool[k] c) => (y) { y = Compress<axis=1>(x, c) }"
    conditions = [True, False, True], [False], [], [False, True, False, False]
    program = assert_agrees(model(graph, 9), *((floats(2, 3), np.array(each, bool)) for each in conditions))
    with pytest.raises(tg.Error, match="out of range"):
        program(floats(2, 3), np.array([False, False, False, True]))


def test_suppression_among_any_number_of_boxes():
    graph = """(float[b, n, 4] boxes, float[b, c, n] scores) => (y)
        <int64 most = {6}, float overlap = {0.2}, float least = {-0.5}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    assert_agrees(model(graph, 10), *((floats(b, n, 4), floats(b, 3, n)) for b, n in ((2, 30), (1, 4), (1, 0))))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Pad(x, c)", "needs two pads"),
        ('Pad<mode="mirror">(x, c)', "no mode mirror"),
        ("Tile(x, c)", "negative size"),
        ("Trilu(x, c)", "must have one element"),
        ("DepthToSpace<blocksize=2>(x)", "2 spatial axes"),
        ("ReverseSequence(x, c)", "length of a sequence"),
        ("GatherElements(x, c)", "as many axes"),
        ("ScatterND(x, c, x)", "the updates must have the shape"),
        ("TensorScatter(x, x, c)", "out of range"),
        ("Compress(x, c)", "vector of booleans"),
    ],
)
def test_bad_forms_are_refused(node, cause):
    with pytest.raises(tg.Error, match=cause):
        run(f"(float[2, 2, 3] x) => (y) <int64[2] c = {{1, -1}}> {{ y = {node} }}", floats(2, 2, 3), opset=24)
