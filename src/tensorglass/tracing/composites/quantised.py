"""Products with weights that are quantised in blocks: narrow codes, with a scale and a zero point for each block.

`quantised-dot` is what a model means. On a CPU, `passes/rules/block_products.py` packs its codes into 32-bit words,
and replaces it by one of the other two ops here, whose loops widen the codes in registers.
"""

from collections.abc import Sequence

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.sizes import Index, Size
from tensorglass.ir.types import TensorType
from tensorglass.primitives import scalar
from tensorglass.primitives.attributes import HINT, INTEGER
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.elementwise.dot_products import dot_words, pack_word
from tensorglass.primitives.op import Category, every_operand
from tensorglass.primitives.scalar import Scalar
from tensorglass.primitives.scope import Scope
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.tracer import Traced, select


def in_blocks(x: Traced, size: int) -> Traced:
    """The last axis as two, [blocks, size]. Zeros fill a partial last block."""
    *leading, depth = x.shape
    blocks = sizes.ceiling_divide(depth, size)
    if blocks * size != depth:
        x = x.pad([(0, 0)] * len(leading) + [(0, blocks * size - depth)])
    return x.reshape([*leading, blocks, size])


def quantise_blocks(x: Traced) -> tuple[Traced, Traced]:
    """Round each row along the last axis to whole multiples, up to 127, of a scale. Returns both."""
    greatest = abs(x).reduce("maximum", [-1])
    inverse = select(greatest.equals(0), 0, 127 / greatest)
    steps = (x * inverse.unsqueeze(-1)).apply("round-nearest-even")
    return steps.to(dtypes.s8), greatest / 127


def sum_over_last(x: Traced, weights: Traced, count: int) -> Traced:
    """The dot over the last `count` axes of each."""
    left, right = (tuple(range(each.rank - count, each.rank)) for each in (x, weights))
    return x.primitive("dot", weights, lhs_contracting_dims=left, rhs_contracting_dims=right)


def _dequantised(codes: Traced, scales: Traced, zeros: Traced) -> Traced:
    """From codes of [columns, blocks, size], and the others of [columns, blocks]."""
    scales, zeros = (each.to(dtypes.f32).unsqueeze(-1) for each in (scales, zeros))
    return (codes.to(dtypes.f32) - zeros) * scales


def _need_scales_and_zeros(ctx: OpContext, shape: Sequence[Size]) -> None:
    scales, zeros = ctx.tensors[-2:]
    ctx.need_kind(scales, Kind.FLOAT)
    ctx.need_kind(zeros, Kind.FLOAT | Kind.INTEGER)
    for tensor in scales, zeros:
        ctx.need_equal(tensor.shape, shape, "a scale and a zero point for each block of each column")


def _quantised_dot_type(ctx: OpContext) -> TensorType:
    x, codes, _, _ = ctx.tensors
    ctx.need(x.dtype is dtypes.f32 and x.rank > 0, "activations of f32")
    ctx.need(codes.rank == 2 and codes.dtype.kind in Kind.INTEGER and codes.dtype.bits <= 8, "a matrix of narrow codes")
    ctx.need(ctx["block_size"] > 0, "a positive block_size")
    columns, depth = codes.shape
    ctx.need_equal(x.shape[-1:], [depth], "as many codes in a column as activations in a row")
    _need_scales_and_zeros(ctx, [columns, sizes.ceiling_divide(depth, ctx["block_size"])])
    return TensorType(dtypes.f32, (*x.shape[:-1], columns))


@composite(
    "quantised-dot",
    "x times the transpose of (codes - zeros) * scales, by blocks. It may first round each block of x to 8 bits.",
    arity=4,
    attributes={"block_size": INTEGER, "rounds_activations": HINT},
    infer=_quantised_dot_type,
)
def _quantised_dot(ctx: OpContext, x: Traced, codes: Traced, scales: Traced, zeros: Traced) -> Traced:
    size, (columns, depth) = ctx["block_size"], codes.shape
    if ctx["rounds_activations"]:
        steps, step_scales = quantise_blocks(in_blocks(x, size))
        rounded = steps.to(dtypes.f32) * step_scales.unsqueeze(-1)
        x = rounded.reshape([*x.shape[:-1], scales.shape[1] * size]).slice(x.rank - 1, 0, depth)
    weights = _dequantised(in_blocks(codes, size), scales, zeros)
    return sum_over_last(x, weights.reshape([columns, scales.shape[1] * size]).slice(1, 0, depth), 1)


# On codes that are packed into words, of [columns, blocks, words]


