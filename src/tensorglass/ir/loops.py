"""Loop kernels: statements over flat buffers.

    statement = Node | Store | Prefetch | Local | For | If | Barrier | Shuffle

A node in a block is a scalar that is computed at that point, and is visible to the rest of the block.
Two ops exist only here: `load` reads a buffer, and `index` makes a number of an index.

A kernel means what it does when every loop runs in order. Modes, spaces and barriers only say how a machine gets there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from tensorglass.ir import dtypes
from tensorglass.ir.locations import Location
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.printing import printed
from tensorglass.ir.sizes import Atom, Interval, Size, Symbol, greatest, interval, leaves, substitute
from tensorglass.ir.types import TensorType


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for one tensor, in row-major order. It is indexed by position."""

    name: str
    type: TensorType


@dataclass(frozen=True)
class Clamped(Atom):
    """An index that comes from data: an integer node, clamped so that it is in bounds whatever it is."""

    node: Node
    highest: Size

    def __str__(self) -> str:
        return f"clamp(%{self.node.name or id(self.node)}, {self.highest})"

    @property
    def interval(self) -> Interval:
        return 0, max(0, interval(self.highest)[1])

    @property
    def greatest(self) -> Size:
        return greatest(self.highest)


MOST_LANES = 256
MOST_THREADS = 1024
"""In one block of a GPU."""
WARP = 32


class Mode(StrEnum):
    """How the iterations of a loop run."""

    SERIAL = "serial"
    UNROLLED = "unrolled"
    VECTOR = "vector"
    """All at once, as the lanes of one vector. Such a loop is innermost."""
    PARALLEL = "parallel"
    """On any thread and in any order. Such loops are the outermost of their kernel."""
    BLOCK = "block"
    """Likewise, as the blocks of a GPU."""
    THREAD = "thread"
    """All at once, as the threads of one block. Such loops lie just inside one another."""

    @property
    def is_outermost(self) -> bool:
        return self in (Mode.PARALLEL, Mode.BLOCK)


class Space(StrEnum):
    """Where a buffer that the threads of a block have in common is kept."""

    LOCAL = "local"
    """In ordinary memory, as is every other buffer that a kernel declares."""
    SHARED = "shared"
    PRIVATE = "private"
    """Each thread touches only its own part, and holds that in registers."""


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    index: Size
    value: Node
    location: Location | None = None


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint that an element will be loaded later. It has no effect on results, and may be out of bounds."""

    buffer: Buffer
    index: Size


@dataclass(frozen=True, eq=False)
class Local:
    """Declares a buffer, with nothing in it yet, for the rest of the block."""

    buffer: Buffer
    space: Space = Space.LOCAL


@dataclass(frozen=True, eq=False)
class Barrier:
    """No thread of a block goes on until all have come this far."""


@dataclass(frozen=True, eq=False)
class Shuffle:
    """Row `n` of the target becomes row `n xor distance` of the source. A warp does this in its registers."""

    target: Buffer
    source: Buffer
    distance: int


@dataclass(frozen=True, eq=False)
class For:
    """Runs `variable` from 0 up to `extent`, which is less than the variable's own in a last tile."""

    variable: Symbol
    extent: Size
    mode: Mode
    body: Block


@dataclass(frozen=True, eq=False)
class If:
    condition: Node
    body: Block


