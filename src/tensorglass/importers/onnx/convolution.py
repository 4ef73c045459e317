"""Convolutions, and the attributes that they share with pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.importers.onnx.shapes import shape_in
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, sampling, windows
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.library.windows import SpatialWindow, spatial_shape
from tensorglass.tracing.tracer import Traced, Tracer

_SAME = ("SAME_UPPER", "SAME_LOWER")
EXPLICIT = ("NOTSET", "")
"""The values of `auto_pad` that leave the padding to `pads`."""


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def window_of(
    extents: Sequence[Size],
    kernel_shape: Sequence[Size],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> SpatialWindow:
    rank = len(extents)
    if auto_pad not in (*EXPLICIT, "VALID", *_SAME):
        raise Error(f"auto_pad cannot be {auto_pad}")
    if len(kernel_shape) != rank or len(pads) not in (0, 2 * rank):
        raise Error(f"each of {rank} spatial axes needs one size of the kernel and two pads")
    if min(pads, default=0) < 0 or (any(pads) and auto_pad not in EXPLICIT):
        raise Error("pads cannot be negative, or be given together with auto_pad")
    pairs = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
    window = SpatialWindow(kernel_shape, strides or (1,) * rank, dilations or (1,) * rank, pairs)
    if auto_pad not in _SAME:
        return window
    each = zip(extents, window.spans, window.strides, strict=True)
    totals = [sizes.maximum(span - 1 - (extent - 1) % stride, 0) for extent, span, stride in each]
    return replace(window, pads=[_halves(total, auto_pad) for total in totals])


def _kernel(x: Traced, weights: Traced, kernel_shape: Sequence[int]) -> Sequence[Size]:
    if weights.rank != x.rank:
        raise Error("the weights need as many axes as the input")
    return need_shape(weights, [*weights.shape[:2], *(kernel_shape or weights.shape[2:])], "the weights").shape[2:]


@op("Conv")
@rounding_once
def conv(
    x: Traced,
    weights: Traced,
    bias: Traced | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **sliding: Any,
) -> Traced:
    extents, kernel = spatial_shape(x), _kernel(x, weights, kernel_shape)
    window = window_of(extents, kernel, pads=pads, **sliding)
    if auto_pad not in EXPLICIT:
        window = window_of(extents, kernel, auto_pad=auto_pad, **sliding)
        # Old files have both. ONNX Runtime refuses them, so we take only those whose meaning is beyond doubt.
        implied = [*(before for before, _ in window.pads), *(after for _, after in window.pads)]
        if any(pads) and not all(x.tracer.assume.equal(a, b, guess=True) for a, b in zip(pads, implied, strict=True)):
            raise Error(f"pads is {list(pads)}, but auto_pad {auto_pad} means {implied}; remove one of the two")
    return windows.convolve(x, weights, bias, window, group)


@op("ConvTranspose")
@rounding_once
def _conv_transpose(
    x: Traced,
    weights: Traced,
    bias: Traced | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[Size] = (),
    **sliding: Any,
) -> Traced:
    extents = spatial_shape(x)
    window = window_of(extents, _kernel(x, weights, kernel_shape), auto_pad=auto_pad, **sliding)
    extras = output_padding or [0] * len(extents)
    wanted = output_shape[2:] if len(output_shape) == x.rank else output_shape
    if len(extras) != len(extents) or min(extras) < 0 or len(wanted) not in (0, len(extents)):
        raise Error("output_padding and output_shape need a size for each spatial axis")
    pads = window.pads
    if wanted or auto_pad in _SAME:
        wanted = wanted or [extent * stride for extent, stride in zip(extents, window.strides, strict=True)]
        whole = replace(window, pads=[(0, -extra) for extra in extras]).covered(extents)
        # A result that is longer than what the windows cover is extended at its end.
        totals = [covered - size for covered, size in zip(whole, wanted, strict=True)]
        lows = [_halves(sizes.maximum(total, 0), auto_pad)[0] for total in totals]
        pads = [(low, total - low) for low, total in zip(lows, totals, strict=True)]
    pads = [(low, high - extra) for (low, high), extra in zip(pads, extras, strict=True)]
    return windows.convolve_transposed(x, weights, bias, replace(window, pads=pads), group)


def _reached(tracer: Tracer, window: SpatialWindow, places: Sequence[Size]) -> list[Traced]:
    """For each spatial axis, the index that is read. Its axes are those of the kernel, and then those of the places."""
    shape, rank = [*window.shape, *places], len(places)
    each = enumerate(zip(window.dilations, window.strides, window.pads, strict=True))
    return [
        tracer.iota(shape, axis) * gap + tracer.iota(shape, rank + axis) * stride - before
        for axis, (gap, stride, (before, _)) in each
    ]


@op("Col2Im")
@rounding_once
def _col2im(x: Traced, image_shape: Traced, block_shape: Traced, *, context: Context, **sliding: Any) -> Traced:
    if x.rank != 3:
        raise Error("it needs axes for the batch, the channels of a block, and the blocks")
    extents = shape_in(image_shape, context)
    window = window_of(extents, block_shape.sizes(), **sliding)
    area, places = sizes.product(window.shape), window.places(extents)
    batch, channels = x.shape[0], x.shape[1] // area
    zeros = context.full([batch, channels, *extents], 0, x.dtype)
    windows.check_window_fits(zeros, window)
    blocks = need_shape(x, [batch, channels * area, sizes.product(places)], "the input")
    blocks = blocks.reshape([batch, channels, *window.shape, *places]).move(0, -1).move(0, -1)
    # A scatter drops what falls on the padding.
    return indexing.scatter(zeros, range(2, zeros.rank), _reached(context, window, places), blocks, "add")


@op("DeformConv")
@rounding_once
def _deform_conv(
    x: Traced,
    weights: Traced,
    offsets: Traced,
    bias: Traced | None = None,
    mask: Traced | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **sliding: Any,
) -> Traced:
    window = window_of(spatial_shape(x), _kernel(x, weights, kernel_shape), **sliding)
    windows.check_window_fits(x, window)
    (batch, channels), places, area = x.shape[:2], window.places(spatial_shape(x)), sizes.product(window.shape)
    rank, images = len(places), windows.in_groups(x, 1, offset_group)
    images = images.reshape([batch * offset_group, *images.shape[2:]])
    shape = [batch * offset_group, area, *places]
    offsets = need_shape(offsets, [batch, offset_group * area * rank, *places], "the offsets")
    offsets = offsets.reshape([*shape[:2], rank, *places])
    reached = enumerate(_reached(x.tracer, window, places))
    coordinates = [indexing.at(offsets, 2, axis) + at.reshape(shape[1:]).to(x.dtype) for axis, at in reached]
    columns = sampling.interpolate(images, x.tracer.iota(shape), coordinates, sampling.Filter("linear"), "zeros")
    if mask is not None:
        columns *= need_shape(mask, [batch, offset_group * area, *places], "the mask").reshape(shape)
    # With each tap as a channel of its own, what remains is a convolution of single pixels.
    weights = weights.reshape([weights.shape[0], weights.shape[1] * area, *[1] * rank])
    return conv(columns.move(0, 1).reshape([batch, channels * area, *places]), weights, bias, group=group)
