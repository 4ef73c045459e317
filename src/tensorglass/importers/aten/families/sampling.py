"""Padding that repeats the tensor, and reading between its elements. PyTorch decomposes the rest."""

from tensorglass.importers.aten.registry import op
from tensorglass.ir.sizes import Shape
from tensorglass.tracing.library import indexing, padding, sampling
from tensorglass.tracing.tracer import Traced


@op(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def _replication_backward(gradient: Traced, x: Traced, amounts: Shape) -> Traced:
    gradient = gradient.widened()
    for axis, before in zip(reversed(range(x.rank)), amounts[::2], strict=False):
        places = x.tracer.iota([gradient.shape[axis]]) - before
        sources = padding.source_indices(places, x.shape[axis], "edge")
        zeros = gradient.like(0).stretch([*gradient.shape[:axis], *x.shape[axis:]])
        gradient = indexing.scatter(zeros, [axis], [sources], gradient.move(axis, 0), "add")
    return gradient


@op("grid_sampler_3d")
def _grid_sample(x: Traced, grid: Traced, mode: int, outside: int, aligns_corners: bool) -> Traced:
    interpolation = ("linear", "nearest", "cubic")[mode]
    padding_mode = ("zeros", "border", "reflection")[outside]
    return sampling.grid_sample(x, grid, interpolation, padding_mode, aligns_corners)
