"""Expanding a surface op once for each set of types, and copying the result wherever it is used."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from tensorglass.ir.attributes import Enclosed, Reference, frozen, parts_of, renaming
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter, post_order
from tensorglass.ir.types import Type, without_layouts
from tensorglass.tracing.surface import expand


@dataclass(frozen=True)
class Template:
    """The primitives of one surface op, on parameters of given types."""

    parameters: Sequence[Node]
    nodes: Sequence[Node]
    result: Node

    def copy(self, operands: Sequence[Node], original: Node) -> list[Node]:
        """The nodes again, on these operands. The last is the result, and has the name and origin of `original`."""
        new = dict(zip(self.parameters, operands, strict=True))
        for node in self.nodes:
            copied = tuple(new[operand] for operand in node.operands)
            if node is self.result:
                name, origin = original.name, original.origin
            else:
                name, origin = "", None
            new[node] = Node(node.op, copied, node.attributes, node.type, name, original.location, origin)
        return [new[node] for node in self.nodes]


class Templates:
    """A cache of templates, by op, attributes and operand types."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Template] = {}

    def of(self, node: Node, types: Sequence[Type]) -> Template:
        """The template for a surface node whose operands have these types."""
        key = node.op, tuple(types), frozen(dict(node.attributes))
        if key not in self._known:
            parameters = [parameter(number, without_layouts(type)) for number, type in enumerate(types)]
            result = expand(node.op, parameters, node.attributes)
            if result in parameters:  # the op does nothing, but needs a node to carry its name
                result = Node("copy", (result,), {}, result.type)
            self._known[key] = Template(parameters, list(post_order([result], parameters)), result)
        return self._known[key]


def adopt_enclosed(module: Module) -> Module:
    """Give each function that a node carries with it a place and a name in the module."""
    fresh = module.fresh_names().fresh
    adopted: dict[Enclosed, Function] = {}

    def name_of(reference: Reference) -> str:
        if not isinstance(reference, Enclosed):
            return reference.name
        if reference not in adopted:
            adopted[reference] = replace(adopt_in(reference.function), name=fresh(reference.name))
        return adopted[reference].name

    def adopt_in(function: Function) -> Function:
        if not any(isinstance(part, Enclosed) for node in function.nodes for part in parts_of(node.attributes)):
            return function
        return function.mapped(lambda node: replace(node, attributes=renaming(node.attributes, name_of)))

    module = module.map_functions(adopt_in)
    new_functions = {function.name: function for function in adopted.values()}
    return replace(module, functions={**module.functions, **new_functions})
