"""Range analysis of a product's factors: which tensors hold small integers, perhaps less a zero point and scaled."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.passes.rules.constant_folding import has_data
from tensorglass.passes.rules.views import REARRANGING, source_of, viewed
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.elementwise.dot_products import fits_s16
from tensorglass.tracing import graph

_DEEPEST = 8
"""The longest chain of ops that is followed from a factor."""


@dataclass(frozen=True)
class PerAxis:
    """A scale or a zero point: a scalar, or a vector that is repeated along all axes of a tensor but one."""

    values: Node
    axis: int | None = None

    @staticmethod
    def of(spread: Node) -> PerAxis | None:
        """What a broadcast repeats, if that varies along at most one axis."""
        if spread.op != "broadcast":
            return None
        (source,) = spread.operands
        pairs = zip(OpContext(spread)["dimensions"], source.shape, strict=True)
        long = {axis: extent for axis, extent in pairs if extent != 1}
        return PerAxis(graph.reshape(source, list(long.values())), next(iter(long), None)) if len(long) <= 1 else None

    def after(self, view: Node) -> PerAxis | None:
        """The same for a reshape or a transpose of the tensor."""
        if self.axis is None:
            return self
        return PerAxis(self.values, view.attributes["dimensions"].index(self.axis)) if view.op == "transpose" else None


@dataclass(frozen=True)
class Codes:
    """Integers as they are stored, in 8 bits, from which a zero point is to be subtracted.

    The zero point is held in s16, but its values are codes too, so a convolution can use it as padding.
    """

    stored: Node
    zero: PerAxis | None = None

    def after(self, view: Node) -> Codes | None:
        zero = self.zero and self.zero.after(view)
        return Codes(viewed(self.stored, view), zero) if zero or not self.zero else None


@dataclass(frozen=True)
class Integers:
    """A tensor whose values are small integers, rebuilt in s16, with bounds on them."""

    node: Node
    least: int
    greatest: int
    codes: Codes | None = None
    """The same values, if they come from 8 bits."""

    @property
    def magnitude(self) -> int:
        return max(-self.least, self.greatest)

    def fits(self, dtype: DType) -> bool:
        low, high = dtype.range
        return low <= self.least and self.greatest <= high

    def after(self, view: Node) -> Integers:
        return replace(self, node=viewed(self.node, view), codes=self.codes and self.codes.after(view))


@dataclass(frozen=True)
class Dequantised:
    """A factor that is integers times constant scales."""

    integers: Integers
    scales: PerAxis
    magnitudes: np.ndarray
    """Those of the scales."""


def converted(node: Node, dtype: DType) -> Node:
    """A conversion that is known to keep every value. It undoes a widening, rather than follow one."""
    if node.op == "convert" and node.operands[0].dtype is dtype and dtype.bits < node.dtype.bits:
        return node.operands[0]
    return node if node.dtype is dtype else graph.apply("convert", node, type=TensorType(dtype, node.shape))


def as_integers(node: Node, depth: int = _DEEPEST) -> Integers | None:
    """A tensor as integers that fit s16, if range analysis shows that it is such: `convert(u8) - zero_point`, say."""
    dtype = node.dtype
    if fits_s16(dtype):
        return Integers(converted(node, dtypes.s16), *_range_of(node), Codes(node) if dtype.bits == 8 else None)
    if not depth or dtype not in (dtypes.s32, dtypes.f32):  # in which arithmetic on such integers is exact
        return None
    if has_data(node):
        return _constant_integers(node)
    if node.op not in ("convert", "add", "subtract", "broadcast", *REARRANGING):
        return None
    parts = [part for operand in node.operands if (part := as_integers(operand, depth - 1))]
    if len(parts) < len(node.operands):
        return None
    first, last = parts[0], parts[-1]
    if node.op == "convert":
        return first
    if node.op in REARRANGING:
        return first.after(node)

    rebuilt = Node(node.op, tuple(part.node for part in parts), node.attributes, TensorType(dtypes.s16, node.shape))
    result = Integers(rebuilt, first.least, first.greatest)
    if node.op == "add":
        result = Integers(rebuilt, first.least + last.least, first.greatest + last.greatest)
    elif node.op == "subtract":
        codes = _with_zero_point(first.codes, last)
        result = Integers(rebuilt, first.least - last.greatest, first.greatest - last.least, codes)
    return result if result.fits(dtypes.s16) else None


def _with_zero_point(codes: Codes | None, subtracted: Integers) -> Codes | None:
    """The codes with what is subtracted from them as their zero point, if it can be one."""
    if not codes or codes.zero or not subtracted.fits(codes.stored.dtype):
        return None
    zero = PerAxis.of(subtracted.node)
    return Codes(codes.stored, zero) if zero else None


def _range_of(node: Node) -> tuple[int, int]:
    """Bounds on narrow integers. Weights often use only a part of their dtype's range."""
    node = source_of(node)
    if not has_data(node) or node.tensor.size == 0 or node.dtype.bits < 8:
        return node.dtype.range
    value = node.attributes["value"]
    return int(value.min()), int(value.max())


def _constant_integers(node: Node) -> Integers | None:
    value = node.attributes["value"]
    low, high = dtypes.s16.range
    is_whole = value.size and np.isfinite(value).all() and (value == np.trunc(value)).all()
    if not is_whole or value.min() < low or value.max() > high:
        return None
    return Integers(graph.constant(value, dtypes.s16), int(value.min()), int(value.max()))


def as_dequantised(node: Node, depth: int = _DEEPEST) -> Dequantised | None:
    """A tensor of f32 as small integers times finite constants, if it is written so."""
    if node.op in REARRANGING and depth:
        inner = as_dequantised(node.operands[0], depth - 1)
        scales = inner and inner.scales.after(node)
        return Dequantised(inner.integers.after(node), scales, inner.magnitudes) if inner and scales else None
    if node.op != "multiply" or node.dtype is not dtypes.f32:
        return None
    for steps, spread in node.operands, node.operands[::-1]:
        scales = PerAxis.of(spread)
        if not scales or not has_data(spread.operands[0]):
            continue
        magnitudes = np.abs(spread.operands[0].attributes["value"])
        # An infinite scale would make NaN of a single zero, and only infinity of a sum.
        if np.isfinite(magnitudes).all() and (integers := as_integers(steps)):
            return Dequantised(integers, scales, magnitudes)
    return None
