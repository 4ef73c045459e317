"""Decomposition: rules that divide one large op into smaller ones, which together do far less work."""

import operator
from functools import reduce
from itertools import product
from math import isqrt, prod
from typing import Any

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.matching.rules import Label, rule
from tensorglass.primitives.context import OpContext, other_axes, pick
from tensorglass.primitives.products import convolution_axes
from tensorglass.primitives.windows import WindowGeometry
from tensorglass.tracing import graph
from tensorglass.tracing.combiners import ascending
from tensorglass.tracing.library.indexing import take_along_clamped
from tensorglass.tracing.tracer import Traced, traced

_MOST_PHASES = 16
_SHORTEST_GROUP = 4


@rule("convolution($x, $kernel)", Label.ROUNDING)
def skip_the_holes(node: Node, module: Module, x: Node, kernel: Node) -> Node | Refusal:
    """`convolution(x, kernel, lhs_dilate=s) -> interleave(convolution(x, kernel[p::s]) for p in range(s))`.

    This is the polyphase form of a transposed convolution. Dilation puts holes of zeros into the input, and each
    phase of the result meets real elements with only some of the kernel's taps.
    """
    ctx = OpContext(node, module)
    window = WindowGeometry(ctx)
    image_axes, kernel_axes, result_axes = convolution_axes(ctx)
    spacings = [gap + 1 for _, _, gap in window.padding]
    is_dense = {*window.strides, *window.dilations} == {1}
    is_plain = is_dense and not any(window.reversals) and ctx["batch_group_count"] == 1
    if not (is_plain and 1 < prod(spacings) <= _MOST_PHASES and node.dtype in (dtypes.f32, dtypes.f64)):
        return Refusal("its input has no holes, or too many, or it has strides or narrow floats")
    extents = (*pick(node.shape, result_axes[2:]), *pick(x.shape, image_axes[2:]), *kernel.shape)
    if (
        not all(isinstance(extent, int) and extent for extent in extents)
        or any(map(int.__lt__, window.shape, spacings))
        or {x.dtype, kernel.dtype} != {node.dtype}
    ):
        return Refusal("its sizes are symbolic, or some phase has no tap")

    phases = [_phase(ctx, spacings, offsets) for offsets in product(*map(range, spacings))]
    # A hole times an infinite weight is still NaN, so each phase adds zero times the taps that it skips.
    summed = tuple(other_axes(len(node.shape), kernel_axes[:1]))
    zeroed_taps = [(traced(phase.operands[1]) * 0).sum(summed) for phase in phases]
    corrected = []
    for number, phase in enumerate(phases):
        skipped = reduce(operator.add, zeroed_taps[:number] + zeroed_taps[number + 1 :])
        corrected.append((traced(phase) + skipped.broadcast(phase.shape, result_axes[1:2])).node)
    return _interleaved(corrected, result_axes[2:], spacings, node)


def _phase(ctx: OpContext, spacings: list[int], offsets: tuple[int, ...]) -> Node:
    """The undilated convolution that gives `result[offset::spacing]` along each spatial axis."""
    x, kernel = ctx.node.operands
    window = WindowGeometry(ctx)
    image_axes, kernel_axes, result_axes = convolution_axes(ctx)
    taps: list[Any] = [(0, extent, 1) for extent in kernel.shape]
    lengths, padding = [], []
    for at, (spacing, offset, (low, _, _)) in enumerate(zip(spacings, offsets, window.padding, strict=True)):
        before = (low - offset) // spacing
        first_tap = (low - offset) % spacing
        taps[kernel_axes[2 + at]] = first_tap, window.shape[at], spacing
        tap_count = len(range(first_tap, window.shape[at], spacing))
        result_count = -(-ctx.result.shape[result_axes[2 + at]] // spacing)
        after = result_count + tap_count - 1 - x.shape[image_axes[2 + at]] - before
        lengths.append(tap_count)
        padding.append((before, after))
    attributes = {**ctx.node.attributes, "window": {"size": tuple(lengths), "pad": tuple(padding)}}
    return graph.apply("convolution", x, graph.apply("slice", kernel, slice=tuple(taps)), **attributes)


def _interleaved(parts: list[Node], axes: tuple[int, ...], spacings: list[int], like: Node) -> Node:
    """The phases woven together along the spatial `axes`, as in depth-to-space, and cut to the shape of `like`."""
    shape = parts[0].shape
    stacked = graph.apply("concatenate", *(graph.reshape(part, (1, *shape)) for part in parts), dimensions=(0,))
    by_phase = graph.reshape(stacked, (*spacings, *shape))
    # Each axis of phases moves to just inside its spatial axis, and then merges with it.
    order = []
    merged_shape = list(shape)
    for axis in range(len(shape)):
        order.append(len(axes) + axis)
        if axis in axes:
            order.append(axes.index(axis))
            merged_shape[axis] *= spacings[axes.index(axis)]
    merged = graph.reshape(graph.transpose(by_phase, order), merged_shape)
    return graph.apply("slice", merged, slice=tuple((0, extent, 1) for extent in like.shape))


@rule("topk($x)", Label.EXACT)
def choose_among_the_best_groups(node: Node, x: Node) -> Node | Refusal:
    """`topk(x) -> topk(groups[topk(max(groups))])`: the k best elements lie in the k groups with the best maxima."""
    ctx = OpContext(node)
    *rows, length = x.shape
    count = ctx["k"]
    axis = len(rows)
    # Groups of this size make the two smaller searches equally long.
    size = isqrt(length // count) if isinstance(length, int) and count and length < 2**30 else 0
    if size < _SHORTEST_GROUP or size * size * count < 256 or x.dtype.bits not in (16, 32, 64):
        return Refusal("its rows are short beside k, or symbolic, or of a narrow dtype")
    groups = -(-length // size)
    keys = _as_integers(traced(x), ctx["largest"])
    widths = [(0, 0)] * axis + [(0, groups * size - length)]
    keys = keys.pad(widths, keys.initial_value("maximum")).reshape([*rows, groups, size])

    _, best_groups = keys.reduce("maximum", [axis + 1]).primitive("topk", k=count).unpack()
    # In their original order, so that the first of equals wins.
    best_groups = best_groups.primitive("sort", dimensions=(axis,), to_apply=ascending(dtypes.s32))
    within_group = keys.tracer.iota([*rows, count, size], axis + 1, dtypes.s32)
    places = (best_groups.unsqueeze(-1) * size + within_group).reshape([*rows, count * size])

    candidates = take_along_clamped(keys.reshape([*rows, groups * size]), places, axis)
    _, winners = candidates.primitive("topk", k=count).unpack()
    positions = take_along_clamped(places, winners, axis)
    return graph.pack([take_along_clamped(traced(x), positions, axis).node, positions.node])


def _as_integers(x: Traced, is_largest: bool) -> Traced:
    """Integers whose order is the total order of `x`, or its opposite."""
    if x.dtype.kind is Kind.FLOAT:
        bits = x.primitive("bitcast-convert", type=TensorType(dtypes.signed(x.dtype.bits), x.shape))
        sign_mask = bits >> (x.dtype.bits - 1)
        x = bits ^ (sign_mask & bits.dtype.range[1])
    return x if is_largest else ~x


@rule("get-tuple-element($whole=tuple)", Label.EXACT)
def take_from_tuple(node: Node, whole: Node) -> Node:
    """`get-tuple-element(tuple(a, b), index=0) -> a`."""
    return whole.operands[int(node.attributes["index"])]


RULES = (skip_the_holes, choose_among_the_best_groups, take_from_tuple)
