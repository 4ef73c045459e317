"""Interpolating between the elements of images. A coordinate is a float, and a whole one is an element's centre."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.library.padding import modulo, source_indices
from tensorglass.tracing.library.windows import spatial_shape
from tensorglass.tracing.tracer import Traced, select

_FARTHEST = 2.0**40
"""Coordinates are kept within this, so that infinite ones have indices too."""


@dataclass(frozen=True)
class Filter:
    """An interpolation kernel: how much an element counts at some distance from a coordinate."""

    mode: str
    """Either "linear" or "cubic"."""
    sharpness: float = -0.75
    """The slope of a cubic one at the distance 1."""
    widening: tuple[Size, Size] = (1, 1)
    """A fraction by which it is stretched, against aliasing."""

    def taps(self, coordinates: Traced) -> tuple[Traced, Traced]:
        """The indices of the elements that count, and their weights, along a new last axis."""
        numerator, denominator = self.widening
        radius = 2 if self.mode == "cubic" else 1
        reach = sizes.ceiling_divide(numerator * radius, denominator)
        coordinates = coordinates.maximum(-_FARTHEST).minimum(_FARTHEST).unsqueeze(-1)
        below = coordinates.apply("floor")
        offsets = coordinates.tracer.iota([2 * reach]) - (reach - 1)
        distance = abs(coordinates - below - offsets.to(below.dtype))
        if numerator != denominator:
            distance = distance * denominator / numerator
        return below.to(dtypes.s64) + offsets, self._weight(distance)

    def _weight(self, distance: Traced) -> Traced:
        if self.mode == "linear":
            return (1 - distance).maximum(0)
        near = (distance - 1) * ((self.sharpness + 2) * distance * distance - distance - 1)
        far = self.sharpness * (distance - 1) * (distance - 2) * (distance - 2)
        return select(distance <= 1, near, select(distance >= 2, 0, far))


def read(x: Traced, batch: Traced, indices: Sequence[Traced], outside: str) -> Traced:
    """The pixels at some indices, with the channel as their first axis. `outside` is "zeros" or a mode of padding."""
    mode = "edge" if outside == "zeros" else outside
    sources = [source_indices(index, extent, mode) for index, extent in zip(indices, spatial_shape(x), strict=True)]
    values = indexing.gather(x, [0, *range(2, x.rank)], [batch, *sources], 1)
    if outside == "zeros":
        for index, source in zip(indices, sources, strict=True):
            values = select(index.equals(source), values, 0)
    return values


def weighted_neighbours(
    x: Traced, batch: Traced, coordinates: Sequence[Traced], filter: Filter, outside: str
) -> Traced:
    """The pixels around some coordinates times their weights, with a further axis for the taps of each coordinate."""
    tap_axes = range(-len(coordinates), 0)
    indices, weights = [], []
    for tap_axis, coordinate in zip(tap_axes, coordinates, strict=True):
        other_tap_axes = [axis for axis in tap_axes if axis != tap_axis]
        index, weight = filter.taps(coordinate)
        indices.append(index.unsqueeze(*other_tap_axes))
        weights.append(weight.unsqueeze(*other_tap_axes).to(x.dtype))
    return read(x, batch.unsqueeze(*tap_axes), indices, outside) * reduce(operator.mul, weights)


def interpolate(x: Traced, batch: Traced, coordinates: Sequence[Traced], filter: Filter, outside: str) -> Traced:
    """The values at some coordinates, with the channel as their first axis."""
    return weighted_neighbours(x, batch, coordinates, filter, outside).sum(range(-len(coordinates), 0))


def as_floats(x: Traced) -> Traced:
    """An image in a float dtype that is wide enough to interpolate in."""
    if x.dtype.is_float:
        return x.widened()
    return x.to(dtypes.f32 if x.dtype.bits <= 16 else dtypes.f64)


def grid_sample(
    x: Traced, grid: Traced, mode: str, padding: str, align_corners: bool, rounds_first: bool = False
) -> Traced:
    """Sample images at the positions of a grid, whose last axis goes from -1 to 1 for the spatial axes in reverse.

    `mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".
    A reflection can change which way a tie goes to even. ONNX rounds before it, and PyTorch after.
    """
    reflection = "reflect" if align_corners else "symmetric"
    outside = {"zeros": "zeros", "border": "edge", "reflection": reflection}.get(padding)
    if mode not in ("nearest", "linear", "cubic") or outside is None:
        raise Error(f"there is no mode {mode} with the padding {padding}")
    extents = spatial_shape(x)
    if grid.rank != x.rank or not grid.dtype.is_float:
        raise Error("the grid must be of floats, with as many axes as the input")
    grid = need_shape(grid, [x.shape[0], *grid.shape[1:-1], len(extents)], "the grid").widened()

    coordinates = []
    for axis, extent in enumerate(extents):
        shifted = indexing.at(grid, -1, -1 - axis) + 1
        coordinates.append(shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2)
    batch = x.tracer.iota(grid.shape[:-1])
    if mode != "nearest":
        return interpolate(as_floats(x), batch, coordinates, Filter(mode), outside).move(0, 1).to(x.dtype)
    if outside == "symmetric" and not rounds_first:
        coordinates = list(map(_reflect_coordinate, coordinates, extents))
    indices = [coordinate.apply("round-nearest-even").to(dtypes.s64) for coordinate in coordinates]
    return read(x, batch, indices, outside).move(0, 1)


def _reflect_coordinate(coordinate: Traced, extent: Size) -> Traced:
    phase = modulo(coordinate + 0.5, 2 * extent)
    return phase.minimum(phase.like(2 * extent) - phase) - 0.5
