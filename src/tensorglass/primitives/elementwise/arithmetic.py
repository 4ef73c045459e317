"""Arithmetic and rounding. Integers wrap, and nothing traps."""

from typing import Any

import ml_dtypes
import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.primitives.elementwise import complex_references
from tensorglass.primitives.elementwise.definition import elementwise
from tensorglass.primitives.maths import complex_numbers
from tensorglass.primitives.maths.complex_numbers import on_both_parts
from tensorglass.primitives.scalar import Scalar, instruction, select

FLOAT, INTEGER, SIGNED, UNSIGNED = Kind.FLOAT, Kind.INTEGER, Kind.SIGNED, Kind.UNSIGNED
PRED, COMPLEX = Kind.PRED, Kind.COMPLEX


def _sign(x: Array) -> Array:
    if x.dtype.kind == "c":
        # Each part is divided alone, since complex division would spread a NaN or an infinity to the other.
        size = np.abs(x)
        return np.where(x == 0, x, complex_references.make(x.real / size, x.imag / size))
    return np.where(x == 0, x, np.sign(x))


def _binary(name: str, doc: str, reference: Any, native: Any, **fields: Any) -> None:
    elementwise(name, doc, reference, native, arity=2, **fields)


_binary(
    "add",
    "The sum; on pred, or.",
    np.add,
    {FLOAT: "fadd", INTEGER: "add", PRED: "or", COMPLEX: on_both_parts("add")},
    commutative=True,
    identity=lambda dtype: {FLOAT: -0.0, COMPLEX: complex(-0.0, -0.0)}.get(dtype.kind, 0),
)
_binary("subtract", "The difference.", np.subtract, {FLOAT: "fsub", INTEGER: "sub", COMPLEX: on_both_parts("subtract")})
_binary(
    "multiply",
    "The product; on pred, and.",
    np.multiply,
    {FLOAT: "fmul", INTEGER: "mul", PRED: "and", COMPLEX: complex_numbers.multiply},
    commutative=True,
    identity=lambda dtype: 1,
)
elementwise(
    "multiply-add",
    "a * b + c, rounded once where the machine can. Schedules use it; HLO has no such op.",
    lambda a, b, c: a * b + c,
    {FLOAT: "llvm.fmuladd"},
    arity=3,
)
elementwise(
    "negate",
    "The negative.",
    np.negative,
    {FLOAT: "fneg", INTEGER: lambda x: 0 - x, COMPLEX: on_both_parts("negate")},
)
elementwise(
    "abs",
    "The magnitude. That of the least signed integer is itself.",
    np.abs,
    {
        FLOAT: "llvm.fabs",
        SIGNED: lambda x: select(x < 0, -x, x),
        UNSIGNED: lambda x: x,
        COMPLEX: complex_numbers.magnitude,
    },
    result=dtypes.real_part,
)
elementwise(
    "sign",
    "x / abs(x). Zeros and NaN stay as they are.",
    _sign,
    {
        FLOAT | SIGNED: lambda x: select(x > 0, 1, select(x < 0, -1, x)),
        UNSIGNED: lambda x: select(x > 0, 1, x),
        COMPLEX: complex_numbers.sign,
    },
    weight=2,
)


# Division


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "c":
        return complex_references.divide(a, b)
    if a.dtype.kind == "f":
        return a / b
    # NumPy rounds down. Taking the remainder away first makes the division exact.
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _without_trap(operation: str, a: Scalar, b: Scalar) -> Scalar:
    """An integer `div` or `rem` that divides by 1 where the machine would trap.

    For the one overflow, the least integer divided by -1, that gives the right answer. Callers handle a zero divisor.
    """
    if a.dtype.kind is UNSIGNED:
        return instruction("u" + operation, a, select(b.equals(0), 1, b))
    traps = b.equals(0) | (a.equals(a.dtype.range[0]) & b.equals(-1))
    return instruction("s" + operation, a, select(traps, 1, b))


