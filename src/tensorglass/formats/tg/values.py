"""Parsing the small parts of `.tg` text: names, sizes, types, attributes, constants and nodes."""

import base64
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorglass.formats import literals
from tensorglass.formats.scanner import INTEGER, Scanner
from tensorglass.formats.tg import syntax
from tensorglass.ir import sizes
from tensorglass.ir.attributes import Elided, Reference, Verbatim
from tensorglass.ir.dtypes import DTYPES, Array, DType, f32, pred, s32
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Dynamic, Size, Symbol
from tensorglass.ir.types import (
    UNKNOWN,
    BufferType,
    DataType,
    FunctionType,
    Layout,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
)

WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*+")
CAPITALISED = re.compile(syntax.CAPITALISED)
_ATTRIBUTE = re.compile(rf'"|{syntax.PLAIN_NAME}\s*=')
_BLANK = re.compile(r"(?:\s++|#[^\n]*+)*+")
_NAME = re.compile(syntax.PLAIN_NAME)
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_BACKTICKS = re.compile(r"`([^`\n]*+)`")
_FLOAT = re.compile(r"-?(?:[0-9]+(?:\.[0-9]*)?[eE][-+]?[0-9]+|[0-9]+\.[0-9]*|inf\b|nan\b)")
_FLAG = re.compile(r"(?:true|false)\b")
_LAYOUT = re.compile(r"\{([0-9, ]*)(?::((?:[^{}\n]|\{[^{}\n]*\})*+))?\}")
_PLAIN_TENSOR = re.compile(r"[a-z]\w*+\[[\w, ]*+\](?!\{)")
_SUM = re.compile(r"\+|-(?!>)")
_PRODUCT = re.compile(r"\*|//|%")
_LARGE_CONSTANT = re.compile(r"constants\s*\[\s*([0-9]{1,9})\s*\]")
_MOST_TERMS = 256
"""The limit on the terms of a size, since a short product of sums can expand to exponentially many."""


