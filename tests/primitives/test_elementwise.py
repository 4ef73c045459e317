"""Every elementwise op on every dtype, at the values where implementations go wrong."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from random_programs import function_of
from support import (
    BACKENDS,
    Compiled,
    assert_agrees_with_jax,
    assert_identical,
    narrower_targets,
    run,
    run_with_xla,
    widened,
)

import tensorglass as tg
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import FROM_NUMPY, Kind
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import parameter
from tensorglass.ir.types import TensorType
from tensorglass.passes.support import RUNNABLE_DTYPES
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.tracing import graph

EXACT = {
    "add": lax.add,
    "subtract": lax.sub,
    "multiply": lax.mul,
    "divide": lax.div,
    "remainder": lax.rem,
    "negate": lax.neg,
    "abs": lax.abs,
    "sign": lax.sign,
    "maximum": lax.max,
    "minimum": lax.min,
    "clamp": lax.clamp,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "round-nearest-even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "round-nearest-afz": lax.round,
    "is-finite": lax.is_finite,
    "sqrt": lax.sqrt,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "shift-left": lax.shift_left,
    "shift-right-logical": lax.shift_right_logical,
    "shift-right-arithmetic": lax.shift_right_arithmetic,
    "popcnt": lax.population_count,
    "count-leading-zeros": lax.clz,
    "mulhi": lax.mulhi,
    "complex": lax.complex,
    "real": lax.real,
    "imag": lax.imag,
}
APPROXIMATE = {
    "rsqrt": lax.rsqrt,
    "cbrt": lax.cbrt,
    "exponential": lax.exp,
    "exponential-minus-one": lax.expm1,
    "log": lax.log,
    "log-plus-one": lax.log1p,
    "logistic": lax.logistic,
    "tanh": lax.tanh,
    "erf": lax.erf,
    "sine": lax.sin,
    "cosine": lax.cos,
    "tan": lax.tan,
    **{name: getattr(lax, name) for name in ("asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")},
    "atan2": lax.atan2,
    "power": lax.pow,
    "multiply-add": lambda a, b, c: a * b + c,
}
TESTED_APART = {"compare", "select", "convert", "bitcast-convert", "reduce-precision", "map", "dot-words", "pack-word"}
IN_XLA = [dtype for dtype in RUNNABLE_DTYPES if dtype.name not in ("s1", "u1", "f6e2m3fn", "f6e3m2fn", "f8e5m3fnu")]
"""Those that XLA's CPU back end runs."""
XLA_DEPARTS_FROM_THE_SPECIFICATION = {
    *[("mulhi", "s4"), ("mulhi", "u4"), ("popcnt", "s4")],  # it computes on 8 bits
    *[("clamp", "c64"), ("clamp", "c128")],  # it ignores the imaginary parts
    ("convert", "f4e2m1fn"),  # it takes the greatest value for infinity
}
REAL_IN_XLA = [dtype for dtype in IN_XLA if dtype.kind is not Kind.COMPLEX]


def awkward_values(dtype):
    """No subnormals of f32 or f64, which XLA flushes to zero and we keep."""
    if dtype.kind is Kind.COMPLEX:
        return np.array([1, 0.5 + 0.25j, -1.5 + 2j, 3 - 0.3j, -0.75 - 7j, 0.125 + 0.25j, 0.5 + 2j], dtype.numpy)
    if dtype.is_float:
        values = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, -2.5, 0.3, 3, 7.25, -12, 300, np.inf, -np.inf, np.nan]
        return np.array(values, np.float64).astype(dtype.numpy)
    least, greatest = dtype.range
    values = {0, 1, -1, 2, 3, -7, dtype.bits - 1, dtype.bits, 100, least, least + 1, greatest - 1, greatest}
    return np.array(sorted(x for x in values if least <= x <= greatest), dtype.numpy)


def combinations(dtype, arity):
    values = awkward_values(dtype)
    return [values[list(column)] for column in zip(*itertools.product(range(len(values)), repeat=arity), strict=True)]


