"""Rules that divide one large op into smaller ones, which together do far less work."""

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
from tensorglass.primitives.windows import Window
from tensorglass.tracing import graph
from tensorglass.tracing.reductions import fold, ordering, start_of
from tensorglass.tracing.surface import each

_MOST_PHASES = 16
_SHORTEST_GROUP = 4


@rule("convolution($x, $kernel)", Label.ROUNDING)
def skip_the_holes(node: Node, module: Module, x: Node, kernel: Node) -> Node | Refusal:
    """A transposed convolution spreads its input out with zeros. Each phase of its result needs only some taps."""
    window, (_, _, axes) = Window(ctx := OpContext(node, module)), convolution_axes(ctx)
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
    holes = [fold("add", each("multiply", part.operands[1], 0), summed) for part in phases]
    missed = (reduce(lambda a, b: each("add", a, b), holes[:at] + holes[at + 1 :]) for at in range(len(holes)))
    whole = [
        each("add", part, graph.broadcast(y, part.shape, axes[1:2])) for part, y in zip(phases, missed, strict=True)
    ]
    return _interleaved(whole, axes[2:], spacings, node)


def _phase(ctx: OpContext, spacings: list[int], phase: tuple[int, ...]) -> Node:
    (x, kernel), window, (image_axes, kernel_axes, axes) = ctx.node.operands, Window(ctx), convolution_axes(ctx)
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
    keys, groups = _as_integers(x, ctx["largest"]), -(-length // size)
    padding = ((0, 0, 0),) * axis + ((0, groups * size - length, 0),)
    keys = graph.reshape(
        graph.apply("pad", keys, start_of("maximum", keys.dtype), padding=padding), (*rows, groups, size)
    )
    best = graph.unpack(graph.apply("topk", fold("maximum", keys, (axis + 1,)), k=count))[1]
    best = graph.apply(
        "sort", best, dimensions=(axis,), to_apply=ordering(dtypes.s32)
    )  # so that the first of equals wins
    within = graph.apply("iota", type=TensorType(dtypes.s32, (*rows, count, size)), iota_dimension=axis + 1)
    places = graph.reshape(
        each("add", each("multiply", graph.reshape(best, (*rows, count, 1)), size), within), (*rows, count * size)
    )
    candidates = _along_rows(graph.reshape(keys, (*rows, groups * size)), places)
    positions = _along_rows(places, graph.unpack(graph.apply("topk", candidates, k=count))[1])
    return graph.pack([_along_rows(x, positions), positions])


def _as_integers(x: Node, is_largest: bool) -> Node:
    """Whose order is the total order of `x`, or the opposite."""
    if x.dtype.kind is Kind.FLOAT:
        bits = graph.apply("bitcast-convert", x, type=TensorType(dtypes.signed(x.dtype.bits), x.shape))
        x = each("xor", bits, each("and", each("shift-right-arithmetic", bits, x.dtype.bits - 1), bits.dtype.range[1]))
    return x if is_largest else each("not", x)


def _along_rows(x: Node, positions: Node) -> Node:
    rank = len(x.shape)
    rows = dict.fromkeys(("operand_batching_dims", "start_indices_batching_dims"), tuple(range(rank - 1)))
    last = dict.fromkeys(("collapsed_slice_dims", "start_index_map"), (rank - 1,))
    return graph.apply(
        "gather",
        x,
        positions,
        slice_sizes=(1,) * rank,
        index_vector_dim=rank,
        type=TensorType(x.dtype, positions.shape),
        module=None,
        **rows,
        **last,
    )


@rule("get-tuple-element($whole=tuple)", Label.EXACT)
def take_from_tuple(node: Node, whole: Node) -> Node:
    return whole.operands[int(node.attributes["index"])]


RULES = (skip_the_holes, choose_among_the_best_groups, take_from_tuple)
