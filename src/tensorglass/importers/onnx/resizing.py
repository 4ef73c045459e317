"""Resampling, on a regular grid one axis at a time, or on a grid that is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.registry import is_given, op, rounding_once
from tensorglass.importers.onnx.shapes import shape_in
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


@dataclass(frozen=True)
class _Axis:
    number: int
    length: Size
    """In the result."""
    scale: tuple[Size, Size]
    """As a fraction, so that a coordinate that should be whole is."""
    crop: tuple[Traced, Traced] | None = None


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str | None = None
    """Before it could be chosen, it was up when shrinking and otherwise down."""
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

    def along(self, x: Traced, axis: _Axis) -> Traced:
        extent, (new, old) = x.shape[axis.number], axis.scale
        if axis.length == extent and new == old and not axis.crop:
            return x
        if self._only_repeats() and isinstance(times := new // old, int) and new == times * old:
            return repeat_each(x, axis.number, times)
        coordinates = self._coordinates(x.tracer, extent, axis)
        resample = self._nearest if self.mode == "nearest" else self._filtered
        return resample(x, axis, coordinates)

    def extrapolated(self, x: Traced, extent: Size, axis: _Axis) -> Traced:
        """With the value for where a crop leaves the input."""
        at = self._coordinates(x.tracer, extent, axis).to(dtypes.f32).unsqueeze(*range(1, x.rank - axis.number))
        return select(
            (at < 0) | (at > extent - 1), x.tracer.number(self.extrapolation_value, dtypes.f32).to(x.dtype), x
        )

    def _only_repeats(self) -> bool:
        """When the scale is whole."""
        transformation, rounding = self.coordinate_transformation_mode, self.nearest_mode or "floor"
        is_aligned = transformation in _CENTRED if "round" in rounding else transformation == "asymmetric"
        return self.mode == "nearest" and rounding != "ceil" and is_aligned

    def _coordinates(self, tracer: Tracer, extent: Size, axis: _Axis) -> Traced:
        """Where each element of the result lies in the input."""
        transformation, (new, old) = self.coordinate_transformation_mode, axis.scale
        at = tracer.iota([axis.length], dtype=dtypes.f64)
        is_alone, steps = at.like(axis.length).equals(1), at.like(axis.length - 1).maximum(1)
        if axis.crop:
            start, end = (edge.to(dtypes.f64) * (extent - 1) for edge in axis.crop)
            return select(is_alone, (start + end) / 2, start + at * (end - start) / steps)
        if transformation == "align_corners":
            return at * (extent - 1) / steps
        scaled = (at if transformation == "asymmetric" else at + 0.5) * old / new
        if self.mode == "nearest":  # a scale such as 0.6 is only as exact as an f32, and so is what should be a tie
            scaled = scaled.to(dtypes.f32).to(dtypes.f64)
        if transformation not in _CENTRED:
            return scaled
        centred = scaled - 0.5
        if transformation == "half_pixel_symmetric":
            return centred + (at.like(extent) - at.like(axis.length) * old / new) / 2
        return select(is_alone, 0, centred) if transformation == "pytorch_half_pixel" else centred

    def _nearest(self, x: Traced, axis: _Axis, coordinates: Traced) -> Traced:
        rounding = self.nearest_mode or ("floor" if x.tracer.assume.at_most(*axis.scale[::-1]) else "ceil")
        direction, shift = _ROUNDINGS[rounding]
        return _taken(x, axis.number, (coordinates + shift).apply(direction).to(dtypes.s64))

    def _filtered(self, x: Traced, axis: _Axis, coordinates: Traced) -> Traced:
        filter, number = Filter(self.mode, self.cubic_coeff_a), axis.number
        is_widened = self.antialias and not x.tracer.assume.at_most(*axis.scale[::-1])
        sources, weights = (replace(filter, widening=axis.scale[::-1]) if is_widened else filter).taps(coordinates)
        if self.exclude_outside:
            weights = select((sources >= 0) & (sources < x.shape[number]), weights, 0)
        if self.exclude_outside or is_widened:
            weights = weights / weights.sum([1], keep=True)
        weights = weights.to(x.dtype).reshape([*weights.shape, *[1] * (x.rank - 1 - number)])
        return (_taken(x, number, sources) * weights).sum([number + 1])


def _taken(x: Traced, axis: int, sources: Traced) -> Traced:
    return indexing.gather(x, [axis], [source_indices(sources, x.shape[axis], "edge")], axis)


def _by_scale(x: Traced, number: int, scale: float) -> _Axis:
    if not 2**-32 < scale < 2**32:
        raise Error(f"a scale cannot be {scale}")
    new, old = float(scale).as_integer_ratio()
    if old <= 256:
        return _Axis(number, x.shape[number] * new // old, (new, old))
    # The product is rounded to f32 first, so that 10 times 0.7 is 7.
    (length,) = (x.tracer.number(x.shape[number], dtypes.f32) * scale).to(dtypes.s64).sizes()
    return _Axis(number, length, (new, old))


def _by_sizes(x: Traced, numbers: Sequence[int], lengths: Sequence[Size], policy: str) -> list[_Axis]:
    axes = [_Axis(number, length, (length, x.shape[number])) for number, length in zip(numbers, lengths, strict=True)]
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
    return [_Axis(number, (2 * new * x.shape[number] + old) // (2 * old), (new, old)) for number in numbers]


def _resized(x: Traced, axes: Sequence[_Axis], method: _Method) -> Traced:
    lengths = {axis.number: axis.length for axis in axes}
    if 0 in (shape := [lengths.get(number, extent) for number, extent in enumerate(x.shape)]):
        return x.tracer.full(shape, 0, x.dtype)
    result = x if method.mode == "nearest" else sampling.as_floats(x)
    for axis in axes:
        result = method.along(result, axis)
    result = result.apply("round-nearest-even") if result.dtype.is_float and not x.dtype.is_float else result
    for axis in (axis for axis in axes if axis.crop):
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
    method, numbers = _Method(**choices), x.axes(axes or None)
    given = [need_shape(each, [len(numbers)], "scales or sizes") for each in (scales, sizes) if is_given(each)]
    if len(given) != 1:
        raise Error("it needs either scales or sizes")
    if is_given(scales):
        resized = [_by_scale(x, number, scale) for number, scale in zip(numbers, scales.numbers(), strict=True)]
    else:
        resized = _by_sizes(x, numbers, shape_in(given[0], x.tracer), keep_aspect_ratio_policy)
    if method.coordinate_transformation_mode == _CROPPING:
        whole = x.tracer.constant([0] * len(numbers) + [1] * len(numbers), dtypes.f32)
        edges = need_shape(whole if region is None else region, [2 * len(numbers)], "the region")
        crops = [(indexing.at(edges, 0, at), indexing.at(edges, 0, at + len(numbers))) for at in range(len(numbers))]
        resized = [replace(axis, crop=crop) for axis, crop in zip(resized, crops, strict=True)]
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
    """The standard's body divides by zero on an axis of size 1."""
    shape = shape_in(size, context)
    if len(shape) not in (4, 5):
        raise Error("it needs the size of an image with 2 or 3 spatial axes")
    extents, rank = shape[2:], len(shape) - 2
    matrices = need_shape(matrices, [shape[0], rank, rank + 1], "theta").unsqueeze(*range(1, rank + 1))
    grid = indexing.at(matrices, -1, rank)
    for axis, extent in enumerate(extents):
        at = context.iota([*extents, 1], axis, grid.dtype)
        position = 2 * at / at.like(extent - 1).maximum(1) if align_corners else (2 * at + 1) / extent
        grid += (position - 1) * indexing.at(matrices, -1, rank - 1 - axis)
    return grid
