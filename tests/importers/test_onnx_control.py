"""Branches, loops and local functions in ONNX models."""

import numpy as np
import pytest
from onnx_support import assert_agrees, floats, integers, model

import tensorglass as tg

YES, NO = np.array(True), np.array(False)


def regions(proto, *inputs):
    return len(tg.compile(tg.load(proto)).dispatcher.executions(inputs))


def test_branches_of_one_shape_are_one_native_call(backend):
    proto = model("""(bool c, float[n] x, float[n] y) => (float[n] z) {
        twice = Add(x, x)
        z = If(c) <then_branch = a () => (float[n] p) { p = Mul(twice, y) },
                   else_branch = b () => (float[n] q) { q = Neg(y) }>
    }""")
    x, y = floats(5), floats(5, seed=1)
    assert_agrees(proto, (YES, x, y), (NO, x, y), (YES, x[:2], y[:2]), backend=backend)
    assert regions(proto, YES, x, y) == 1


def test_branches_may_differ_in_shape(backend):
    proto = model("""(float[n] x) => (float[m] z) {
        total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value_float = 0.0>()
        c = Greater(total, zero)
        y = If(c) <then_branch = a () => (float[k] p) { p = Concat<axis = 0>(x, x) },
                   else_branch = b () => (float[n] q) { q = Neg(x) }>
        z = Abs(y)
    }""")
    x = np.abs(floats(3))
    assert_agrees(proto, (x,), (-x,), (x[:2],), backend=backend)


def test_a_branch_that_is_not_taken_may_be_impossible():
    proto = model("""(bool c, float[n] x) => (float[1] z) {
        z = If(c) <then_branch = a () => (float[1] p) {
                       s = Constant<value_ints = [1, 3]>()  r = Reshape(x, s)
                       axes = Constant<value_ints = [1]>()  p = ReduceSum<keepdims = 0>(r, axes) },
                   else_branch = b () => (float[1] q) { q = ReduceMax(x) }>
    }""")
    program = assert_agrees(proto, (NO, floats(5)), (YES, floats(3)))
    with pytest.raises(tg.Error, match=r"equal numbers of elements(.|\n)*n is 5, since %x"):
        program(YES, floats(5))


def test_an_index_is_tested_only_in_the_branch_that_is_taken(backend):
    proto = model("""(bool c, float[4] x, int64[2] i) => (float[2] z) {
        z = If(c) <then_branch = a () => (float[2] p) { p = Gather(x, i) },
                   else_branch = b () => (float[2] q) { q = Cast<to = 1>(i) }>
    }""")
    program = assert_agrees(proto, (NO, floats(4), integers(1, 9)), (YES, floats(4), integers(-1, 2)), backend=backend)
    with pytest.raises(tg.Error, match="out of range"):
        program(YES, floats(4), integers(1, 9))


DOUBLING = """(int64 limit, bool start, float[n] x, float bound) => (float[n] last, float[k, n] each) {
    last, each = Loop(%s, %s, x) <body = body (int64 i, bool c, float[n] v) => (bool more, float[n] w, float[n] part) {
        w = Add(v, x)
        greatest = ReduceMax<keepdims = 0>(w)
        more = Less(greatest, bound)
        number = Cast<to = 1>(i)
        part = Mul(w, number)
    }>
}"""


@pytest.mark.parametrize("limit", ["limit", '""'])
def test_a_loop_ends_by_its_count_or_by_its_condition(limit, backend):
    x = np.float32([1, 0.5, -2])
    calls = [(np.int64(n), YES, x, np.float32(bound)) for n, bound in [(4, 100), (50, 7), (1, 0), (3, 3)]]
    assert_agrees(model(DOUBLING % (limit, "start")), *calls, backend=backend)


def test_a_loop_that_never_starts_gives_its_state_and_empty_outputs(backend):
    program, x = tg.compile(tg.load(model(DOUBLING % ("limit", "start"))), backend), floats(3)
    for limit, start in (0, YES), (-2, YES), (5, NO):
        last, each = program(limit, start, x, 1.0)
        assert (last.tolist(), each.shape) == (x.tolist(), (0, 3))