def on_every_dtype(name):
    """A module that applies the op once for each dtype, its inputs, and how many of them each takes."""
    op, parameters, results, inputs = OPS[name], [], [], []
    for dtype in (dtype for dtype in RUNNABLE_DTYPES if dtype.kind in op.kinds):
        inputs.append(combinations(dtype, op.arity))
        operands = [parameter(len(parameters) + n, TensorType(dtype, x.shape)) for n, x in enumerate(inputs[-1])]
        parameters += operands
        results.append(graph.apply(name, *operands))
    return Module("main", {"main": function_of("main", parameters, graph.apply("tuple", *results))}, "main"), inputs


def assert_nearly(actual, expected):
    assert actual.dtype == expected.dtype
    if FROM_NUMPY[actual.dtype].kind in Kind.BITS:
        return assert_identical(actual, expected)
    info = ml_dtypes.finfo(expected.dtype)
    wide = [x.astype(complex) if x.dtype.kind == "c" else widened(x) for x in (actual, expected)]
    # A format of a few bits has so few values that it must be the same one or the next.
    steps = 1 if info.bits < 16 else 64 if actual.dtype.kind == "c" else 8
    return np.testing.assert_allclose(*wide, rtol=steps * float(info.eps), atol=float(info.smallest_normal))


def test_no_elementwise_op_is_left_out():
    assert {op.name for op in OPS.values() if op.category is Category.ELEMENTWISE} == {
        *EXACT,
        *APPROXIMATE,
        *TESTED_APART,
    }


def offered_by_jax(name, function, operands):
    dtype = FROM_NUMPY[operands[0].dtype]
    if dtype not in IN_XLA or (name, dtype.name) in XLA_DEPARTS_FROM_THE_SPECIFICATION:
        return False
    try:
        jax.eval_shape(function, *operands)
    except TypeError:  # JAX offers some ops on fewer dtypes than HLO does
        return False
    return True


def in_double_precision(function):
    """JAX builds some functions from others, each of which would round."""

    def precise(*operands):
        dtype = operands[0].dtype
        wide = {Kind.FLOAT: np.float64, Kind.COMPLEX: np.complex128}.get(FROM_NUMPY[dtype].kind, dtype)
        result = function(*(x.astype(wide) for x in operands))
        return result.astype(jax.eval_shape(function, *operands).dtype)

    return precise


@pytest.mark.parametrize("name", [*EXACT, *APPROXIMATE])
def test_native_code_and_the_interpreter_agree_with_jax(name):
    (module, inputs), function = on_every_dtype(name), EXACT.get(name) or in_double_precision(APPROXIMATE[name])
    native, interpreted = (tg.compile(module, backend)(*itertools.chain(*inputs)) for backend in BACKENDS)
    offered = {number: x for number, x in enumerate(inputs) if offered_by_jax(name, function, x)}
    expected = jax.jit(lambda offered: {number: function(*x) for number, x in offered.items()})(offered)
    assert len(expected) >= 2
    for number, (ours, reference) in enumerate(zip(native, interpreted, strict=True)):
        compare = assert_identical if name in EXACT and inputs[number][0].dtype.kind != "c" else assert_nearly
        compare(ours, reference)
        if number in expected:
            compare(reference, np.asarray(expected[number]))


def test_complex_functions_are_accurate_near_zero():
    z = np.array([1e-10 + 2e-10j, -3e-9j, 1e-5 - 1e-12j])
    text = "def @main(%z: c128[n]) { %a = exponential-minus-one(%z) %b = log-plus-one(%z) return %a, %b }"
    for backend in BACKENDS:
        series = z + z**2 / 2 + z**3 / 6, z - z**2 / 2 + z**3 / 3
        np.testing.assert_allclose(run(text, z, backend=backend), series, rtol=1e-15)


