"""Rules that say the same with ops that make better kernels. XLA would not want what they give."""

from dataclasses import replace
from functools import reduce

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.rules.constant_folding import has_data, uniform_value
from tensorglass.primitives import OPS, running
from tensorglass.primitives.context import OpContext, other_axes, place
from tensorglass.primitives.movement import padded_shape
from tensorglass.primitives.products import convolution_axes
from tensorglass.primitives.reduction import operator_of
from tensorglass.primitives.windows import WindowGeometry
from tensorglass.tracing import graph
from tensorglass.tracing.tracer import traced

_LONGEST_WINDOW = 8
_MOST_PIECES = 3


@rule("convolution($x, $kernel)", Label.EXACT)
def pad_before_convolving(node: Node, module: Module, x: Node, kernel: Node) -> Node | Refusal:
    """One padded copy costs far less than a test of the bounds beside every multiplication."""
    ctx = OpContext(node, module)
    spatial = WindowGeometry(ctx).padding
    if all(amounts == (0, 0, 0) for amounts in spatial):
        return Refusal("it has no padding")
    padding = place((convolution_axes(ctx)[0], ((0, 0, 0), (0, 0, 0), *spatial)))
    if not all(sizes.at_most(0, extent) for extent in padded_shape(x.shape, padding)):
        return Refusal("its padding may cut off more than there is")
    padded = graph.apply("pad", x, graph.constant(0, x.dtype), padding=padding)
    window = {name: value for name, value in ctx["window"].items() if name not in ("pad", "lhs_dilate")}
    return replace(node, operands=(padded, kernel), attributes={**node.attributes, "window": window})


@rule("reduce-window($x, $initial)", Label.ROUNDING)
def keep_a_running_total(node: Node, module: Module, x: Node, initial: Node) -> Node | Refusal:
    window, operator = WindowGeometry(ctx := OpContext(node, module)), operator_of(ctx["to_apply"])
    long = [axis for axis, size in enumerate(window.shape) if size != 1]
    if len(long) != 1 or sizes.at_most(window.shape[axis := long[0]], _LONGEST_WINDOW) or node.shape != x.shape:
        return Refusal("its window is short, or not along one whole axis")
    others, before = other_axes(len(x.shape), long), (x.shape[axis] - 1, 0, 0)
    is_plain = {*window.strides, *window.dilations} == {1} and all(window.padding[at] == (0, 0, 0) for at in others)
    if not is_plain or window.padding[axis] not in (before, (0, before[0], 0)):
        return Refusal("its window does not reach from one end of the axis to each element")
    value, identity = uniform_value(initial), operator and OPS[operator].identity
    if (
        operator not in running.OPERATORS
        or x.dtype.kind not in dtypes.Kind.ORDERED
        or not identity
        or value is None
        or value != identity(x.dtype)
    ):
        return Refusal("it is not a sum, a product or an extreme that starts from the identity")

    def turned(y: Node) -> Node:
        return y if window.padding[axis] == before else graph.apply("reverse", y, dimensions=(axis,))

    return turned(graph.apply("cumulate", turned(x), initial, dimension=axis, operator=operator))


@rule("scatter($x, $indices, $updates)", Label.EXACT)
def update_one_slice(node: Node, module: Module, x: Node, indices: Node, updates: Node) -> Node | Refusal:
    """It is how JAX writes `x.at[a:b].set(y)`. Unlike a scatter, it is known to have no two writes to one place."""
    ctx = OpContext(node, module)
    combiner, axes, spanned = ctx["to_apply"], ctx["scatter_dims_to_operand_dims"], ctx["update_window_dims"]
    known = indices.attributes["value"] if has_data(indices) else uniform_value(indices)
    if known is None or len(spanned) != len(updates.shape) or ctx["input_batching_dims"]:
        return Refusal("it has several windows, or where its window lies is not known")
    if combiner.result is not combiner.parameters[1] and not operator_of(combiner):
        return Refusal("it neither replaces nor combines with one op")
    extents = iter(updates.shape)
    shape = tuple(1 if axis in ctx["inserted_window_dims"] else next(extents) for axis in range(len(x.shape)))
    starts = dict(zip(axes, map(int, known.flat if known.shape else [known] * len(axes)), strict=True))
    ranges = tuple((starts.get(axis, 0), starts.get(axis, 0) + extent, 1) for axis, extent in enumerate(shape))
    if not all(start >= 0 and sizes.at_most(end, n) for (start, end, _), n in zip(ranges, x.shape, strict=True)):
        return Refusal("its window may not fit")
    new = graph.reshape(updates, shape)
    if operator := operator_of(combiner):
        new = graph.apply(operator, graph.apply("slice", x, slice=ranges), new)
    return graph.apply("dynamic-update-slice", x, new, *(graph.constant(start, dtypes.s64) for start, _, _ in ranges))


@rule("concatenate", Label.EXACT)
def choose_among_slices(node: Node) -> Node | Refusal:
    """A roll, or a border that repeats an edge. As a choice between views it needs no copy."""
    (axis,), pieces = node.attributes["dimensions"], node.operands
    if (
        not (1 < len(pieces) <= _MOST_PIECES and all(x.op == "slice" for x in pieces))
        or len({x.operands for x in pieces}) > 1
    ):
        return Refusal("it does not join a few slices of one tensor")
    if not isinstance(node.shape[axis], int) or node.shape[axis] >= 2**31:
        return Refusal("its size is symbolic, or huge")
    positions = graph.apply("iota", type=TensorType(dtypes.s32, node.shape), iota_dimension=axis)

    def placed(number: int) -> Node:
        before, after = (sizes.total(x.shape[axis] for x in part) for part in (pieces[:number], pieces[number + 1 :]))
        padding = tuple((before, after, 0) if at == axis else (0, 0, 0) for at in range(len(node.shape)))
        return graph.apply("pad", pieces[number], graph.constant(0, node.dtype), padding=padding)

    def join(earlier: Node, number: int) -> Node:
        start = sizes.estimate(sizes.total(x.shape[axis] for x in pieces[:number]))
        return graph.apply("select", (traced(positions) < start).node, earlier, placed(number))

    return reduce(join, range(1, len(pieces)), placed(0))


RULES = (pad_before_convolving, keep_a_running_total, update_one_slice, choose_among_slices)