def test_the_number_of_rounds_needs_no_further_compilation(compilations):
    program = tg.compile(tg.load(model(DOUBLING % ("limit", "start"))))
    assert [len(program(n, YES, floats(3), 1e9)[1]) for n in range(1, 40)] == list(range(1, 40))
    assert len(compilations) <= 3


def test_the_state_of_a_loop_may_grow(backend):
    proto = model("""(int64 limit, float[n] x) => (float[m] last) {
        yes = Constant<value = bool {1}>()
        last = Loop(limit, yes, x) <body = body (int64 i, bool c, float[a] v) => (bool more, float[b] w) {
            more = Identity(c)
            negative = Neg(x)
            w = Concat<axis = 0>(v, negative)
        }>
    }""")
    assert_agrees(proto, *((np.int64(n), floats(2)) for n in (3, 0, 1)), backend=backend)


def test_nested_loops_see_values_from_both_levels_outside(backend):
    proto = model("""(int64 limit, float[n] x) => (float[n] last) {
        yes = Constant<value = bool {1}>()
        last = Loop(limit, yes, x) <body = outer (int64 i, bool c, float[n] v) => (bool more, float[n] w) {
            more = Identity(c)
            square = Mul(x, x)
            w = Loop(i, yes, v) <body = inner (int64 j, bool d, float[n] a) => (bool again, float[n] b) {
                again = Identity(d)
                b = Sum(a, square, v, x)
            }>
        }>
    }""")
    assert_agrees(proto, (np.int64(4), floats(3)), (np.int64(2), floats(20)), backend=backend)
    assert regions(proto, np.int64(4), floats(3)) == 1


def test_scan_goes_along_any_axis_in_either_direction(backend):
    proto = model("""(float[2] start, float[2, n] x, float[n, 2] y) => (float[2] last, float[2, n] each) {
        last, each = Scan(start, x, y) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = body (float[2] v, float[2] a, float[2] b) => (float[2] w, float[2] part) {
                product = Mul(a, b)
                w = Add(v, product)
                part = Sub(w, start)
            }>
    }""")
    assert_agrees(proto, *((floats(2), floats(2, n), floats(n, 2)) for n in (5, 1, 9)), backend=backend)


LAYERS = """
<domain: "local", opset_import: ["" : 21]>
Scaled <by: float = 2.0> (x, low) => (y, both) {
    factor = Constant<value_float: float = @by>()
    scaled = Mul(x, factor)
    y = Clip(scaled, low)
    both = Add(x, y)
}
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Twice <by> (x) => (y) {
    half = local.Scaled<by: float = @by>(x)
    y = local.Scaled(half)
}"""


def test_local_functions_take_attributes_defaults_and_fewer_operands(backend):
    graph = "(float[n] x, float low) => (y, z) { a = local.Twice<by = -3.0>(x)  y, z = local.Scaled(a, low) }"
    module, x = tg.load(model(graph, functions=LAYERS, domains=', "local" : 1')), floats(7)
    y, z = tg.compile(module, backend)(x, 0.5)
    np.testing.assert_allclose(y, np.maximum(x * -12, 0.5), rtol=1e-6)
    np.testing.assert_allclose(z, y - 6 * x, rtol=1e-5)
    assert len(list(tg.find("local.Scaled", module))) == 3


def test_a_function_that_calls_itself_is_refused():
    endless = '<domain: "local", opset_import: ["local" : 1]> Again (x) => (y) { y = local.Again(x) }'
    with pytest.raises(tg.Error, match="Again calls itself"):
        tg.load(model("(float x) => (y) { y = local.Again(x) }", functions=endless, domains=', "local" : 1'))


def test_stats_counts_the_body_of_a_loop_once():
    figures = tg.stats(tg.load(model(DOUBLING % ("limit", "start"))), sizes={"n": 50})
    flops = {node["node"]: node["flops"] for node in figures.heaviest_nodes}
    assert (flops["w"], flops["part"], figures.unknown, figures.flops_are_exact) == (50, 50, {}, False)
