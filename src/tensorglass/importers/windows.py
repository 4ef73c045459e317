"""Convolutions and pooling, on tensors with a batch axis, a channel axis and then the spatial ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorglass.importers.indexing import fits, need_shape
from tensorglass.importers.ordering import exceeds, of_scalars, several
from tensorglass.importers.traced import Traced, select
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size
from tensorglass.tracing.reductions import combiner, start_of


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    shape: Sequence[Size]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Size, Size]]
    """Before and after."""

    def __post_init__(self) -> None:
        if not len(self.shape) == len(self.strides) == len(self.dilations) == len(self.pads):
            raise Error(f"strides, dilations and pads must be given for each of {len(self.shape)} spatial axes")
        if any(sizes.at_most(number, 0) for number in (*self.shape, *self.strides, *self.dilations)):
            raise Error("the kernel's sizes, the strides and the dilations must be positive")

    @property
    def spans(self) -> list[Size]:
        """How much of the input one window reaches over."""
        return [(size - 1) * gap + 1 for size, gap in zip(self.shape, self.dilations, strict=True)]

    def places(self, extents: Sequence[Size]) -> Shape:
        """How many windows there are along each axis."""
        each = zip(extents, self.pads, self.spans, self.strides, strict=True)
        return tuple((extent + sizes.total(pads) - span) // stride + 1 for extent, pads, span, stride in each)

    def covered(self, places: Sequence[Size]) -> Shape:
        """The least extents that have so many windows."""
        each = zip(places, self.pads, self.spans, self.strides, strict=True)
        return tuple((count - 1) * stride + span - sizes.total(pads) for count, pads, span, stride in each)

    def rounding_up(self) -> Window:
        """With a last window that overhangs the padding, unless it would start beyond the input."""
        each = zip(self.pads, self.spans, self.strides, strict=True)
        return replace(self, pads=[(low, sizes.minimum(high + step - 1, span - 1)) for (low, high), span, step in each])

    def attribute(self, whole: int = 0) -> dict[str, Any]:
        """As a primitive takes it, after some axes that it does not slide over."""
        ones = (1,) * whole
        return {
            "size": (*ones, *self.shape),
            "stride": (*ones, *self.strides),
            "pad": (*[(0, 0)] * whole, *self.pads),
            "rhs_dilate": (*ones, *self.dilations),
        }


def spatial(x: Traced, rank: int | None = None) -> Shape:
    if not 2 < x.rank <= 12 or rank not in (None, x.rank - 2):
        raise Error(f"it needs a batch axis, a channel axis, and then {rank or '1 to 10'} spatial axes")
    return x.shape[2:]


def need_room(x: Traced, window: Window) -> None:
    if not all(fits(x.context, 1, count) for count in window.places(spatial(x, len(window.shape)))):
        raise Error(f"a window that spans {window.spans} is larger than the padded input")


def in_groups(x: Traced, axis: int, groups: int) -> Traced:
    """An axis of channels as two: the group, and the channel in it."""
    if groups < 1 or not x.context.assume.equal(x.shape[axis] % groups, 0, guess=True):
        raise Error(f"{x.shape[axis]} channels do not divide into {groups} groups")
    return x.reshape([*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])


def with_bias(x: Traced, bias: Traced | None) -> Traced:
    return (
        x if bias is None else x + need_shape(bias, x.shape[1:2], "the bias").reshape([x.shape[1], *[1] * (x.rank - 2)])
    )


def _convolution(x: Traced, weights: Traced, window: dict[str, Any], groups: int) -> Traced:
    labels = "bf{0}_oi{0}->bf{0}".format("0123456789"[: x.rank - 2])
    return x.primitive("convolution", weights, window=window, dim_labels=labels, feature_group_count=groups)


def convolve(x: Traced, weights: Traced, bias: Traced | None, window: Window, groups: int = 1) -> Traced:
    """The axes of the weights are the output channel, the input channel in its group, and the window's."""
    need_room(x, window)
    return with_bias(_convolution(x, weights, window.attribute(), groups), bias)


def convolve_transposed(x: Traced, weights: Traced, bias: Traced | None, window: Window, groups: int = 1) -> Traced:
    """The gradient of `convolve` for its input. Pads cut the result, so a negative one extends it."""
    if not all(fits(x.context, 1, n) for n in (*spatial(x, len(window.shape)), *window.covered(x.shape[2:]))):
        raise Error("the input or the result would be empty")
    grouped = in_groups(weights, 0, groups).move(1, 2)
    weights = grouped.reshape([groups * grouped.shape[1], *grouped.shape[2:]])
    pads = [(span - 1 - low, span - 1 - high) for (low, high), span in zip(window.pads, window.spans, strict=True)]
    ones = (1,) * len(pads)
    spread = {"lhs_dilate": tuple(window.strides), "rhs_reversal": ones}
    return with_bias(
        _convolution(x, weights, replace(window, strides=ones, pads=pads).attribute() | spread, groups), bias
    )


def pool(x: Traced, op: str, window: Window) -> Traced:
    """Fold each window by a primitive such as "maximum", to which padding makes no difference."""
    need_room(x, window)
    start = Traced(start_of(op, x.dtype), x.context)
    return x.primitive("reduce-window", start, window=window.attribute(2), to_apply=combiner(op, x.dtype))


def average_pool(x: Traced, window: Window, rounds_up: bool = False, counts_padding: bool = False) -> Traced:
    """What a window overhangs by rounding up is never counted."""
    sliding = window.rounding_up() if rounds_up else window
    totals = pool(x.widened(), "add", sliding)
    counted = window.pads if counts_padding else [(0, 0)] * len(window.pads)
    rest = [(low - before, high - after) for (low, high), (before, after) in zip(sliding.pads, counted, strict=True)]
    if all(pads == (0, 0) for pads in rest):
        return (totals / sizes.product(window.shape)).to(x.dtype)
    extents = [extent + sizes.total(pads) for extent, pads in zip(spatial(x), counted, strict=True)]
    counts = pool(x.context.full([1, 1, *extents], 1, totals.dtype), "add", replace(window, pads=rest))
    # A dilated window may have nothing but padding in it. Its average is 0, as in ONNX Runtime.
    return (totals / counts.maximum(1)).to(x.dtype)


def labelled_max_pool(x: Traced, labels: Traced, window: Window) -> tuple[Traced, Traced]:
    """The first greatest of each window, and its label. Labels broadcast, and are s64 and not negative."""

    def keep(best: Traced, label: Traced, value: Traced, here: Traced) -> tuple[Traced, Traced]:
        wins = exceeds(value, best) | (label < 0)
        return select(wins, value, best), select(wins, here, label)

    need_room(x, window)
    starts = Traced(start_of("maximum", x.dtype), x.context), x.context.number(-1)
    function = of_scalars("keep", x.context, [x.dtype, dtypes.s64] * 2, keep)
    operands = x, labels.stretch(x.shape), *starts
    values, chosen = several("reduce-window", *operands, window=window.attribute(2), to_apply=function)
    return values, chosen
