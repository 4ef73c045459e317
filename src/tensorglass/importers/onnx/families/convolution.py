"""Convolutions, and the attributes that they share with pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.arguments import shape_in
from tensorglass.importers.onnx.registry import op, rounding_once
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


def _split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """The padding before and after. An odd element goes after for SAME_UPPER, and otherwise before."""
    half = total // 2
    if auto_pad == "SAME_UPPER":
        return half, total - half
    return total - half, half


def window_of(
    extents: Sequence[Size],
    kernel_shape: Sequence[Size],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> SpatialWindow:
    """The window that the attributes of a convolution or a pooling describe, for an input of these extents."""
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
    return replace(window, pads=[_split_padding(total, auto_pad) for total in totals])


def _kernel_shape(x: Traced, weights: Traced, kernel_shape: Sequence[int]) -> Sequence[Size]:
    if weights.rank != x.rank:
        raise Error("the weights need as many axes as the input")
    expected = [*weights.shape[:2], *(kernel_shape or weights.shape[2:])]
    return need_shape(weights, expected, "the weights").shape[2:]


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
    **window_attributes: Any,
) -> Traced:
    """The definition of Conv, on which the quantised and the deformable convolutions build."""
    extents = spatial_shape(x)
    kernel = _kernel_shape(x, weights, kernel_shape)
    window = window_of(extents, kernel, pads=pads, **window_attributes)
    if auto_pad not in EXPLICIT:
        window = window_of(extents, kernel, auto_pad=auto_pad, **window_attributes)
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
    **window_attributes: Any,
) -> Traced:
    extents = spatial_shape(x)
    window = window_of(extents, _kernel_shape(x, weights, kernel_shape), auto_pad=auto_pad, **window_attributes)
    extras = output_padding or [0] * len(extents)
    wanted = output_shape[2:] if len(output_shape) == x.rank else output_shape
    if len(extras) != len(extents) or min(extras) < 0 or len(wanted) not in (0, len(extents)):
        raise Error("output_padding and output_shape need a size for each spatial axis")
    if not wanted and auto_pad in _SAME:
        wanted = [extent * stride for extent, stride in zip(extents, window.strides, strict=True)]
    pads = window.pads
    if wanted:
        unpadded = replace(window, pads=[(0, -extra) for extra in extras]).covered(extents)
        pads = [_crop(covered - size, auto_pad) for covered, size in zip(unpadded, wanted, strict=True)]
    pads = [(before, after - extra) for (before, after), extra in zip(pads, extras, strict=True)]
    return windows.convolve_transposed(x, weights, bias, replace(window, pads=pads), group)


def _crop(excess: Size, auto_pad: str) -> tuple[Size, Size]:
    """How much to cut before and after. A result that is too short is extended only at its end."""
    before, _ = _split_padding(sizes.maximum(excess, 0), auto_pad)
    return before, excess - before


def _tap_indices(tracer: Tracer, window: SpatialWindow, places: Sequence[Size]) -> list[Traced]:
    """For each spatial axis, the index that each tap of each window reads, in the shape [*kernel, *places]."""
    shape = [*window.shape, *places]
    rank = len(places)
    indices = []
    for axis, (before, _) in enumerate(window.pads):
        within_window = tracer.iota(shape, axis) * window.dilations[axis]
        window_start = tracer.iota(shape, rank + axis) * window.strides[axis]
        indices.append(within_window + window_start - before)
    return indices


@op("Col2Im")
@rounding_once
def _col2im(
    x: Traced, image_shape: Traced, block_shape: Traced, *, context: Context, **window_attributes: Any
) -> Traced:
    if x.rank != 3:
        raise Error("it needs axes for the batch, the channels of a block, and the blocks")
    extents = shape_in(image_shape, context)
    window = window_of(extents, block_shape.sizes(), **window_attributes)
    area = sizes.product(window.shape)
    places = window.places(extents)
    batch = x.shape[0]
    channels = x.shape[1] // area
    zeros = context.full([batch, channels, *extents], 0, x.dtype)
    windows.check_window_fits(zeros, window)
    blocks = need_shape(x, [batch, channels * area, sizes.product(places)], "the input")
    blocks = blocks.reshape([batch, channels, *window.shape, *places]).move(0, -1).move(0, -1)
    # A scatter drops what falls on the padding.
    return indexing.scatter(zeros, range(2, zeros.rank), _tap_indices(context, window, places), blocks, "add")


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
    **window_attributes: Any,
) -> Traced:
    window = window_of(spatial_shape(x), _kernel_shape(x, weights, kernel_shape), **window_attributes)
    windows.check_window_fits(x, window)
    batch, channels = x.shape[:2]
    places = window.places(spatial_shape(x))
    area = sizes.product(window.shape)
    rank = len(places)

    # Each group of channels that shares its offsets is sampled as an image of its own.
    images = windows.in_groups(x, 1, offset_group)
    images = images.reshape([batch * offset_group, *images.shape[2:]])
    shape = [batch * offset_group, area, *places]
    offsets = need_shape(offsets, [batch, offset_group * area * rank, *places], "the offsets")
    offsets = offsets.reshape([*shape[:2], rank, *places])
    coordinates = [
        indexing.at(offsets, 2, axis) + regular.reshape(shape[1:]).to(x.dtype)
        for axis, regular in enumerate(_tap_indices(x.tracer, window, places))
    ]
    columns = sampling.interpolate(images, x.tracer.iota(shape), coordinates, sampling.Filter("linear"), "zeros")
    if mask is not None:
        columns *= need_shape(mask, [batch, offset_group * area, *places], "the mask").reshape(shape)

    # With each tap as a channel of its own, what remains is a convolution of single pixels.
    weights = weights.reshape([weights.shape[0], weights.shape[1] * area, *[1] * rank])
    columns = columns.move(0, 1).reshape([batch, channels * area, *places])
    return conv(columns, weights, bias, group=group)
