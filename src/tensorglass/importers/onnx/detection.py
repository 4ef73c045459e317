"""The ops of object detection, which work on boxes."""

import math
from collections.abc import Sequence

from tensorglass.importers.onnx.movement import scalar
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, ordering, sampling
from tensorglass.tracing.library.control_flow import loop
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.library.windows import spatial_shape
from tensorglass.tracing.tracer import Traced, select, stack

_MOST_SAMPLES = 1 << 16
"""Along one side of a bin."""


def _corners(boxes: Traced, is_centred: bool) -> tuple[Traced, Traced]:
    """The least and the greatest."""
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
    return (first - second / 2, first + second / 2) if is_centred else (first.minimum(second), first.maximum(second))


def _overlap(low: Traced, high: Traced, other_low: Traced, other_high: Traced) -> Traced:
    """Intersection over union."""

    def area(sides: Traced) -> Traced:
        return indexing.at(sides, -1, 0) * indexing.at(sides, -1, 1)

    common = area((high.minimum(other_high) - low.maximum(other_low)).maximum(0))
    return select(common > 0, common / (area(high - low) + area(other_high - other_low) - common), 0)


def _survivors(low: Traced, high: Traced, candidates: Traced, most: Traced, threshold: Traced) -> Traced:
    """Of boxes in the order of their scores. Each round keeps the best that is left of every class."""
    tracer, places = low.tracer, low.tracer.iota(candidates.shape, 2)

    def keep_best(count: Traced, left: Traced, kept: Traced, *corners: Traced) -> list[Traced]:
        best = select(left, places, places.shape[2]).reduce("minimum", [2], keep=True)
        at = [tracer.iota(best.shape, 0), tracer.iota(best.shape, 1), best]
        overlap = _overlap(*corners, *(indexing.gather(corner, range(3), at) for corner in corners))
        is_best = places.equals(best)
        return [count + 1, left & ~is_best & ~(overlap > threshold), kept | is_best, *corners]

    start = [tracer.number(0), candidates, tracer.full(candidates.shape, False, dtypes.pred), low, high]
    kept: Traced = loop(tracer, start, lambda count, left, *_: (count < most) & left.reduce("or"), keep_best)[2]
    return kept


@op("NonMaxSuppression")
def _non_max_suppression(
    boxes: Traced,
    scores: Traced,
    most: Traced | None = None,
    most_overlap: Traced | None = None,
    least_score: Traced | None = None,
    *,
    center_point_box: int,
) -> Traced:
    tracer = boxes.tracer
    if scores.rank != 3:
        raise Error("the scores need axes for the batch, the class and the box")
    boxes = need_shape(boxes, [scores.shape[0], scores.shape[2], 4], "the boxes")
    if most is None or tracer.assume.equal(scores.size, 0):
        return tracer.full([0, 3], 0, dtypes.s64)
    threshold = boxes.like(0) if most_overlap is None else scalar(most_overlap, "iou_threshold")
    threshold = tracer.require(threshold, (threshold >= 0) & (threshold <= 1), "iou_threshold is not from 0 to 1")
    scores, order = ordering.sort(scores, 2, descending=True)
    candidates = scores.equals(scores) if least_score is None else scores > scalar(least_score, "score_threshold")
    at = [tracer.iota(order.shape), order]
    low, high = (indexing.gather(corner, [0, 1], at) for corner in _corners(boxes, bool(center_point_box)))
    kept = _survivors(low, high, candidates, scalar(most, "the number of boxes"), threshold)
    batch, kind, rank = ordering.unravel(ordering.true_positions(kept.reshape([kept.size])), kept.shape)
    return stack([batch, kind, indexing.gather(order, range(3), [batch, kind, rank])], 1)


def _columns(x: Traced, regions: Traced, count: int, pooled: Sequence[int]) -> list[Traced]:
    """Each with axes for the region, the bin's row and column, and the sample's row and column."""
    if len(pooled) != len(spatial_shape(x, 2)) or min(pooled) < 1:
        raise Error("the result needs a positive height and width")
    regions = need_shape(regions, [*regions.shape[:1], count], "the regions")
    return [indexing.at(regions, 1, number).unsqueeze(1, 2, 3, 4) for number in range(count)]


