"""What an op's cost rules work with: its node with every size a number, and the rules that many ops share."""

from __future__ import annotations

from abc import ABC, abstractmethod

from tensorglass.ir.nodes import Function
from tensorglass.ir.sizes import Size
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.footprints import Footprint


class CostContext(OpContext, ABC):
    """A node while its FLOPs and its memory traffic are counted."""

    @abstractmethod
    def size(self, size: Size) -> int:
        """The number that a size is taken to be."""

    @abstractmethod
    def flops_of(self, function: Function) -> int:
        """The FLOPs in one call of a function of scalars, such as a combiner."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return tuple(map(self.size, self.result.shape))

    def shape_of(self, operand: int) -> tuple[int, ...]:
        return tuple(map(self.size, self.node.operands[operand].shape))

    def whole(self, operand: int) -> Footprint:
        """The footprint that is all of an operand."""
        return Footprint.whole(self.shape_of(operand))

    def steps(self) -> int:
        """The steps that the op takes for each element: see `Op.steps`."""
        return self.size(self.op.steps(self))
