"""Source locations, and the excerpts with a caret that errors show."""

from pathlib import PurePath
from typing import NamedTuple

_EXCERPT_WIDTH = 120


class Location(NamedTuple):
    """A place in a file. Lines and columns count from 1, and 0 means that one is not known."""

    file: str
    line: int = 0
    column: int = 0
    source: str = ""
    """The whole text of the file, shared by all its locations, so that errors can quote it."""
    name: str = ""
    """What a model calls this place: the name of an ONNX node, or the path of a PyTorch module."""

    def __str__(self) -> str:
        place = ":".join([self.file, *(str(number) for number in (self.line, self.column) if number)])
        return f"{place} ({self.name})" if self.name else place

    def __repr__(self) -> str:
        return f"<Location {self}>"

    def without_column(self) -> str:
        """The text of the location, to the precision of a line."""
        return str(self._replace(column=0))

    def excerpt(self) -> list[str]:
        """The source line with a caret under any column, or nothing if the text is not at hand."""
        if not (self.source and self.line):
            return []
        text = self.source.split("\n", self.line)[self.line - 1].rstrip().replace("\t", " ")

        # One line of a dump can be megabytes long, so only a window around the column is shown.
        start = 0
        if len(text) > _EXCERPT_WIDTH:
            start = max(0, self.column - _EXCERPT_WIDTH * 3 // 4)
        end = start + _EXCERPT_WIDTH
        opening = "..." if start else ""
        closing = "..." if len(text) > end else ""
        lines = [f"{self.line} | {opening}{text[start:end]}{closing}"]

        if self.column:
            gutter = " " * len(str(self.line))
            indent = " " * len(printable(opening + text[start : self.column - 1]))
            lines.append(f"{gutter} | {indent}^")
        return lines


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def without_folder(place: str) -> str:
    """The text of a location without its file's folder. The name in brackets keeps any slashes."""
    file, bracket, name = place.partition(" (")
    return PurePath(file).name + bracket + name
