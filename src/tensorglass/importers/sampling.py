"""Reading between the elements of images. A coordinate is a float, and a whole one is the centre of an element."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tensorglass.importers import indexing
from tensorglass.importers.padding import brought_inside, modulo
from tensorglass.importers.traced import Traced, select
from tensorglass.importers.windows import spatial
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size

_FARTHEST = 2.0**40
"""Coordinates are kept within this, so that infinite ones have indices too."""


@dataclass(frozen=True)
class Filter:
    """How much an element counts at some distance from a coordinate."""

    mode: str
    """Either "linear" or "cubic"."""
    sharpness: float = -0.75
    """The slope of a cubic one at the distance 1."""
    widening: tuple[Size, Size] = (1, 1)
    """A fraction by which it is stretched, against aliasing."""

    def taps(self, coordinates: Traced) -> tuple[Traced, Traced]:
        """The indices of the elements that count, and their weights, along a new last axis."""
        wide, narrow = self.widening
        reach = sizes.ceiling_divide(wide * (2 if self.mode == "cubic" else 1), narrow)
        coordinates = coordinates.maximum(-_FARTHEST).minimum(_FARTHEST).unsqueeze(-1)
        below, steps = coordinates.apply("floor"), coordinates.context.iota([2 * reach]) - (reach - 1)
        distance = abs(coordinates - below - steps.to(below.dtype))
        return below.to(dtypes.s64) + steps, self._weight(distance if wide == narrow else distance * narrow / wide)

    def _weight(self, distance: Traced) -> Traced:
        if self.mode == "linear":
            return (1 - distance).maximum(0)
        near = (distance - 1) * ((self.sharpness + 2) * distance * distance - distance - 1)
        far = self.sharpness * (distance - 1) * (distance - 2) * (distance - 2)
        return select(distance <= 1, near, select(distance >= 2, 0, far))


def read(x: Traced, batch: Traced, indices: Sequence[Traced], outside: str) -> Traced:
    """The axes of the result are the channel and then those of the indices. `outside` is "zeros" or a way to pad."""
    each, mode = list(zip(indices, spatial(x), strict=True)), "edge" if outside == "zeros" else outside
    inside = [brought_inside(index, extent, mode) for index, extent in each]
    values = indexing.gather(x, [0, *range(2, x.rank)], [batch, *inside], 1)
    for index, nearest in zip(indices, inside, strict=True) if outside == "zeros" else ():
        values = select(index.equals(nearest), values, 0)
    return values


def weighted_neighbours(
    x: Traced, batch: Traced, coordinates: Sequence[Traced], filter: Filter, outside: str
) -> Traced:
    """Like `read`, with a further axis for the taps of each coordinate."""
    new, indices, weights = range(-len(coordinates), 0), [], []
    for own, coordinate in zip(new, coordinates, strict=True):
        index, weight = (part.unsqueeze(*(axis for axis in new if axis != own)) for part in filter.taps(coordinate))
        indices.append(index)
        weights.append(weight.to(x.dtype))
    return read(x, batch.unsqueeze(*new), indices, outside) * reduce(operator.mul, weights)


def interpolate(x: Traced, batch: Traced, coordinates: Sequence[Traced], filter: Filter, outside: str) -> Traced:
    return weighted_neighbours(x, batch, coordinates, filter, outside).sum(range(-len(coordinates), 0))


def as_floats(x: Traced) -> Traced:
    return x.widened() if x.dtype.is_float else x.to(dtypes.f32 if x.dtype.bits <= 16 else dtypes.f64)


def _nearest(coordinate: Traced, extent: Size, is_reflected: bool) -> Traced:
    if is_reflected:
        phase = modulo(coordinate + 0.5, 2 * extent)
        coordinate = phase.minimum(phase.like(2 * extent) - phase) - 0.5
    return coordinate.apply("round-nearest-even").to(dtypes.s64)


def grid_sample(
    x: Traced, grid: Traced, mode: str, padding: str, align_corners: bool, rounds_first: bool = False
) -> Traced:
    """`mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".

    The last axis of the grid holds positions from -1 to 1, for the spatial axes from last to first.
    A reflection can change which way a tie goes to even. ONNX rounds before it, and PyTorch after.
    """
    ways = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    if mode not in ("nearest", "linear", "cubic") or padding not in ways:
        raise Error(f"there is no mode {mode} with the padding {padding}")
    extents = spatial(x)
    if grid.rank != x.rank or not grid.dtype.is_float:
        raise Error("the grid must be of floats, with as many axes as the input")
    grid = indexing.need_shape(grid, [x.shape[0], *grid.shape[1:-1], len(extents)], "the grid").widened()
    shifted = [indexing.at(grid, -1, -1 - axis) + 1 for axis in range(len(extents))]
    each = list(zip(shifted, extents, strict=True))
    coordinates = [at / 2 * (extent - 1) if align_corners else (at * extent - 1) / 2 for at, extent in each]
    batch = x.context.iota(grid.shape[:-1])
    if mode == "nearest":
        is_reflected = ways[padding] == "symmetric" and not rounds_first
        indices = [_nearest(at, extent, is_reflected) for at, extent in zip(coordinates, extents, strict=True)]
        return read(x, batch, indices, ways[padding]).move(0, 1)
    return interpolate(as_floats(x), batch, coordinates, Filter(mode), ways[padding]).move(0, 1).to(x.dtype)
