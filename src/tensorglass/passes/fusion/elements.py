"""One element of a node, as a scalar expression over loads. This is where views become index arithmetic."""

from collections.abc import Container, Mapping, Sequence

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error, Refusal
from tensorglass.ir.indexing import flatten, unflatten
from tensorglass.ir.loops import Buffer, load
from tensorglass.ir.modules import Module
from tensorglass.ir.nests import Axis
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.sizes import Index, Shape, Size
from tensorglass.ir.types import TensorType, tensors_in
from tensorglass.primitives import OPS, scalar
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import Category
from tensorglass.primitives.scalar import Scalar
from tensorglass.primitives.scope import Draft, NestBuilder, Scope


def is_inlinable(node: Node) -> bool:
    """Whether any one element can be computed on its own, without a loop."""
    return OPS[node.op].category in (Category.ELEMENTWISE, Category.VIEW)


def is_scalar_constant(node: Node) -> bool:
    return node.op == "constant" and isinstance(node.type, TensorType) and not node.shape


def domain(node: Node) -> Shape:
    """The shape of its result, or of each if there are several."""
    return next(tensors_in(node.type)).shape


class Elements:
    """Computes elements for one nest."""

    def __init__(
        self,
        module: Module,
        draft: Draft,
        memory: Mapping[Node, tuple[Buffer, Size]],
        row: Axis | None = None,
    ) -> None:
        """`memory` has a buffer for each node that is to be loaded, and the position that it starts at."""
        self.module, self.memory, self.row = module, memory, row
        self.nest = NestBuilder(draft, [row] if row else [])
        self.at_hand: dict[Node, Sequence[Scalar]] = {}
        """The nodes whose element at this point of the nest is the only one that is ever asked for."""
        self.reads: list[tuple[Node, Size]] = []
        self._known: dict[tuple[Node, Index, Scalar | None], Scalar] = {}

    def axes(self, shape: Shape) -> Index:
        """An index that runs over `shape`. The row, if there is one, stands for the first axes."""
        if not self.row:
            return self.nest.axes(shape)
        count = next(n for n in range(len(shape) + 1) if sizes.product(shape[:n]) == self.row.extent)
        return unflatten(self.row.symbol.size, shape[:count]) + self.nest.axes(shape[count:])

    def scope(self, node: Node, mask: Scalar | None = None) -> Scope:
        return _Scope(node, self, mask)

    def compute(self, node: Node, index: Index, mask: Scalar | None = None) -> Sequence[Scalar]:
        if node.op == "get-tuple-element":
            return [self.at_hand[node.operands[0]][node.attributes["index"]]]
        element = OPS[node.op].element
        assert element
        result = element(self.scope(node, mask), index)
        return [result] if isinstance(result, Scalar) else result

    def read(self, node: Node, index: Index, mask: Scalar | None = None) -> Scalar:
        if node in self.at_hand:
            return self.at_hand[node][0]
        if node.tensor.size == 1:
            index, mask = (0,) * len(index), None
        if (node, index, mask) not in self._known:
            self._known[node, index, mask] = self._read(node, index, mask)
        return self._known[node, index, mask]

    def _read(self, node: Node, index: Index, mask: Scalar | None) -> Scalar:
        if node.tensor.size == 0:
            return scalar.constant(0, node.dtype)  # only ever under a mask that is false
        if node in self.memory:
            (buffer, start), position = self.memory[node], flatten(index, node.shape)
            self.reads.append((node, position))
            return Scalar(load(buffer, position - start, mask.node if mask else None))
        if is_scalar_constant(node):
            return scalar.constant(node.attributes["value"], node.dtype)
        if not is_inlinable(node):
            raise _not_scalar_code(node)
        return self.compute(node, index, mask)[0]


def _not_scalar_code(node: Node) -> Error:
    what = "a tensor constant" if node.op == "constant" else f"the op {node.op}"
    return Error(f"cannot compile {what} inside a function that combines or compares elements", node.location)


class _Scope(Scope):
    def __init__(self, node: Node, elements: Elements, mask: Scalar | None) -> None:
        super().__init__(node, elements.module)
        self.nest = elements.nest
        self._elements, self._mask = elements, mask

    def read(self, operand: int, index: Sequence[Size], where: Scalar | None = None) -> Scalar:
        return self._elements.read(self.node.operands[operand], tuple(index), scalar.all_of(self._mask, where))

    def apply(self, function: Function, *arguments: Scalar) -> Sequence[Scalar]:
        inner = Elements(self._elements.module, self.nest.draft, {})
        inner.at_hand = {node: [value] for node, value in zip(function.parameters, arguments, strict=True)}
        results = function.result.operands if function.result.op == "tuple" else [function.result]
        for node in post_order(results):  # in order, so that a long function needs no deep recursion
            if not isinstance(node.type, TensorType):
                raise _not_scalar_code(node)
            if not node.shape:
                inner.read(node, ())
        return [inner.read(node, ()) for node in results]


def cone(root: Node, boundary: Container[Node]) -> list[Node]:
    """The root and the nodes that are computed inside it, operands first."""
    return [*post_order(root.operands, boundary), root]


def follow(nodes: Sequence[Node], indices: Mapping[Node, Index]) -> Index | Refusal:
    """Which element of the last of `nodes` needs just those elements of other nodes that `indices` names."""
    reached = dict(indices)
    for node in nodes:
        found = {_landing(node, x, reached[x]) for x in node.operands if x in reached}
        if None in found:
            return Refusal("%{node.name} does not take its operand element for element", node=node)
        if len(found) > 1:
            return Refusal("%{node.name} reads its operands in different orders", node=node)
        if (index := next(iter(found), None)) is not None:
            reached[node] = index
    return reached.get(nodes[-1], Refusal("it reads nothing from that loop"))


def _landing(node: Node, operand: Node, index: Index) -> Index | None:
    op = OPS[node.op]
    if node.op == "get-tuple-element" or (op.category is Category.ELEMENTWISE and operand.shape == node.shape):
        return index
    return op.lands(OpContext(node), index) if op.lands else None
