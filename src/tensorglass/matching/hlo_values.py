"""Reading numbers, lists and records out of the attributes that are kept verbatim, as HLO's own text."""

import re
from collections.abc import Iterator
from typing import Any

from tensorglass.formats.hlo.lexer import STRING
from tensorglass.ir.attributes import Verbatim

_INTEGER = r"\s*-?\d{1,30}\s*"
_INTEGERS = re.compile(rf"\{{(?:{_INTEGER}(?:,{_INTEGER})*)?\}}")
_FRACTION = re.compile(r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|-?inf")
_QUOTED = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"f": b"\f"}
_TOKEN = re.compile(rf"/\*.*?\*/|{STRING}|%?[\w.+-]++|\S", re.DOTALL)
_OPENERS = frozenset("{[(")
_CLOSERS = frozenset("}])")


def interpreted(value: Any) -> Any:
    """Verbatim text as the string, flag, number or list of integers that it spells. Other values pass through."""
    if not isinstance(value, Verbatim):
        return value
    text = value.text
    if _INTEGERS.fullmatch(text):
        return tuple(map(int, re.findall(r"-?\d+", text)))
    if re.fullmatch(_INTEGER, text):
        return int(text)
    if _FRACTION.fullmatch(text):
        return float(text)
    if quoted := _QUOTED.fullmatch(text):
        return _unescaped(quoted[1])
    return {"true": True, "false": False}.get(text, text)


def _unescaped(text: str) -> str:
    """Undo C's escapes of bytes, which XLA writes, and JSON's of characters, which a backend config has."""

    def replacement(escape: re.Match[bytes]) -> bytes:
        octal, code_point, other = escape.groups()
        if octal:
            return bytes([int(octal, 8)])
        if code_point:
            return chr(int(code_point, 16)).encode(errors="backslashreplace")
        return _ESCAPED.get(other, other)

    if "\\" not in text:
        return text
    escaped = text.encode(errors="backslashreplace")
    return _ESCAPE.sub(replacement, escaped).decode(errors="backslashreplace")


def _tokens(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each token but comments, with the number of brackets around it. A bracket is not around itself."""
    depth = 0
    for token in _TOKEN.finditer(text):
        if token[0] in _CLOSERS:
            depth -= 1
        if not token[0].startswith("/*"):
            yield token, depth
        if token[0] in _OPENERS:
            depth += 1


def words_of(text: str) -> list[str]:
    """The text without its blanks, its comments and the `%` of its names, none of which change its meaning."""
    return [token[0].removeprefix("%") for token, _ in _tokens(text)]


def items_of(text: str) -> tuple[Any, ...] | None:
    """The items of a list in braces or square brackets, or None if the text is not one list."""
    if text[:1] + text[-1:] not in ("{}", "[]"):
        return None
    inside = list(_tokens(text))[1:-1]
    if any(depth < 1 for _, depth in inside):
        return None  # the first bracket closes early, as in `{1},{2}`
    items: list[list[re.Match[str]]] = [[]]
    for token, depth in inside:
        if token[0] == "," and depth == 1:
            items.append([])
        else:
            items[-1].append(token)
    return tuple(_value_of(item, text) for item in items if item)


def entry_of(text: str, name: str) -> Any:
    """The value after `name=` or `"name":` in a record, or None. Among nested records, the outermost wins."""
    if name not in text:
        return None
    tokens = list(_tokens(text))
    keys = []
    for position, (token, depth) in enumerate(tokens[:-2]):
        following, _ = tokens[position + 1]
        if token[0] in (name, f'"{name}"') and following[0] in ("=", ":"):
            keys.append((depth, position))
    if not keys:
        return None
    key_depth, position = min(keys)
    first, _ = tokens[position + 2]
    value = [first]
    # The value goes on to a blank, a comma or the end of its record, whichever is first outside its brackets.
    for token, depth in tokens[position + 3 :]:
        is_inside_brackets = depth > key_depth or (depth == key_depth and token[0] in _CLOSERS)
        is_attached = depth == key_depth and token[0] != "," and token.start() == value[-1].end()
        if not (is_inside_brackets or is_attached):
            break
        value.append(token)
    return _value_of(value, text)


def _value_of(tokens: list[re.Match[str]], text: str) -> Any:
    spelling = text[tokens[0].start() : tokens[-1].end()]
    return interpreted(Verbatim(spelling.removeprefix("%")))
