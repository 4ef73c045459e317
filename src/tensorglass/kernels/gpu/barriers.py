"""Settling what the threads of a block have in common: where each such buffer is kept, and where they must wait."""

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
    peeled,
    statements_in,
    stored_by,
)
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, leaves
from tensorglass.kernels.lower.parts import is_outermost_loop, lasting_buffers
from tensorglass.kernels.memory.arena import aligned

_SHARED_BYTES = 48 << 10
"""What a block may declare on any GPU."""
_MOST_PRIVATE = 256


def synchronised(kernel: Kernel) -> Kernel:
    """What lies outside the loops over blocks is run by one block. The kernel's own temporaries outlast each part."""
    body: Block = ()
    lasting = lasting_buffers(kernel.body)
    for is_spread, group in groupby(kernel.body, is_outermost_loop):
        statements = tuple(group)
        body += tuple(map(_in_blocks, statements)) if is_spread else _synchronised(statements, lasting)
    return replace(kernel, body=body)


def _in_blocks(loop: Statement) -> For:
    assert isinstance(loop, For)
    goes_on = len(loop.body) == 1 and is_outermost_loop(loop.body[0])
    return replace(loop, body=(_in_blocks(loop.body[0]),) if goes_on else _synchronised(loop.body))


def _synchronised(block: Block, lasting: Container[Buffer] = ()) -> Block:
    return _Synchroniser(_spaces(block, lasting)).block(block, _Touched())[0] if block_size(block) > 1 else block


def threads_of(statement: Statement) -> tuple[list[For], Block]:
    """The loops bound to threads that a statement begins with, and what is inside them."""
    return peeled((statement,), lambda mode: mode is Mode.THREAD)


def block_size(block: Block) -> int:
    return max((_count(threads_of(statement)[0]) for statement in statements_in(block)), default=1)


def _count(threads: Sequence[For]) -> int:
    return sizes.estimate(sizes.product(loop.extent for loop in threads))


def common_statements(block: Block) -> Iterator[Statement]:
    """Those that belong to a whole block. The outermost loop over its threads is one, but not what is inside."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If) and not threads_of(statement)[0]:
            yield from common_statements(statement.body)


def part_of_each_thread(block: Block) -> dict[Buffer, int | None]:
    """For each buffer, how many elements each thread has to itself, or None if threads touch one another's."""
    found: defaultdict[Buffer, set[int | None]] = defaultdict(set)
    for statement in common_statements(block):
        threads, inside = threads_of(statement)
        for access in statements_in(inside) if threads else inside:
            if isinstance(access, Store):
                found[access.buffer].add(_own_length(access.buffer, access.index, threads))
            elif isinstance(access, Node) and access.op == "load":
                buffer = access.attributes["buffer"]
                found[buffer].add(_own_length(buffer, access.attributes["index"], threads))
    return {buffer: lengths.pop() if len(lengths) == 1 else None for buffer, lengths in found.items()}


def _own_length(buffer: Buffer, index: Size, threads: Sequence[For]) -> int | None:
    if not (threads and isinstance(length := buffer.type.size // _count(threads), int) and length <= _MOST_PRIVATE):
        return None
    rest = index - length * flatten([loop.variable.size for loop in threads], [loop.extent for loop in threads])
    return length if sizes.within(rest, length) and not leaves(rest) & {loop.variable for loop in threads} else None


def _spaces(block: Block, lasting: Container[Buffer]) -> dict[Buffer, Space]:
    own, room, spaces = part_of_each_thread(block), _SHARED_BYTES, {}
    declared = dict.fromkeys(
        x.buffer for x in common_statements(block) if isinstance(x, Local) and x.buffer not in lasting
    )
    for buffer in sorted(filter(own.__contains__, declared), key=lambda buffer: sizes.estimate(buffer.type.bytes)):
        if own.get(buffer):
            spaces[buffer] = Space.PRIVATE
        elif isinstance(length := aligned(buffer.type.bytes), int) and 0 < length <= room:
            spaces[buffer], room = Space.SHARED, room - length
    return spaces


@dataclass(frozen=True)
class _Touched:
    """Since the last barrier."""

    loaded: frozenset[Buffer] = frozenset()
    stored: frozenset[Buffer] = frozenset()

    def __or__(self, other: "_Touched") -> "_Touched":
        return _Touched(self.loaded | other.loaded, self.stored | other.stored)

    def meets(self, later: "_Touched") -> bool:
        return bool(self.stored & (later.loaded | later.stored) or self.loaded & later.stored)


class _Synchroniser:
    def __init__(self, spaces: Mapping[Buffer, Space]) -> None:
        self._spaces = spaces
        self._private = {buffer for buffer, space in spaces.items() if space is Space.PRIVATE}

    def block(self, block: Block, touched: _Touched) -> tuple[Block, _Touched]:
        statements: list[Statement] = []
        for statement in block:
            if isinstance(statement, Local):
                statement = replace(statement, space=self._spaces.get(statement.buffer, Space.LOCAL))
            elif isinstance(statement, For | If) and not threads_of(statement)[0]:
                body, after = self._body(statement, touched)
                statement, touched = replace(statement, body=body), touched | after  # it may not run at all
            else:
                if touched.meets(own := self._touched_by(statement)):
                    statements.append(Barrier())
                    touched = _Touched()
                touched |= own
            statements.append(statement)
        return tuple(statements), touched

    def _body(self, statement: For | If, touched: _Touched) -> tuple[Block, _Touched]:
        """That of a loop may also come after itself."""
        body, after = self.block(statement.body, touched)
        while isinstance(statement, For) and touched | after != touched:
            body, after = self.block(statement.body, touched := touched | after)
        return body, after

    def _touched_by(self, statement: Statement) -> _Touched:
        own = self._private | {x.buffer for x in statements_in([statement]) if isinstance(x, Local)}
        return _Touched(frozenset(loaded_by([statement])) - own, frozenset(stored_by([statement])) - own)