def _need_words(ctx: OpContext, words: TensorType) -> int:
    """Check the words, the scales and the zero points. Returns the number of codes in a word."""
    ctx.need(ctx["bits"] in (4, 8), "4 or 8 bits")
    is_words = words.dtype is dtypes.u32 and words.rank == 3 and isinstance(words.shape[2], int)
    ctx.need(is_words and words.shape[2] != 0, "words of u32[columns, blocks, a fixed number]")
    _need_scales_and_zeros(ctx, words.shape[:2])
    return int(32 // ctx["bits"])


def _codes_in(ctx: OpContext, words: Traced) -> Traced:
    """With one more axis, for the codes of each word."""
    shape = (*words.shape, 32 // ctx["bits"])
    return words.primitive("bitcast-convert", type=TensorType(dtypes.unsigned(ctx["bits"]), shape))


def _unpacked_type(ctx: OpContext) -> TensorType:
    words = ctx.tensors[0]
    return TensorType(dtypes.f32, (*words.shape, _need_words(ctx, words)))


def _unpacked_element(scope: Scope, index: Index) -> Scalar:
    column, block, word, position = index
    shift = scalar.index_scalar(position * scope["bits"]).to(dtypes.u32)
    code = (scope.read(0, [column, block, word]) >> shift) & (2 ** scope["bits"] - 1)
    scale, zero = (scope.read(number, [column, block]).to(dtypes.f32) for number in (1, 2))
    steps: Scalar = code.view(dtypes.s32).to(dtypes.f32) - zero
    return steps * scale


@composite(
    "dequantise-words",
    "(codes - zeros) * scales, for codes that are packed into words. A product computes it in registers.",
    Category.VIEW,
    arity=3,
    attributes={"bits": INTEGER},
    infer=_unpacked_type,
    element=_unpacked_element,
    flops=2,
)
def _dequantise_words(ctx: OpContext, words: Traced, scales: Traced, zeros: Traced) -> Traced:
    codes = _codes_in(ctx, words)
    columns, blocks, count, per_word = codes.shape
    return _dequantised(codes.reshape([columns, blocks, count * per_word]), scales, zeros).reshape(codes.shape)


def _block_dot_type(ctx: OpContext) -> TensorType:
    steps, step_scales, sums, words, _, _ = ctx.tensors
    per_word = _need_words(ctx, words)
    columns, blocks, count = words.shape
    rows = steps.shape[:-2]
    ctx.need_type(steps, TensorType(dtypes.s8, (*rows, blocks, count * per_word)), "the activations")
    for tensor in step_scales, sums:
        ctx.need_type(tensor, TensorType(dtypes.f32, (*rows, blocks)), "the scales and the sums of the activations")
    return TensorType(dtypes.f32, (*rows, columns))


def _block_total(scope: Scope, steps: Sequence[Scalar], words: Sequence[Scalar]) -> Scalar:
    """The exact sum of the products in one block. Instructions take four bytes of a word, or half of each."""
    start = scalar.constant(0, dtypes.s32)
    quads = [pack_word(steps[first : first + 4]) for first in range(0, len(steps), 4)]
    low, high = words, [word >> 4 for word in words]
    if scope["bits"] == 4:
        return dot_words([*low, *high], [*quads[::2], *quads[1::2]], start, "u4", "s8")
    # Whole bytes could saturate, so their halves are multiplied apart.
    return dot_words(low, quads, dot_words(high, quads, start, "u4", "s8") << 4, "u4", "s8")


def _block_dot_element(scope: Scope, index: Index) -> Scalar:
    *row, column = index
    blocks, size = scope.tensors[0].shape[-2:]

    def term(block: Index) -> Scalar:
        steps = [scope.read(0, [*row, *block, at]) for at in range(sizes.estimate(size))]
        words = [scope.read(3, [column, *block, at]) for at in range(sizes.estimate(scope.tensors[3].shape[2]))]
        step_scale, step_sum = (scope.read(number, [*row, *block]) for number in (1, 2))
        scale, zero = (scope.read(number, [column, *block]).to(dtypes.f32) for number in (4, 5))
        centred = scalar.multiply_add(-zero, step_sum, _block_total(scope, steps, words).to(dtypes.f32))
        return centred * (scale * step_scale)

    return scope.nest.reduce([blocks], "add", scalar.constant(0, dtypes.f32), term)


@composite(
    "block-dot",
    "The product of blocks of s8, given their scales and sums, with blocks of packed codes. Each is summed exactly.",
    Category.PRODUCT,
    arity=6,
    attributes={"bits": INTEGER},
    infer=_block_dot_type,
    element=_block_dot_element,
    weight=2,
    steps=lambda ctx: sizes.product(ctx.tensors[0].shape[-2:]),
    rereads=every_operand,
    sharers=lambda ctx: sizes.product(ctx.tensors[0].shape[:-2]),
    flops=lambda ctx, wanted: 2 * wanted.elements * ctx.steps(),
)
def _block_dot(
    ctx: OpContext, steps: Traced, step_scales: Traced, sums: Traced, words: Traced, scales: Traced, zeros: Traced
) -> Traced:
    """Of the eight 4-bit codes in a word, the first four are the low halves of its bytes."""
    codes = _codes_in(ctx, words)
    if ctx["bits"] == 4:
        codes = codes.reshape([*words.shape, 4, 2]).move(-1, -2)
    scales = scales.to(dtypes.f32)
    weights = codes.reshape([*scales.shape, steps.shape[-1]]).to(dtypes.f32) * scales.unsqueeze(-1)
    uncentred = sum_over_last(steps.to(dtypes.f32) * step_scales.unsqueeze(-1), weights, 2)
    return uncentred - sum_over_last(sums * step_scales, zeros.to(dtypes.f32) * scales, 1)
