"""A recursive-descent parser for pattern text, whose grammar is in `docs/patterns.md`.

From the loosest to the tightest, the levels are `a | b`, `a & b`, the prefixes `!a` and `$x=a` with the
annotation `a: type`, the postfixes `a(operands)`, `a[shape]` and `a{layout}`, and primaries. The words
of the language are the names of the Python constructors.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

from tensorglass.formats.hlo.attributes import read_attribute
from tensorglass.formats.hlo.lexer import STRING, HloLexer
from tensorglass.formats.tg.values import WORD, ValueParser
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.dtypes import DTYPES
from tensorglass.ir.errors import Error
from tensorglass.matching import lists, node_patterns, type_patterns, value_patterns
from tensorglass.matching.hlo_values import interpreted
from tensorglass.matching.node_patterns import (
    COMPARISONS,
    KNOWN_OPS,
    Application,
    applied,
    can_swap,
    commutes,
    has_op,
    verify_attribute,
)
from tensorglass.matching.patterns import ANYTHING, AnyOf, Capture, Pattern, all_of, any_of, has_solution
from tensorglass.matching.phrases import suggestion
from tensorglass.primitives import OPS

_NAME = re.compile(r"[A-Za-z_]\w*+(?:[.-]\w++)*+")
_NODE_NAME = re.compile(r"[\w-]++(?:\.[\w-]++)*+")
_ATTRIBUTE_START = re.compile(r'(?:[\w.-]++|"[^"]*+")\s*=')
_NUMBER = re.compile(r"-?(?:inf\b|nan\b|\d{1,30}+(?:\.(?!\.)\d*+)?(?:[eE][-+]?\d++)?(?!\w))|true\b|false\b", re.ASCII)
_LAYOUT = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*+\}")
_LONE_WORD = re.compile(r'(?:"([^"]+)"|(?!dense)([a-z]\w*))(?=\s*\))')
_SLICE_BOUNDS = re.compile(r"\[(\d{1,19}):(\d{1,19})(?::(\d{1,19}))?\]")
_DIM_LABELS = re.compile(r"\w+_\w+->\w+")
_WORD_AFTER_OPERATOR = re.compile(r".\s*!?(\w*)")

# Each word's constructor, and the name of the parser's method that reads each argument. The last one repeats.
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
    parser = _PatternParser(text, "<pattern>")
    try:
        pattern = parser.pattern()
    except RecursionError:
        raise parser.error("this pattern is nested too deeply", 0) from None
    except Error as error:
        raise error.at(parser.location(parser.last_start)) from None
    if not parser.at_end():
        raise parser.expected("the end of the pattern")
    return pattern


class _PatternParser(ValueParser):
    """A parser with a method for each production of the grammar."""

    last_start = 0
    """Where the latest primary starts, which is where an error from a constructor points."""
    _in_value = False
    """Whether it is inside an attribute or a size, where a bare word is text rather than an op."""

    def error(self, cause: str, position: int | None = None) -> Error:
        return Error(cause, self.location(position))

    def truncated(self, what: str) -> Error:
        return self.error(f"the pattern ends here, before {what}", len(self.text))

    def pattern(self) -> Pattern:
        """Alternatives of conjunctions, which is a whole pattern."""
        return self._infix("|", any_of, lambda: self._infix("&", all_of, self._prefixed))

    def value_pattern(self) -> Pattern:
        """A whole pattern, in which a bare word is text."""
        with self._inside_value():
            return self.pattern()

    def attribute_value(self, head: Pattern = ANYTHING, name: str = "") -> Pattern:
        """A pattern for the value of an attribute, or the value as it was pasted from a dump."""
        start = self.skip()
        pasted = self._pasted_value()
        if not pasted:
            return self.value_pattern()
        end = start + len(pasted)
        readings = _readings(head, name, pasted)
        try:
            pattern = self.value_pattern()
            if not (self.position >= end and (self.sees(",") or self.sees(")"))):
                raise self.expected("',' or ')'")
        except Error:
            if not any(_is_valid(head, name, reading) for reading in readings):
                raise
            self.position = end
            return value_patterns.hlo(pasted)
        # Most values, such as `{0,1}`, mean the same in both languages. One that does not gets both meanings.
        if all(has_solution(pattern.solve(_as_subject(reading), {}, lambda _: ())) for reading in readings):
            return pattern
        return pattern | value_patterns.hlo(pasted)

    def _pasted_value(self) -> str | None:
        """The text of the value that starts here, if a dump could have it."""
        lexer = HloLexer(self.text, self.file)
        lexer.position = self.skip()
        try:
            text = lexer.value_text()
        except Error:
            return None
        is_whole = self.text.startswith(text, self.position) and (lexer.sees(",") or lexer.sees(")"))
        if not is_whole or _PATTERN_SYNTAX.search(re.sub(STRING, "", text)):
            return None
        return text

    def word_or_pattern(self) -> str | Pattern:
        """The argument of `dtype` or `layout`, where a lone word or string is passed on as text."""
        if word := self.match(_LONE_WORD):
            quoted, bare = word.groups()
            return quoted or bare
        return self.pattern()

    @contextmanager
    def _inside_value(self) -> Iterator[None]:
        outer = self._in_value
        self._in_value = True
        try:
            yield
        finally:
            self._in_value = outer

    def _infix(
        self, operator: str, combine: Callable[..., Pattern], read: Callable[[], Pattern], only_types: bool = False
    ) -> Pattern:
        parts = [read()]
        while self.sees(operator) and (not only_types or self._type_follows()):
            self.expect(operator)
            parts.append(read())
        return combine(*parts)

    def _type_follows(self) -> bool:
        word = _WORD_AFTER_OPERATOR.match(self.text, self.position)
        return bool(word and (word[1] in _TYPE_WORDS or word[1] in _DTYPE_WORDS))

    def _annotation(self) -> Pattern:
        """The pattern after a colon, which takes in `|` and `&` only as far as they join types."""

        def conjunction() -> Pattern:
            return self._infix("&", all_of, self._prefixed, only_types=True)

        return self._infix("|", any_of, conjunction, only_types=True)

    def _prefixed(self) -> Pattern:
        """`!a`, `$x=a`, `ordered a` or plain `a`, with an optional `: type`."""
        start = self.skip()
        if self.sees("$"):
            capture = self._capture()
            if self.accept("="):
                return all_of(capture, self._prefixed())
            self.position = start  # a bare capture is a primary
        is_negated = self.accept("!")
        either_order = None if is_negated else self._order_keyword()
        pattern = self._postfixed(either_order)
        if is_negated:
            pattern = ~pattern
        if self.accept(":"):
            return all_of(pattern, type_patterns.typed(self._annotation()))
        return pattern

    def _order_keyword(self) -> bool | None:
        """Whether a keyword allows the operands in either order, or None to leave that to the op."""
        if self._in_value:
            return None
        if self.keyword("ordered"):
            return False
        if self.keyword("unordered"):
            return True
        return None

    def _postfixed(self, either_order: bool | None) -> Pattern:
        """A primary, then optional operands in parentheses, then any shapes and layouts."""
        leaf_op = next((word for word in ("parameter", "constant") if self.sees(word)), "")
        pattern = self._primary()
        if self.accept("("):
            pattern = self._application(pattern, either_order, leaf_op)
        elif either_order is not None:
            raise self.expected("operands in parentheses")
        while self.sees("[") or self.sees("{"):
            if self.accept("["):
                pattern &= type_patterns.shape(*self._bracketed_values())
            else:
                pattern &= type_patterns.layout(self.need(_LAYOUT, "a layout")[0])
        return pattern

    def _bracketed_values(self) -> Sequence[Pattern]:
        with self._inside_value():
            return self.items(self.item, "]")

    def item(self) -> Pattern:
        """An item of a list: a pattern, or a run such as `...`, `$rest...` or `f32...`."""
        if self.accept("..."):
            return lists.many()
        pattern = self.pattern()
        if not self.accept("..."):
            return pattern
        if isinstance(pattern, Capture):
            return all_of(pattern, lists.many())  # it captures the whole run, not each item
        return lists.many(pattern)

    def _application(self, head: Pattern, either_order: bool | None, leaf_op: str) -> Pattern:
        """The operands and attributes after `head(`.

        As in HLO, the parentheses of a `leaf_op` hold no operand, but a parameter's number or a constant's value.
        """
        operands: list[Pattern] = []
        attributes: dict[str, Pattern] = {}

        def argument() -> None:
            if _ATTRIBUTE_START.match(self.text, self.skip()):
                name = self.new_name(attributes, "")
                op, _ = _desugared(head)
                verify_attribute(op.text, name)
                self.expect("=")
                attributes[name] = self.attribute_value(head, name)
            elif leaf_op == "parameter":
                attributes["number"] = self.value_pattern()
            elif leaf_op == "constant" and self.sees("{"):
                operands.append(self.value_pattern())
            else:
                operands.append(self.item())

        def apply(alternative: Pattern) -> Pattern:
            if leaf_op == "constant" and len(operands) == 1:
                return all_of(applied(alternative, (), attributes, either_order=False), operands[0])
            op, implied = _desugared(alternative)
            if repeated := implied.keys() & attributes.keys():
                raise Error(f"the attribute {min(repeated)} is given twice")
            wanted = {**implied, **attributes}
            if either_order is None:
                return applied(op, operands, wanted, can_swap(operands) and commutes(op, wanted))
            return applied(op, operands, wanted, either_order)

        self.items(argument, ")")
        # `(add | subtract)(a, b)` is distributed, so that each op decides for itself whether it commutes.
        alternatives = head.parts if isinstance(head, AnyOf) else [head]
        return any_of(*map(apply, alternatives))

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
        if self._in_value and (labels := self.match(_DIM_LABELS)):
            return value_patterns.value(labels[0])
        if bounds := self.match(_SLICE_BOUNDS):
            return value_patterns.value([int(bound) for bound in bounds.groups(default="1")])
        if number := self.match(_NUMBER):
            return value_patterns.value(_number(number[0]))
        if self.accept("("):
            return self._grouped()
        if self.accept("["):
            return value_patterns.value(self._bracketed_values())
        if self._in_value and self.accept("{"):
            return self._braced()
        if layout := self.match(_LAYOUT):
            return type_patterns.layout(layout[0])
        return self._word()

    def _grouped(self) -> Pattern:
        """A pattern in parentheses, or the type of a tuple if they hold a comma."""
        first = self.item()
        if self.accept(","):
            return type_patterns.tuple_type(first, *self.items(self.item, ")"))
        self.expect(")")
        return first

    def _braced(self) -> Pattern:
        """A record as in `.tg`, or a list as in HLO."""
        if not _ATTRIBUTE_START.match(self.text, self.skip()):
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
        """A call of one of the `_WORDS`, whose parentheses may be left out if it has no arguments."""
        start = self.last_start
        construct, methods = _WORDS[word]
        readers = [getattr(self, method) for method in methods or ["pattern"]]
        remaining = chain(readers, repeat(readers[-1]))

        def argument() -> Any:
            read = next(remaining)
            return read()

        arguments = self.items(argument, ")") if self.accept("(") else ()
        self.last_start = start
        try:
            inspect.signature(construct).bind(*arguments)
        except TypeError as error:
            raise Error(f"{word} cannot take these arguments: {error}") from None
        return construct(*arguments)


def _number(text: str) -> float:
    if text in ("true", "false"):
        return text == "true"
    if text.lstrip("-").isdecimal() and text != "-0":  # only a float keeps the sign of zero
        return int(text)
    return float(text)


def _desugared(head: Pattern) -> tuple[Pattern, Mapping[str, Pattern]]:
    """The op that a shorthand such as `eq` stands for, and the attributes that it implies."""
    if isinstance(head, Application) and not head.operands:
        return head.head, head.attributes
    return head, {}


def _readings(head: Pattern, name: str, text: str) -> list[Any]:
    """What HLO's reader makes of an attribute's text, on each op that the head may match."""
    # For a head that matches any op, "" stands for all those that do not interpret the attribute.
    ops = head.ops or ["", *(op for op in OPS if name in OPS[op].attributes)]
    return [read_attribute(op, name, text) for op in ops]


def _is_valid(head: Pattern, name: str, reading: Any) -> bool:
    """Whether a dump may have this value. Of an attribute that we interpret, other text is a typing mistake."""
    is_interpreted = head.text in OPS and name in OPS[head.text].attributes
    return not (is_interpreted and isinstance(reading, Verbatim))


def _as_subject(reading: Any) -> Any:
    """A value as a pattern sees it. A pattern may put quotes around a word, although a dump does not."""
    return interpreted(Verbatim(reading) if isinstance(reading, str) else reading)


def _misspelt(word: str) -> Error:
    notes = [f'for an op that tensorglass does not know, write op("{word}"); for a capture, ${word}']
    advice = suggestion(word, [*KNOWN_OPS, *COMPARISONS, *_WORDS, *_DTYPE_WORDS])
    return Error(f"{word} is not an op{advice}", None, notes)
