"""Choosing a memory space for each buffer of a GPU block, and inserting barriers against races.

Both follow from the indices. A buffer of which each thread touches only its own slice lives in
registers, and the others go to shared memory while that lasts. A barrier comes before each statement
that has a hazard with what the block has done since the last barrier.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tensorglass.ir import sizes
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import (
    Barrier,
    Block,
    Buffer,
    For,
    If,
    Kernel,
    Local,
    Mode,
    Space,
    Statement,
    Store,
    loaded_by,
    perfect_nest,
    statements_in,
    stored_by,
)
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, leaves
from tensorglass.kernels.lower.parts import is_outermost_loop, lasting_buffers
from tensorglass.kernels.memory.arena import aligned

_SHARED_BYTES = 48 << 10
"""The shared memory that a block may declare on any GPU."""
_MOST_PRIVATE = 256
"""The most elements of one buffer that a thread keeps in registers."""


def with_barriers(kernel: Kernel) -> Kernel:
    """Give a kernel its barriers and memory spaces. Code outside the block loops is run by a single block."""
    body: Block = ()
    lasting = lasting_buffers(kernel.body)
    for is_grid, statements in groupby(kernel.body, is_outermost_loop):
        if is_grid:
            body += tuple(map(_synchronise_grid, statements))
        else:
            body += _synchronise_block(tuple(statements), lasting)
    return replace(kernel, body=body)


def _synchronise_grid(loop: Statement) -> For:
    assert isinstance(loop, For)
    if len(loop.body) == 1 and is_outermost_loop(loop.body[0]):
        return replace(loop, body=(_synchronise_grid(loop.body[0]),))
    return replace(loop, body=_synchronise_block(loop.body))


def _synchronise_block(block: Block, lasting: Container[Buffer] = ()) -> Block:
    """Synchronise the code of one GPU block. The `lasting` buffers outlive it, so they stay in global memory."""
    if block_size(block) <= 1:
        return block
    inserter = _BarrierInserter(_memory_spaces(block, lasting))
    statements, _ = inserter.block(block, _Accesses())
    return statements


def threads_of(statement: Statement) -> tuple[list[For], Block]:
    """The thread loops that a statement begins with, and what is inside them."""
    return perfect_nest((statement,), lambda mode: mode is Mode.THREAD)


def block_size(block: Block) -> int:
    """The threads that a GPU block needs to run this code."""
    return max((_thread_count(threads_of(statement)[0]) for statement in statements_in(block)), default=1)


def _thread_count(threads: Sequence[For]) -> int:
    return sizes.estimate(sizes.product(loop.extent for loop in threads))


def _is_thread_loop(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.mode is Mode.THREAD


def block_level_statements(block: Block) -> Iterator[Statement]:
    """The statements that a whole GPU block runs together, down to and including its outermost thread loops."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If) and not _is_thread_loop(statement):
            yield from block_level_statements(statement.body)


# Memory spaces


def private_lengths(block: Block) -> dict[Buffer, int | None]:
    """For each buffer, how many elements each thread has to itself, or None if threads touch one another's."""
    found: defaultdict[Buffer, set[int | None]] = defaultdict(set)
    for statement in block_level_statements(block):
        threads, inside = threads_of(statement)
        accesses = statements_in(inside) if threads else [statement]
        for access in accesses:
            if isinstance(access, Store):
                found[access.buffer].add(_private_length(access.buffer, access.index, threads))
            elif isinstance(access, Node) and access.op == "load":
                buffer = access.attributes["buffer"]
                found[buffer].add(_private_length(buffer, access.attributes["index"], threads))
    return {buffer: lengths.pop() if len(lengths) == 1 else None for buffer, lengths in found.items()}


def _private_length(buffer: Buffer, index: Size, threads: Sequence[For]) -> int | None:
    """The `length` for which an index is `thread * length + offset`, with the same offset in every thread."""
    if not threads:
        return None
    length = buffer.type.size // _thread_count(threads)
    if not isinstance(length, int) or length > _MOST_PRIVATE:
        return None
    thread = flatten([loop.variable.size for loop in threads], [loop.extent for loop in threads])
    offset = index - length * thread
    is_uniform = leaves(offset).isdisjoint(loop.variable for loop in threads)
    return length if is_uniform and sizes.within(offset, length) else None


def _memory_spaces(block: Block, lasting: Container[Buffer]) -> dict[Buffer, Space]:
    """Choose the buffers for registers and, smallest first, for shared memory. The rest are left out."""
    private_length = private_lengths(block)
    declared = dict.fromkeys(local.buffer for local in block_level_statements(block) if isinstance(local, Local))
    candidates = [buffer for buffer in declared if buffer in private_length and buffer not in lasting]
    spaces = {}
    room = _SHARED_BYTES
    for buffer in sorted(candidates, key=lambda buffer: sizes.estimate(buffer.type.bytes)):
        size = aligned(buffer.type.bytes)
        if private_length[buffer]:
            spaces[buffer] = Space.PRIVATE
        elif isinstance(size, int) and 0 < size <= room:
            spaces[buffer] = Space.SHARED
            room -= size
    return spaces


# Barriers


@dataclass(frozen=True)
class _Accesses:
    """The buffers that some code loads and stores, among those that threads share."""

    loaded: frozenset[Buffer] = frozenset()
    stored: frozenset[Buffer] = frozenset()

    def __or__(self, other: "_Accesses") -> "_Accesses":
        return _Accesses(self.loaded | other.loaded, self.stored | other.stored)

    def races_with(self, later: "_Accesses") -> bool:
        """Whether there is a read-after-write, write-after-write or write-after-read hazard."""
        return bool(self.stored & (later.loaded | later.stored) or self.loaded & later.stored)


class _BarrierInserter:
    """A forward dataflow pass, whose state is the accesses that are `pending` since the last barrier."""

    def __init__(self, spaces: Mapping[Buffer, Space]) -> None:
        self._spaces = spaces
        self._private = {buffer for buffer, space in spaces.items() if space is Space.PRIVATE}

    def block(self, block: Block, pending: _Accesses) -> tuple[Block, _Accesses]:
        statements: list[Statement] = []
        for statement in block:
            if isinstance(statement, Local):
                statement = replace(statement, space=self._spaces.get(statement.buffer, Space.LOCAL))
            elif isinstance(statement, For | If) and not _is_thread_loop(statement):
                body, after = self._body(statement, pending)
                statement = replace(statement, body=body)
                pending |= after  # the body and its barriers may not run at all
            else:
                accesses = self._accesses_of(statement)
                if pending.races_with(accesses):
                    statements.append(Barrier())
                    pending = _Accesses()
                pending |= accesses
            statements.append(statement)
        return tuple(statements), pending

    def _body(self, statement: For | If, pending: _Accesses) -> tuple[Block, _Accesses]:
        body, after = self.block(statement.body, pending)
        # The body of a loop also follows itself, so iterate to a fixed point.
        while isinstance(statement, For) and (pending | after) != pending:
            pending |= after
            body, after = self.block(statement.body, pending)
        return body, after

    def _accesses_of(self, statement: Statement) -> _Accesses:
        declared = {local.buffer for local in statements_in([statement]) if isinstance(local, Local)}
        private = self._private | declared
        loaded = frozenset(loaded_by([statement])) - private
        stored = frozenset(stored_by([statement])) - private
        return _Accesses(loaded, stored)
