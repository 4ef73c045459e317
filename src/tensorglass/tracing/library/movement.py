"""Rearrangements that take more than one method of a traced tensor."""

from collections.abc import Sequence

from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.tracer import Traced


def need_shape(x: Traced, shape: Sequence[Size], name: str) -> Traced:
    """Refuse a tensor of another shape. Returns it with its sizes written as those of `shape`."""
    equal = x.tracer.assume.equal
    if x.rank != len(shape) or not all(equal(a, b, guess=True) for a, b in zip(x.shape, shape, strict=True)):
        raise Error(f"{name} must have the shape {list(shape)}")
    return x.reshape(shape)


def permute(x: Traced, axes: Sequence[int] | None) -> Traced:
    """Transpose as NumPy does: axes may be negative, and None reverses them all."""
    if axes is None:
        return x.transpose(reversed(range(x.rank)))
    order = x.axes(axes)
    if len(order) != x.rank:
        raise Error(f"{list(order)} does not name every axis")
    return x.transpose(order)


def repeat_each(x: Traced, axis: int, times: Size) -> Traced:
    """Repeat each element along an axis in its place, so that [a, b] becomes [a, a, b, b]."""
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeated = x.unsqueeze(axis + 1).stretch([*before, extent, times, *after])
    return repeated.reshape([*before, extent * times, *after])
