"""Convolutions and their gradients."""

from collections.abc import Sequence
from dataclasses import replace

from tensorglass.importers.aten.registry import op
from tensorglass.ir.sizes import Shape, Size
from tensorglass.tracing.library import windows
from tensorglass.tracing.library.windows import SpatialWindow
from tensorglass.tracing.tracer import Traced


def for_each_axis(values: Shape, rank: int) -> Shape:
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def window_of(x: Traced, shape: Shape, strides: Shape, pads: Shape, dilations: Shape) -> SpatialWindow:
    """One number stands for all the spatial axes."""
    rank, exact = x.rank - 2, x.tracer.assume.exact
    steps, gaps = ([exact(n) for n in for_each_axis(values, rank)] for values in (strides, dilations))
    return SpatialWindow(for_each_axis(shape, rank), steps, gaps, [(pad, pad) for pad in for_each_axis(pads, rank)])


def _extended(window: SpatialWindow, extras: Sequence[Size]) -> SpatialWindow:
    """For a transposed convolution whose result is so much longer."""
    return replace(window, pads=[(low, high - extra) for (low, high), extra in zip(window.pads, extras, strict=True)])


def covering(window: SpatialWindow, places: Shape, extents: Shape) -> SpatialWindow:
    """With the padding at the end changed, so that the last window ends where it does."""
    return _extended(window, [n - covered for n, covered in zip(extents, window.covered(places), strict=True)])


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
    window, groups = window_of(x, weights.shape[2:], strides, pads, dilations), x.tracer.assume.exact(groups)
    operands = x.widened(), weights.widened(), None if bias is None else bias.widened()
    if is_transposed:
        return windows.convolve_transposed(*operands, _extended(window, for_each_axis(extras, x.rank - 2)), groups)
    return windows.convolve(*operands, window, groups)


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
    window, groups = window_of(x, weights.shape[2:], strides, pads, dilations), x.tracer.assume.exact(groups)
    gradient, x, weights = gradient.widened(), x.widened(), weights.widened()
    long, short = (gradient, x) if is_transposed else (x, gradient)
    window = covering(window, short.shape[2:], long.shape[2:])
    for_input = (windows.convolve if is_transposed else windows.convolve_transposed)(
        gradient, weights, None, window, groups
    )
    return [for_input, _for_weights(long, short, window, groups), gradient.sum([0, *range(2, x.rank)])]


def _for_weights(x: Traced, gradient: Traced, window: SpatialWindow, groups: int) -> Traced:
    """The gradient slides over the input, and the batch is summed as channels are."""
    sliding = SpatialWindow(gradient.shape[2:], window.dilations, window.strides, window.pads)
    labels = "fb{0}_io{0}->fb{0}".format("0123456789"[: x.rank - 2])
    return x.primitive("convolution", gradient, window=sliding.attribute(), dim_labels=labels, batch_group_count=groups)
