"""Reductions of several steps, and running ones."""

import math
from collections.abc import Callable, Sequence

from tensorglass.importers import control, indexing
from tensorglass.importers.elementary import log_add_exp, wide_float
from tensorglass.importers.traced import Traced, select
from tensorglass.ir import dtypes
from tensorglass.tracing.reductions import log_of_total_weight, start_of


def position_of(op: str, x: Traced, axis: int, keep: bool = False, last: bool = False) -> Traced:
    """Of the "maximum" or the "minimum", as s64. NaN beats every number. Of equals it is the first, or the last."""
    if last:
        return x.context.number(x.shape[x.axis(axis)] - 1) - position_of(
            op, x.surface("flip", axis=(axis,)), axis, keep
        )
    found = x.surface(f"arg{op[:3]}", axis=(axis,), keepdims=keep).to(dtypes.s64)
    has_choice = (x.context.number(x.shape[axis]) > 0) | x.context.number(found.size).equals(0)
    return x.context.require(found, has_choice, "there is no element to choose")


def softmax(x: Traced, axes: Sequence[int], as_logarithm: bool = False) -> Traced:
    if any(x.shape[axis] == 0 for axis in x.axes(axes)):
        return x
    return x.surface("log_softmax" if as_logarithm else "softmax", axis=tuple(axes))


def log_sum_exp(x: Traced, axes: Sequence[int] | None, keep: bool = False) -> Traced:
    wide = wide_float(x)
    greatest = wide.reduce("maximum", axes, keep=True)
    logarithm = Traced(log_of_total_weight((wide - greatest).node, tuple(sorted(x.axes(axes)))), x.context)
    result = select(greatest.apply("is-finite"), greatest + logarithm, greatest)
    shape = [extent for axis, extent in enumerate(result.shape) if keep or axis not in x.axes(axes)]
    return result.reshape(shape).to(x.dtype)


def cumulative(op: str, x: Traced, axis: int, exclusive: bool = False, reverse: bool = False) -> Traced:
    """The running result of "add", "multiply", "maximum" or "minimum". `exclusive` leaves out each element itself."""
    extent, wide = x.shape[axis := x.axis(axis)], x.widened()
    if extent == 0:
        return x
    if reverse:
        return cumulative(op, x.surface("flip", axis=(axis,)), axis, exclusive).surface("flip", axis=(axis,))
    start = Traced(start_of(op, wide.dtype), x.context)
    if exclusive:
        wide = wide.pad([(1, 0) if other == axis else (0, 0) for other in range(x.rank)], start).slice(axis, 0, extent)
    return wide.primitive("cumulate", start, dimension=axis, operator=op).to(x.dtype)


def cumulative_log_sum_exp(x: Traced, axis: int) -> Traced:
    wide = wide_float(x)
    return _running(log_add_exp, wide.like(-math.inf), wide, axis).to(x.dtype)


def _running(combine: Callable[[Traced, Traced], Traced], start: Traced, x: Traced, axis: int) -> Traced:
    def step(number: Traced, parts: Traced, total: Traced) -> list[Traced]:
        total = combine(total, indexing.part_at(parts, number))
        return [indexing.with_part_at(parts, total, number), total]

    parts = x.move(axis, 0)
    if x.context.assume.equal(parts.shape[0], 0):
        return x
    results: Traced = control.repeat(x.context, parts.shape[0], [parts, start.stretch(parts.shape[1:])], step)[0]
    return results.move(0, axis)
