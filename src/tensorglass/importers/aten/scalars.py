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

# The surface op for each class of SymPy expression.
_BINARY = {
    **{"Add": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum", "And": "bitwise_and", "Or": "bitwise_or"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_divide"),
    **dict.fromkeys(("Mod", "PythonMod"), "remainder"),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "divide"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "power"),
    **{"Equality": "equal", "Unequality": "not_equal", "StrictLessThan": "less", "LessThan": "less_equal"},
    **{"StrictGreaterThan": "greater", "GreaterThan": "greater_equal"},
    **{f"BitwiseFn_bitwise_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_UNARY = {
    **{"Not": "invert", "Abs": "abs", "FloorToInt": "floor", "floor": "floor", "RoundToInt": "round"},
    **{"CeilToInt": "ceil", "ceiling": "ceil"},
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
}

_CONVERSIONS = ("ToFloat", "TruncToInt", "Identity")


def _applied(name: str, *operands: Node) -> Node:
    return surface.expand(surface.PREFIX + name, operands, {})


class Scalars:
    """The translation of the symbolic numbers in one graph.

    A number that follows from the shapes of the inputs is a size. Any other is computed by nodes, from those that read
    numbers out of tensors and those whose shapes depend on data.
    """

    def __init__(self) -> None:
        self.given: set[Atom] = set()
        """The symbols that the shapes of the inputs settle."""
        self._nodes: dict[Any, Node] = {}
        """The node that computes each expression."""
        self._layouts: set[Any] = set()
        """The symbols that occur in strides and storage offsets."""

    def learn(self, example: Any, value: Node) -> None:
        """Record the symbolic numbers that a node provides: its own value, or the sizes in its shape."""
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
        """An expression as a size, or None unless it follows from the shapes of the inputs."""
        try:
            size = size_in(expression)
        except Inexpressible:
            return None
        return size if sizes.leaves(size) <= self.given else None

    def is_of_layout(self, example: Any) -> bool:
        """Whether a number involves a stride or an offset that depends on data. No node has those."""
        symbols = example.node.expr.free_symbols if isinstance(example, SYMBOLIC) else ()
        return any(x not in self._nodes and self.size(x) is None and x in self._layouts for x in symbols)

    def node(self, expression: Any) -> Node:
        """The scalar node that computes an expression."""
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
            return self._piecewise(expression)
        if name not in (*_BINARY, *_UNARY, *_CONVERSIONS):
            raise Error(f"cannot compute the number {expression}")

        operands = [self.node(argument) for argument in expression.args]
        if "TrueDiv" in name or name == "ToFloat" or any(operand.dtype.is_float for operand in operands):
            operands = [traced(operand).to(dtypes.f64).node for operand in operands]
        if name in _BINARY:
            result = reduce(partial(_applied, _BINARY[name]), operands)
        elif name in _UNARY:
            result = _applied(_UNARY[name], *operands)
        else:
            result = operands[0]
        if getattr(expression, "is_integer", False) and name != "ToFloat":
            return traced(result).to(dtypes.s64).node
        return result

    def _piecewise(self, expression: Any) -> Node:
        """The value of the first piece whose condition holds, or else of the last."""
        *pieces, (default, _) = expression.args
        result = self.node(default)
        for value, condition in reversed(pieces):
            result = _applied("where", self.node(condition), self.node(value), result)
        return result
