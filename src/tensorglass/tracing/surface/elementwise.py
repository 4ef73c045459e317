"""Elementwise surface ops."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorglass.ir.dtypes import DTYPES
from tensorglass.ir.errors import Error
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.python_operators import COMPARISON_DIRECTIONS
from tensorglass.tracing.library import maths
from tensorglass.tracing.surface.definition import surface
from tensorglass.tracing.tracer import Traced, select

# The ops that are one primitive each.
_ON_NUMBERS = {
    **{name: name for name in ("abs", "sign", "add", "subtract", "multiply", "power", "maximum", "minimum")},
    "negative": "negate",
    "invert": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "shift-left",
}
_ON_FLOATS = {
    **{name: name for name in ("divide", "sqrt", "rsqrt", "cbrt", "log", "tan", "tanh", "erf")},
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "sin": "sine",
    "cos": "cosine",
    "arctan2": "atan2",
    "sigmoid": "logistic",
}


def _primitive(op: str, **attributes: Any) -> Callable[..., Traced]:
    return lambda first, *others: first.apply(op, *others, **attributes)


def _arithmetic(name: str, expand: Callable[..., Traced], **fields: Any) -> None:
    """Define an op whose result has the dtype of its operands."""
    surface(name, keeps_scalars=True, **fields)(expand)


for _name, _op in (_ON_NUMBERS | _ON_FLOATS).items():
    _arithmetic(_name, _primitive(_op), arity=OPS[_op].arity, needs_floats=_name in _ON_FLOATS)
for _name, _direction in COMPARISON_DIRECTIONS.items():
    surface(_name, arity=2)(_primitive("compare", direction=_direction))

_arithmetic("floor", partial(maths.round_with, "floor"))
_arithmetic("ceil", partial(maths.round_with, "ceil"))
_arithmetic("round", partial(maths.round_with, "round-nearest-even"))
_arithmetic("square", lambda x: x * x)
_arithmetic("relu", lambda x: x.maximum(0))
_arithmetic("clip", lambda x, low, high: low.apply("clamp", x, high), arity=3)
_arithmetic("gelu", maths.gelu, needs_floats=True)
_arithmetic("right_shift", operator.rshift, arity=2)
_arithmetic("remainder", maths.remainder, arity=2)
_arithmetic("floor_divide", maths.floor_divide, arity=2)

surface("where", arity=3, peers=(1, None))(select)
surface("isnan")(lambda x: x.differs(x))
surface("isfinite", needs_floats=True)(_primitive("is-finite"))
surface("full_like", arity=2)(lambda x, value: select(x.tracer.constant(True), value, x))


@surface("astype", attributes={"dtype": Attribute(Form.WORD)})
def _astype(x: Traced, dtype: str) -> Traced:
    if dtype not in DTYPES:
        raise Error(f"{dtype} is not a dtype")
    return x.to(DTYPES[dtype])
