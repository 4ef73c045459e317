"""Reductions, running totals and the softmax family."""

from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes

from tensorglass.importers.onnx.arguments import integers_of
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import reductions
from tensorglass.tracing.tracer import Traced

Reduction = Callable[[Traced, Sequence[int] | None, bool], Traced]


def _as_float(x: Traced) -> Traced:
    return x if x.dtype.is_float else x.to(dtypes.f64)


def _mean(x: Traced, axes: Sequence[int] | None, keep: bool) -> Traced:
    """The mean. A short integer is summed in f64, which cannot overflow, but f64 would round one of 64 bits."""
    exact = x if x.dtype.bits == 64 else _as_float(x)
    return exact.mean(axes, keep)


def _sum_of_squares(x: Traced, axes: Sequence[int] | None, keep: bool) -> Traced:
    return (x * x).sum(axes, keep)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": Traced.sum,
    "Mean": _mean,
    "Prod": lambda x, axes, keep: x.reduce("multiply", axes, keep),
    "Max": lambda x, axes, keep: x.reduce("maximum", axes, keep),
    "Min": lambda x, axes, keep: x.reduce("minimum", axes, keep),
    "SumSquare": _sum_of_squares,
    "L1": lambda x, axes, keep: abs(x).sum(axes, keep),
    "L2": lambda x, axes, keep: _sum_of_squares(_as_float(x), axes, keep).apply("sqrt"),
    "LogSum": lambda x, axes, keep: _as_float(x).sum(axes, keep).apply("log"),
    "LogSumExp": lambda x, axes, keep: reductions.log_sum_exp(_as_float(x), axes, keep),
}


def _reduce(
    reduction: Reduction,
    x: Traced,
    axes: Traced | Sequence[int] | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Traced:
    given = () if axes is None else integers_of(axes)
    distinct = tuple(dict.fromkeys(map(x.axis, given)))
    reduces_all = not distinct and not noop_with_empty_axes
    return reduction(x.widened(), None if reduces_all else distinct, bool(keepdims)).to(x.dtype)


def _arg_extreme(extreme: str, x: Traced, *, axis: int, keepdims: int, select_last_index: int = 0) -> Traced:
    return reductions.checked_arg_extreme(extreme, x, axis, bool(keepdims), bool(select_last_index))


def _cumulative(combine: str, x: Traced, axis: Traced, *, exclusive: int, reverse: int) -> Traced:
    axes = axis.integers()
    if len(axes) != 1:
        raise Error("it needs one axis")
    return reductions.cumulative(combine, x, axes[0], bool(exclusive), bool(reverse))


for _name, _reduction in _REDUCTIONS.items():
    op(f"Reduce{_name}")(partial(_reduce, _reduction))
op("ArgMax")(partial(_arg_extreme, "maximum"))
op("ArgMin")(partial(_arg_extreme, "minimum"))
op("CumSum")(partial(_cumulative, "add"))
op("CumProd")(partial(_cumulative, "multiply"))
op("LogCumSumExp")(reductions.cumulative_log_sum_exp)


def _axes_of_softmax(x: Traced, axis: int, version: int) -> Sequence[int]:
    """The axes to normalise over. Before version 13, they were all from `axis` on."""
    return [axis] if version >= 13 else range(x.axis(axis), x.rank)


op("LogSoftmax")(lambda x, axis, version: reductions.log_softmax(x, _axes_of_softmax(x, axis, version)))


@op("Softmax")
def _softmax(x: Traced, *, axis: int, version: int) -> Traced:
    axes = _axes_of_softmax(x, axis, version)
    if not x.dtype.is_narrow_float:
        return reductions.softmax(x, axes)
    # The standard's body rounds the weights and their sum, and its expected results show it. Our sum cannot overflow.
    wide = x.widened()
    mantissa_bits = ml_dtypes.finfo(x.dtype.numpy).nmant
    shifted = wide - wide.reduce("maximum", axes, keep=True)
    weights = shifted.apply("exponential").to(x.dtype).widened()
    total = weights.sum(axes, keep=True).apply("reduce-precision", exponent_bits=8, mantissa_bits=mantissa_bits)
    return (weights / total).to(x.dtype)


@op("Hardmax")
def _hardmax(x: Traced, *, axis: int, version: int) -> Traced:
    axis = x.axis(axis)
    rows = x if version >= 13 else x.reshape([*x.shape[:axis], sizes.product(x.shape[axis:])])
    if x.tracer.assume.equal(rows.shape[axis], 0):
        return x
    best = reductions.checked_arg_extreme("maximum", rows, axis, keep=True)
    return x.tracer.iota(rows.shape, axis).equals(best).to(x.dtype).reshape(x.shape)