class ValueParser(Scanner):
    """The recursive-descent rules that the parsers of functions, kernels and patterns share."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file, _BLANK)
        self.large_constants: dict[int, tuple[str, int]] = {}
        """The `constants` section: the base64 text of each constant, and its position."""
        self._tensor_types: dict[str, Type] = {}

    def keyword(self, word: str) -> bool:
        """Consume a word if it comes next, and is not just the start of a longer name."""
        if not self.sees(word):
            return False
        found = _NAME.match(self.text, self.position)
        if not found or found[0] != word:
            return False
        self.position = found.end()
        return True

    def string(self) -> str:
        """Parse a quoted string, with JSON's escapes."""
        found = self.need(_STRING, "a string that ends on this line")
        try:
            return str(json.loads(found[0], strict=False))
        except ValueError:
            raise self.error("this string has an invalid escape", found.start()) from None

    def name(self, sigil: str = "") -> str:
        """Parse a plain or quoted name, after its sigil (`%` or `@`) if it has one."""
        if sigil:
            self.expect(sigil, "and a name")
        return self.string() if self.sees('"') else self.need(_NAME, "a name")[0]

    def lookup(self, scope: Mapping[str, Any], what: type = Node) -> Any:
        """Parse a use of a `%name`, and return its definition, which must be an instance of `what`."""
        start = self.skip()
        name = self.name("%")
        if name not in scope:
            raise self.error(f"%{name} is not defined before this use", start)
        if not isinstance(scope[name], what):
            raise self.error(f"%{name} is not a {what.__name__.lower()}", start)
        return scope[name]

    def new_name(self, scope: Mapping[str, Any], sigil: str = "%") -> str:
        """Parse a name that is being defined, and so must not be in the scope yet."""
        start = self.skip()
        name = self.name(sigil)
        if name in scope:
            raise self.error(f"{sigil}{name} is defined twice", start)
        return name

    # Sizes and types

    def size(self) -> Size:
        """Parse a size expression, such as `2*n + max(m, 1) // 4`, with the usual precedence."""
        value = self._term()
        while operator := self.match(_SUM):
            term = self._term()
            value = value + term if operator[0] == "+" else value - term
        return value

    def _term(self) -> Size:
        value = self._factor()
        while operator := self.match(_PRODUCT):
            factor = self._factor()
            if operator[0] == "*":
                value = value * factor
            elif sizes.at_most(factor, 0):
                raise self.error(f"cannot divide by {factor}", operator.start())
            else:
                value = sizes.FUNCTIONS[operator[0]](value, factor)
            coefficients = sizes.terms(value).values()
            if len(coefficients) > _MOST_TERMS or any(abs(coefficient) >= 2**63 for coefficient in coefficients):
                raise self.error("this size is too large", operator.start())
        return value

    def _factor(self) -> Size:
        if self.accept("-"):
            return -self._factor()
        if self.accept("("):
            value = self.size()
            self.expect(")")
            return value
        if found := self.match(INTEGER):
            return int(found[0])
        word = self.need(WORD, "a size")
        return self.size_function(word) if self.accept("(") else self.symbol(word)

    def size_function(self, word: re.Match[str]) -> Size:
        """Parse the arguments of a call in a size, whose name and opening parenthesis have been consumed."""
        name = word[0]
        arguments = self.items(self.size, ")")
        has_valid_arity = len(arguments) == 1 if name == "bit_length" else len(arguments) >= 1
        if name not in sizes.FUNCTIONS or not has_valid_arity:
            raise self.error("sizes can use only min(...), max(...) and bit_length(x)", word.start())
        return sizes.FUNCTIONS[name](*arguments)

    def symbol(self, word: re.Match[str]) -> Size:
        """The size that a bare word stands for."""
        return Symbol(word[0]).size

    def _extent(self) -> Size:
        if self.accept("?"):
            return Dynamic().size
        if self.accept("<="):
            return Dynamic(self.integer()).size
        return self.size()

    def type(self) -> Type:
        """Parse a type. A few tensor types make up most of a text, so those are cached."""
        found = _PLAIN_TENSOR.match(self.text, self.skip())
        if not found:
            return self._uncached_type()
        if found[0] not in self._tensor_types:
            self._tensor_types[found[0]] = self._uncached_type()
        self.position = found.end()
        return self._tensor_types[found[0]]

    def _uncached_type(self) -> Type:
        if self.accept("("):
            return TupleType(self.items(self.type, ")"))
        if self.accept("'"):
            return TypeVariable(self.need(WORD, "the name of a type variable")[0])
        if self.accept("b("):
            inner = self.type()
            self.expect(")")
            return BufferType(inner)
        if self.keyword("fn"):
            self.expect("(")
            parameters = self.items(self.type, ")")
            self.expect("->")
            return FunctionType(parameters, self.type())
        if name := self.match(CAPITALISED):
            arguments = self.items(self.type, "]") if self.accept("[") else ()
            return DataType(name[0], arguments)
        return self._tensor_type()

    def _tensor_type(self) -> TensorType:
        word = self.need(WORD, "a type")
        if word[0] not in DTYPES:
            raise self.error(f"{word[0]} is not a dtype", word.start())
        dtype = DTYPES[word[0]]
        if not self.accept("["):
            return TensorType(dtype)
        shape = self.items(self._extent, "]")
        layout = _LAYOUT.match(self.text, self.position)  # after a space, a brace opens a body instead
        if not layout:
            return TensorType(dtype, shape)
        self.position = layout.end()
        order, details = layout.groups(default="")
        axes = tuple(map(int, re.findall("[0-9]{1,9}", order)))
        return TensorType(dtype, shape, Layout(axes, details))

    def annotation(self) -> Type:
        """Parse `: type` if it comes next, and otherwise return `UNKNOWN`."""
        return self.type() if self.accept(":") else UNKNOWN

    # Attributes

    def value(self) -> Any:
        """Parse the value of an attribute."""
        if self.accept("["):
            return self.items(self.value, "]")
        if self.accept("{"):
            record: dict[str, Any] = {}
            self.items(lambda: self.entry(record), "}")
            return record
        if self.sees("@"):
            return Reference(self.name("@"))
        if self.sees('"'):
            return self.string()
        if self.sees('hlo"') and self.accept("hlo"):
            return Verbatim(self.string())
        if self.sees("`"):
            return Verbatim(self.need(_BACKTICKS, "text in backticks that ends on this line")[1])
        if found := self.match(_FLAG):
            return found[0] == "true"
        if self.accept("constant("):
            type = self.type()
            self.expect(",", "and the data of the constant")
            data, _ = self.literal(type)
            self.expect(")")
            return data
        if found := self.match(_FLOAT):
            return float(found[0])
        return self.size()

    def entry(self, record: dict[str, Any]) -> None:
        """Parse `name=value` into a record."""
        name = self.new_name(record, "")
        self.expect("=", f"after the attribute {name}")
        record[name] = self.value()

    # Constants

    def literal(self, type: Type) -> tuple[Any, Type]:
        """Parse a constant, and return its value and type. If `type` is `UNKNOWN`, the elements decide it."""
        start = self.skip()
        try:
            if isinstance(type, TupleType):
                return self._tuple_literal(type), type
            if self.sees("...") or self.sees("constants"):
                return self._out_of_line_literal(type), type
            if not (type is UNKNOWN or isinstance(type, TensorType)):
                raise Error(f"a constant cannot have the type {type}")
            shape, words = self._nested_words()
            if not isinstance(type, TensorType):
                type = TensorType(_dtype_of(words), shape)
            if words and tuple(literals.static_shape(type)) != shape:
                raise Error(f"the constant has the shape {list(shape)}, but its type is {type}")
            return literals.from_words(words, type), type
        except Error as error:
            raise error.at(self.location(start)) from None

    def _tuple_literal(self, type: TupleType) -> Any:
        if self.accept("..."):
            return Elided()
        self.expect("(", "to begin a tuple")
        values: list[Any] = []
        for element in type.elements:
            if values:
                self.expect(",")
            values.append(self.literal(element)[0])
        self.expect(")", "to end the tuple")
        return tuple(values)

    def _out_of_line_literal(self, type: Type) -> Array | Elided:
        """Parse `...` or `constants[number]`. The latter is also elided if the text lacks that constant."""
        if not isinstance(type, TensorType):
            raise Error("a constant whose data is not written here needs its type")
        if self.accept("..."):
            return Elided()
        number = int(self.need(_LARGE_CONSTANT, "constants[number]")[1])
        if number not in self.large_constants:
            return Elided(is_numbered=True)
        text, position = self.large_constants[number]
        shape = literals.static_shape(type)
        try:
            data = base64.b64decode(text, validate=True)
        except ValueError:
            raise self.error(f"constant {number} is not valid base64", position) from None
        if len(data) != math.prod(shape) * type.dtype.bytes:
            raise Error(f"{type} takes {type.bytes} bytes, but constant {number} has {len(data)}")
        return np.frombuffer(data, type.dtype.numpy).reshape(shape)

    def _nested_words(self) -> tuple[tuple[int, ...], list[str]]:
        """Parse nested lists, and return their shape and their elements in row-major order."""
        start = self.skip()
        if self.accept("("):  # a complex number
            parts = self.items(lambda: self.need(literals.ELEMENT, "a number")[0], ")")
            return (), list(parts)
        if not self.accept("["):
            return (), [self.need(literals.ELEMENT, "a value")[0]]
        rows = self.items(self._nested_words, "]")
        row_shapes = {shape for shape, _ in rows}
        if len(row_shapes) > 1:
            raise self.error("the rows of this constant differ in shape", start)
        row_shape = row_shapes.pop() if rows else ()
        return (len(rows), *row_shape), [word for _, words in rows for word in words]

    # Nodes

    def node(self, name: str, type: Type, operand: Callable[[], Node]) -> Node:
        """Parse `op(operands, attributes)`. `operand` parses one operand, in the caller's scope."""
        location = self.location()
        op = self.name()
        self.expect("(", f"after the op {op}")
        operands: list[Node] = []
        attributes: dict[str, Any] = {}
        if op == "constant":
            attributes["value"], type = self.literal(type)
        elif op == "parameter":
            attributes["number"] = self.integer()
        if attributes and not self.sees(")"):
            self.expect(",")

        def argument() -> None:
            if _ATTRIBUTE.match(self.text, self.skip()):
                self.entry(attributes)
            else:
                operands.append(operand())

        self.items(argument, ")")
        return Node(op, tuple(operands), attributes, type, name, location)


def _dtype_of(words: list[str]) -> DType:
    if words and all(_FLAG.fullmatch(word) for word in words):
        return pred
    return s32 if words and all(INTEGER.fullmatch(word) for word in words) else f32
