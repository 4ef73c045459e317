"""Finding the modules in a file, which may have several, and may be a log."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorglass.formats.hlo.lexicon import NAME
from tensorglass.formats.hlo.reader import COMPUTATION, HEADER, Progress, Reader
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module

_MENTION = re.compile(rf"(?<![\w.-])HloModule[ \t]+%?({NAME})(?=:?[ \t]*(?:$|//|,\s*[\w-]+=|ENTRY\b))", re.MULTILINE)


class Span(NamedTuple):
    """Where a module lies in its file.

    Lines count from 0. Places in a line count from its end, so they hold with or without a logger's prefix.
    """

    first_line: int
    first_rest: int
    """The number of characters from the start of the module to the end of that line."""
    last_line: int
    last_rest: int
    """The number of characters that follow the module on its last line."""
    last_length: int
    """The length of that line, without the prefix."""

    @staticmethod
    def of(text: str, start: int, end: int, first_line: int | None = None) -> "Span":
        """The span of `text[start:end]`. Give `first_line` if it is known, which saves counting from the top."""
        if first_line is None:
            first_line = text.count("\n", 0, start)
        last_line = first_line + text.count("\n", start, end)
        last_line_end = _line_end(text, end)
        last_length = last_line_end - (text.rfind("\n", 0, end) + 1)
        return Span(first_line, _line_end(text, start) - start, last_line, last_line_end - end, last_length)


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return end if end >= 0 else len(text)


class Found(NamedTuple):
    name: str
    module: Module | Error
    """One that cannot be read does not hide the others."""
    span: Span | None = None
    """None unless it was read straight from HLO or `.tg` text."""


def find_modules(text: str, file: str, progress: Progress | None = None) -> Iterator[Found]:
    reader = Reader(text, file, progress)
    is_first = HEADER.match(text, reader.skip()) or COMPUTATION.match(text, reader.position)
    if not is_first and (header := _next_header(text, 0)):
        reader = Reader(_without_prefixes(text, header), file, progress)
        reader.position = (_next_header(reader.text, 0) or header).start()
    while True:
        start = reader.skip()
        header = _MENTION.match(reader.text, start)
        first_line = reader.location(start).line - 1
        try:
            module = reader.module()
            yield Found(module.name, module, Span.of(reader.text, start, reader.module_end, first_line))
        except Error as error:
            yield Found(header[1] if header else "", error)
            reader.position = start + 1
        if not HEADER.match(reader.text, reader.skip()):
            if not (header := _next_header(reader.text, reader.position)):
                return
            reader.position = header.start()


def resembles_hlo(text: str) -> bool:
    start = Reader(text, "").skip()
    return bool(HEADER.match(text, start) or COMPUTATION.match(text, start))


def _next_header(text: str, position: int) -> re.Match[str] | None:
    """One that is in no comment, and that has a computation or a table soon after it."""
    for found in _MENTION.finditer(text, position):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        following = "\n".join(text[found.end() : found.end() + 1_000_000].split("\n", 100)[:100])
        if "//" not in before[-200:].replace("://", "") and re.search(
            r"\{\s*$|FileNames|ENTRY", following, re.MULTILINE
        ):
            return found
    return None


def _without_prefixes(text: str, header: re.Match[str]) -> str:
    """A logger may start every line as it does that of the header, but for the digits."""
    prefix = text[text.rfind("\n", 0, header.start()) + 1 : header.start()].rstrip()
    if not 0 < len(prefix) <= 300:
        return text
    pattern = r" *+\d++".join(map(re.escape, re.split(r" *\d+", prefix)))
    return re.sub(f"(?m)^{pattern}", "", text)
