"""Surface ops that fold axes away."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.dtypes import DType
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.context import pick
from tensorglass.tracing import graph
from tensorglass.tracing.surface import axes_of, compare, convert, each, surface, widened

Axes = tuple[int, ...]
_OVER_AXES = {"axis": Attribute(Form.INTEGERS, None), "keepdims": Attribute(Form.FLAG, False)}


def _enclosed(name: str, parameters: Sequence[Node], result: Node) -> Enclosed:
    return Enclosed(name, Function(name, (), (), result).with_body(parameters, result))


@cache
def combiner(op: str | None, dtype: DType) -> Enclosed:
    """Without an op, it takes the second value."""
    a, b = (parameter(number, TensorType(dtype), name) for number, name in enumerate("ab"))
    return _enclosed(f"{op or 'second'}.{dtype}", [a, b], graph.apply(op, a, b) if op else b)


@cache
def ordering(dtype: DType) -> Enclosed:
    """For a sort from the least."""
    a, b = (parameter(number, TensorType(dtype), name) for number, name in enumerate("ab"))
    return _enclosed(f"less.{dtype}", [a, b], compare(a, "LT", b))


def start_of(op: str, dtype: DType) -> Node:
    identity = OPS[op].identity
    assert identity
    return graph.constant(0 if op == "add" else identity(dtype), dtype)  # an empty sum is +0


def fold(op: str, x: Node, axes: Axes) -> Node:
    if op in ("maximum", "minimum") and 0 in pick(x.shape, axes):
        raise Error("there is no element to choose")
    return graph.apply("reduce", x, start_of(op, x.dtype), dimensions=axes, to_apply=combiner(op, x.dtype))


def size_as_number(size: Size) -> Node:
    return graph.constant(size, dtypes.s64) if isinstance(size, int) else graph.apply("size", value=size)


def _with_axes_kept(result: Node, x: Node, axes: Axes) -> Node:
    return graph.reshape(result, [1 if axis in axes else extent for axis, extent in enumerate(x.shape)])


def _reduction(name: str, compute: Callable[[Node, Axes], Node], **fields: Any) -> None:
    def expand(x: Node, axis: Axes | None, keepdims: bool) -> Node:
        axes = tuple(sorted(axes_of(axis, len(x.shape))))
        return _with_axes_kept(compute(x, axes), x, axes) if keepdims else compute(x, axes)

    surface(name, attributes=_OVER_AXES, **fields)(expand)


def _counting(x: Node) -> Node:
    return convert(x, dtypes.s32) if x.dtype is dtypes.pred else x


def mean(x: Node, axes: Axes) -> Node:
    wide = widened(x)
    count = convert(size_as_number(sizes.product(pick(x.shape, axes))), wide.dtype)
    return convert(each("divide", fold("add", wide, axes), count), x.dtype)


def _variance(x: Node, axes: Axes) -> Node:
    wide = widened(x)
    centred = each("subtract", wide, _with_axes_kept(mean(wide, axes), x, axes))
    return convert(mean(each("multiply", centred, centred), axes), x.dtype)


@cache
def _keeping_best(direction: str, dtype: DType) -> Enclosed:
    """Of equal values the first wins, and NaN beats every number."""
    types = [TensorType(dtype), TensorType(dtypes.s32)] * 2
    best, at, value, here = (parameter(n, types[n], name) for n, name in enumerate(["best", "at", "value", "here"]))
    is_first_nan = each("and", compare(value, "NE", value), compare(best, "EQ", best))
    wins = each("or", compare(value, direction, best), is_first_nan)
    result = graph.pack([each("select", wins, value, best), each("select", wins, here, at)])
    return _enclosed(f"arg.{direction.lower()}.{dtype}", [best, at, value, here], result)


def _position(op: str, direction: str, x: Node, axes: Axes) -> Node:
    if len(axes) not in (1, len(x.shape)):
        raise Error("it works along one axis, or along all")
    if 0 in pick(x.shape, axes):
        raise Error("there is no element to choose")
    x, axis = (x, axes[0]) if len(axes) == 1 else (graph.reshape(x, [x.tensor.size]), 0)
    positions = graph.apply("iota", type=TensorType(dtypes.s32, x.shape), iota_dimension=axis)
    operands = x, positions, start_of(op, x.dtype), graph.constant(0, dtypes.s32)
    both = graph.apply("reduce", *operands, dimensions=(axis,), to_apply=_keeping_best(direction, x.dtype))
    return graph.unpack(both)[1]


_reduction("sum", lambda x, axes: fold("add", _counting(x), axes))
_reduction("prod", lambda x, axes: fold("multiply", _counting(x), axes))
_reduction("max", partial(fold, "maximum"))
_reduction("min", partial(fold, "minimum"))
_reduction("any", lambda x, axes: fold("or", convert(x, dtypes.pred), axes))
_reduction("all", lambda x, axes: fold("and", convert(x, dtypes.pred), axes))
_reduction("mean", mean, needs_floats=True)
_reduction("var", _variance, needs_floats=True)
_reduction("argmax", partial(_position, "maximum", "GT"))
_reduction("argmin", partial(_position, "minimum", "LT"))


def _shifted(x: Node, axis: Axes) -> tuple[Node, Axes]:
    """In f32 or wider and less its maximum, so that no exponential overflows; and the axes, counted from the front."""
    wide, axes = widened(x), tuple(sorted(axes_of(axis, len(x.shape))))
    return each("subtract", wide, _with_axes_kept(fold("maximum", wide, axes), x, axes)), axes


def log_of_total_weight(shifted: Node, axes: Axes) -> Node:
    """log(sum(exp(shifted))) with the axes kept, for values whose maximum has been subtracted.

    The greatest weight, which is 1, stays out of the sum, so that a logarithm near 0 keeps its digits.
    """
    is_greatest = compare(shifted, "EQ", 0)
    rest = fold("add", each("select", is_greatest, 0, each("exponential", shifted)), axes)
    ties = each("subtract", fold("add", convert(is_greatest, shifted.dtype), axes), 1)
    return _with_axes_kept(each("log-plus-one", each("add", rest, ties)), shifted, axes)


_ALONG_THE_LAST = {"axis": Attribute(Form.INTEGERS, (-1,))}


@surface("softmax", attributes=_ALONG_THE_LAST, needs_floats=True)
def _softmax(x: Node, axis: Axes) -> Node:
    shifted, axes = _shifted(x, axis)
    weights = each("exponential", shifted)
    total = _with_axes_kept(fold("add", weights, axes), x, axes)
    return convert(each("divide", weights, total), x.dtype)


@surface("log_softmax", attributes=_ALONG_THE_LAST, needs_floats=True)
def _log_softmax(x: Node, axis: Axes) -> Node:
    shifted, axes = _shifted(x, axis)
    return convert(each("subtract", shifted, log_of_total_weight(shifted, axes)), x.dtype)
