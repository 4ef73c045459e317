"""Shape specialisation: replacing symbolic sizes by their values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorglass.ir.attributes import map_parts, parts_of
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Atom, Polynomial, Size, substitute
from tensorglass.ir.types import TensorType, Type, map_tensors, types_in


def specialise(module: Module, sizes: Mapping[Atom, Size]) -> Module:
    """The module with symbols replaced in the types and attributes of every function. Kernels stay as they are."""
    if not sizes:
        return module

    def specialise_function(function: Function) -> Function:
        return function.rebuilt(lambda node: specialise_node(node, sizes))

    module = replace(module, attributes=_substituted(dict(module.attributes), sizes))
    return module.map_functions(specialise_function)


def specialise_node(node: Node, sizes: Mapping[Atom, Size]) -> Node:
    """The node with symbols replaced in its own type and attributes, but not in its operands."""
    if not sizes:
        return node
    return replace(node, type=specialise_type(node.type, sizes), attributes=_substituted(node.attributes, sizes))


def specialise_type(type: Type, sizes: Mapping[Atom, Size]) -> Type:
    """The type with symbols replaced in the shape of each tensor."""
    if not sizes:
        return type
    return map_tensors(type, lambda tensor: replace(tensor, shape=_substituted(tensor.shape, sizes)))


def _substituted(value: Any, sizes: Mapping[Atom, Size]) -> Any:
    return map_parts(value, lambda part: substitute(part, sizes) if isinstance(part, Polynomial) else part)


def symbols_in(type: Type, attributes: Mapping[str, Any] | None = None) -> list[Atom]:
    """The symbols in a type's shapes and in attributes, in a deterministic order and with repeats."""
    shapes = tuple(part.shape for part in types_in(type) if isinstance(part, TensorType))
    found = (part for part in parts_of((shapes, attributes)) if isinstance(part, Polynomial))
    return [symbol for size in found for symbol in sorted(size.leaves, key=str)]
