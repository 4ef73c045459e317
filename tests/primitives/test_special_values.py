"""Ties, signed zeros and infinities, on the interpreter, the CPU and a GPU."""

import operator
from decimal import Decimal
from fractions import Fraction

import jax
import numpy as np
import pytest
from jax import lax
from onnx_support import model
from support import assert_identical, run

import tensorglass as tg
from tensorglass import Tensor, ops
from tensorglass.ir.dtypes import DTYPES
from tensorglass.passes.support import RUNNABLE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
everywhere = pytest.mark.parametrize("where", ["interpreter", "cpu", "cuda"])
INF, NAN = np.inf, np.nan
NARROW = [dtype for dtype in RUNNABLE_DTYPES if dtype.is_narrow_float]


def neighbours(dtype):
    """Each positive finite value but the greatest, and the next one above it."""
    values = np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}").view(dtype.numpy).astype(np.float64)
    values = np.unique(values[np.isfinite(values) & (values > 0)])
    return values[:-1], values[1:]


def beside_ties(dtype, source):
    """The values of the source just below and above each tie, and what they must round to."""
    low, high = neighbours(dtype)
    ties = (low + high) / 2
    if source is np.float64:
        x, nearest = np.append(np.nextafter(ties, 0), np.nextafter(ties, INF)), np.append(low, high)
    else:
        fit = (high - low >= 2) & (high < np.iinfo(source).max)
        whole = ties[fit].astype(source)
        x, nearest = np.append(whole - 1, whole + 1), np.append(low[fit], high[fit])
    if x.dtype.kind != "u" and not dtype.name.endswith("fnu"):
        x, nearest = np.append(x, -x), np.append(nearest, -nearest)
    return x, nearest.astype(dtype.numpy)


@everywhere
@pytest.mark.parametrize("source", [np.float64, np.int32, np.int64, np.uint64])
def test_a_conversion_to_a_narrow_float_rounds_once(source, where):
    name = f"{np.dtype(source).kind.replace('i', 's')}{8 * np.dtype(source).itemsize}"
    targets = NARROW if source is np.float64 else [DTYPES[x] for x in ("bf16", "f16", "f8e8m0fnu")]
    parameters = ", ".join(f"%x{x}: {name}[n{x}]" for x in targets)
    body = " ".join(f"%y{x}: {x}[n{x}] = convert(%x{x})" for x in targets)
    text = f"def @main({parameters}) {{ {body} return {', '.join(f'%y{x}' for x in targets)} }}"
    inputs, expected = zip(*(beside_ties(dtype, source) for dtype in targets), strict=True)
    assert_identical(run(text, *inputs, backend=where), expected)


def test_a_folded_conversion_rounds_once():
    text = f"def @main() {{ %x: f64[] = constant({1.0625 + 2**-40}) %y: f8e4m3fn[] = convert(%x) return %y }}"
    assert tg.rewrite(tg.parse(text)).module.entry.result.attributes["value"] == 1.125


@pytest.mark.parametrize(("dtype", "step"), [("f8e4m3fn", 2**-3), ("bf16", 2**-7), ("f16", 2**-10), ("f32", 2**-23)])
def test_the_digits_of_a_constant_are_rounded_once(dtype, step):
    tie = Decimal(1 + step / 2)
    above, below = f"{tie}{'0' * 20}1", f"{str(Decimal(1 + 3 * step / 2))[:-1]}4{'9' * 20}"
    assert Fraction(above) > 1 + step / 2 and Fraction(below) < 1 + 3 * step / 2
    module = tg.parse(f"def @main() {{ %y: {dtype}[3] = constant([{above}, {below}, {tie}]) return %y }}")
    assert module.entry.result.attributes["value"].tolist() == [1 + step, 1 + step, 1]


@pytest.mark.parametrize(("dtype", "step"), [("bf16", 2**55), ("f32", 2**39)])
def test_a_python_integer_is_rounded_once(dtype, step):
    number = 2**62 + step // 2 + 1
    assert float(Tensor(0, dtype) + number) == float(Tensor(number, dtype)) == 2**62 + step


# Complex numbers

PARTS = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, INF, -INF, NAN]
GRID = np.array([complex(a, b) for a in PARTS for b in PARTS])
PAIRS = np.repeat(GRID, len(GRID)), np.tile(GRID, len(GRID))
IN_C = {
    **{"sqrt": np.sqrt, "exponential": np.exp, "log": np.log, "sine": np.sin, "cosine": np.cos},
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "tanh", "abs")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "asinh", "acosh", "atanh")},
}
"""NumPy calls the C library for these."""


