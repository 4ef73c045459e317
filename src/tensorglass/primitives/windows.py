"""Windows that slide over a padded tensor, as convolutions and pooling use them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorglass.ir import sizes
from tensorglass.ir.dtypes import Array
from tensorglass.ir.sizes import Index, Shape, Size
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.costing import CostContext
from tensorglass.primitives.footprints import Progression
from tensorglass.primitives.movement import Padding, padded_shape, unpadded_axes

WINDOW = Attribute(Form.WINDOW, {})


class WindowGeometry:
    """The `window` attribute of a node, with its defaults filled in."""

    def __init__(self, ctx: OpContext) -> None:
        self.ctx = ctx
        fields = ctx["window"]
        self.shape: tuple[Any, ...] = fields.get("size", ())
        rank = len(self.shape)
        self.strides: Sequence[int] = fields.get("stride", (1,) * rank)
        self.dilations: Sequence[int] = fields.get("rhs_dilate", (1,) * rank)
        self.reversals: Sequence[int] = fields.get("rhs_reversal", (0,) * rank)
        self._edges = fields.get("pad", ((0, 0),) * rank)
        self._spacings: Sequence[int] = fields.get("lhs_dilate", (1,) * rank)

    @property
    def padding(self) -> Padding:
        """The edge padding, with the dilation of the input as interior padding."""
        return tuple((low, high, spacing - 1) for (low, high), spacing in zip(self._edges, self._spacings, strict=True))

    def verify(self, rank: int) -> None:
        self.ctx.need_each(self.shape, rank, "a window size")
        for name, values in self.ctx["window"].items():
            self.ctx.need_each(values, rank, f"a window {name}")
        steps = [*self.strides, *self.dilations, *self._spacings]
        self.ctx.need(all(step > 0 for step in steps), "positive window strides and dilations")
        for size in self.shape:
            self.ctx.need_at_most(1, size, f"positive window sizes, but has {list(self.shape)}")

    def positions(self, shape: Sequence[Size]) -> Shape:
        """How many places the window fits in, along each axis."""
        counts = []
        for axis, extent in enumerate(padded_shape(shape, self.padding)):
            span = (self.shape[axis] - 1) * self.dilations[axis] + 1
            counts.append(sizes.maximum((extent - span) // self.strides[axis] + 1, 0))
        return tuple(counts)

    def reach(self, position: Sequence[Size], offset: Sequence[Size]) -> Index:
        """The index in the padded tensor of an element of the window at a position."""
        each_axis = zip(position, offset, self.strides, self.dilations, strict=True)
        return tuple(at * stride + within * dilation for at, within, stride, dilation in each_axis)

    def taps(self, ctx: CostContext) -> list[Progression]:
        """The offsets in the padded tensor of the elements of the first window, along each axis."""
        each_axis = zip(self.shape, self.dilations, strict=True)
        return [Progression.whole(ctx.size(size)).scaled(dilation) for size, dilation in each_axis]

    def covered(self, ctx: CostContext, positions: Sequence[Progression], shape: Sequence[int]) -> list[Progression]:
        """The elements of a tensor, along each axis, that the windows at some positions cover."""
        each_axis = zip(positions, self.strides, self.taps(ctx), strict=True)
        padded = [position.scaled(stride).plus(taps) for position, stride, taps in each_axis]
        return unpadded_axes(ctx, padded, shape, self.padding)

    def slide(self, padded: Array, positions: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each offset in the window, its element at every position. The window covers the last axes."""
        for offset in np.ndindex(*self.shape):
            ranges = []
            for within, count, stride, dilation in zip(offset, positions, self.strides, self.dilations, strict=True):
                start = within * dilation
                ranges.append(slice(start, start + count * stride, stride))
            leading = [slice(None)] * (padded.ndim - len(ranges))
            yield offset, padded[(*leading, *ranges)]
