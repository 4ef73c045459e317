"""The printer of HLO text."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorglass.formats import literals
from tensorglass.formats.hlo.attributes import identifier, write_attribute
from tensorglass.formats.hlo.opcodes import SHARED_WITH_HLO
from tensorglass.formats.hlo.order import ORDER, in_order
from tensorglass.ir.attributes import Elided, parts_of
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.ir.printing import prints
from tensorglass.ir.sizes import Dynamic, Polynomial, as_atom
from tensorglass.ir.types import UNKNOWN, BufferType, TensorType, TupleType, Type, types_in
from tensorglass.primitives import OPS

# These are written elsewhere, or tell only our own lowering how to treat a fusion.
_NOT_LISTED = {
    "parameter": ["number"],
    "constant": ["value"],
    "fusion": ["nests", "rows"],
    "": ["stack_frames", ORDER],
}
_OPCODES = {"materialize": "copy"}
"""The ops of our own that mean the same as one of HLO's."""


@prints("hlo")
def module_text(module: Module) -> str:
    """Print a module as HLO. It is an error if it uses what HLO lacks, such as kernels or symbolic sizes."""
    if module.kernels:
        kernel = next(iter(module.kernels.values()))
        raise Error(f"HLO has no loop kernels, so @{kernel.name} cannot be written as HLO", kernel.location)
    attributes = _attributes("", module.attributes, module.entry.location)
    parts = [f"HloModule {identifier(module.name)}{attributes}"]
    if tables := module.attributes.get("stack_frames"):
        parts.append(tables.text)
    for function in in_order(module):
        keyword = "ENTRY " if function is module.entry else ""
        parts.append(keyword + "\n".join(_computation(function)))
    return "\n\n".join(parts) + "\n"


def _computation(function: Function) -> Iterator[str]:
    fresh = Names(reserved={node.name for node in function.nodes}).fresh
    names = {node: fresh(identifier(name)) for node, name in function.names.items()}
    yield f"%{identifier(function.name)} {{"
    for node in function.nodes:
        keyword = "ROOT " if node is function.result else ""
        try:
            yield f"  {keyword}%{names[node]} = {_instruction(node, names)}"
        except Error as error:
            raise error.at(node.location) from None
    yield "}" + _attributes("", function.attributes, function.location)


def _check_expressible(node: Node) -> None:
    if node.op in OPS and _OPCODES.get(node.op, node.op) not in SHARED_WITH_HLO:
        raise Error(f"HLO has no op {node.op}")
    if node.op == "literal" or node.op.startswith("ops.") or (node.op == "parameter" and node.type is UNKNOWN):
        raise Error("HLO has only typed primitives, so the module must be checked and not generic")
    extents = [extent for part in types_in(node.type) if isinstance(part, TensorType) for extent in part.shape]
    for size in [*extents, *parts_of(node.attributes)]:
        if isinstance(size, Polynomial) and not isinstance(as_atom(size), Dynamic):
            raise Error(f"HLO has no symbolic sizes, so {size} cannot be written as HLO")


def _instruction(node: Node, names: Mapping[Node, str]) -> str:
    _check_expressible(node)
    if node.op == "parameter":
        inside = str(node.attributes["number"])
    elif node.op == "constant":
        inside = _literal(node.attributes["value"])
    else:
        inside = ", ".join(f"%{names[operand]}" for operand in node.operands)
    type = "" if node.type is UNKNOWN else _type(node.type) + " "
    opcode = _OPCODES.get(node.op, node.op)
    return f"{type}{opcode}({inside}){_attributes(node.op, node.attributes, node.location)}"


def _type(type: Type) -> str:
    if isinstance(type, TupleType):
        return f"({', '.join(map(_type, type.elements))})"
    if isinstance(type, BufferType):
        return f"b({_type(type.inner)})"
    if not isinstance(type, TensorType):
        raise Error(f"HLO has no type {type}")
    return f"{type.dtype}[{','.join(map(str, type.shape))}]{type.layout or ''}"


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))})"
    return "{...}" if isinstance(value, Elided) else literals.to_text(value, "{", "}")


def _attributes(op: str, attributes: Mapping[str, Any], location: Location | None) -> str:
    text = ""
    for name, value in attributes.items():
        if name in _NOT_LISTED.get(op, ()):
            continue
        written = write_attribute(op, name, value)
        if written is None:
            raise Error(f"HLO has no spelling for this value of the attribute {name}", location)
        if written:
            text += f", {name}={written}"
    return text
