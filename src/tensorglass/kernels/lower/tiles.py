"""Tiles: the local buffers that a schedule adds, for packed copies and for accumulators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorglass.ir import sizes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.indexing import flatten, unflatten
from tensorglass.ir.loops import Block, Buffer, Local, Mode, Store, load
from tensorglass.ir.nests import Axis
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, substitute
from tensorglass.ir.types import TensorType
from tensorglass.kernels.schedule.schedules import Loop


class Tile:
    """Local buffers, one for each dtype, with an element for every point of some loops.

    Loads and stores are at the current point of the loops, except for the variables that `at` gives.
    """

    def __init__(self, name: str, dtypes: Sequence[DType], loops: Sequence[Loop]) -> None:
        self.loops = loops
        shape = tuple(map(padded_extent, loops))
        self.buffers = [Buffer(name, TensorType(dtype, shape)) for dtype in dtypes]
        self.index = flatten([loop.axis.symbol.size for loop in loops], shape)

    def declare(self) -> Block:
        return tuple(map(Local, self.buffers))

    def load(self, at: Mapping[Atom, Size] | None = None) -> list[Node]:
        index = substitute(self.index, at or {})
        return [load(buffer, index) for buffer in self.buffers]

    def store(self, values: Sequence[Node], at: Mapping[Atom, Size] | None = None) -> Block:
        index = substitute(self.index, at or {})
        stores = [Store(buffer, index, value) for buffer, value in zip(self.buffers, values, strict=True)]
        # All values are computed first, since each may read what another's store overwrites.
        return *values, *stores


def padded_extent(loop: Loop) -> Size:
    """The length of a tile along a loop."""
    extent = loop.axis.longest
    if loop.mode is Mode.VECTOR and isinstance(extent, int):
        return sizes.next_power_of_two(extent)  # whole vectors can stay in registers
    if loop.is_reduced and loop.mode is Mode.PARALLEL:
        return sizes.maximum(extent, 1)  # an empty sum still has a result
    return extent


def rolled(loops: Sequence[Loop]) -> list[Loop]:
    """The same loops, with the unrolled ones made serial."""
    return [replace(loop, mode=Mode.SERIAL) if loop.mode is Mode.UNROLLED else loop for loop in loops]


def point_at(number: Size, axes: Sequence[Axis]) -> dict[Atom, Size]:
    """The value of each variable in iteration `number` of some nested loops."""
    values = unflatten(number, [axis.extent for axis in axes])
    return {axis.symbol: value for axis, value in zip(axes, values, strict=True)}
