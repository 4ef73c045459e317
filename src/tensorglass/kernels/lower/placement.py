"""Placing each scalar node in a kernel, as far out as it can go: loop-invariant code motion (LICM)."""

from dataclasses import dataclass, field, replace

from tensorglass.ir.loops import (
    Block,
    Buffer,
    For,
    If,
    Local,
    Mode,
    Statement,
    Store,
    nodes_in,
    statements_in,
    stored_by,
)
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import leaves


def place_nodes(block: Block) -> Block:
    """Make a statement of every node that the stores and conditions of a block need.

    `block` need only list the nodes that must be computed before a store changes what they read.
    """
    return _Placer().block(block, None)


@dataclass
class _OpenBlock:
    """A block that is being built."""

    owner: For | If | None
    written: set[Buffer]
    """The buffers that it stores to or declares. Loads of those cannot be hoisted out of it."""
    statements: list[Statement] = field(default_factory=list)

    @property
    def is_parallel(self) -> bool:
        if not isinstance(self.owner, For):
            return False
        return self.owner.mode.is_outermost or self.owner.mode is Mode.THREAD


class _Placer:
    """Rebuilds a block, appending each node to the outermost open block in which it is valid."""

    def __init__(self) -> None:
        self.open_blocks: list[_OpenBlock] = []
        self.depth_of: dict[Node, int] = {}
        """For each node in scope, the open block that computes it."""

    def block(self, block: Block, owner: For | If | None) -> Block:
        declared = [local.buffer for local in statements_in(block) if isinstance(local, Local)]
        current = _OpenBlock(owner, {*stored_by(block), *declared})
        self.open_blocks.append(current)
        if current.is_parallel:
            self.depth_of.clear()  # other threads run this, so it shares no values with what came before
        for statement in block:
            self._statement(statement, current)
        self.open_blocks.pop()
        closed = len(self.open_blocks)
        self.depth_of = {node: depth for node, depth in self.depth_of.items() if depth < closed}
        return tuple(current.statements)

    def _statement(self, statement: Statement, current: _OpenBlock) -> None:
        match statement:
            case Node():
                self._place(statement)
                return
            case Store(_, index, value):
                self._place(value, *nodes_in(index))
            case If(condition):
                self._place(condition)
        if isinstance(statement, For | If):
            statement = replace(statement, body=self.block(statement.body, statement))
        current.statements.append(statement)

    def _place(self, *roots: Node) -> None:
        for node in post_order(roots, self.depth_of):
            depth = self._outermost_depth(node)
            self.depth_of[node] = depth
            self.open_blocks[depth].statements.append(node)

    def _outermost_depth(self, node: Node) -> int:
        deepest_operand = max((self.depth_of[operand] for operand in node.operands), default=0)
        variables = leaves(node.attributes["index"]) if node.op in ("load", "index") else frozenset()
        best = len(self.open_blocks) - 1
        for depth in range(best, deepest_operand, -1):
            current = self.open_blocks[depth]
            if current.is_parallel or node.attributes.get("buffer") in current.written:
                break
            # An `if` may be what keeps a load in bounds, so a node leaves one only to leave a loop too.
            if isinstance(current.owner, For):
                if current.owner.variable in variables:
                    break
                best = depth - 1
        return best
