"""Cutting a kernel into parts that run one after another, with all threads joining between them.

Each nest of parallel loops is a part, and so is each stretch of serial code between those.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tensorglass.ir import sizes
from tensorglass.ir.loops import (
    Block,
    Buffer,
    For,
    If,
    Local,
    Prefetch,
    Statement,
    loaded_by,
    perfect_nest,
    statements_in,
    stored_by,
)
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.kernels.memory.arena import aligned


@dataclass(frozen=True)
class KernelPart:
    """A piece of a kernel that is one parallel region on the CPU, or one launch on a GPU."""

    loops: Sequence[For]
    """The parallel loops, whose iterations are the tasks or the GPU blocks. Serial code has none."""
    body: Block
    condition: Node | None = None
    """A test of symbolic sizes, if it runs only when they pass it."""

    @property
    def count(self) -> Size:
        """The number of tasks or blocks."""
        return sizes.product(sizes.maximum(loop.extent, 0) for loop in self.loops)

    def with_condition_inside(self) -> "KernelPart":
        """The same, where each task or block tests the condition for itself."""
        if self.condition is None:
            return self
        return KernelPart(self.loops, (*post_order([self.condition]), If(self.condition, self.body)))

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that it loads, stores or prefetches."""
        prefetched = [hint.buffer for hint in statements_in(self.body) if isinstance(hint, Prefetch)]
        return list(dict.fromkeys(loaded_by(self.body) + stored_by(self.body) + prefetched))


def is_outermost_loop(statement: Statement) -> bool:
    """Whether a statement is a loop over CPU tasks or GPU blocks."""
    return isinstance(statement, For) and statement.mode.is_outermost


def is_choice(statement: Statement) -> bool:
    """Whether a statement is an `if` around parallel loops, as a kernel has for each of its schedules."""
    return isinstance(statement, If) and any(map(is_outermost_loop, statement.body))


def tests_only_sizes(condition: Node) -> bool:
    """Whether a condition follows from symbolic sizes, and so can decide whether a part runs."""
    nodes = list(post_order([condition]))
    atoms = (atom for node in nodes if node.op == "index" for atom in sizes.leaves(node.attributes["index"]))
    return all(node.op != "load" for node in nodes) and all(isinstance(x, Symbol) and x.extent is None for x in atoms)


def parts_of(body: Block) -> list[KernelPart]:
    """Cut the body of a kernel into parts. Serial code that stores nothing is dropped."""
    parts: list[KernelPart] = []
    for is_parallel, group in groupby(body, lambda statement: is_outermost_loop(statement) or is_choice(statement)):
        statements = tuple(group)
        if is_parallel:
            for statement in statements:
                if isinstance(statement, If):
                    parts += [replace(part, condition=statement.condition) for part in parts_of(statement.body)]
                    continue
                loops, inside = perfect_nest((statement,), lambda mode: mode.is_outermost)
                parts.append(KernelPart(loops, inside))
        elif stored_by(statements):
            parts.append(KernelPart([], statements))
    return parts


def lasting_buffers(body: Block) -> list[Buffer]:
    """The kernel's temporaries that outlive a part: some part touches them without declaring them."""
    touched: set[Buffer] = set()
    for part in parts_of(body):
        touched |= set(part.buffers) - set(_declared(part.body))
    choices = [statement for statement in body if isinstance(statement, If) and is_choice(statement)]
    chosen = [statement for choice in choices for statement in choice.body]
    return [buffer for buffer in _declared((*body, *chosen)) if buffer in touched]


def _declared(block: Block) -> list[Buffer]:
    return [statement.buffer for statement in block if isinstance(statement, Local)]


class Scratch:
    """The layout of scratch memory: buffers one after another, each aligned."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.offsets: dict[Buffer, Size] = {}
        self.bytes: Size = 0
        for buffer in dict.fromkeys(buffers):
            self.offsets[buffer] = self.bytes
            self.bytes += aligned(sizes.maximum(buffer.type.bytes, 0))
