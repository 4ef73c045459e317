"""Winograd's F(2x2, 3x3) for convolutions of small integers, in which it is exact.

Each 2x2 tile of the result takes 16 products for each pair of channels, in place of 36:

    result = At [ (G kernel Gt) * (Bt patch B) ] A

That pays where a target multiplies only two terms at a time, since the transformed factors still fit s16. `G` is
doubled here to make it whole, so the result comes out four times too large.
"""

from collections.abc import Callable
from itertools import product

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import estimate
from tensorglass.ir.types import TensorType
from tensorglass.passes.rules.small_integers import Integers
from tensorglass.passes.rules.views import is_stored
from tensorglass.primitives.context import OpContext, pick, place
from tensorglass.primitives.products import convolution_axes
from tensorglass.primitives.windows import WindowGeometry
from tensorglass.tracing.tracer import Traced, stack, traced

_DOUBLED_G = [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]
_PATCH_TERMS = (0, 2, -1), (1, 2, 1), (2, 1, -1), (1, 3, -1)
"""Each row of Bt: the two positions that it takes, and the sign of the second."""
_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost more than the products save."""
_FEWEST_TILES = 32
"""With fewer, the time goes into reading the transformed weights, which take 32 bytes where there were 9."""


def suits_winograd(ctx: OpContext, x: Integers, weights: Integers) -> bool:
    """Whether a product is a plain 3x3 convolution that is large enough to gain, and whose sums cannot overflow."""
    if ctx.op.name != "convolution" or ctx["feature_group_count"] * ctx["batch_group_count"] > 1:
        return False
    window = WindowGeometry(ctx)
    is_dense = {*window.strides, *window.dilations} == {1} and not any(window.reversals)
    if tuple(window.shape) != (3, 3) or not is_dense or not is_stored(weights.node):
        return False
    if any(gap or not (sizes.at_most(0, low) and sizes.at_most(0, high)) for low, high, gap in window.padding):
        return False
    _, kernel_axes, result_axes = convolution_axes(ctx)
    outputs, inputs, *_ = pick(ctx.tensors[1].shape, kernel_axes)
    _, _, *extents = pick(ctx.result.shape, result_axes)
    if not all(isinstance(size, int) for size in (outputs, inputs, *extents)) or inputs % 2 != 0:
        return False
    tiles = estimate(sizes.product(sizes.ceiling_divide(extent, 2) for extent in extents))
    is_large = min(estimate(outputs), estimate(inputs)) >= _FEWEST_CHANNELS and tiles >= _FEWEST_TILES
    fits_s16 = max(4 * x.magnitude, 9 * weights.magnitude) < 2**15
    # Sums on the way may wrap around, so long as the result does not.
    return is_large and fits_s16 and 4 * 9 * estimate(inputs) * x.magnitude * weights.magnitude < 2**31


def winograd_convolution(ctx: OpContext, x: Integers, weights: Integers) -> Node:
    """The convolution of `ctx` on these factors, in s32."""
    image_axes, kernel_axes, result_axes = convolution_axes(ctx)
    batch, outputs, height, width = pick(ctx.result.shape, result_axes)
    down, across = sizes.ceiling_divide(height, 2), sizes.ceiling_divide(width, 2)
    (top, bottom, _), (left, right, _) = WindowGeometry(ctx).padding

    image = traced(x.node).transpose(pick(image_axes, (0, 2, 3, 1)))
    padding = (0, 0), (top, bottom + height % 2), (left, right + width % 2), (0, 0)
    patches = _transformed_patches(image.pad(padding).primitive("materialize"), down, across)
    kernels = _transformed_kernels(traced(weights.node).transpose(pick(kernel_axes, (2, 3, 1, 0))))
    axes = {"lhs_batch_dims": (0,), "rhs_batch_dims": (0,), "lhs_contracting_dims": (2,), "rhs_contracting_dims": (1,)}
    sums = patches.primitive("dot", kernels, type=TensorType(dtypes.s32, (*patches.shape[:2], outputs)), **axes)

    tiles = _tiles_of_result(sums.reshape([4, 4, batch, down, across, outputs]).transpose([2, 3, 0, 4, 1, 5]))
    result = tiles.reshape([batch, 2 * down, 2 * across, outputs]).slice(1, 0, height).slice(2, 0, width)
    return result.transpose(place((result_axes, (0, 3, 1, 2)))).node


def _transformed_patches(image: Traced, down: sizes.Size, across: sizes.Size) -> Traced:
    """[batch, height, width, inputs] to [16, tiles, inputs]."""

    def at(row: int, column: int) -> Traced:
        return image.slice(1, row, row + 2 * down - 1, 2).slice(2, column, column + 2 * across - 1, 2)

    def transformed(rows: tuple[int, int, int], columns: tuple[int, int, int]) -> Traced:
        (top, bottom, row_sign), (left, right, column_sign) = rows, columns
        # Starting along the diagonal, no two of the sixteen share a partial sum, which fusion would store.
        total = at(top, left)
        terms = at(bottom, right), at(top, right), at(bottom, left)
        for term, sign in zip(terms, (row_sign * column_sign, column_sign, row_sign), strict=True):
            total = total + term if sign > 0 else total - term
        return total

    parts = stack([transformed(rows, columns) for rows, columns in product(_PATCH_TERMS, repeat=2)], 0)
    return parts.reshape([16, image.shape[0] * down * across, image.shape[3]])


def _transformed_kernels(kernel: Traced) -> Traced:
    """[3, 3, inputs, outputs] to [16, inputs, outputs]. This runs once, when the program is loaded."""
    matrix = kernel.tracer.constant(_DOUBLED_G, dtypes.s16)
    for _ in range(2):  # each time, the second axis of the taps becomes the first
        kernel = matrix.primitive("dot", kernel, lhs_contracting_dims=(1,), rhs_contracting_dims=(1,))
    return kernel.reshape([16, *kernel.shape[2:]])


def _tiles_of_result(sums: Traced) -> Traced:
    """[batch, down, 4, across, 4, outputs] to the same with 2 for 4.

    The rows of At are (1, 1, 1, 0) and (0, 1, -1, -1). So each takes three neighbours, and only their signs differ.
    """

    def combined(axis: int, part: Callable[[int], Traced]) -> Traced:
        first, rest = part(0), part(1) + part(2)
        return first + rest * first.tracer.constant([1, -1], dtypes.s32).broadcast(first.shape, [axis])

    fourfold = combined(2, lambda row: combined(4, lambda at: sums.slice(2, row, row + 2).slice(4, at, at + 2)))
    return fourfold.apply("shift-right-arithmetic", 2)
