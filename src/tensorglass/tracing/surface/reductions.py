"""Surface ops that reduce axes, and the softmax family."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.tracing.library import reductions
from tensorglass.tracing.surface.definition import surface
from tensorglass.tracing.tracer import Traced

Axes = tuple[int, ...]
_OVER_AXES = {"axis": Attribute(Form.INTEGERS, None), "keepdims": Attribute(Form.FLAG, False)}
_ALONG_THE_LAST = {"axis": Attribute(Form.INTEGERS, (-1,))}


def _reduction(name: str, reduce: Callable[[Traced, Axes], Traced], **fields: Any) -> None:
    """Define an op with NumPy's `axis` and `keepdims`, by a function that drops the axes."""

    @surface(name, attributes=_OVER_AXES, **fields)
    def expand(x: Traced, axis: Axes | None, keepdims: bool) -> Traced:
        axes = x.axes(axis)
        reduced = reduce(x, axes)
        return reduced.unsqueeze(*axes) if keepdims else reduced


def _countable(x: Traced) -> Traced:
    return x.to(dtypes.s32) if x.dtype is dtypes.pred else x


def _extreme(op: str, x: Traced, axes: Axes) -> Traced:
    reductions.need_elements(x, axes)
    return x.reduce(op, axes)


def _arg_extreme(op: str, x: Traced, axes: Axes) -> Traced:
    if len(axes) == 1:
        return reductions.arg_extreme(op, x, axes[0])
    if len(axes) == x.rank:
        return reductions.arg_extreme(op, x.reshape([x.size]), 0)
    raise Error("it works along one axis, or along all")


_reduction("sum", lambda x, axes: _countable(x).sum(axes))
_reduction("prod", lambda x, axes: _countable(x).reduce("multiply", axes))
_reduction("max", partial(_extreme, "maximum"))
_reduction("min", partial(_extreme, "minimum"))
_reduction("any", lambda x, axes: x.to(dtypes.pred).reduce("or", axes))
_reduction("all", lambda x, axes: x.to(dtypes.pred).reduce("and", axes))
_reduction("mean", Traced.mean, needs_floats=True)
_reduction("var", reductions.variance, needs_floats=True)
_reduction("argmax", partial(_arg_extreme, "maximum"))
_reduction("argmin", partial(_arg_extreme, "minimum"))


@surface("softmax", attributes=_ALONG_THE_LAST, needs_floats=True)
def _softmax(x: Traced, axis: Axes) -> Traced:
    reductions.need_elements(x, axis)
    return reductions.softmax(x, axis)


@surface("log_softmax", attributes=_ALONG_THE_LAST, needs_floats=True)
def _log_softmax(x: Traced, axis: Axes) -> Traced:
    reductions.need_elements(x, axis)
    return reductions.log_softmax(x, axis)
