"""PyTorch's symbolic numbers, which are expressions of SymPy, as sizes or else as scalar nodes."""

from functools import partial, reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from tensorglass.importers.aten.tensors import Inexpressible, size_in
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size
from tensorglass.ir.types import TensorType
from tensorglass.tracing import graph, surface
from tensorglass.tracing.tracer import traced

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_PAIRS = {
    **{"Add": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum", "And": "bitwise_and", "Or": "bitwise_or"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "divide"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "power"),
    **{"Equality": "equal", "Unequality": "not_equal", "StrictLessThan": "less", "LessThan": "less_equal"},
    **{"StrictGreaterThan": "greater", "GreaterThan": "greater_equal"},
    **{f"BitwiseFn_bitwise_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_ON_ONE = {
    **{"Not": "invert", "Abs": "abs", "FloorToInt": "floor", "floor": "floor", "RoundToInt": "round"},
    **{"CeilToInt": "ceil", "ceiling": "ceil"},
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
}


def _applied(name: str, *operands: Node) -> Node:
    return surface.expand(surface.PREFIX + name, operands, {})


class Scalars:
    def __init__(self) -> None:
        self.given: set[Atom] = set()
        """The symbols that the shapes of the inputs settle."""
        self._nodes: dict[Any, Node] = {}
        self._layouts: set[Any] = set()

    def learn(self, example: Any, value: Node) -> None:
        """That a node has this number, or a shape with these sizes."""
        if isinstance(example, SYMBOLIC):
            self._nodes.setdefault(example.node.expr, value)
        if not isinstance(example, torch.Tensor):
            return
        self._layouts.update(free_symbols([*example.stride(), example.storage_offset()]))
        for axis, extent in enumerate(example.shape):
            if isinstance(extent, torch.SymInt) and extent.node.expr not in self._nodes:
                attributes = {"overload": "int", "dim": axis}
                self._nodes[extent.node.expr] = Node("aten.sym_size", (value,), attributes, TensorType(dtypes.s64))

    def size(self, expression: Any) -> Size | None:
        """If it follows from the shapes of the inputs."""
        try:
            size = size_in(expression)
        except Inexpressible:
            return None
        return size if sizes.leaves(size) <= self.given else None

    def is_of_layout(self, example: Any) -> bool:
        """Whether it involves a stride or an offset that depends on data. No node has those."""
        symbols = example.node.expr.free_symbols if isinstance(example, SYMBOLIC) else ()
        return any(x not in self._nodes and self.size(x) is None and x in self._layouts for x in symbols)

    def node(self, expression: Any) -> Node:
        if (size := self.size(expression)) is not None:
            return graph.size(size)
        if expression not in self._nodes:
            self._nodes[expression] = self._computed(expression)
        return self._nodes[expression]

    def _computed(self, expression: Any) -> Node:
        name = type(expression).__name__
        if expression.is_Atom and not expression.is_Symbol:
            return graph.constant(bool(expression) if expression.is_Boolean else float(expression))
        if name == "Piecewise":
            choices = [(self.node(test), self.node(value)) for value, test in reversed(expression.args)]
            return reduce(lambda other, choice: _applied("where", *choice, other), choices[1:], choices[0][1])
        if name not in (*_ON_PAIRS, *_ON_ONE, "ToFloat", "TruncToInt", "Identity"):
            raise Error(f"cannot compute the number {expression}")
        operands = [self.node(argument) for argument in expression.args]
        if "TrueDiv" in name or name == "ToFloat" or any(x.dtype.is_float for x in operands):
            operands = [traced(x).to(dtypes.f64).node for x in operands]
        if name in _ON_PAIRS:
            result = reduce(partial(_applied, _ON_PAIRS[name]), operands)
        else:
            result = _applied(_ON_ONE[name], *operands) if name in _ON_ONE else operands[0]
        if getattr(expression, "is_integer", False) and name != "ToFloat":
            return traced(result).to(dtypes.s64).node
        return result