@pytest.mark.parametrize("dtype", REAL_IN_XLA, ids=str)
def test_comparisons_and_select(dtype):
    def function(a, b):
        return [compare(a, b) for compare in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)], lax.select(a < b, a, b)

    assert_agrees_with_jax(function, *combinations(dtype, 2), compare=assert_identical)


def test_complex_numbers_compare_by_their_real_parts_first(backend):
    lines = " ".join(f'%{name} = compare(%a, %b, direction="{name}")' for name in ("EQ", "NE", "LT", "GE"))
    a, b = combinations(dtypes.c64, 2)
    text = f"def @main(%a: c64[n], %b: c64[n]) {{ {lines} return %EQ, %NE, %LT, %GE }}"
    assert_identical(run(text, a, b, backend=backend), (a == b, a != b, a < b, a >= b))


@pytest.mark.parametrize("source", RUNNABLE_DTYPES, ids=str)
def test_conversions(source):
    values = awkward_values(source)
    if source.is_float:
        with np.errstate(over="ignore"):
            large = np.array([127.9, -128.9, 255.5, 65520, 2.0**31, -(2.0**63), 2.0**64]).astype(source.numpy)
        values = np.append(values, large)

    def to_each(targets):
        x = parameter(0, TensorType(source, values.shape))
        results = [graph.apply("convert", x, type=TensorType(target)) for target in targets]
        return Module("main", {"main": function_of("main", [x], graph.apply("tuple", *results))}, "main")

    native, interpreted = (tg.compile(to_each(RUNNABLE_DTYPES), backend)(values) for backend in BACKENDS)
    assert_identical(native, interpreted)
    if source in IN_XLA and ("convert", source.name) not in XLA_DEPARTS_FROM_THE_SPECIFICATION:
        targets = [x for x in IN_XLA if source.kind is not Kind.COMPLEX or (x.kind in Kind.INEXACT and x.bits >= 32)]
        ours = [interpreted[RUNNABLE_DTYPES.index(target)] for target in targets]
        assert_identical(ours, run_with_xla(to_each(targets).hlo(), values))


@pytest.mark.parametrize("dtype", [dtype for dtype in RUNNABLE_DTYPES if dtype.is_narrow_float], ids=str)
def test_every_narrow_float_widens_and_every_tie_rounds_as_in_ml_dtypes(dtype):
    narrow = np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        exact = narrow.astype(np.float32)
        ties = np.concatenate([exact[:-1] / 2 + exact[1:] / 2, exact / 2, exact * np.float32(1 + 2.0**-4), -exact * 2])
        wide = np.concatenate([exact, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
        wide[np.isnan(wide)] = np.nan  # ml_dtypes lets its sign decide which zero a format without NaN gets
        expected = exact, wide.astype(dtype.numpy)
    text = f"""def @main(%a: {dtype}[n], %b: f32[m]) {{
      %wide: f32[n] = convert(%a) %narrow: {dtype}[m] = convert(%b) return %wide, %narrow }}"""
    for target in narrower_targets():
        assert_identical(Compiled(tg.parse(text), target=target).native(narrow, wide), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_reduce_precision(dtype):
    def function(x):
        return [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (4, 3), (2, 0), (1, 2), (11, 52), (8, 1)]]

    with np.errstate(all="ignore"):
        x = np.append(np.outer(np.arange(-16, 17) / 8, 2.0 ** np.arange(-10, 20)), [np.nan, np.inf, -0.0, 65519, 1 / 3])
        assert_agrees_with_jax(function, x.astype(dtype), compare=assert_identical)


def test_bitcasts_between_widths():
    def function(x, small):
        targets = np.float32, np.uint8, np.int16
        return [lax.bitcast_convert_type(x, to) for to in targets], lax.bitcast_convert_type(small, np.uint32)

    x, small = np.arange(40, dtype=np.int32) * 0x1020304 + 2**24, np.arange(80, dtype=np.uint8).reshape(20, 4)
    assert_agrees_with_jax(function, x, small, compare=assert_identical)
