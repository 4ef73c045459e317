"""Resize, which resamples one axis position a time on a regular grid, and the ops for a grid that is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.arguments import is_given, shape_in
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, sampling
from tensorglass.tracing.library.movement import need_shape, repeat_each
from tensorglass.tracing.library.padding import source_indices
from tensorglass.tracing.library.sampling import Filter
from tensorglass.tracing.tracer import Traced, Tracer, select

_CROPPING = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_TRANSFORMATIONS = (*_CENTRED, "asymmetric", "align_corners", "tf_half_pixel_for_nn", _CROPPING)
_ROUNDINGS = {
    "floor": ("floor", 0.0),
    "ceil": ("ceil", 0.0),
    "round_prefer_floor": ("ceil", -0.5),
    "round_prefer_ceil": ("floor", 0.5),
}
"""For each `nearest_mode`, the primitive that rounds, and what to add before it."""


@dataclass(frozen=True)
class _ResizedAxis:
    """How one axis is resized."""

    number: int
    length: Size
    """Its size in the result."""
    scale: tuple[Size, Size]
    """The fraction (new, old), so that a coordinate that should be whole comes out exactly so."""
    crop: tuple[Traced, Traced] | None = None
    """The start and the end of the region to sample, from 0 to 1."""

    def shrinks(self, tracer: Tracer) -> bool:
        new, old = self.scale
        return not tracer.assume.at_most(old, new)


@dataclass(frozen=True)
class _ResizeMethod:
    """The attributes of Resize that say how to interpolate, and the interpolation itself."""

    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str | None = None
    """None in old versions, which round up when shrinking and otherwise down."""
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def __post_init__(self) -> None:
        for name, allowed in [
            ("mode", ("nearest", "linear", "cubic")),
            ("coordinate_transformation_mode", _TRANSFORMATIONS),
            ("nearest_mode", (None, *_ROUNDINGS)),
        ]:
            if getattr(self, name) not in allowed:
                raise Error(f"there is no {name} {getattr(self, name)}")

    def resize_axis(self, x: Traced, axis: _ResizedAxis) -> Traced:
        extent = x.shape[axis.number]
        new, old = axis.scale
        if axis.length == extent and new == old and not axis.crop:
            return x
        if self._only_repeats():
            times = new // old
            if isinstance(times, int) and new == times * old:
                return repeat_each(x, axis.number, times)
        coordinates = self._coordinates(x.tracer, extent, axis)
        resample = self._nearest if self.mode == "nearest" else self._filtered
        return resample(x, axis, coordinates)

    def extrapolated(self, x: Traced, extent: Size, axis: _ResizedAxis) -> Traced:
        """The resized `x`, with `extrapolation_value` wherever a crop leaves an input axis of this extent."""
        coordinates = self._coordinates(x.tracer, extent, axis).to(dtypes.f32)
        coordinates = coordinates.unsqueeze(*range(1, x.rank - axis.number))
        is_outside = (coordinates < 0) | (coordinates > extent - 1)
        filler = x.tracer.number(self.extrapolation_value, dtypes.f32).to(x.dtype)
        return select(is_outside, filler, x)

    def _only_repeats(self) -> bool:
        """Whether resizing by a whole factor just repeats each element."""
        transformation = self.coordinate_transformation_mode
        rounding = self.nearest_mode or "floor"
        is_aligned = transformation in _CENTRED if "round" in rounding else transformation == "asymmetric"
        return self.mode == "nearest" and rounding != "ceil" and is_aligned

    def _coordinates(self, tracer: Tracer, extent: Size, axis: _ResizedAxis) -> Traced:
        """Where each element of the result lies in the input."""
        transformation = self.coordinate_transformation_mode
        new, old = axis.scale
        position = tracer.iota([axis.length], dtype=dtypes.f64)
        is_alone = position.like(axis.length).equals(1)
        steps = position.like(axis.length - 1).maximum(1)
        if axis.crop:
            start, end = (edge.to(dtypes.f64) * (extent - 1) for edge in axis.crop)
            return select(is_alone, (start + end) / 2, start + position * (end - start) / steps)
        if transformation == "align_corners":
            return position * (extent - 1) / steps
        if transformation != "asymmetric":
            position += 0.5
        scaled = position * old / new
        if self.mode == "nearest":  # a scale such as 0.6 is only as exact as an f32, and so is what should be a tie
            scaled = scaled.to(dtypes.f32).to(dtypes.f64)
        if transformation not in _CENTRED:
            return scaled
        centred = scaled - 0.5
        if transformation == "half_pixel_symmetric":
            return centred + (position.like(extent) - position.like(axis.length) * old / new) / 2
        if transformation == "pytorch_half_pixel":
            return select(is_alone, 0, centred)
        return centred

    def _nearest(self, x: Traced, axis: _ResizedAxis, coordinates: Traced) -> Traced:
        rounding = self.nearest_mode
        if rounding is None:
            rounding = "ceil" if axis.shrinks(x.tracer) else "floor"
        direction, shift = _ROUNDINGS[rounding]
        return _gather_clamped(x, axis.number, (coordinates + shift).apply(direction).to(dtypes.s64))

    def _filtered(self, x: Traced, axis: _ResizedAxis, coordinates: Traced) -> Traced:
        number = axis.number
        filter = Filter(self.mode, self.cubic_coeff_a)
        is_widened = self.antialias and axis.shrinks(x.tracer)
        if is_widened:
            new, old = axis.scale
            filter = replace(filter, widening=(old, new))
        sources, weights = filter.taps(coordinates)
        if self.exclude_outside:
            weights = select((sources >= 0) & (sources < x.shape[number]), weights, 0)
        if self.exclude_outside or is_widened:
            weights = weights / weights.sum([1], keep=True)
        weights = weights.to(x.dtype).reshape([*weights.shape, *[1] * (x.rank - 1 - number)])
        return (_gather_clamped(x, number, sources) * weights).sum([number + 1])


def _gather_clamped(x: Traced, axis: int, sources: Traced) -> Traced:
    return indexing.gather(x, [axis], [source_indices(sources, x.shape[axis], "edge")], axis)


def _by_scale(x: Traced, number: int, scale: float) -> _ResizedAxis:
    if not 2**-32 < scale < 2**32:
        raise Error(f"a scale cannot be {scale}")
    new, old = float(scale).as_integer_ratio()
    if old <= 256:  # such a scale is exact, so the length can stay symbolic
        return _ResizedAxis(number, x.shape[number] * new // old, (new, old))
    # The product is rounded to f32 first, so that 10 times 0.7 is 7.
    (length,) = (x.tracer.number(x.shape[number], dtypes.f32) * scale).to(dtypes.s64).sizes()
    return _ResizedAxis(number, length, (new, old))


def _by_sizes(x: Traced, numbers: Sequence[int], lengths: Sequence[Size], policy: str) -> list[_ResizedAxis]:
    """The axes for some wanted lengths. A policy that keeps the aspect ratio gives them all one scale."""
    axes = [
        _ResizedAxis(number, length, (length, x.shape[number])) for number, length in zip(numbers, lengths, strict=True)
    ]
    if not all(axis.length == x.shape[axis.number] or x.tracer.assume.fits(1, axis.scale[1]) for axis in axes):
        raise Error("an empty axis cannot be resized")
    if policy == "stretch":
        return axes
    if policy not in ("not_larger", "not_smaller") or not x.tracer.assume.fits(1, x.size):
        raise Error(f"the aspect ratio cannot be kept by the policy {policy}")
    new, old = axes[0].scale
    for length, extent in (axis.scale for axis in axes[1:]):
        if x.tracer.assume.at_most(length * old, new * extent) == (policy == "not_larger"):
            new, old = length, extent
    rounded_lengths = [(2 * new * x.shape[number] + old) // (2 * old) for number in numbers]
    return [_ResizedAxis(number, length, (new, old)) for number, length in zip(numbers, rounded_lengths, strict=True)]


def _with_crops(axes: Sequence[_ResizedAxis], region: Traced | None, tracer: Tracer) -> list[_ResizedAxis]:
    """The axes, each with its part of a region that lists all the starts and then all the ends."""
    count = len(axes)
    if region is None:
        region = tracer.constant([0] * count + [1] * count, dtypes.f32)
    edges = need_shape(region, [2 * count], "the region")
    cropped = []
    for number, axis in enumerate(axes):
        start, end = indexing.at(edges, 0, number), indexing.at(edges, 0, count + number)
        cropped.append(replace(axis, crop=(start, end)))
    return cropped


def _resized(x: Traced, axes: Sequence[_ResizedAxis], method: _ResizeMethod) -> Traced:
    lengths = {axis.number: axis.length for axis in axes}
    shape = [lengths.get(number, extent) for number, extent in enumerate(x.shape)]
    if 0 in shape:
        return x.tracer.full(shape, 0, x.dtype)
    result = x if method.mode == "nearest" else sampling.as_floats(x)
    for axis in axes:
        result = method.resize_axis(result, axis)
    if result.dtype.is_float and not x.dtype.is_float:
        result = result.apply("round-nearest-even")
    for axis in axes:
        if axis.crop:
            result = method.extrapolated(result, x.shape[axis.number], axis)
    return result.to(x.dtype)


@op("Resize", since=11)
def _resize(
    x: Traced,
    region: Traced | None = None,
    scales: Traced | None = None,
    sizes: Traced | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **choices: Any,
) -> Traced:
    method = _ResizeMethod(**choices)
    numbers = x.axes(axes or None)
    given = [need_shape(each, [len(numbers)], "scales or sizes") for each in (scales, sizes) if is_given(each)]
    if len(given) != 1:
        raise Error("it needs either scales or sizes")
    if is_given(scales):
        resized = [_by_scale(x, number, scale) for number, scale in zip(numbers, scales.numbers(), strict=True)]
    else:
        resized = _by_sizes(x, numbers, shape_in(given[0], x.tracer), keep_aspect_ratio_policy)
    if method.coordinate_transformation_mode == _CROPPING:
        resized = _with_crops(resized, region, x.tracer)
    return _resized(x, resized, method)


@op("Upsample", since=7)
@op("Resize", since=10)
def _upsample(x: Traced, scales: Traced | Sequence[float], *, mode: str) -> Traced:
    factors = scales if isinstance(scales, Traced) else x.tracer.constant(scales, dtypes.f32)
    return _resize(x, None, factors, mode=mode)


@op("GridSample")
def _grid_sample(x: Traced, grid: Traced, *, mode: str, padding_mode: str, align_corners: int) -> Traced:
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    return sampling.grid_sample(x, grid, mode, padding_mode, bool(align_corners), rounds_first=True)


@op("AffineGrid")
@rounding_once
def _affine_grid(matrices: Traced, size: Traced, *, align_corners: int, context: Context) -> Traced:
    """The grid of an affine map, for GridSample. The standard's body divides by zero on an axis of size 1."""
    shape = shape_in(size, context)
    if len(shape) not in (4, 5):
        raise Error("it needs the size of an image with 2 or 3 spatial axes")
    extents = shape[2:]
    rank = len(extents)
    matrices = need_shape(matrices, [shape[0], rank, rank + 1], "theta").unsqueeze(*range(1, rank + 1))
    grid = indexing.at(matrices, -1, rank)
    for axis, extent in enumerate(extents):
        index = context.iota([*extents, 1], axis, grid.dtype)
        if align_corners:
            steps = index.like(extent - 1).maximum(1)
            position = 2 * index / steps
        else:
            position = (2 * index + 1) / extent
        grid += (position - 1) * indexing.at(matrices, -1, rank - 1 - axis)
    return grid