_binary(
    "divide",
    "The quotient. Integers round towards zero, and dividing one by zero sets every bit.",
    _divide,
    {
        FLOAT: "fdiv",
        INTEGER: lambda a, b: select(b.equals(0), ~a.like(0), _without_trap("div", a, b)),
        COMPLEX: complex_numbers.divide,
    },
    weight=6,
)
elementwise(
    "remainder",
    "The remainder, with the sign of the dividend. For an integer divided by zero it is the dividend.",
    _remainder,
    {FLOAT: "libm.fmod", INTEGER: lambda a, b: select(b.equals(0), a, _without_trap("rem", a, b))},
    arity=2,
    weight=12,
)


def _high_half(a: Scalar, b: Scalar) -> Scalar:
    return instruction("smulhi" if a.dtype.kind is SIGNED else "umulhi", a, b)


_binary(
    "mulhi",
    "The upper half of the full product.",
    lambda a, b, bits: np.asarray(a.astype(object) * b.astype(object) >> bits).astype(a.dtype),
    {INTEGER: _high_half},
    commutative=True,
    weight=4,
)


# Minimum and maximum


def _least(dtype: DType) -> Any:
    return dtype.range[0] if dtype.kind in Kind.BITS else _infinity(dtype, -1)


def _greatest(dtype: DType) -> Any:
    return dtype.range[1] if dtype.kind in Kind.BITS else _infinity(dtype, 1)


def _infinity(dtype: DType, sign: int) -> Any:
    """The infinity of one sign, or the furthest finite value in a format that has no infinity."""
    if dtype.kind is COMPLEX:
        return complex(sign * np.inf, sign * np.inf)
    info = ml_dtypes.finfo(dtype.numpy)
    has_infinity = np.isinf(np.float32(np.inf).astype(dtype.numpy))
    if has_infinity:
        return sign * np.inf
    return float(info.max if sign > 0 else info.min)


def _precedes(a: Array, b: Array) -> Array:
    """Whether `a < b` in the lexicographic order of complex numbers."""
    return np.where(a.real == b.real, a.imag < b.imag, a.real < b.real)


def maximum(a: Array, b: Array) -> Array:
    """The reference for `maximum`: IEEE 754's for floats, and lexicographic for complex numbers."""
    if a.dtype.kind == "c":
        return np.where(_precedes(b, a), a, b)
    # NumPy picks either of two zeros.
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def minimum(a: Array, b: Array) -> Array:
    """The reference for `minimum`: IEEE 754's for floats, and lexicographic for complex numbers."""
    if a.dtype.kind == "c":
        return np.where(_precedes(a, b), a, b)
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


_binary(
    "maximum",
    "The greater operand, or NaN if either is. +0 is greater than -0.",
    maximum,
    {
        FLOAT: "llvm.maximum",
        SIGNED: "llvm.smax",
        UNSIGNED: "llvm.umax",
        PRED: "or",
        COMPLEX: lambda z, w: select(z > w, z, w),
    },
    commutative=True,
    identity=_least,
)
_binary(
    "minimum",
    "The lesser operand, or NaN if either is. -0 is less than +0.",
    minimum,
    {
        FLOAT: "llvm.minimum",
        SIGNED: "llvm.smin",
        UNSIGNED: "llvm.umin",
        PRED: "and",
        COMPLEX: lambda z, w: select(z < w, z, w),
    },
    commutative=True,
    identity=_greatest,
)


# Rounding


def _round_away_from_zero(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


elementwise("floor", "The next whole number below.", np.floor, {FLOAT: "llvm.floor"})
elementwise("ceil", "The next whole number above.", np.ceil, {FLOAT: "llvm.ceil"})
elementwise("round-nearest-even", "The nearest whole number; ties go to even.", np.rint, {FLOAT: "llvm.rint"})
elementwise(
    "round-nearest-afz",
    "The nearest whole number; ties go away from zero.",
    _round_away_from_zero,
    {FLOAT: "llvm.round"},
    weight=3,
)
elementwise(
    "is-finite",
    "Whether it is neither infinite nor NaN.",
    np.isfinite,
    {FLOAT: lambda x: abs(x) < np.inf},
    result=lambda dtype: dtypes.pred,
)
