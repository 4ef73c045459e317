"""The ops of object detection: non-maximum suppression, and pooling over regions of interest (RoIs)."""

import math
from collections.abc import Sequence

from tensorglass.importers.onnx.arguments import scalar
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, ordering, sampling
from tensorglass.tracing.library.control_flow import loop
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.library.windows import spatial_shape
from tensorglass.tracing.tracer import Traced, select, stack

_MAX_SAMPLES = 1 << 16
"""The limit on the samples along one side of a bin."""


def _corners(boxes: Traced, is_centred: bool) -> tuple[Traced, Traced]:
    """The lower and the upper corner of each box, which is given by two corners or by its centre and size."""
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
    if is_centred:
        return first - second / 2, first + second / 2
    return first.minimum(second), first.maximum(second)


def _intersection_over_union(low: Traced, high: Traced, other_low: Traced, other_high: Traced) -> Traced:
    def area(sides: Traced) -> Traced:
        return indexing.at(sides, -1, 0) * indexing.at(sides, -1, 1)

    common_sides = high.minimum(other_high) - low.maximum(other_low)
    intersection = area(common_sides.maximum(0))
    union = area(high - low) + area(other_high - other_low) - intersection
    return select(intersection > 0, intersection / union, 0)


def _suppress(low: Traced, high: Traced, candidates: Traced, max_boxes: Traced, threshold: Traced) -> Traced:
    """Which boxes greedy suppression keeps, as a mask [batch, class, box] of boxes sorted by falling score.

    Each iteration keeps the best remaining box of every class, and drops those that overlap it too much.
    """
    tracer = low.tracer
    ranks = tracer.iota(candidates.shape, 2)

    def goes_on(count: Traced, remaining: Traced, *_: Traced) -> Traced:
        return (count < max_boxes) & remaining.reduce("or")

    def keep_best(count: Traced, remaining: Traced, kept: Traced, *corners: Traced) -> list[Traced]:
        best = select(remaining, ranks, ranks.shape[2]).reduce("minimum", [2], keep=True)
        best_index = [tracer.iota(best.shape, 0), tracer.iota(best.shape, 1), best]
        best_corners = [indexing.gather(corner, range(3), best_index) for corner in corners]
        overlap = _intersection_over_union(*corners, *best_corners)
        is_best = ranks.equals(best)
        remaining = remaining & ~is_best & ~(overlap > threshold)
        return [count + 1, remaining, kept | is_best, *corners]

    start = [tracer.number(0), candidates, tracer.full(candidates.shape, False, dtypes.pred), low, high]
    kept: Traced = loop(tracer, start, goes_on, keep_best)[2]
    return kept


@op("NonMaxSuppression")
def _non_max_suppression(
    boxes: Traced,
    scores: Traced,
    max_boxes: Traced | None = None,
    iou_threshold: Traced | None = None,
    score_threshold: Traced | None = None,
    *,
    center_point_box: int,
) -> Traced:
    tracer = boxes.tracer
    if scores.rank != 3:
        raise Error("the scores need axes for the batch, the class and the box")
    boxes = need_shape(boxes, [scores.shape[0], scores.shape[2], 4], "the boxes")
    if max_boxes is None or tracer.assume.equal(scores.size, 0):
        return tracer.full([0, 3], 0, dtypes.s64)
    threshold = boxes.like(0) if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    threshold = tracer.require(threshold, (threshold >= 0) & (threshold <= 1), "iou_threshold is not from 0 to 1")
    scores, order = ordering.sort(scores, 2, descending=True)
    if score_threshold is None:
        candidates = scores.equals(scores)  # all but NaN
    else:
        candidates = scores > scalar(score_threshold, "score_threshold")
    by_score = [tracer.iota(order.shape), order]
    low, high = (indexing.gather(corner, [0, 1], by_score) for corner in _corners(boxes, bool(center_point_box)))
    kept = _suppress(low, high, candidates, scalar(max_boxes, "the number of boxes"), threshold)

    positions = ordering.true_positions(kept.reshape([kept.size]))
    batch, label, rank = ordering.unravel(positions, kept.shape)
    box = indexing.gather(order, range(3), [batch, label, rank])
    return stack([batch, label, box], 1)


