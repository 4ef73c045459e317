"""Elementwise surface ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DTYPES, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.tracing import graph
from tensorglass.tracing.surface import compare, convert, each, surface, widened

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
_COMPARISONS = {
    "equal": "EQ",
    "not_equal": "NE",
    "less": "LT",
    "less_equal": "LE",
    "greater": "GT",
    "greater_equal": "GE",
}


def _arithmetic(name: str, arity: int | None = 1, **fields: Any) -> Callable[[Callable[..., Node]], object]:
    return surface(name, arity=arity, keeps_scalars=True, **fields)


for _name, _op in (_ON_NUMBERS | _ON_FLOATS).items():
    _arithmetic(_name, OPS[_op].arity, needs_floats=_name in _ON_FLOATS)(partial(each, _op))
for _name, _direction in _COMPARISONS.items():
    surface(_name, arity=2)(partial(each, "compare", direction=_direction))

for _name, _op in {"floor": "floor", "ceil": "ceil", "round": "round-nearest-even"}.items():
    _arithmetic(_name)(partial(lambda op, x: x if x.dtype.kind in Kind.BITS else each(op, x), _op))

_arithmetic("square")(lambda x: each("multiply", x, x))
_arithmetic("relu")(lambda x: each("maximum", x, 0))
_arithmetic("clip", 3)(lambda x, low, high: each("clamp", low, x, high))
surface("where", arity=3, peers=(1, None))(partial(each, "select"))
surface("isnan")(lambda x: compare(x, "NE", x))
surface("isfinite", needs_floats=True)(partial(each, "is-finite"))


@_arithmetic("gelu", needs_floats=True)
def _gelu(x: Node) -> Node:
    wide = widened(x)
    share = each("multiply", each("add", each("erf", each("multiply", wide, 0.5**0.5)), 1), 0.5)
    return convert(each("multiply", wide, share), x.dtype)


@_arithmetic("right_shift", 2)
def _right_shift(x: Node, amount: Node) -> Node:
    return each("shift-right-arithmetic" if x.dtype.kind is Kind.SIGNED else "shift-right-logical", x, amount)


def _truncated(a: Node, b: Node) -> tuple[Node, Node]:
    """The remainder of rounding towards zero, as HLO does, and where rounding down gives another."""
    rest = each("remainder", a, b)
    signs_differ = each("xor", compare(rest, "LT", 0), compare(b, "LT", 0))
    return rest, each("and", compare(rest, "NE", 0), signs_differ)


@_arithmetic("remainder", 2)
def _remainder(a: Node, b: Node) -> Node:
    """With the sign of the divisor, even if it is zero."""
    rest, differs = _truncated(a, b)
    if a.dtype.is_float:
        signed_zero = each("select", compare(b, "LT", 0), graph.constant(-0.0, a.dtype), 0.0)
        rest = each("select", compare(rest, "EQ", 0), signed_zero, rest)
    return each("select", differs, each("add", rest, b), rest)


@_arithmetic("floor_divide", 2)
def _floor_divide(a: Node, b: Node) -> Node:
    if a.dtype.is_float:
        return convert(_floor_divide_floats(widened(a), widened(b)), a.dtype)
    _, differs = _truncated(a, b)
    return each("subtract", each("divide", a, b), convert(differs, a.dtype))


def _floor_divide_floats(a: Node, b: Node) -> Node:
    rest, differs = _truncated(a, b)
    # Without its remainder the dividend is a whole multiple, so rounding cannot cross a whole number.
    nearly_whole = each("subtract", each("divide", each("subtract", a, rest), b), convert(differs, a.dtype))
    below = each("floor", nearly_whole)
    rounds_up = compare(each("subtract", nearly_whole, below), "GT", 0.5)
    whole = each("add", below, convert(rounds_up, a.dtype))
    quotient = each("divide", a, b)
    signed = each("select", compare(whole, "EQ", 0), each("multiply", quotient, 0), whole)
    return each("select", compare(b, "EQ", 0), quotient, signed)


@surface("astype", attributes={"dtype": Attribute(Form.WORD)})
def _astype(x: Node, dtype: str) -> Node:
    if dtype not in DTYPES:
        raise Error(f"{dtype} is not a dtype")
    return convert(x, DTYPES[dtype])


@surface("full_like", arity=2)
def _full_like(x: Node, value: Node) -> Node:
    return each("select", graph.constant(True, dtypes.pred), value, x)
