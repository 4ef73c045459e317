"""The parts of a kernel, which run one after another: each nest of outermost loops, and each stretch between."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tensorglass.ir import sizes
from tensorglass.ir.loops import (
    Block,
    Buffer,
    For,
    Local,
    Prefetch,
    Statement,
    loaded_by,
    peeled,
    statements_in,
    stored_by,
)
from tensorglass.ir.sizes import Size
from tensorglass.kernels.memory.arena import aligned


@dataclass(frozen=True)
class Part:
    loops: Sequence[For]
    """Their iterations are its tasks, or its blocks."""
    body: Block

    @property
    def count(self) -> Size:
        return sizes.product(sizes.maximum(loop.extent, 0) for loop in self.loops)

    @property
    def buffers(self) -> list[Buffer]:
        """Those that it touches."""
        hinted = [x.buffer for x in statements_in(self.body) if isinstance(x, Prefetch)]
        return list(dict.fromkeys(loaded_by(self.body) + stored_by(self.body) + hinted))


def is_outermost_loop(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.mode.is_outermost


def parts_of(body: Block) -> list[Part]:
    parts: list[Part] = []
    for is_spread, group in groupby(body, is_outermost_loop):
        statements = tuple(group)
        if is_spread:
            parts += [Part(*peeled((statement,), lambda mode: mode.is_outermost)) for statement in statements]
        elif stored_by(statements):
            parts.append(Part([], statements))
    return parts


def lasting_buffers(body: Block) -> list[Buffer]:
    """Those that the kernel declares, and that some part touches without declaring them itself."""
    touched = {buffer for part in parts_of(body) for buffer in set(part.buffers) - set(_declared(part.body))}
    return [buffer for buffer in _declared(body) if buffer in touched]


def _declared(block: Block) -> list[Buffer]:
    return [statement.buffer for statement in block if isinstance(statement, Local)]


class Scratch:
    """Buffers one after another."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.offsets: dict[Buffer, Size] = {}
        self.bytes: Size = 0
        for buffer in dict.fromkeys(buffers):
            self.offsets[buffer] = self.bytes
            self.bytes += aligned(sizes.maximum(buffer.type.bytes, 0))
