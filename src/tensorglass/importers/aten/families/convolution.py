"""Convolutions and their gradients."""

from collections.abc import Sequence
from dataclasses import replace

from tensorglass.importers.aten.registry import op
from tensorglass.ir.sizes import Shape, Size
from tensorglass.tracing.library import windows
from tensorglass.tracing.library.windows import SpatialWindow
from tensorglass.tracing.tracer import Traced


def _for_each_axis(values: Shape, rank: int) -> Shape:
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def window_of(x: Traced, shape: Shape, strides: Shape, pads: Shape, dilations: Shape) -> SpatialWindow:
    """The window that PyTorch's arguments describe. In each, one number may stand for all the spatial axes."""
    rank = x.rank - 2
    exact = x.tracer.assume.exact
    return SpatialWindow(
        _for_each_axis(shape, rank),
        [exact(stride) for stride in _for_each_axis(strides, rank)],
        [exact(dilation) for dilation in _for_each_axis(dilations, rank)],
        [(pad, pad) for pad in _for_each_axis(pads, rank)],
    )


def _extended(window: SpatialWindow, extras: Sequence[Size]) -> SpatialWindow:
    """The window of a transposed convolution whose result is longer by `extras`, PyTorch's `output_padding`."""
    pads = [(low, high - extra) for (low, high), extra in zip(window.pads, extras, strict=True)]
    return replace(window, pads=pads)


def covering(window: SpatialWindow, places: Shape, extents: Shape) -> SpatialWindow:
    """The window with its padding at the end changed, so that its last place ends where the padded input does."""
    uncovered = [extent - covered for extent, covered in zip(extents, window.covered(places), strict=True)]
    return _extended(window, uncovered)


@op("convolution")
def _convolution(
    x: Traced,
    weights: Traced,
    bias: Traced | None,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    is_transposed: bool,
    extras: Shape,
    groups: Size,
) -> Traced:
    window = window_of(x, weights.shape[2:], strides, pads, dilations)
    groups = x.tracer.assume.exact(groups)
    x, weights = x.widened(), weights.widened()
    if bias is not None:
        bias = bias.widened()
    if is_transposed:
        window = _extended(window, _for_each_axis(extras, x.rank - 2))
        return windows.convolve_transposed(x, weights, bias, window, groups)
    return windows.convolve(x, weights, bias, window, groups)


@op("convolution_backward")
def _convolution_backward(
    gradient: Traced,
    x: Traced,
    weights: Traced,
    bias_shape: Shape | None,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    is_transposed: bool,
    extras: Shape,
    groups: Size,
    wanted: Sequence[bool],
) -> list[Traced]:
    """The gradients of the input, the weights and the bias. Those that are not wanted are dead code."""
    window = window_of(x, weights.shape[2:], strides, pads, dilations)
    groups = x.tracer.assume.exact(groups)
    gradient, x, weights = gradient.widened(), x.widened(), weights.widened()
    long, short = (gradient, x) if is_transposed else (x, gradient)
    window = covering(window, short.shape[2:], long.shape[2:])
    adjoint = windows.convolve if is_transposed else windows.convolve_transposed
    for_input = adjoint(gradient, weights, None, window, groups)
    for_bias = gradient.sum([0, *range(2, x.rank)])
    return [for_input, _for_weights(long, short, window, groups), for_bias]


def _for_weights(x: Traced, gradient: Traced, window: SpatialWindow, groups: int) -> Traced:
    """The gradient of the weights: that of the result slides over the input, with the batch as the channels."""
    sliding = SpatialWindow(gradient.shape[2:], window.dilations, window.strides, window.pads)
    labels = "fb{0}_io{0}->fb{0}".format("0123456789"[: x.rank - 2])
    return x.primitive("convolution", gradient, window=sliding.attribute(), dim_labels=labels, batch_group_count=groups)
