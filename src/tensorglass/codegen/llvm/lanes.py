"""The lanes of a vector loop: which are active, and moving values between them."""

from __future__ import annotations

from dataclasses import dataclass

from tensorglass.codegen.llvm.writer import LLVMValue, Writer, vector
from tensorglass.ir.sizes import Symbol


@dataclass(frozen=True)
class Lanes:
    """The iterations of the enclosing vector loop, one in each lane. `Lanes()` stands for scalar code."""

    variable: Symbol | None = None
    width: int = 0
    """A power of two, since LLVM keeps no other vectors in registers from one block to the next."""
    count: int = 0
    """How many lanes can be active. The others only pad the vector to its width."""
    mask: LLVMValue | None = None
    """Which lanes are active, where that is known only at run time."""

    @property
    def active(self) -> LLVMValue | None:
        """The mask of the active lanes, whether constant or not, or None if all lanes are active."""
        if self.mask or self.count == self.width:
            return self.mask
        return prefix_mask(self.count, self.width)

    def where(self, writer: Writer, condition: LLVMValue | None) -> Lanes:
        """These lanes, with only those active in which a condition also holds."""
        if condition is None:
            return self
        mask = writer.splat(condition, self.width)
        if self.active:
            mask = writer.binary("and", mask, self.active)
        return Lanes(self.variable, self.width, self.count, mask)


def prefix_mask(count: int, width: int) -> LLVMValue:
    """A constant mask that selects the first `count` lanes."""
    return vector((int(lane < count) for lane in range(width)), "i1")


def transposed(writer: Writer, rows: list[LLVMValue]) -> list[LLVMValue]:
    """The columns of a matrix whose rows are vectors, by shuffles alone. Both sizes are powers of two.

    Short rows are first concatenated, so that the matrix is a line of squares. Then each stage swaps the
    off-diagonal blocks of sub-squares that are twice as large as those of the stage before.
    """
    side = rows[0].lanes
    while len(rows) > side:
        uppers = [row for start in range(0, len(rows), 2 * side) for row in range(start, start + side)]
        concatenation = range(2 * rows[0].lanes)
        rows = [writer.mix(rows[row], rows[row + side], concatenation) for row in uppers]
    width = rows[0].lanes
    for stage in range(side.bit_length() - 1):
        block = 1 << stage
        upper = [width + lane - block if lane & block else lane for lane in range(width)]
        lower = [width + lane if lane & block else lane + block for lane in range(width)]
        rows = [
            writer.mix(rows[row & ~block], rows[row | block], lower if row & block else upper) for row in range(side)
        ]
    return rows