Statement: TypeAlias = Node | Store | Prefetch | Local | For | If | Barrier | Shuffle
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Reads its inputs and fills its outputs. A buffer that is both is updated in place."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    location: Location | None = None

    def __str__(self) -> str:
        return printed("kernel", self)

    def __repr__(self) -> str:
        return f"<Kernel @{self.name}>"

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The inputs, and then the outputs that are not among them."""
        return tuple(dict.fromkeys(self.inputs + self.outputs))


def loop_variable(name: str, extent: Size) -> Symbol:
    """With as tight a range as can be stated without the variables of other loops."""
    highest = interval(extent)[1]
    return Symbol(name, int(highest) if highest < float("inf") else greatest(extent))


def statements_in(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements_in(statement.body)


def loaded_by(block: Iterable[Statement]) -> list[Buffer]:
    each = (x for x in statements_in(block) if isinstance(x, Shuffle) or (isinstance(x, Node) and x.op == "load"))
    return list(dict.fromkeys(x.source if isinstance(x, Shuffle) else x.attributes["buffer"] for x in each))


def stored_by(block: Iterable[Statement]) -> list[Buffer]:
    each = (x for x in statements_in(block) if isinstance(x, Shuffle | Store))
    return list(dict.fromkeys(x.target if isinstance(x, Shuffle) else x.buffer for x in each))


def peeled(block: Block, is_wanted: Callable[[Mode], bool]) -> tuple[list[For], Block]:
    """The loops of some modes that lie just inside one another, and what is inside them all."""
    loops = []
    while len(block) == 1 and isinstance(loop := block[0], For) and is_wanted(loop.mode):
        loops.append(loop)
        block = loop.body
    return loops, block


def symbols_of(kernel: Kernel) -> set[Atom]:
    """The symbolic sizes in it."""
    found: list[Size] = [extent for buffer in kernel.buffers for extent in buffer.type.shape]
    for statement in statements_in(kernel.body):
        match statement:
            case Node(attributes={"index": index}) | Store(index=index) | Prefetch(index=index) | For(extent=index):
                found.append(index)
            case Local(buffer):
                found += buffer.type.shape
    found += [x.highest for size in found for x in leaves(size) if isinstance(x, Clamped)]
    return {x for size in found for x in leaves(size) if isinstance(x, Symbol) and x.extent is None}


def nodes_in(index: Size) -> tuple[Node, ...]:
    """The nodes whose values an index needs."""
    clamped = [atom for atom in leaves(index) if isinstance(atom, Clamped)]
    return tuple(atom.node for atom in sorted(clamped, key=str))


def load(buffer: Buffer, index: Size, mask: Node | None = None) -> Node:
    """One element of a buffer. Where `mask` is false, memory is not touched and the result is zero."""
    attributes = {"buffer": buffer, "index": index, "masked": mask is not None}
    operands = nodes_in(index) if mask is None else (mask, *nodes_in(index))
    return Node("load", operands, attributes, TensorType(buffer.type.dtype))


def mask_of(node: Node) -> Node | None:
    return node.operands[0] if node.attributes["masked"] else None


def index_value(index: Size, dtype: dtypes.DType) -> Node:
    return Node("index", nodes_in(index), {"index": index}, TensorType(dtype))


class Substitution:
    """Rewrites scalar nodes and the indices in them, for new values of symbols and of nodes."""

    def __init__(self, symbols: Mapping[Atom, Size], nodes: Mapping[Node, Node] | None = None) -> None:
        self._symbols = symbols
        self._nodes = dict(nodes or {})

    def index(self, index: Size) -> Size:
        clamped: dict[Atom, Size] = {
            atom: Clamped(self.node(atom.node), atom.highest).size
            for atom in leaves(index)
            if isinstance(atom, Clamped)
        }
        return substitute(index, {**self._symbols, **clamped} if clamped else self._symbols)

    def node(self, root: Node) -> Node:
        for node in post_order([root], self._nodes):
            self._nodes[node] = self.rewritten(node)
        return self._nodes[root]

    def define(self, old: Node, new: Node) -> None:
        self._nodes[old] = new

    def rewritten(self, node: Node) -> Node:
        """One node, whose operands have been rewritten."""
        if node.op == "index":
            return index_value(self.index(node.attributes["index"]), node.dtype)
        if node.op == "load":
            mask = mask_of(node)
            index = self.index(node.attributes["index"])
            return load(node.attributes["buffer"], index, mask and self._nodes[mask])
        return node.with_operands(self._nodes[operand] for operand in node.operands)
