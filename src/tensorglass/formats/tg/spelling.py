"""Writing the small parts of `.tg` text: names, types, attributes, constants and single nodes."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorglass.formats import literals
from tensorglass.formats.tg import syntax
from tensorglass.ir.attributes import Elided, Reference, Verbatim
from tensorglass.ir.dtypes import FROM_NUMPY, Array
from tensorglass.ir.locations import printable
from tensorglass.ir.loops import Buffer
from tensorglass.ir.nodes import Node
from tensorglass.ir.printing import prints
from tensorglass.ir.types import UNKNOWN, BufferType, DataType, FunctionType, TensorType, TupleType, Type, TypeVariable
from tensorglass.ir.weights import StoredArray

Annotate = Callable[[Node], str | None]

_PLAIN_NAME = re.compile(syntax.PLAIN_NAME)
_CAPITALISED = re.compile(syntax.CAPITALISED)


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def name_text(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else string(name)


def listed(types: Iterable[Type]) -> str:
    return ", ".join(map(type_text, types))


@prints("type")
def type_text(type: Type) -> str:
    match type:
        case TensorType(dtype, shape, layout):
            return f"{dtype}[{', '.join(map(str, shape))}]{layout or ''}"
        case TupleType(elements):
            return f"({listed(elements)})"
        case BufferType(inner):
            return f"b({type_text(inner)})"
        case FunctionType(parameters, result):
            return f"fn({listed(parameters)}) -> {type_text(result)}"
        case DataType(name, arguments):
            return f"{name}[{listed(arguments)}]" if arguments else name
        case TypeVariable(name):
            return f"'{name}"
    return "?"


def value_text(value: Any, literal: Callable[[Any], str] = lambda array: "...") -> str:
    match value:
        case bool():
            return str(value).lower()
        case str():
            return string(value)
        case Verbatim(text):
            return f"`{text}`" if text.isprintable() and "`" not in text else "hlo" + string(text)
        case Reference(name):
            return "@" + name_text(name)
        case tuple():
            return f"[{', '.join(value_text(item, literal) for item in value)}]"
        case dict():
            return "{" + ", ".join(attribute_texts(value, literal)) + "}"
        case np.ndarray() | StoredArray():
            data = literals.to_text(np.asarray(value), "[", "]") if _is_small(value) else literal(value)
            return f"constant({type_text(TensorType(FROM_NUMPY[value.dtype], value.shape))}, {data})"
    return str(value)


def attribute_texts(attributes: dict[str, Any], literal: Callable[[Any], str] = lambda array: "...") -> list[str]:
    """`literal` writes the data of a large tensor."""
    return [f"{name_text(key)}={value_text(value, literal)}" for key, value in attributes.items()]


def _is_small(value: Array | StoredArray) -> bool:
    return math.prod(max(extent, 1) for extent in value.shape) <= syntax.LARGEST_INLINE_CONSTANT


class NodePrinter:
    def __init__(self, annotate: Annotate | None = None) -> None:
        self.annotate = annotate
        self.large_constants: list[Array | Elided] = []
        self.spelled: dict[Node | Buffer, str] = {}
        """How each is written where it is used."""

    def give_name(self, item: Node | Buffer, name: str) -> None:
        self.spelled[item] = "%" + name_text(name)

    def typed(self, item: Node | Buffer) -> str:
        return self.spelled[item] if item.type is UNKNOWN else f"{self.spelled[item]}: {type_text(item.type)}"

    def comment(self, node: Node) -> str:
        comment = self.annotate(node) if self.annotate else None
        return f"  # {printable(str(comment))}" if comment else ""

    def definition(self, node: Node) -> str:
        return f"{self.typed(node)} = {self.expression(node)}{self.comment(node)}"

    def expression(self, node: Node) -> str:
        operands, attributes = [self.spelled[operand] for operand in node.operands], dict(node.attributes)
        if short := _short_form(node, operands):
            return short
        if node.op == "constant":
            operands = [self._literal(attributes.pop("value"))]
        elif node.op == "parameter":
            operands = [str(attributes.pop("number"))]
        is_ambiguous = node.op in syntax.KEYWORDS or _CAPITALISED.fullmatch(node.op) or node.op[:1] in "-.0123456789"
        op = string(node.op) if is_ambiguous else name_text(node.op)
        return f"{op}({', '.join(operands + attribute_texts(attributes, self._literal))})"

    def _literal(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(self._literal, value))})"
        if isinstance(value, Elided):
            if not value.is_numbered:
                return "..."
        elif _is_small(value):
            return literals.to_text(value, "[", "]")
        self.large_constants.append(value)
        return f"constants[{len(self.large_constants) - 1}]"


def _short_form(node: Node, operands: list[str]) -> str | None:
    if len(node.attributes) > 1:
        return None
    match node.op, node.attributes, operands:
        case "literal", {"value": int() | float() as number}, []:
            return value_text(number)
        case "call", {"to_apply": Reference() as function}, _:
            return f"{value_text(function)}({', '.join(operands)})"
        case "closure", {"function": Reference() as function}, []:
            return value_text(function)
        case "construct", {"constructor": str(name)}, _ if _CAPITALISED.fullmatch(name):
            return f"{name}({', '.join(operands)})" if operands else name
        case "apply", _, [callee, *arguments] if not node.attributes and callee.startswith("%"):
            return f"{callee}({', '.join(arguments)})"
    return None
