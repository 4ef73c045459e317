"""Reductions, running totals and the softmax family."""

from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes

from tensorglass.importers.onnx.registry import integers_of, op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import reductions
from tensorglass.tracing.tracer import Traced

Reduction = Callable[[Traced, Sequence[int] | None, bool], Traced]


def _as_float(x: Traced) -> Traced:
    return x if x.dtype.is_float else x.to(dtypes.f64)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": Traced.sum,
    "Mean": lambda x, *over: (x if x.dtype.bits == 64 else _as_float(x)).mean(*over),
    "Prod": lambda x, *over: x.reduce("multiply", *over),
    "Max": lambda x, *over: x.reduce("maximum", *over),
    "Min": lambda x, *over: x.reduce("minimum", *over),
    "SumSquare": lambda x, *over: (x * x).sum(*over),
    "L1": lambda x, *over: abs(x).sum(*over),
    "L2": lambda x, *over: _REDUCTIONS["SumSquare"](_as_float(x), *over).apply("sqrt"),
    "LogSum": lambda x, *over: _as_float(x).sum(*over).apply("log"),
    "LogSumExp": lambda x, *over: reductions.log_sum_exp(_as_float(x), *over),
}


def _reduce(
    reduction: Reduction,
    x: Traced,
    axes: Traced | Sequence[int] | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Traced:
    chosen = () if axes is None else tuple(dict.fromkeys(map(x.axis, integers_of(axes))))
    return reduction(x.widened(), chosen if chosen or noop_with_empty_axes else None, bool(keepdims)).to(x.dtype)


def _position(extreme: str, x: Traced, *, axis: int, keepdims: int, select_last_index: int = 0) -> Traced:
    return reductions.checked_arg_extreme(extreme, x, axis, bool(keepdims), bool(select_last_index))


def _cumulative(combine: str, x: Traced, axis: Traced, *, exclusive: int, reverse: int) -> Traced:
    if len(axes := axis.integers()) != 1:
        raise Error("it needs one axis")
    return reductions.cumulative(combine, x, axes[0], bool(exclusive), bool(reverse))


for _name, _reduction in _REDUCTIONS.items():
    op(f"Reduce{_name}")(partial(_reduce, _reduction))
op("ArgMax")(partial(_position, "maximum"))
op("ArgMin")(partial(_position, "minimum"))
op("CumSum")(partial(_cumulative, "add"))
op("CumProd")(partial(_cumulative, "multiply"))
op("LogCumSumExp")(reductions.cumulative_log_sum_exp)


def _axes_of_softmax(x: Traced, axis: int, version: int) -> Sequence[int]:
    return [axis] if version >= 13 else range(x.axis(axis), x.rank)


op("LogSoftmax")(lambda x, axis, version: reductions.log_softmax(x, _axes_of_softmax(x, axis, version)))


@op("Softmax")
def _softmax(x: Traced, *, axis: int, version: int) -> Traced:
    axes = _axes_of_softmax(x, axis, version)
    if not x.dtype.is_narrow_float:
        return reductions.softmax(x, axes)
    # The standard's body rounds the weights and their sum, and its expected results show it. Our sum cannot overflow.
    wide, bits = x.widened(), ml_dtypes.finfo(x.dtype.numpy).nmant
    weights = (wide - wide.reduce("maximum", axes, keep=True)).apply("exponential").to(x.dtype).widened()
    total = weights.sum(axes, keep=True).apply("reduce-precision", exponent_bits=8, mantissa_bits=bits)
    return (weights / total).to(x.dtype)


@op("Hardmax")
def _hardmax(x: Traced, *, axis: int, version: int) -> Traced:
    axis = x.axis(axis)
    rows = x if version >= 13 else x.reshape([*x.shape[:axis], sizes.product(x.shape[axis:])])
    if x.tracer.assume.equal(rows.shape[axis], 0):
        return x
    best = reductions.checked_arg_extreme("maximum", rows, axis, keep=True)
    return x.tracer.iota(rows.shape, axis).equals(best).to(x.dtype).reshape(x.shape)
