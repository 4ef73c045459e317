"""In an ONNX model, f16 values are held in f32 between ops, and round only where they are stored."""

import numpy as np
import pytest
from onnx_support import assert_agrees, by_runtime, floats, model

import tensorglass as tg
from tensorglass.importers.regions import Overview

X = np.float16([600, 1 + 2**-10])
"""The square of the first overflows f16, and that of the second is not an f16."""
LAYER_NORM = """(float16[4] x) => (y) <float16 epsilon = {168}, float16 two = {16384}> {
    mean = ReduceMean(x)
    centred = Sub(x, mean)
    squares = Pow(centred, two)
    variance = ReduceMean(squares)
    safe = Add(variance, epsilon)
    deviation = Sqrt(safe)
    y = Div(centred, deviation) }"""  # the text gives an f16 by its bits: these are 1e-5 and 2
SQUARE = '<domain: "local", opset_import: ["" : 21]> Square(a) => (b) { b = Mul(a, a) }'
OTHERWISE = "else_branch = g() => (float16[2] e) { e = Neg(x) }"


def run(graph, *inputs, opset=21, backend="interpreter"):
    return tg.compile(tg.load(model(graph, opset)), backend)(*inputs)


def test_a_written_out_layer_norm_does_not_overflow(backend):
    x = np.float16([600, 0, 0, 0])
    program = assert_agrees(model(LAYER_NORM), (x,), backend=backend, tolerance=0)
    np.testing.assert_array_equal(program(x), np.float16([1.732, -0.577, -0.577, -0.577]), strict=True)


def test_the_nodes_of_the_model_keep_their_type():
    checked = tg.check(tg.load(model(LAYER_NORM)))
    assert {str(node.dtype) for node in checked.entry.nodes} == {"f16"}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Identity(square)",
        "y = Div(square, x)",
        "y = Cast<to=1>(square)",
        "y = Cast<to=6>(square)",
        "same = Cast<to=10>(square) y = Div(same, x)",
        "moved = Transpose(square) y = Div(moved, x)",
        "y = Softsign(square)",
        "own = local.Square(x) y = Div(own, x)",
        "y = IsInf(square)",
        "items = SequenceConstruct(square) back = ConcatFromSequence<axis=0>(items) y = Div(back, x)",
        f"y = If<then_branch = g() => (float16[2] t) {{ t = Div(square, x) }}, {OTHERWISE}>(c)",
        f"z = If<then_branch = g() => (float16[2] t) {{ t = Mul(x, x) }}, {OTHERWISE}>(c) y = Div(z, x)",
    ],
)
def test_values_round_where_they_do_in_onnx_runtime(nodes):
    graph = f"(float16[2] x, bool c) => (y) {{ square = Mul(x, x) {nodes} }}"
    proto = model(graph, functions=SQUARE, domains=', "local" : 1')
    assert_agrees(proto, (X, np.array(True)), tolerance=0)


def test_the_state_of_a_loop_rounds_but_the_steps_of_its_body_do_not(backend):
    graph = """(float16[2] x, int64 n) => (y) {
        y = Loop<body = g(int64 i, bool c, float16[2] total) => (bool d, float16[2] next) {
            d = Identity(c) square = Mul(x, x) step = Div(square, x) next = Add(total, step) }>(n, , x) }"""
    assert_agrees(model(graph), (X, np.array(3)), (X / 600, np.array(2100)), backend=backend, tolerance=0)


@pytest.mark.parametrize("cast", ["Cast<to=10>(x)", "CastLike(x, square)"])
def test_a_cast_to_f16_rounds(cast):
    graph = f"(float[2] x, float16[2] h) => (y) {{ square = Mul(h, h) half = {cast} y = Sqrt(half) }}"
    np.testing.assert_array_equal(run(graph, np.float32([1e5, 1e-10]), X), np.float16([np.inf, 0]), strict=True)


def test_ops_that_read_bits_or_a_dtype_see_f16():
    graph = """(float16[1, 2] x, int8[1] q, float16 s) => (bits, eye, real, noise) {
        square = Mul(x, x)
        scale = Mul(s, s)
        bits = BitCast<to=4>(square)
        eye = EyeLike(square)
        real = DequantizeLinear(q, scale)
        noise = RandomUniformLike(square) }"""
    bits, eye, real, noise = run(graph, X[None], np.int8([3]), np.float16(0.5), opset=26)
    assert (bits.tolist(), eye.tolist(), real.tolist()) == ([[0x7C00, 0x3C02]], [[1, 0]], [0.75])
    assert eye.dtype == real.dtype == noise.dtype == np.float16


def test_quantisation_divides_in_f32():
    proto = model("(float16[n] x, float16 s, int16 z) => (y) { y = QuantizeLinear(x, s, z) }")
    assert_agrees(proto, (np.float16(100 * floats(50)), np.float16(0.0371), np.int16(0)), backend="interpreter")


def test_a_value_is_held_from_one_region_to_the_next():
    graph = """(float16[2] x) => (y, places) {
        square = Mul(x, x)
        places = NonZero(square)
        y = Div(square, x) }"""
    assert_agrees(model(graph), (X,), tolerance=0)


def test_a_table_is_widened_only_after_its_rows_are_gathered():
    proto = model("(float16[99, 4] table, int64[2] i) => (y) { rows = Gather(table, i) y = Exp(rows) }")
    inputs = np.float16(floats(99, 4)), np.int64([3, 98])
    program = tg.compile(tg.load(proto), "interpreter")
    np.testing.assert_array_equal(program(*inputs), by_runtime(proto, *inputs)[0], strict=True)
    inlined = Overview(tg.load(proto)).expanded().module.text()
    assert "f32[2, 4]" in inlined
    assert "f32[99, 4]" not in inlined


def test_f16_still_does_not_mix_with_f32():
    with pytest.raises(tg.Error, match=r"onnx\.Add cannot take f16\[2\] and f32\[2\]"):
        run("(float16[2] x, float[2] z) => (y) { y = Add(x, z) }", X, np.float32(X))
