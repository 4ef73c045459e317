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
    parameters: Sequence[Node]
    nodes: Sequence[Node]
    result: Node

    def copy(self, operands: Sequence[Node], original: Node) -> list[Node]:
        """New nodes, of which the last is the result, and has the name and the origin of the `original`."""
        new = dict(zip(self.parameters, operands, strict=True))
        for node in self.nodes:
            copied = tuple(new[operand] for operand in node.operands)
            name, origin = (original.name, original.origin) if node is self.result else ("", None)
            new[node] = Node(node.op, copied, node.attributes, node.type, name, original.location, origin)
        return [new[node] for node in self.nodes]


class Templates:
    def __init__(self) -> None:
        self._known: dict[Hashable, Template] = {}

    def of(self, node: Node, types: Sequence[Type]) -> Template:
        key = node.op, tuple(types), frozen(dict(node.attributes))
        if key not in self._known:
            parameters = [parameter(number, without_layouts(type)) for number, type in enumerate(types)]
            result = expand(node.op, parameters, node.attributes)
            result = Node("copy", (result,), {}, result.type) if result in parameters else result
            self._known[key] = Template(parameters, list(post_order([result], parameters)), result)
        return self._known[key]


def adopt_enclosed(module: Module) -> Module:
    """Give each function that a node carries with it a place and a name in the module."""
    fresh, adopted = module.fresh_names().fresh, dict[Enclosed, Function]()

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
    return replace(module, functions={**module.functions, **{x.name: x for x in adopted.values()}})