def applied(op, *operands, where):
    names = ["%z", "%w"][: len(operands)]
    parameters = ", ".join(f"{name}: c{8 * operands[0].itemsize}[n]" for name in names)
    text = f"def @main({parameters}) {{ %y = {op}({', '.join(names)}) return %y }}"
    return np.asarray(run(text, *operands, backend=where))


def assert_same_limits(actual, expected):
    """Beside a NaN, C leaves the sign of the other part open."""
    actual, expected = (
        np.where(np.isnan(z), abs(np.stack([z.real, z.imag])), [z.real, z.imag]) for z in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-15)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@everywhere
@pytest.mark.parametrize("op", IN_C)
def test_complex_functions_have_the_limits_of_c(op, where):
    assert_same_limits(applied(op, GRID, where=where), IN_C[op](GRID))


@pytest.mark.parametrize(
    ("op", "function", "operands"),
    [
        ("rsqrt", lax.rsqrt, [GRID]),
        ("logistic", lax.logistic, [GRID]),
        ("exponential-minus-one", lax.expm1, [GRID]),
        ("log-plus-one", lax.log1p, [GRID]),
        ("divide", lax.div, PAIRS),
        ("power", lax.pow, PAIRS),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_complex_functions_have_every_limit_that_jax_has(op, function, operands):
    expected, ours = np.asarray(jax.jit(function)(*operands)), applied(op, *operands, where="interpreter")
    has_limit = ~np.isnan(expected)
    np.testing.assert_allclose(ours[has_limit].view(float), expected[has_limit].view(float), rtol=1e-12, atol=1e-15)
    for where in "cpu", "cuda":
        assert_same_limits(applied(op, *operands, where=where), ours)


@everywhere
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_real_operands_have_their_real_limits(dtype, where):
    z, w = np.array([1, 1, 2, 0.5, INF, INF, 0, 0, NAN]), np.array([INF, NAN, INF, INF, 2, -1, 0, -1, 0])
    assert applied("power", z.astype(dtype), w.astype(dtype), where=where).tolist() == (z**w).tolist()
    assert applied("cbrt", np.array([INF, 0], dtype), where=where).tolist() == [INF, 0]
    assert np.isnan(applied("divide", *np.array([[1 + 1j], [NAN]], dtype), where=where).view(dtype(0).real.dtype)).all()


# NumPy's operators

OPERATORS = [getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "ge")]


def special_pairs(dtype):
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        values = [0.0, -0.0, 1, -1, 4, -2, 0.1, -7.3, 3000, info.max, info.smallest_subnormal, INF, -INF, NAN]
    else:
        info = np.iinfo(dtype)
        values = [x for x in (0, 1, -1, 2, -2, -7, 100, info.min, info.max) if x >= info.min]
    values = np.array(values, dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.uint8])
def test_the_operators_of_tensors_are_numpys(dtype):
    a, b = special_pairs(dtype)
    if a.dtype.kind != "f":  # an integer divided by zero follows HLO
        a, b = a[b != 0], b[b != 0]
    for group in OPERATORS[:5], OPERATORS[5:]:
        ours = ops.stack([each(Tensor(a), Tensor(b)) for each in group])
        assert_identical(ours.numpy(), np.stack([each(a, b) for each in group]))


@pytest.mark.parametrize("number", [0.0, -0.0, -2.0, INF])
def test_the_operators_of_builders_and_rules_are_numpys_with_a_python_number(number, backend):
    def results(x):
        arithmetic = [*OPERATORS[:5], operator.truediv]
        return [each(*pair) for each in arithmetic for pair in [(x, number), (number, x)]]

    x, builder = special_pairs(np.float32)[1][:14], tg.Builder()
    builder.ret(ops.stack(results(builder.parameter("x", "f32[14]"))))
    assert_identical(tg.compile(builder.build(), backend)(x), np.stack(results(x)))
    module = tg.parse("def @main(%x: f32[14]) { %y: f32[12, 14] = broadcast(%x, dimensions=[1]) return %y }")
    rule = tg.rule("broadcast($x)", "exact")(lambda x: ops.stack(results(x)))
    assert_identical(tg.compile(tg.rewrite(module, [rule], once=True).module, backend)(x), np.stack(results(x)))


def test_a_log_softmax_near_zero_keeps_its_digits():
    x = np.float32([[0, -20, -25], [3, 3, -INF]])
    expected = x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)
    np.testing.assert_allclose(ops.log_softmax(Tensor(x)).numpy(), expected, rtol=1e-6)
    graph = "(float[2, 3] x) => (y, z) { y = LogSoftmax(x) a = Constant<value_ints=[1]>() z = ReduceLogSumExp(x, a) }"
    y, z = tg.compile(tg.load(model(graph)))(x)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    np.testing.assert_allclose(z, np.logaddexp.reduce(x.astype(float), 1, keepdims=True), rtol=1e-6)
