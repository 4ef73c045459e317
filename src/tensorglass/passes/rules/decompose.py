"""Rules that divide one large op into smaller ones, which together do far less work."""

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
from tensorglass.primitives.context import OpContext, other_axes, pick, place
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
    """A transposed convolution spreads its input out with zeros. Each phase of its result needs only some taps."""
    window, (_, _, axes) = WindowGeometry(ctx := OpContext(node, module)), convolution_axes(ctx)
    spacings, extents = [gap + 1 for _, _, gap in window.padding], pick(node.shape, axes[2:])
    is_plain = (
        {*window.strides, *window.dilations} == {1} and not any(window.reversals) and ctx["batch_group_count"] == 1
    )
    if not (is_plain and 1 < prod(spacings) <= _MOST_PHASES and node.dtype in (dtypes.f32, dtypes.f64)):
        return Refusal("its input has no holes, or too many, or it has strides or narrow floats")
    numbers = (*extents, *pick(x.shape, convolution_axes(ctx)[0][2:]), *kernel.shape)
    if (
        not all(isinstance(n, int) and n for n in numbers)
        or any(map(int.__lt__, window.shape, spacings))
        or {x.dtype, kernel.dtype} != {node.dtype}
    ):
        return Refusal("its sizes are symbolic, or some phase has no tap")
    phases = [_phase(ctx, spacings, phase) for phase in product(*map(range, spacings))]
    # A hole times an infinite weight is still NaN.
    summed = tuple(other_axes(len(node.shape), convolution_axes(ctx)[1][:1]))
    holes = [(traced(part.operands[1]) * 0).sum(summed) for part in phases]
    whole = []
    for number, part in enumerate(phases):
        missed = reduce(operator.add, holes[:number] + holes[number + 1 :])
        whole.append((traced(part) + missed.broadcast(part.shape, axes[1:2])).node)
    return _interleaved(whole, axes[2:], spacings, node)


def _phase(ctx: OpContext, spacings: list[int], phase: tuple[int, ...]) -> Node:
    (x, kernel), window, (image_axes, kernel_axes, axes) = ctx.node.operands, WindowGeometry(ctx), convolution_axes(ctx)
    taps: list[Any] = [(0, extent, 1) for extent in kernel.shape]
    lengths, padding = [], []
    for at, (spacing, offset, (low, _, _)) in enumerate(zip(spacings, phase, window.padding, strict=True)):
        first, count = (low - offset) % spacing, -(-ctx.result.shape[axes[2 + at]] // spacing)
        taps[kernel_axes[2 + at]] = first, window.shape[at], spacing
        lengths.append(len(range(first, window.shape[at], spacing)))
        before = (low - offset) // spacing
        padding.append((before, count + lengths[-1] - 1 - x.shape[image_axes[2 + at]] - before))
    attributes = {**ctx.node.attributes, "window": {"size": tuple(lengths), "pad": tuple(padding)}}
    return graph.apply("convolution", x, graph.apply("slice", kernel, slice=tuple(taps)), **attributes)


def _interleaved(parts: list[Node], axes: tuple[int, ...], spacings: list[int], like: Node) -> Node:
    shape, rank = parts[0].shape, len(like.shape)
    stacked = graph.apply("concatenate", *(graph.reshape(part, (1, *shape)) for part in parts), dimensions=(0,))
    order = [x for axis in range(rank) for x in [len(axes) + axis, *([axes.index(axis)] if axis in axes else [])]]
    factors = place((axes, spacings), (other_axes(rank, axes), [1] * (rank - len(axes))))
    merged = graph.reshape(
        graph.transpose(graph.reshape(stacked, (*spacings, *shape)), order),
        [a * b for a, b in zip(shape, factors, strict=True)],
    )
    return graph.apply("slice", merged, slice=tuple((0, extent, 1) for extent in like.shape))


@rule("topk($x)", Label.EXACT)
def choose_among_the_best_groups(node: Node, x: Node) -> Node | Refusal:
    """The k best elements lie in the k groups that have the best maxima."""
    ctx, (*rows, length) = OpContext(node), x.shape
    count, axis = ctx["k"], len(rows)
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
    return whole.operands[int(node.attributes["index"])]


RULES = (skip_the_holes, choose_among_the_best_groups, take_from_tuple)
