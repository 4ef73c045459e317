"""Recognising a product whose weights alone are quantised, with a scale for each column or for each block of one.

That is how ONNX's QDQ format spells 4-bit weights, and how JAX programs dequantise theirs.
"""

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import Buffer
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Symbol, estimate
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.fusion.elements import Elements
from tensorglass.passes.rules.constant_folding import uniform_value
from tensorglass.passes.rules.small_integers import as_dequantised
from tensorglass.passes.rules.views import REARRANGING, is_stored, source_of, viewed
from tensorglass.primitives.context import OpContext, other_axes, pick
from tensorglass.primitives.scope import Draft
from tensorglass.tracing import graph
from tensorglass.tracing.tracer import traced

_BLOCK_SIZES = (256, 128, 64, 32, 16, 8)
_FEWEST_WEIGHTS = 1024
_NOT_QUANTISED = Refusal("its weights are not stored codes, less a zero point and times a scale")


@rule("dot($x, $weights)", Label.ROUNDING)
def recognise_quantised_weights(node: Node, module: Module, x: Node, weights: Node) -> Node | Refusal:
    """`dot(x, (convert(codes) - zeros) * scales) -> quantised-dot(x, codes, scales, zeros)`."""
    parts = _dequantisation(weights) if node.dtype is x.dtype is weights.dtype is dtypes.f32 else None
    if not parts or not all(map(is_stored, parts)) or is_stored(x):
        return _NOT_QUANTISED
    ctx = OpContext(node, module)
    if ctx["rhs_batch_dims"] or not isinstance(weights.tensor.size, int) or weights.tensor.size < _FEWEST_WEIGHTS:
        return Refusal("its weights are not one matrix of a fixed size that is worth packing")
    if as_dequantised(x) and as_dequantised(weights):
        return Refusal("its activations are quantised too, so it can be summed in integers")

    codes, scales, zeros = (_with_terms_last(part, ctx["rhs_contracting_dims"], flattens=True) for part in parts)
    depth = estimate(codes.shape[1])
    whole_column = estimate(sizes.ceiling_divide(depth, 32)) * 32
    candidates = (size for size in (whole_column, *_BLOCK_SIZES) if size <= whole_column)
    size = next((size for size in candidates if all(_is_even(x, size, module) for x in (scales, zeros))), None)
    if size is None:
        return Refusal("its scales or zero points do not stay the same for 8 terms at a time")

    rows = _with_terms_last(x, ctx["lhs_contracting_dims"], flattens=False)
    for_blocks = (_first_of_each(each, size) for each in (scales, zeros))
    return graph.reshape(graph.apply("quantised-dot", rows, codes, *for_blocks, block_size=size), node.shape)


def _dequantisation(weights: Node) -> list[Node] | None:
    """The codes, the scales and the zero points, each in the shape of the weights."""
    if weights.op in REARRANGING:
        inner = _dequantisation(weights.operands[0])
        return inner and [viewed(part, weights) for part in inner]
    if weights.op != "multiply":
        return None
    for steps, scales in weights.operands, weights.operands[::-1]:
        zeros = graph.broadcast(graph.constant(0, dtypes.f32), weights.shape)
        if steps.op == "subtract":
            steps, zeros = steps.operands
        if steps.op == "convert" and steps.operands[0].dtype.kind in Kind.INTEGER and steps.operands[0].dtype.bits <= 8:
            return [steps.operands[0], scales, zeros]
    return None


def _with_terms_last(x: Node, summed: tuple[int, ...], flattens: bool) -> Node:
    """A factor with one last axis for all that is summed. If it `flattens`, the others become one too."""
    free = other_axes(len(x.shape), summed)
    leading = [sizes.product(pick(x.shape, free))] if flattens else pick(x.shape, free)
    return graph.reshape(graph.transpose(x, [*free, *summed]), [*leading, sizes.product(pick(x.shape, summed))])


def _is_even(matrix: Node, size: int, module: Module) -> bool:
    """Whether a chain of views reads the same element all through each block of a row."""
    source = source_of(matrix)
    columns, depth = matrix.shape
    within = Symbol("within", sizes.minimum(size, depth))
    block = Symbol("block", sizes.ceiling_divide(depth, size))
    elements = Elements(module, Draft(), {source: (Buffer("source", source.tensor), 0)})
    first = 0 if block.extent == 1 else block.size * size
    elements.read(matrix, (Symbol("column", columns).size, first + within.size))
    return not any(within in sizes.leaves(position) for _, position in elements.reads)


def _first_of_each(matrix: Node, size: int) -> Node:
    firsts = traced(matrix).slice(1, 0, matrix.shape[1], size).node
    value = uniform_value(source_of(matrix))
    return firsts if value is None else graph.broadcast(graph.constant(value), firsts.shape)
