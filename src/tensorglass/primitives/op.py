"""The record that says everything about one op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.loops import Buffer
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Index, Size
from tensorglass.ir.types import TensorType, Type, tensors_in
from tensorglass.primitives.attributes import Attribute
from tensorglass.primitives.footprints import Footprint
from tensorglass.primitives.scalar import Scalar

if TYPE_CHECKING:
    from tensorglass.primitives.context import OpContext
    from tensorglass.primitives.costing import CostContext
    from tensorglass.primitives.scope import Scope


class Category(Enum):
    """The kind of loops that an op takes, which decides how it may be fused and gives its default cost rules."""

    ELEMENTWISE = auto()
    VIEW = auto()
    """Each element is found in an operand, so the op can become index arithmetic in its users."""
    REDUCTION = auto()
    PRODUCT = auto()
    MULTI_NEST = auto()
    """The op takes several loop nests."""
    COMPOSITE = auto()
    """The op has no loops of its own, and is replaced by its decomposition before fusion."""
    LIBRARY = auto()
    """The op is left to NumPy, even in a native program."""
    STRUCTURE = auto()
    """The op computes no elements itself: parameters, constants, tuples and control flow."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """The definition of an op: its signature, its meaning, its lowering to loops and its costs.

    The checker, the interpreter, the compiler and `stats` all read this record, so none has a table of ops of its own.
    """

    name: str
    doc: str
    category: Category
    arity: int | None
    """The number of operands, or None if the type rule decides."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    kinds: Kind = Kind.DATA
    """The dtypes that it is defined on."""

    infer: Callable[[OpContext], Type]
    """The type rule, which also verifies the operands and the attributes."""
    peers: tuple[int, int | None] = (0, 0)
    """The range of the operands that share a dtype, which a literal among them takes."""
    inspects: int = 0
    """For a STRUCTURE op: how many first operands its type rule must see. It only passes the others on."""
    reference: Callable[..., Any]
    """The result in NumPy, or a `Jump`, from an `Evaluation` and the values of the operands."""
    decompose: Callable[..., Node] | None = None
    """For a composite: its result in simpler ops, from the `OpContext` and the operands. That is its meaning."""
    decomposes_early: bool = False
    """Whether a composite goes before inlining, because it needs HLO's layouts or has no structure worth keeping."""
    element: Callable[[Scope, Index], Scalar | Sequence[Scalar]] | None = None
    """One element of the result, or one of each if there are several results."""
    fill: Callable[[Scope, Sequence[Buffer]], None] | None = None
    """For an op without `element`: the nests that write its results."""
    updates: Callable[[OpContext], int] = lambda ctx: 0
    """How many of the first operands `fill` expects to find already in the results."""
    lands: Callable[[OpContext, Index], Index] | None = None
    """For a view that only rearranges: where in the result an element of the operand ends up."""
    native: Callable[..., Scalar] | None = None
    """For an op on scalars: simpler ops or instructions, from scalar operands and the `OpContext`."""

    weight: int = 0
    """Roughly the instructions that one element takes, not counting loads."""
    steps: Callable[[OpContext], Size] = lambda ctx: 1
    """How many times that is spent on each element: the length of a sum, for instance."""
    rereads: Callable[[OpContext, int], bool] = lambda ctx, operand: False
    """Whether it may read an element of the operand at this position many times."""
    sharers: Callable[[OpContext], Size] | None = None
    """For an op whose rows share its other operands: how many rows do. A single one needs another schedule."""
    commutative: bool = False
    identity: Callable[[DType], Any] | None = None
    """For an op that may reduce in any order: the value that changes nothing."""

    flops: int | Callable[[CostContext, Footprint], int] | None = None
    """The FLOPs for each element, or a rule for the FLOPs in a part of the result.

    By default an elementwise op takes one, a view or a STRUCTURE op none, and a composite those of its decomposition.
    Otherwise they are unknown.
    """
    reads: Callable[[CostContext, Footprint], Sequence[Footprint | None]] | None = None
    """The part of each of the first operands that a part of the result needs. None, or no entry, is all of one.

    By default an elementwise op reads the same positions, and any other op reads everything.
    """
    reads_sparsely: bool = False
    """Whether even the whole result may need only a part of an operand, as with a slice."""
    writes: Callable[[CostContext], Footprint] | None = None
    """For an op that `updates`: the part that it overwrites. Its `reads` leaves out what it merely keeps."""
    moves_data: bool = True
    """Whether it reads and writes memory itself. By default a STRUCTURE op does not."""
    aliases: bool = False
    """Whether its result is the very memory of its operands."""
    runs_callees: bool = False
    """Whether its functions run as programs of their own, rather than inside a kernel as a combiner does."""

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def cost(self, ctx: OpContext) -> Size:
        """Roughly the instructions that a node of this op takes, for the compiler's own decisions."""
        result = next(tensors_in(ctx.node.type), None)
        if result is None:
            return 0
        return result.size * self.steps(ctx) * max(self.weight, 1)


OPS: dict[str, Op] = {}


def every_operand(ctx: OpContext, operand: int) -> bool:
    """The `rereads` of an op that may do so with any of its operands."""
    return True


def same_positions(ctx: CostContext, wanted: Footprint) -> list[Footprint | None]:
    """The `reads` of an elementwise op. An operand of another shape, such as a bound of `clamp`, is read whole."""
    shape = ctx.node.shape if isinstance(ctx.node.type, TensorType) else None
    return [wanted if isinstance(type, TensorType) and type.shape == shape else None for type in ctx.types]


_DEFAULTS: Mapping[Category, Mapping[str, Any]] = {
    Category.ELEMENTWISE: {"flops": 1, "reads": same_positions},
    Category.VIEW: {"flops": 0},
    Category.STRUCTURE: {"flops": 0, "moves_data": False},
}


def define(name: str, doc: str, category: Category, **fields: Any) -> Op:
    """Add an op to `OPS`. The cost rules that it does not bring are those of its category."""
    assert name not in OPS, f"{name} is defined twice"
    fields = {**_DEFAULTS.get(category, {}), **fields}
    OPS[name] = Op(name=name, doc=doc, category=category, **fields)
    return OPS[name]
