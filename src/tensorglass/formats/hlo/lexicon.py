"""Reading the small parts of HLO text: types, constants, and the values of attributes."""

import re
from typing import Any

from tensorglass.formats import literals
from tensorglass.formats.scanner import Scanner
from tensorglass.ir.attributes import Elided
from tensorglass.ir.dtypes import DTYPES
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Dynamic, Size
from tensorglass.ir.types import UNKNOWN, BufferType, Layout, TensorType, TupleType, Type

NAME = r"[A-Za-z_][\w.-]*+"
COMMENT = r"//[^\n]*+|/\*(?s:.*?)\*/"
BLANK = rf"(?:\s++|{COMMENT})*+"

STRING = r""""(?:[^"\\]++|\\(?s:.))*+"|'(?:[^'\\\n]++|\\.)*+'"""
_COMMENT = re.compile(COMMENT)
_TENSOR = re.compile(
    rf"([a-z]\w*+)\s*+\[((?:[^\]/]++|{COMMENT})*+)\]"
    rf"(?:\s*+\{{((?:[\d,\s]++|{COMMENT})*+)(?::((?:[^{{}}]++|\{{[^{{}}]*+\}})*+))?\}})?"
)
_BUFFER = re.compile(r"b\s*\((?=\s*\w+\s*\[)")
_EXTENT = re.compile(r"\?|(<=)?\s*([0-9]{1,19})")
_ELISION = re.compile(r"\{\s*\.\.\.\s*\}")
_BRACKET = re.compile(rf'{STRING}|{COMMENT}|["(\[{{}}\])]')
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
# Outside brackets, a value goes on over spaces unless what follows them begins something else.
_SOMETHING_ELSE = rf"[,)}}/\n]|ROOT\b|ENTRY\b|FileNames\b|%|(?!nan\(){NAME}\s*[=({{]"
_BARE_VALUE = re.compile(rf"""(?:{STRING}|[^\s,"()\[\]{{}}/]|[ \t]++(?!{_SOMETHING_ELSE}))*+""")


class Lexicon(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file, re.compile(BLANK))
        self.types: dict[str, Type] = {}
        """By their text. A dump repeats a few types many times."""

    def type(self) -> Type:
        if (type := self.optional_type()) is UNKNOWN:
            raise self.expected("a type")
        return type

    def optional_type(self) -> Type:
        if found := self.match(_TENSOR):
            if found[0] not in self.types:
                self.types[found[0]] = self._tensor_type(found)
            return self.types[found[0]]
        if self.match(_BUFFER):
            inner = self.type()
            self.expect(")")
            return BufferType(inner)
        return TupleType(self.items(self.type, ")")) if self.accept("(") else UNKNOWN

    def _tensor_type(self, found: re.Match[str]) -> TensorType:
        name, extents, order, details = found.groups()
        if name not in DTYPES:
            raise self.error(f"{name} is not a dtype", found.start())
        extents = _COMMENT.sub("", extents).strip()
        shape = tuple(self._extent(text.strip(), found.start(2)) for text in extents.split(",")) if extents else ()
        if order is None:
            return TensorType(DTYPES[name], shape)
        axes = tuple(map(int, re.findall(r"\d{1,9}", _COMMENT.sub("", order))))
        return TensorType(DTYPES[name], shape, Layout(axes, " ".join(_COMMENT.sub("", details or "").split())))

    def _extent(self, text: str, position: int) -> Size:
        if not (found := _EXTENT.fullmatch(text)):
            raise self.error(f"'{text}' is not a size", position)
        if text == "?":
            return Dynamic().size
        return Dynamic(int(found[2])).size if found[1] else int(found[2])

    def literal(self, type: Type) -> Any:
        start = self.skip()
        if self.match(_ELISION):
            return Elided()
        if isinstance(type, TupleType):
            return self._tuple_literal(type)
        if not isinstance(type, TensorType):
            raise self.error(f"a constant cannot have the type {type}")
        if self.sees("{") or self.sees("("):
            self.skip_brackets()
        else:
            self.need(literals.ELEMENT, "a value")
        words = literals.ELEMENT.findall(_COMMENT.sub("", self.text[start : self.position]))
        try:
            return literals.from_words(words, type)
        except Error as error:
            raise error.at(self.location(start)) from None

    def _tuple_literal(self, type: TupleType) -> tuple[Any, ...]:
        self.expect("(", "to begin a tuple")
        values: list[Any] = []
        for element in type.elements:
            if values:
                self.expect(",")
            self.match(_TENSOR)
            values.append(self.literal(element))
        self.expect(")", "to end the tuple")
        return tuple(values)

    def value_text(self) -> str:
        start = self.skip()
        while bare := _BARE_VALUE.match(self.text, self.position + self.text.startswith("%", self.position)):
            self.position = bare.end()
            if not self.text.startswith(("(", "[", "{", '"'), self.position):
                break
            self.skip_brackets()
        if self.position == start:
            raise self.expected("a value")
        return self.text[start : self.position].rstrip()

    def skip_brackets(self) -> None:
        """Move past the bracket that closes the one here."""
        opening, closers = self.position, list[str]()
        for found in _BRACKET.finditer(self.text, opening):
            token = found[0]
            if token == '"':
                raise self.truncated(f"the end of the string that begins on line {self.location(found.start()).line}")
            if token in _CLOSERS:
                closers.append(_CLOSERS[token])
            elif len(token) == 1 and token != (closer := closers.pop()):
                raise self.error(f"expected '{closer}', but found '{token}'", found.start())
            if not closers:
                self.position = found.end()
                return
        raise self.truncated(f"the bracket on line {self.location(opening).line} is closed")