def _counting(like: Traced, axis: int, count: Size) -> Traced:
    return like.tracer.iota([count, *[1] * (4 - axis)], dtype=like.dtype)


def _samples(counts: Traced, axis: int) -> Traced:
    """Their numbers, for the bin that has the most. That depends on data unless `counts` is known."""
    bounded = counts.tracer.require(counts, counts <= _MOST_SAMPLES, "a region is too large, or not a number")
    return _counting(counts, 3 + axis, bounded.to(dtypes.s64).reduce("maximum").maximum(0).sizes()[0])


@op("RoiAlign")
@rounding_once
def _roi_align(
    x: Traced,
    regions: Traced,
    batch: Traced,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Traced:
    shift = {"half_pixel": 0.5, "output_half_pixel": 0}.get(coordinate_transformation_mode)
    if shift is None or mode not in ("avg", "max") or sampling_ratio < 0:
        raise Error("its mode, its coordinate_transformation_mode or its sampling_ratio is not valid")
    pooled = output_height, output_width
    left, top, right, bottom = (edge * spatial_scale - shift for edge in _columns(x, regions, 4, pooled))
    batch = indexing.checked_indices(need_shape(batch, left.shape[:1], "the batch indices"), x.shape[0], from_end=False)
    coordinates, is_sample, is_inside = [], x.tracer.constant(True), x.tracer.constant(True)
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        side = (end - start if shift else (end - start).maximum(1)) / pooled[axis]
        count = side.like(sampling_ratio) if sampling_ratio else side.apply("ceil")
        sample = _samples(count, axis)
        at = start + _counting(side, 1 + axis, pooled[axis]) * side + (sample + 0.5) * side / count
        is_sample, is_inside = is_sample & (sample < count), is_inside & (at >= -1) & (at <= x.shape[2 + axis])
        coordinates.append(at.maximum(0).minimum(x.shape[2 + axis] - 1))
    terms = sampling.weighted_neighbours(x, batch.reshape(left.shape), coordinates, sampling.Filter("linear"), "edge")
    if mode == "max":  # of the terms of each interpolation, as the standard's data has it
        return _greatest(select(is_inside, terms.reduce("maximum", [-2, -1]), 0), is_sample)
    totals = select(is_sample & is_inside, terms.sum([-2, -1]), 0).sum([-2, -1])
    return (totals / is_sample.to(x.dtype).sum([-2, -1]).maximum(1)).move(0, 1)


def _greatest(values: Traced, is_sample: Traced) -> Traced:
    """A bin without samples gives 0."""
    greatest = select(is_sample, values, -math.inf).reduce("maximum", [-2, -1])
    return select(is_sample.reduce("or", [-2, -1]), greatest, 0).move(0, 1)


@op("MaxRoiPool")
@rounding_once
def _max_roi_pool(x: Traced, regions: Traced, *, pooled_shape: Sequence[int], spatial_scale: float) -> Traced:
    batch, *edges = _columns(x, regions, 5, pooled_shape)
    left, top, right, bottom = ((edge * spatial_scale).apply("round-nearest-afz") for edge in edges)
    indices, is_sample = [], x.tracer.constant(True)
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        side = (end - start + 1).maximum(1) / pooled_shape[axis]
        number = _counting(side, 1 + axis, pooled_shape[axis])
        first = (start + (number * side).apply("floor")).maximum(0)
        count = (start + ((number + 1) * side).apply("ceil")).minimum(x.shape[2 + axis]) - first
        sample = _samples(count, axis)
        is_sample &= sample < count
        indices.append((first + sample).to(dtypes.s64))
    batch = indexing.checked_indices(batch.to(dtypes.s64), x.shape[0], from_end=False)
    return _greatest(sampling.read(x, batch, indices, "edge"), is_sample)