# Pooling over regions. Tensors broadcast over five axes: [region, bin row, bin column, sample row, sample column].


def _region_columns(x: Traced, regions: Traced, count: int, pooled: Sequence[int]) -> list[Traced]:
    """The columns of the matrix of regions, each on the five axes."""
    if len(pooled) != len(spatial_shape(x, 2)) or min(pooled) < 1:
        raise Error("the result needs a positive height and width")
    regions = need_shape(regions, [*regions.shape[:1], count], "the regions")
    return [indexing.at(regions, 1, number).unsqueeze(1, 2, 3, 4) for number in range(count)]


def _iota_on_axis(like: Traced, axis: int, count: Size) -> Traced:
    return like.tracer.iota([count, *[1] * (4 - axis)], dtype=like.dtype)


def _sample_numbers(counts: Traced, axis: int) -> Traced:
    """0, 1, 2 ... for as many samples as any bin has. That is a graph break unless `counts` is known."""
    bounded = counts.tracer.require(counts, counts <= _MAX_SAMPLES, "a region is too large, or not a number")
    (most,) = bounded.to(dtypes.s64).reduce("maximum").maximum(0).sizes()
    return _iota_on_axis(counts, 3 + axis, most)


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
    left, top, right, bottom = (edge * spatial_scale - shift for edge in _region_columns(x, regions, 4, pooled))
    batch = indexing.checked_indices(need_shape(batch, left.shape[:1], "the batch indices"), x.shape[0], from_end=False)

    # Every bin gets as many samples as the largest has, and `is_sample` masks the surplus.
    coordinates = []
    is_sample = x.tracer.constant(True)
    is_inside = x.tracer.constant(True)
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        length = end - start
        if not shift:
            length = length.maximum(1)
        side = length / pooled[axis]
        count = side.like(sampling_ratio) if sampling_ratio else side.apply("ceil")
        sample = _sample_numbers(count, axis)
        bin_start = start + _iota_on_axis(side, 1 + axis, pooled[axis]) * side
        coordinate = bin_start + (sample + 0.5) * side / count
        extent = x.shape[2 + axis]
        is_sample &= sample < count
        is_inside = is_inside & (coordinate >= -1) & (coordinate <= extent)
        coordinates.append(coordinate.maximum(0).minimum(extent - 1))

    terms = sampling.weighted_neighbours(x, batch.reshape(left.shape), coordinates, sampling.Filter("linear"), "edge")
    if mode == "max":  # the standard's test data takes the greatest term of each interpolation, not their sum
        return _max_over_samples(select(is_inside, terms.reduce("maximum", [-2, -1]), 0), is_sample)
    totals = select(is_sample & is_inside, terms.sum([-2, -1]), 0).sum([-2, -1])
    counts = is_sample.to(x.dtype).sum([-2, -1])
    return (totals / counts.maximum(1)).move(0, 1)


def _max_over_samples(values: Traced, is_sample: Traced) -> Traced:
    """The greatest sample of each bin, or 0 if it has none."""
    greatest = select(is_sample, values, -math.inf).reduce("maximum", [-2, -1])
    return select(is_sample.reduce("or", [-2, -1]), greatest, 0).move(0, 1)


@op("MaxRoiPool")
@rounding_once
def _max_roi_pool(x: Traced, regions: Traced, *, pooled_shape: Sequence[int], spatial_scale: float) -> Traced:
    batch, *edges = _region_columns(x, regions, 5, pooled_shape)
    left, top, right, bottom = ((edge * spatial_scale).apply("round-nearest-afz") for edge in edges)
    indices = []
    is_sample = x.tracer.constant(True)
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        side = (end - start + 1).maximum(1) / pooled_shape[axis]
        number = _iota_on_axis(side, 1 + axis, pooled_shape[axis])
        first = (start + (number * side).apply("floor")).maximum(0)
        stop = (start + ((number + 1) * side).apply("ceil")).minimum(x.shape[2 + axis])
        count = stop - first
        sample = _sample_numbers(count, axis)
        is_sample &= sample < count
        indices.append((first + sample).to(dtypes.s64))
    batch = indexing.checked_indices(batch.to(dtypes.s64), x.shape[0], from_end=False)
    return _max_over_samples(sampling.read(x, batch, indices, "edge"), is_sample)
