"""Giving parameters of the entry their values once and for all, or leave to overwrite them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.specialisation import specialise
from tensorglass.ir.types import is_plain
from tensorglass.ir.values import copied
from tensorglass.runtime.arguments import Converter
from tensorglass.runtime.shapes import SizeSolver
from tensorglass.runtime.signature import call_error


def bind_constants(module: Module, values: Mapping[str, Any]) -> tuple[Module, dict[str, Any]]:
    """The named parameters become constants, and the symbolic sizes that they settle become numbers.

    Also returns the copies that it has made of the values.
    """
    entry, converter = module.entry, Converter(module)
    parameters = {entry.names[node]: node for node in entry.parameters}
    for name in values:
        if name not in parameters or not is_plain(parameters[name].type):
            raise call_error(entry, f"there is no input %{name} of tensors to bind")
    data = {name: copied(converter.value(name, parameters[name], value)) for name, value in values.items()}
    known = SizeSolver([input for input, _ in converter.found]).solve([shape for _, shape in converter.found])
    for kernel in module.kernels.values() if known else ():
        raise Error(f"binding would settle the size {next(iter(known))} of a module with kernels", kernel.location)
    new, kept = dict[Node, Node](), list[Node]()
    for name, node in parameters.items():
        if name in data:
            new[node] = Node("constant", (), {"value": data[name]}, node.type, name, node.location)
        else:
            kept.append(
                new.setdefault(node, replace(node, name=name, attributes={**node.attributes, "number": len(kept)}))
            )
    for node in entry.nodes:
        new.setdefault(node, node.with_operands(new[operand] for operand in node.operands))
    bound = entry.with_body(kept, new[entry.result], new.values())
    return specialise(replace(module, functions={**module.functions, entry.name: bound}).pruned(), known), data


def with_donations(module: Module, donated: Iterable[str | int]) -> Module:
    """Each is a parameter of the entry, by name or by position."""
    entry = module.entry
    parameters: dict[str | int, Node] = {
        key: x for at, x in enumerate(entry.parameters) for key in (at, entry.names[x])
    }
    for key in donated:
        if not isinstance(key, str | int) or key not in parameters or not is_plain(parameters[key].type):
            raise call_error(entry, f"there is no input {key!r} of tensors to donate")
    chosen = {parameters[key] for key in donated}
    entry = entry.mapped(lambda x: replace(x, attributes={**x.attributes, "donated": True}) if x in chosen else x)
    return replace(module, functions={**module.functions, entry.name: entry})
