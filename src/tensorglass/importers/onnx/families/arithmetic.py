"""Elementwise arithmetic, comparisons and logic."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import maths
from tensorglass.tracing.tracer import Traced, select

_OPERATORS: dict[str, Callable[..., Traced]] = {
    "Abs": operator.abs,
    "Neg": operator.neg,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Equal": Traced.equals,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Not": operator.invert,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseNot": operator.invert,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Where": select,
    "Pow": maths.power,
}
_PRIMITIVES = {
    **{name: name.lower() for name in ("Sqrt", "Log", "Erf", "Floor", "Ceil", "Sign")},
    **{name: name.lower() for name in ("Tan", "Asin", "Acos", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Sin": "sine",
    "Cos": "cosine",
    "Exp": "exponential",
    "Expm1": "exponential-minus-one",
    "Log1p": "log-plus-one",
    "Sigmoid": "logistic",
    "Round": "round-nearest-even",
}
"""The ops that are one unary primitive."""


def _unary(primitive: str, x: Traced) -> Traced:
    return x.apply(primitive)


for _name, _operator in _OPERATORS.items():
    op(_name)(_operator)
for _name, _primitive in _PRIMITIVES.items():
    op(_name)(partial(_unary, _primitive))

op("Max")(lambda *parts: reduce(Traced.maximum, parts))
op("Min")(lambda *parts: reduce(Traced.minimum, parts))
op("Sum")(rounding_once(lambda *parts: reduce(operator.add, parts)))
op("Mean")(rounding_once(lambda *parts: reduce(operator.add, parts) / len(parts)))
op("Reciprocal")(lambda x: 1 / x)
op("Atan")(lambda x: x.apply("atan2", 1))
op("IsNaN")(lambda x: x.differs(x))


@op("IsInf")
def _is_infinite(x: Traced, *, detect_negative: int, detect_positive: int) -> Traced:
    wide = maths.wide_float(x)  # some narrow floats have no infinity to compare with
    is_negative = wide.equals(-math.inf) & bool(detect_negative)
    is_positive = wide.equals(math.inf) & bool(detect_positive)
    return is_negative | is_positive


@op("Mod")
def _modulo(a: Traced, b: Traced, *, fmod: int) -> Traced:
    if fmod not in (0, 1):
        raise Error(f"fmod must be 0 or 1, not {fmod}")
    return a.apply("remainder", b) if fmod else maths.remainder(a, b)


@op("BitShift")
def _shift(x: Traced, amount: Traced, *, direction: str) -> Traced:
    if direction not in ("LEFT", "RIGHT"):
        raise Error(f"the direction must be LEFT or RIGHT, not {direction}")
    return x << amount if direction == "LEFT" else x >> amount


@op("Clip", since=6)
def _clip(x: Traced, min: Traced | float | None = None, max: Traced | float | None = None) -> Traced:
    if min is not None:
        x = x.maximum(x.like(min).reshape(()))
    if max is not None:
        x = x.minimum(x.like(max).reshape(()))
    return x
