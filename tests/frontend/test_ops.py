"""Each function of `tensorglass.ops`, on a tensor and in a builder, against NumPy or JAX."""

import jax
import numpy as np
import pytest
from jax import lax
from support import assert_close, integers, normal

import tensorglass as tg
from tensorglass import ops
from tensorglass.tracing import SURFACE

X, POSITIVE, ROW, IMAGE = normal(4, 1, 6), abs(normal(4, 1, 6)), normal(3, 6), normal(2, 4, 7, 8)
SPECIAL = np.float32([np.nan, np.inf, 1, 5, 5, -2])
WHOLE, DIVISOR = integers(4, 1, 6), np.int32([1, 2, -3, 4, -1, 7])


def pooled(op, start):
    return lambda x, *_: lax.reduce_window(x, start, op, (1, 1, 3, 2), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)


REFERENCES = {
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "pad": lambda x, widths, value=0: np.pad(x, widths, constant_values=value),
    "conv": lambda x, w, *_: lax.conv_general_dilated(x, w, (2, 1), [(1, 1)] * 2, None, (2, 2), feature_group_count=2),
    "max_pool": pooled(lax.max, -np.inf),
    "avg_pool": lambda *arguments: pooled(lax.add, 0.0)(*arguments) / 6,
}


def cases(names, *argument_lists):
    return [(name, arguments) for name in names.split() for arguments in argument_lists]


CASES = [
    *cases("abs sign negative square floor ceil round cbrt exp expm1 sin cos tan tanh erf sigmoid relu gelu", [X]),
    *cases("sqrt rsqrt log log1p", [POSITIVE]),
    *cases("isnan isfinite argmax argmin", [SPECIAL], [SPECIAL[2:]]),
    *cases("invert", [WHOLE]),
    *cases("add subtract multiply divide maximum minimum arctan2 floor_divide remainder", [X, ROW]),
    *cases("power", [POSITIVE, ROW], [WHOLE, 3]),
    *cases("floor_divide remainder bitwise_and bitwise_or bitwise_xor", [WHOLE, DIVISOR]),
    *cases("left_shift right_shift", [WHOLE, 2]),
    *cases("equal not_equal less less_equal greater greater_equal", [WHOLE, DIVISOR]),
    *cases("matmul", [X, ROW.T], [ROW, ROW[0]], [ROW[0], ROW[1]], [ROW[0], normal(2, 6, 3)], [X, normal(2, 1, 6, 3)]),
    *cases("sum prod max min mean var", [X], [X, -1], [IMAGE, (0, 2)]),
    *cases("any all argmax argmin", [WHOLE, 0]),
    *cases("where", [X > 0, ROW, 2]),
    *cases("clip", [X, -0.5, ROW]),
    *cases("astype", [X, np.int8]),
    *cases("full_like", [WHOLE, 3]),
    *cases("softmax log_softmax", [X * 50], [IMAGE, (1, 2)]),
    *cases("conv", [IMAGE, normal(6, 2, 3, 2), (2, 1), 1, 2, 2]),
    *cases("max_pool avg_pool", [IMAGE, (3, 2), 2, 1]),
    *cases("reshape", [X, (-1, 3)]),
    *cases("broadcast_to", [X, (2, 4, 5, 6)]),
    *cases("transpose", [X], [X, (1, -1, 0)]),
    *cases("expand_dims", [X, (0, -1)]),
    *cases("squeeze flip", [X], [X, 1]),
    *cases("pad", [ROW, 1], [ROW, (2, 0), 7], [ROW, ((0, 1), (2, 3))]),
    *cases("concatenate stack", [[ROW, ROW * 2, ROW], -1]),
    *cases("take", [IMAGE, np.int32([[0, -1], [3, 3]]), 2], [ROW, np.uint8([17, 0])]),
]


def test_no_function_and_no_surface_op_is_left_out():
    assert (
        {name for name, _ in CASES} == set(ops.__all__) == {name.removeprefix("ops.") for name in SURFACE} - {"index"}
    )


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
def test_function(name, arguments):
    expected = np.asarray((REFERENCES.get(name) or getattr(np, name))(*arguments))
    expected = expected.astype(np.int32) if name.startswith("arg") else expected
    b, inputs = tg.Builder(), []

    def with_arrays_as(make):
        return getattr(ops, name)(*jax.tree.map(lambda x: make(x) if isinstance(x, np.ndarray) else x, arguments))

    def parameter(array):
        inputs.append(array)
        return b.parameter(f"x{len(inputs)}")

    assert_close(with_arrays_as(tg.Tensor).numpy(), expected)
    b.ret(with_arrays_as(parameter))
    assert_close(tg.compile(tg.parse(b.build().text()), "interpreter")(*inputs), expected)


def test_symbolic_sizes(backend):
    b = tg.Builder()
    x = b.parameter("x", "f32[n, m]")

    def results(m, x, shape):
        flat = m.pad(x, 1)[::2].reshape(-1)
        return x.mean(0, keepdims=True), x[1:, ::-2], x[-1], flat, m.take(x, np.int32([-1, 0]), 1), x.reshape(shape)

    b.ret(*results(ops, x, ("m", "n")))
    program = tg.compile(b.build(), backend)
    for shape in (1, 1), (6, 19):
        assert_close(program(normal(*shape)), results(np, normal(*shape), shape[::-1]))


def test_a_mean_in_half_precision_does_not_overflow():
    assert tg.Tensor.full(1000, 500, np.float16).mean().item() == 500


def test_the_variance_of_complex_numbers_is_real():
    z = (ROW + 1j * ROW[::-1, ::-1]).astype(np.complex64)
    assert_close(tg.Tensor(z).var(1).numpy(), np.var(z, 1))


def test_slices_of_a_symbolic_size_stay_simple(backend):
    b = tg.Builder()
    x = b.parameter("x", "f32[n]")
    for _ in range(12):
        x = x[1:] - x[:-1]
    b.ret(x, x[1:-1][-3:])
    assert str(tg.check(b.build()).entry.result.operands[0].type) == "f32[max(0, n - 12)]"
    program = tg.compile(b.build(), backend)
    for length in 5, 15, 40:
        expected = np.diff(normal(length), 12)
        assert_close(program(normal(length)), (expected, expected[1:-1][-3:]))
