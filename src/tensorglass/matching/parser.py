"""Pattern text. Its words are the names of the Python constructors, and `docs/patterns.md` has the grammar."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

from tensorglass.formats.hlo.attributes import read_attribute
from tensorglass.formats.hlo.lexicon import STRING, Lexicon
from tensorglass.formats.scanner import T
from tensorglass.formats.tg.values import WORD, ValueParser
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.dtypes import DTYPES
from tensorglass.ir.errors import Error
from tensorglass.matching import lists, node_patterns, type_patterns, value_patterns
from tensorglass.matching.faults import suggestion
from tensorglass.matching.hlo_values import interpreted
from tensorglass.matching.node_patterns import (
    COMPARISONS,
    KNOWN_OPS,
    Applied,
    applied,
    commutes,
    has_op,
    verify_attribute,
)
from tensorglass.matching.patterns import ANYTHING, AnyOf, Capture, Pattern, all_of, any_of
from tensorglass.primitives import OPS

_NAME = re.compile(r"[A-Za-z_]\w*+(?:[.-]\w++)*+")
_NODE_NAME = re.compile(r"[\w-]++(?:\.[\w-]++)*+")
_SETTING = re.compile(r'(?:[\w.-]++|"[^"]*+")\s*=')
_NUMBER = re.compile(r"-?(?:inf\b|nan\b|\d{1,30}+(?:\.(?!\.)\d*+)?(?:[eE][-+]?\d++)?(?!\w))|true\b|false\b", re.ASCII)
_LAYOUT = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*+\}")
_LONE_WORD = re.compile(r'(?:"([^"]+)"|(?!dense)([a-z]\w*))(?=\s*\))')
_RANGE = re.compile(r"\[(\d{1,19}):(\d{1,19})(?::(\d{1,19}))?\]")
_LABELS = re.compile(r"\w+_\w+->\w+")
_NEXT_TYPE = re.compile(r".\s*!?(\w*)")

# Each word, with what its arguments are: a pattern, a value pattern, a plain literal or a type.
_TYPE_WORDS: dict[str, tuple[Callable[..., Pattern], list[str]]] = {
    "array": (type_patterns.array, []),
    "compatible": (type_patterns.compatible, ["type"]),
    "dense": (type_patterns.dense, []),
    "dense_array": (type_patterns.dense_array, []),
    "dtype": (type_patterns.dtype, ["word_or_pattern"]),
    "effectively_scalar": (type_patterns.effectively_scalar, []),
    "equal": (type_patterns.equal, ["type"]),
    "layout": (type_patterns.layout, ["word_or_pattern"]),
    "rank": (type_patterns.rank, ["value"]),
    "scalar": (type_patterns.scalar, []),
    "subtype": (type_patterns.subtype, ["value", "pattern"]),
    "tuple_type": (type_patterns.tuple_type, ["item"]),
}
_WORDS: dict[str, tuple[Callable[..., Pattern], list[str]]] = {
    **_TYPE_WORDS,
    "attribute": (node_patterns.attribute, ["name", "attribute_value"]),
    "containing": (value_patterns.containing, ["string"]),
    "effectively_scalar_constant": (node_patterns.effectively_scalar_constant, ["value"]),
    "field": (value_patterns.field, ["name", "value_pattern"]),
    "hlo": (value_patterns.hlo, ["string"]),
    "many": (lists.many, ["pattern"]),
    "one_use": (node_patterns.one_use, []),
    "one_user": (node_patterns.one_user, []),
    "op": (has_op, ["name"]),
    "operand": (node_patterns.operand, ["value", "pattern"]),
    "operand_count": (node_patterns.operand_count, ["value"]),
    "scalar_constant": (node_patterns.scalar_constant, ["value"]),
    "through": (node_patterns.through, ["pattern"]),
}
_DTYPE_WORDS = DTYPES.keys() | type_patterns.KINDS.keys()
# What a pattern may have outside quotes, and a dump never has. `{...}` is how a dump leaves data out.
_PATTERN_SYNTAX = re.compile(rf"[$|&!@]|(?<!\w)_(?!\w)|\.\.\.(?<!\{{\.\.\.)|\b(?:{'|'.join(_WORDS)})\s*\(")


def parse(text: str) -> Pattern:
    """The pattern that some text stands for, such as `add(dot($a, $b), broadcast(_))`."""
    if not isinstance(text, str):
        raise Error(f"parse takes the text of a pattern, not {type(text).__name__}")
    return _parse(text)


@lru_cache(256)
def _parse(text: str) -> Pattern:
    parser = _Parser(text, "<pattern>")
    try:
        pattern = parser.pattern()
    except RecursionError:
        raise parser.error("this pattern is nested too deeply", 0) from None
    except Error as error:
        raise error.at(parser.location(parser.last_start)) from None
    if not parser.at_end():
        raise parser.expected("the end of the pattern")
    return pattern


class _Parser(ValueParser):
    last_start = 0
    _in_value = False
    """In an attribute or a size, a bare word is text."""

    def error(self, cause: str, position: int | None = None) -> Error:
        return Error(cause, self.location(position))

    def truncated(self, what: str) -> Error:
        return self.error(f"the pattern ends here, before {what}", len(self.text))

    def pattern(self) -> Pattern:
        return self._joined("|", any_of, lambda: self._joined("&", all_of, self._prefixed))

    def value_pattern(self) -> Pattern:
        return self._as_value(self.pattern)

    def attribute_value(self, head: Pattern = ANYTHING, name: str = "") -> Pattern:
        """A pattern for the value of an attribute, or the value as it was pasted from a dump."""
        start = self.skip()
        if not (pasted := self._pasted_value()):
            return self.value_pattern()
        end = start + len(pasted)
        readings = _readings(head, name, pasted)
        was_in_value = self._in_value
        try:
            pattern = self.value_pattern()
            if not (self.position >= end and (self.sees(",") or self.sees(")"))):
                raise self.expected("',' or ')'")
        except Error:
            if not any(_is_valid(head, name, reading) for reading in readings):
                raise
            self.position, self._in_value = end, was_in_value
            return value_patterns.hlo(pasted)
        # Most values, such as `{0,1}`, mean the same in both languages. One that does not gets both meanings.
        if all(any(True for _ in pattern.solve(_subject(x), {}, lambda _: ())) for x in readings):
            return pattern
        return pattern | value_patterns.hlo(pasted)

    def _pasted_value(self) -> str | None:
        """The text of the value that starts here, if a dump could have it."""
        lexicon = Lexicon(self.text, self.file)
        lexicon.position = self.skip()
        try:
            text = lexicon.value_text()
        except Error:
            return None
        is_whole = self.text.startswith(text, self.position) and (lexicon.sees(",") or lexicon.sees(")"))
        return text if is_whole and not _PATTERN_SYNTAX.search(re.sub(STRING, "", text)) else None

    def word_or_pattern(self) -> str | Pattern:
        word = self.match(_LONE_WORD)
        return word[1] or word[2] if word else self.pattern()

    def _as_value(self, read: Callable[[], T]) -> T:
        outer, self._in_value = self._in_value, True
        found, self._in_value = read(), outer
        return found

    def _joined(
        self, sign: str, join: Callable[..., Pattern], read: Callable[[], Pattern], types: bool = False
    ) -> Pattern:
        parts = [read()]
        while self.sees(sign) and (not types or self._type_follows()) and self.accept(sign):
            parts.append(read())
        return join(*parts)

    def _type_follows(self) -> bool:
        """After a colon, `|` and `&` go on as far as they join types."""
        word = _NEXT_TYPE.match(self.text, self.position)
        return bool(word and (word[1] in _TYPE_WORDS or word[1] in _DTYPE_WORDS))

    def _prefixed(self) -> Pattern:
        start = self.skip()
        if self.accept("!"):
            pattern = ~self._postfixed(None)
        elif self.sees("$") and (name := self._capture()) and self.accept("="):
            return all_of(name, self._prefixed())
        else:
            self.position = start
            order = not self._in_value and next((x for x in ("ordered", "unordered") if self.keyword(x)), None)
            pattern = self._postfixed(order == "unordered" if order else None)
        if not self.accept(":"):
            return pattern
        inner = self._joined("|", any_of, lambda: self._joined("&", all_of, self._prefixed, True), True)
        return all_of(pattern, type_patterns.typed(inner))

    def _postfixed(self, either_order: bool | None) -> Pattern:
        special = next((word for word in ("parameter", "constant") if self.sees(word)), "")
        pattern = self._primary()
        if self.accept("("):
            pattern = self._applied(pattern, either_order, special)
        elif either_order is not None:
            raise self.expected("operands in parentheses")
        while self.sees("[") or self.sees("{"):
            if self.accept("["):
                pattern &= type_patterns.shape(*self._as_value(lambda: self.items(self.item, "]")))
            else:
                pattern &= type_patterns.layout(self.need(_LAYOUT, "a layout")[0])
        return pattern

    def item(self) -> Pattern:
        """Of a list."""
        if self.accept("..."):
            return lists.many()
        pattern = self.pattern()
        if not self.accept("..."):
            return pattern
        return all_of(pattern, lists.many()) if isinstance(pattern, Capture) else lists.many(pattern)

    def _applied(self, head: Pattern, either_order: bool | None, special: str) -> Pattern:
        """As in HLO, what the `special` ops parameter and constant have in their parentheses is no operand."""
        operands: list[Pattern] = []
        attributes: dict[str, Pattern] = {}

        def argument() -> None:
            if _SETTING.match(self.text, self.skip()):
                name = self.new_name(attributes, "")
                verify_attribute(_spelt_out(head)[0].text, name)
                self.expect("=")
                attributes[name] = self.attribute_value(head, name)
            elif special == "parameter":
                attributes["number"] = self.value_pattern()
            else:
                operands.append(self.value_pattern() if special and self.sees("{") else self.item())

        def of(head: Pattern) -> Pattern:
            if special == "constant" and len(operands) == 1:
                return all_of(applied(head, (), attributes, False), operands[0])
            head, implied = _spelt_out(head)
            for name in implied.keys() & attributes.keys():
                raise Error(f"the attribute {name} is given twice")
            wanted = {**implied, **attributes}
            by_default = len(operands) > 1 and sum(not x.is_run for x in operands) < 3 and commutes(head, wanted)
            return applied(head, operands, wanted, by_default if either_order is None else either_order)

        self.items(argument, ")")
        return any_of(*map(of, head.parts if isinstance(head, AnyOf) else [head]))

    def _capture(self) -> Pattern:
        self.expect("$")
        return Capture(self.need(WORD, "the name of a capture")[0])

    def _primary(self) -> Pattern:
        self.last_start = self.skip()
        if self.sees("$"):
            return self._capture()
        if self.accept("%") or self.accept("@"):
            name = self.string() if self.sees('"') else self.need(_NODE_NAME, "a name")[0]
            return value_patterns.value(name) if self._in_value else node_patterns.named(name)
        if self.sees('"'):
            return value_patterns.value(self.string())
        if self._in_value and (labels := self.match(_LABELS)):
            return value_patterns.value(labels[0])
        if bounds := self.match(_RANGE):
            return value_patterns.value(list(map(int, bounds.groups("1"))))
        if number := self.match(_NUMBER):
            return value_patterns.value(_number(number[0]))
        if self.accept("("):
            return self._grouped()
        if self.accept("["):
            return value_patterns.value(self._as_value(lambda: self.items(self.item, "]")))
        if self._in_value and self.accept("{"):
            return self._braced()
        return type_patterns.layout(found[0]) if (found := self.match(_LAYOUT)) else self._word()

    def _grouped(self) -> Pattern:
        """With a comma, it is the type of a tuple."""
        first = self.item()
        if self.accept(","):
            return type_patterns.tuple_type(first, *self.items(self.item, ")"))
        self.expect(")")
        return first

    def _braced(self) -> Pattern:
        """A record as in `.tg`, or a list as in HLO."""
        if not _SETTING.match(self.text, self.skip()):
            return value_patterns.value(self.items(self.item, "}"))

        def entry() -> Pattern:
            name = self.name()
            self.expect("=")
            return value_patterns.field(name, self.pattern())

        return all_of(*self.items(entry, "}"))

    def _word(self) -> Pattern:
        word = self.need(_NAME, "a pattern")[0]
        if word == "_":
            return ANYTHING
        if self._in_value and not (word in _WORDS and self.sees("(")):
            return value_patterns.value(word)
        if word in _WORDS:
            return self._called(word)
        if word in COMPARISONS:
            return node_patterns.op("compare", direction=COMPARISONS[word])
        if word in _DTYPE_WORDS:
            return type_patterns.dtype(word)
        if word in KNOWN_OPS or ("." in word and not word.startswith("ops.")):
            return has_op(word)
        raise _misspelt(word)

    def _called(self, word: str) -> Pattern:
        start, (construct, kinds) = self.last_start, _WORDS[word]
        readers = chain(kinds, repeat(kinds[-1] if kinds else "pattern"))
        arguments = self.items(lambda: getattr(self, next(readers))(), ")") if self.accept("(") else ()
        self.last_start = start
        try:
            inspect.signature(construct).bind(*arguments)
        except TypeError as error:
            raise Error(f"{word} cannot take these arguments: {error}") from None
        return construct(*arguments)


def _number(text: str) -> float:
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.lstrip("-").isdecimal() and text != "-0" else float(text)


def _spelt_out(head: Pattern) -> tuple[Pattern, Mapping[str, Pattern]]:
    """The op that a shorthand such as `eq` stands for, and the attributes that it implies."""
    return (head.head, head.attributes) if isinstance(head, Applied) and not head.operands else (head, {})


def _readings(head: Pattern, name: str, text: str) -> list[Any]:
    """What HLO's reader makes of an attribute's text, on each op that the head may match."""
    ops = head.ops or ["", *(op for op in OPS if name in OPS[op].attributes)]
    return [read_attribute(op, name, text) for op in ops]


def _is_valid(head: Pattern, name: str, reading: Any) -> bool:
    """Whether a dump may have this value. Of an attribute that we interpret, other text is a typing mistake."""
    is_interpreted = head.text in OPS and name in OPS[head.text].attributes
    return not (is_interpreted and isinstance(reading, Verbatim))


def _subject(reading: Any) -> Any:
    """A value as a pattern sees it. A pattern may put quotes around a word, although a dump does not."""
    return interpreted(Verbatim(reading) if isinstance(reading, str) else reading)


def _misspelt(word: str) -> Error:
    notes = [f'for an op that tensorglass does not know, write op("{word}"); for a capture, ${word}']
    advice = suggestion(word, [*KNOWN_OPS, *COMPARISONS, *_WORDS, *_DTYPE_WORDS])
    return Error(f"{word} is not an op{advice}", None, notes)
