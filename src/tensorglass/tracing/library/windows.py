"""Convolution and pooling, on tensors with a batch axis, a channel axis and then the spatial ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size
from tensorglass.tracing.combiners import combiner
from tensorglass.tracing.library.control_flow import scalar_function
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.library.normalisation import for_channels
from tensorglass.tracing.library.ordering import exceeds
from tensorglass.tracing.tracer import Traced, select

_SPATIAL_LABELS = "0123456789"


@dataclass(frozen=True)
class SpatialWindow:
    """A window that slides over the spatial axes. Each sequence has an entry for each of them."""

    shape: Sequence[Size]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Size, Size]]
    """Before and after."""
    is_strict: bool = True
    """Whether it is checked as ONNX and PyTorch check theirs. If not, the primitive's type rule alone judges it,
    by which a window that is larger than the input gives an empty result."""

    def __post_init__(self) -> None:
        if not self.is_strict:
            return
        if not len(self.shape) == len(self.strides) == len(self.dilations) == len(self.pads):
            raise Error(f"strides, dilations and pads must be given for each of {len(self.shape)} spatial axes")
        if any(sizes.at_most(number, 0) for number in (*self.shape, *self.strides, *self.dilations)):
            raise Error("the kernel's sizes, the strides and the dilations must be positive")

    @property
    def spans(self) -> list[Size]:
        """How much of the input one window reaches over."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.shape, self.dilations, strict=True)]

    def places(self, extents: Sequence[Size]) -> Shape:
        """How many windows there are along each axis of an input with these extents."""
        axes = zip(extents, self.pads, self.spans, self.strides, strict=True)
        return tuple((extent + sizes.total(pads) - span) // stride + 1 for extent, pads, span, stride in axes)

    def covered(self, places: Sequence[Size]) -> Shape:
        """The least extents that have so many windows: the inverse of `places`."""
        axes = zip(places, self.pads, self.spans, self.strides, strict=True)
        return tuple((count - 1) * stride + span - sizes.total(pads) for count, pads, span, stride in axes)

    def rounding_up(self) -> SpatialWindow:
        """The window for ceil mode, whose last place overhangs the padding unless it would start beyond the input."""
        axes = zip(self.pads, self.spans, self.strides, strict=True)
        pads = [(before, sizes.minimum(after + stride - 1, span - 1)) for (before, after), span, stride in axes]
        return replace(self, pads=pads)

    def attribute(self, leading_axes: int = 0) -> dict[str, Any]:
        """The `window` attribute of a primitive, with entries first for some axes that it does not slide over."""
        ones = (1,) * leading_axes
        no_padding = ((0, 0),) * leading_axes
        return {
            "size": (*ones, *self.shape),
            "stride": (*ones, *self.strides),
            "pad": (*no_padding, *self.pads),
            "rhs_dilate": (*ones, *self.dilations),
        }


def spatial_shape(x: Traced, rank: int | None = None) -> Shape:
    """The extents of the spatial axes, of which there must be `rank` if that is given."""
    if not 1 <= x.rank - 2 <= len(_SPATIAL_LABELS) or rank not in (None, x.rank - 2):
        raise Error(f"it needs a batch axis, a channel axis, and then {rank or '1 to 10'} spatial axes")
    return x.shape[2:]


def check_window_fits(x: Traced, window: SpatialWindow) -> None:
    """Refuse a strict window that has no place in the padded input."""
    extents = spatial_shape(x, len(window.shape))
    if window.is_strict and not all(x.tracer.assume.fits(1, count) for count in window.places(extents)):
        raise Error(f"a window that spans {window.spans} is larger than the padded input")


# Convolution


def in_groups(x: Traced, axis: int, groups: int) -> Traced:
    """Split an axis of channels in two: the group, and the channel in it."""
    if groups < 1 or not x.tracer.assume.equal(x.shape[axis] % groups, 0, guess=True):
        raise Error(f"{x.shape[axis]} channels do not divide into {groups} groups")
    return x.reshape([*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])


def with_bias(x: Traced, bias: Traced | None) -> Traced:
    """Add one value to each channel."""
    if bias is None:
        return x
    return x + for_channels(need_shape(bias, x.shape[1:2], "the bias"), x)


def convolve(x: Traced, weights: Traced, bias: Traced | None, window: SpatialWindow, groups: int = 1) -> Traced:
    """Slide weights [outputs, inputs / groups, ...] over `x`, without flipping them."""
    check_window_fits(x, window)
    return with_bias(_convolution(x, weights, window.attribute(), groups), bias)


def convolve_transposed(
    x: Traced, weights: Traced, bias: Traced | None, window: SpatialWindow, groups: int = 1
) -> Traced:
    """The gradient of `convolve` for its input. Pads cut the result, so a negative one extends it."""
    extents = spatial_shape(x, len(window.shape))
    if not all(x.tracer.assume.fits(1, extent) for extent in (*extents, *window.covered(extents))):
        raise Error("the input or the result would be empty")

    # It is a convolution of the input spread out by the strides, with flipped weights whose channels are swapped.
    grouped = in_groups(weights, 0, groups).move(1, 2)
    swapped = grouped.reshape([groups * grouped.shape[1], *grouped.shape[2:]])
    axes = zip(window.pads, window.spans, strict=True)
    pads = [(span - 1 - before, span - 1 - after) for (before, after), span in axes]
    ones = (1,) * len(pads)
    attribute = replace(window, strides=ones, pads=pads).attribute()
    attribute |= {"lhs_dilate": tuple(window.strides), "rhs_reversal": ones}
    return with_bias(_convolution(x, swapped, attribute, groups), bias)


def _convolution(x: Traced, weights: Traced, window: dict[str, Any], groups: int) -> Traced:
    spatial = _SPATIAL_LABELS[: x.rank - 2]
    labels = f"bf{spatial}_oi{spatial}->bf{spatial}"
    return x.primitive("convolution", weights, window=window, dim_labels=labels, feature_group_count=groups)


# Pooling


def pool(x: Traced, op: str, window: SpatialWindow) -> Traced:
    """Reduce each window by a primitive such as "maximum", to which padding makes no difference."""
    check_window_fits(x, window)
    return x.primitive("reduce-window", x.initial_value(op), window=window.attribute(2), to_apply=combiner(op, x.dtype))


def average_pool(x: Traced, window: SpatialWindow, rounds_up: bool = False, counts_padding: bool = False) -> Traced:
    """The mean of each window. What a window overhangs by rounding up is never counted."""
    sliding = window.rounding_up() if rounds_up else window
    totals = pool(x.widened(), "add", sliding)
    counted_pads = window.pads if counts_padding else [(0, 0)] * len(window.pads)
    uncounted_pads = [
        (before - counted_before, after - counted_after)
        for (before, after), (counted_before, counted_after) in zip(sliding.pads, counted_pads, strict=True)
    ]
    if all(pads == (0, 0) for pads in uncounted_pads):
        return (totals / sizes.product(window.shape)).to(x.dtype)

    extents = [extent + sizes.total(pads) for extent, pads in zip(spatial_shape(x), counted_pads, strict=True)]
    ones = x.tracer.full([1, 1, *extents], 1, totals.dtype)
    counts = pool(ones, "add", replace(window, pads=uncounted_pads))
    # A dilated window may have nothing but padding in it. Its average is 0, as in ONNX Runtime.
    return (totals / counts.maximum(1)).to(x.dtype)


def labelled_max_pool(x: Traced, labels: Traced, window: SpatialWindow) -> tuple[Traced, Traced]:
    """The first greatest element of each window, and its label. Labels broadcast, and are s64 and not negative."""

    def keep(best: Traced, best_label: Traced, value: Traced, label: Traced) -> tuple[Traced, Traced]:
        wins = exceeds(value, best) | (best_label < 0)
        return select(wins, value, best), select(wins, label, best_label)

    check_window_fits(x, window)
    initial = x.initial_value("maximum"), x.tracer.number(-1)
    function = scalar_function("keep", x.tracer, [x.dtype, dtypes.s64, x.dtype, dtypes.s64], keep)
    both = x.primitive(
        "reduce-window", labels.stretch(x.shape), *initial, window=window.attribute(2), to_apply=function
    )
    values, chosen = both.unpack()
    return values, chosen
