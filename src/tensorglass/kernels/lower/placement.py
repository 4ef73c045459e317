"""Giving each scalar node a place in a kernel, outside as many loops as it can leave."""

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
    """`block` need only list the nodes that must be computed before a store changes what they read."""
    return _Placer().block(block, None)


@dataclass
class _Frame:
    """A block that is being built."""

    owner: For | If | None
    written: set[Buffer]
    statements: list[Statement] = field(default_factory=list)

    @property
    def is_parallel(self) -> bool:
        return isinstance(self.owner, For) and (self.owner.mode.is_outermost or self.owner.mode is Mode.THREAD)


class _Placer:
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.depth_of: dict[Node, int] = {}

    def block(self, block: Block, owner: For | If | None) -> Block:
        written = {*stored_by(block), *(x.buffer for x in statements_in(block) if isinstance(x, Local))}
        self.frames.append(frame := _Frame(owner, written))
        if frame.is_parallel:
            self.depth_of.clear()  # other threads run this, so it shares no values with what came before
        for statement in block:
            self._statement(statement, frame)
        self.frames.pop()
        self.depth_of = {node: depth for node, depth in self.depth_of.items() if depth < len(self.frames)}
        return tuple(frame.statements)

    def _statement(self, statement: Statement, frame: _Frame) -> None:
        match statement:
            case Node():
                return self._need(statement)
            case Store(_, index, value):
                self._need(value, *nodes_in(index))
            case If(condition):
                self._need(condition)
        if isinstance(statement, For | If):
            statement = replace(statement, body=self.block(statement.body, statement))
        return frame.statements.append(statement)

    def _need(self, *roots: Node) -> None:
        for node in post_order(roots, self.depth_of):
            depth = self.depth_of[node] = self._outermost(node)
            self.frames[depth].statements.append(node)

    def _outermost(self, node: Node) -> int:
        floor = max((self.depth_of[operand] for operand in node.operands), default=0)
        variables = leaves(node.attributes["index"]) if node.op in ("load", "index") else frozenset()
        best = len(self.frames) - 1
        for depth in range(best, floor, -1):
            frame = self.frames[depth]
            if frame.is_parallel or node.attributes.get("buffer") in frame.written:
                break
            # An `if` may be what keeps a load in bounds, so it is left only together with a loop.
            if isinstance(frame.owner, For):
                if frame.owner.variable in variables:
                    break
                best = depth - 1
        return best
