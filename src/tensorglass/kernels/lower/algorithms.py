"""From a fused function to loop nests over buffers, with the order of the loops still open."""

from collections.abc import Sequence

from tensorglass.ir import sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Buffer
from tensorglass.ir.modules import Module
from tensorglass.ir.nests import Algorithm, Axis, Role
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Index, Size, Symbol
from tensorglass.ir.types import tensors_in
from tensorglass.passes.fusion.elements import Elements, cone, domain, follow
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.scope import Draft


def algorithm_of(fusion: Node, module: Module) -> Algorithm:
    ctx = OpContext(fusion, module)
    function: Function = ctx["calls"]
    named = {node.name: node for node in function.nodes}
    nests = [[named[name] for name in names] for names in ctx["nests"]]
    lowering = _Lowering(function, module, nests, *ctx["rows"])
    outputs = lowering.fill(function.result) if OPS[function.result.op].fill else lowering.compute()
    draft = lowering.draft
    return Algorithm(
        function.name, lowering.inputs, outputs, tuple(draft.temporaries), tuple(draft.nests), lowering.row
    )


class _Lowering:
    def __init__(
        self, function: Function, module: Module, nests: Sequence[Sequence[Node]], rows: Size | None = None
    ) -> None:
        self.function, self.module, self.nests = function, module, nests
        self.row = None if rows is None else Axis(Symbol("row", rows), Role.FREE)
        self.draft = Draft()
        self.inputs = tuple(Buffer(node.name, node.tensor) for node in function.parameters)
        self.memory: dict[Node, tuple[Buffer, Size]] = {
            node: (buffer, 0) for node, buffer in zip(function.parameters, self.inputs, strict=True)
        }
        self.boundary = {*function.parameters, *(root for nest in nests for root in nest)}

    def fill(self, node: Node) -> tuple[Buffer, ...]:
        op = OPS[node.op]
        assert op.fill
        updated = tuple(self.memory[operand][0] for operand in node.operands[: op.updates(OpContext(node))])
        outputs = updated or tuple(Buffer(node.name, tensor) for tensor in tensors_in(node.type))
        op.fill(Elements(self.module, self.draft, self.memory).scope(node), outputs)
        return outputs

    def compute(self) -> tuple[Buffer, ...]:
        result = self.function.result
        outputs = {x: Buffer(x.name, x.tensor) for x in (result.operands if result.op == "tuple" else [result])}
        homes: dict[Node, tuple[Buffer, Size]] = {root: (buffer, 0) for root, buffer in outputs.items()}
        homes.update({root: self._row_temporary(root) for root in self._read_later() if root not in homes})
        for roots in self.nests:
            self._nest(roots, homes)
            self.memory.update({root: homes[root] for root in roots if root in homes})
        return tuple(outputs.values())

    def _read_later(self) -> list[Node]:
        """The roots that a nest other than their own reads."""
        found: list[Node] = []
        for roots in self.nests:
            read = (x for root in roots for node in cone(root, self.boundary) for x in node.operands)
            found += [x for x in read if x in self.boundary and x not in roots and x not in self.memory]
        return list(dict.fromkeys(found))

    def _row_temporary(self, root: Node) -> tuple[Buffer, Size]:
        assert self.row
        length = sizes.floor_divide(root.tensor.size, self.row.extent)
        return self.draft.temporary(root.dtype, [length], root.name), self.row.symbol.size * length

    def _nest(self, roots: Sequence[Node], homes: dict[Node, tuple[Buffer, Size]]) -> None:
        elements = Elements(self.module, self.draft, self.memory, self.row)
        indices: dict[Node, Index] = {}
        with elements.nest as nest:
            for root in roots:
                index = follow(cone(root, self.boundary), indices) if indices else elements.axes(domain(root))
                assert not isinstance(index, Refusal), index
                indices[root], elements.at_hand[root] = index, elements.compute(root, index)
                if root in homes:
                    buffer, start = homes[root]
                    nest.write_at(buffer, flatten(index, root.shape) - start, elements.at_hand[root][0])
