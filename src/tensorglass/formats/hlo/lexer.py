"""The lexer of HLO text, whose tokens include whole types, constants and attribute values."""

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
    rf"([a-z]\w*+)\s*+\[((?:[^\]/]++|{COMMENT})*+)\]"  # the dtype and the shape
    rf"(?:\s*+\{{((?:[\d,\s]++|{COMMENT})*+)"  # the layout's order of axes
    r"(?::((?:[^{}]++|\{[^{}]*+\})*+))?\})?"  # and its details, such as tiles
)
_BUFFER = re.compile(r"b\s*\((?=\s*\w+\s*\[)")
_EXTENT = re.compile(r"\?|(<=)?\s*([0-9]{1,19})")
_ELISION = re.compile(r"\{\s*\.\.\.\s*\}")
_BRACKET = re.compile(rf'{STRING}|{COMMENT}|["(\[{{}}\])]')
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
# Outside brackets, a value goes on over spaces unless what follows them begins something else.
_SOMETHING_ELSE = rf"[,)}}/\n]|ROOT\b|ENTRY\b|FileNames\b|%|(?!nan\(){NAME}\s*[=({{]"
_BARE_VALUE = re.compile(rf"""(?:{STRING}|[^\s,"()\[\]{{}}/]|[ \t]++(?!{_SOMETHING_ELSE}))*+""")


class HloLexer(Scanner):
    """A scanner that knows HLO's types, literals and attribute values."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file, re.compile(BLANK))
        self.types: dict[str, Type] = {}
        """A cache of types by their text. A dump repeats a few types many times."""

    def type(self) -> Type:
        type = self.optional_type()
        if type is UNKNOWN:
            raise self.expected("a type")
        return type

    def optional_type(self) -> Type:
        """Parse a type if one comes next, and otherwise return `UNKNOWN`."""
        if found := self.match(_TENSOR):
            if found[0] not in self.types:
                self.types[found[0]] = self._tensor_type(found)
            return self.types[found[0]]
        if self.match(_BUFFER):
            inner = self.type()
            self.expect(")")
            return BufferType(inner)
        if self.accept("("):
            return TupleType(self.items(self.type, ")"))
        return UNKNOWN

    def _tensor_type(self, found: re.Match[str]) -> TensorType:
        dtype_name, shape_text, order, details = found.groups()
        if dtype_name not in DTYPES:
            raise self.error(f"{dtype_name} is not a dtype", found.start())
        shape_text = _COMMENT.sub("", shape_text).strip()
        extents = shape_text.split(",") if shape_text else []
        shape = tuple(self._extent(extent.strip(), found.start(2)) for extent in extents)
        if order is None:
            return TensorType(DTYPES[dtype_name], shape)
        axes = re.findall(r"\d{1,9}", _COMMENT.sub("", order))
        detail_words = _COMMENT.sub("", details or "").split()
        layout = Layout(tuple(map(int, axes)), " ".join(detail_words))
        return TensorType(DTYPES[dtype_name], shape, layout)

    def _extent(self, text: str, position: int) -> Size:
        found = _EXTENT.fullmatch(text)
        if not found:
            raise self.error(f"'{text}' is not a size", position)
        if text == "?":
            return Dynamic().size
        is_bound, digits = found.groups()
        return Dynamic(int(digits)).size if is_bound else int(digits)

    def literal(self, type: Type) -> Any:
        """Parse the value of a constant: an array, a tuple of values, or `Elided` for `{...}`."""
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
            self.match(_TENSOR)  # each element may repeat its type
            values.append(self.literal(element))
        self.expect(")", "to end the tuple")
        return tuple(values)

    def value_text(self) -> str:
        """Consume the value of an attribute without interpreting it: bare text and balanced brackets, in turns."""
        start = self.skip()
        while True:
            if self.text.startswith("%", self.position):
                self.position += 1
            bare = _BARE_VALUE.match(self.text, self.position)
            assert bare  # it may be empty
            self.position = bare.end()
            if not self.text.startswith(("(", "[", "{", '"'), self.position):
                break
            self.skip_brackets()
        if self.position == start:
            raise self.expected("a value")
        return self.text[start : self.position].rstrip()

    def skip_brackets(self) -> None:
        """Move past the bracket that closes the one here. Brackets in strings and comments do not count."""
        opening = self.position
        closers: list[str] = []
        for found in _BRACKET.finditer(self.text, opening):
            token = found[0]
            if token == '"':
                line = self.location(found.start()).line
                raise self.truncated(f"the end of the string that begins on line {line}")
            if token in _CLOSERS:
                closers.append(_CLOSERS[token])
            elif len(token) == 1:
                closer = closers.pop()
                if token != closer:
                    raise self.error(f"expected '{closer}', but found '{token}'", found.start())
            if not closers:
                self.position = found.end()
                return
        raise self.truncated(f"the bracket on line {self.location(opening).line} is closed")
