"""Roots, powers, exponentials and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorglass.ir.dtypes import Array, Kind
from tensorglass.primitives.elementwise import complex_references
from tensorglass.primitives.elementwise.definition import Recipe, elementwise
from tensorglass.primitives.maths import approximations, complex_numbers, powers, sines
from tensorglass.primitives.maths.complex_numbers import in_double_precision, library
from tensorglass.primitives.scalar import Scalar, select

_LIBRARY_CALL = 60
"""The weight of an op that calls the C library, one element at a time, or that computes f32 in f64 lanes."""


def _function(
    name: str, doc: str, reference: Callable[..., Any], real: Recipe, complex: Recipe | None = None, **fields: Any
) -> None:
    """Define a function of floats and, if it has a recipe for them, of complex numbers."""
    native = {Kind.FLOAT: real}
    if complex:
        native[Kind.COMPLEX] = complex
    fields.setdefault("weight", _LIBRARY_CALL if str(real).startswith("libm.") else 20)
    elementwise(name, doc, reference, native, **fields)


def _rsqrt(x: Scalar) -> Scalar:
    return 1 / x.apply("sqrt")


def _by_kind(real: Callable[..., Any], complex: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that dispatches to `real` for floats and to `complex` for complex numbers."""
    return lambda *operands: (complex if operands[0].dtype.kind == "c" else real)(*operands)


_reciprocal = _by_kind(np.reciprocal, complex_references.reciprocal)

_function("sqrt", "The square root.", np.sqrt, "llvm.sqrt", library("csqrt"), weight=8)
_function("rsqrt", "1 / sqrt(x).", lambda x: _reciprocal(np.sqrt(x)), _rsqrt, in_double_precision(_rsqrt), weight=14)
_function(
    "cbrt",
    "The cube root: the real one, or for complex numbers the principal one.",
    _by_kind(np.cbrt, lambda z: complex_references.power(z, np.full_like(z, 1 / 3))),
    "libm.cbrt",
    in_double_precision(lambda z: z.apply("power", 1 / 3)),
)
_function("exponential", "e to the power of x.", np.exp, approximations.exp, library("cexp"))
_function(
    "exponential-minus-one",
    "exp(x) - 1, accurate near 0.",
    _by_kind(np.expm1, complex_references.expm1),
    approximations.expm1,
    complex_numbers.expm1,
)
_function("log", "The natural logarithm.", np.log, approximations.log, library("clog"))
_function(
    "log-plus-one",
    "log(1 + x), accurate near 0.",
    _by_kind(np.log1p, complex_references.log1p),
    approximations.log1p,
    complex_numbers.log1p,
)
_function(
    "logistic",
    "1 / (1 + exp(-x)).",
    lambda x: _reciprocal(1 + np.exp(-x)),
    approximations.logistic,
    in_double_precision(lambda z: 1 / ((-z).apply("exponential") + 1)),
)
_function("tanh", "The hyperbolic tangent.", np.tanh, approximations.tanh, library("ctanh"))
_function("erf", "The error function.", np.vectorize(math.erf, "d"), approximations.erf)
_function(
    "atan2",
    "The angle of the point (x, y), of the operands y and x.",
    _by_kind(np.arctan2, complex_references.atan2),
    "libm.atan2",
    complex_numbers.atan2,
    arity=2,
)
_function("sine", "The sine.", np.sin, sines.sine, library("csin"), weight=_LIBRARY_CALL)
_function("cosine", "The cosine.", np.cos, sines.cosine, library("ccos"), weight=_LIBRARY_CALL)

for _name, _in_c, _doc, _reference in [
    ("tan", "tan", "The tangent.", np.tan),
    ("asin", "asin", "The inverse sine.", np.arcsin),
    ("acos", "acos", "The inverse cosine.", np.arccos),
    ("sinh", "sinh", "The hyperbolic sine.", np.sinh),
    ("cosh", "cosh", "The hyperbolic cosine.", np.cosh),
    ("asinh", "asinh", "The inverse hyperbolic sine.", np.arcsinh),
    ("acosh", "acosh", "The inverse hyperbolic cosine.", np.arccosh),
    ("atanh", "atanh", "The inverse hyperbolic tangent.", np.arctanh),
]:
    _function(_name, _doc, _reference, f"libm.{_in_c}", library(f"c{_in_c}"))


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        # Given one exponent of 0.5, NumPy takes a square root, which differs at -0 and -inf.
        return np.float_power(base, exponent)
    if base.dtype.kind == "c":
        return complex_references.power(base, exponent)
    # Below zero only the parity of the exponent matters, and only for a base of 1 or -1.
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Exponentiation by squaring, unrolled over every bit of the exponent."""
    power = base.like(1)
    square = base
    for bit in range(base.dtype.bits):
        is_set = ((exponent >> bit) & 1).equals(1)
        power = select(is_set, power * square, power)
        square = square * square
    return select((exponent < 0) & ~abs(base).equals(1), 0, power)


elementwise(
    "power",
    "The first operand to the power of the second. Integer powers wrap, and round towards zero.",
    _power,
    {Kind.FLOAT: powers.power, Kind.INTEGER: _integer_power, Kind.COMPLEX: complex_numbers.power},
    arity=2,
    weight=_LIBRARY_CALL,
)
