"""Writing DOT, in which a user's text stays text, and having the bundled Graphviz lay it out."""

import html
import os
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from tensorglass.formats.files import explaining
from tensorglass.ir.locations import printable
from tensorglass.system.forking import NO_FORK

INK, FAINT, LINE = "#1f2937", "#6b7280", "#9ca3af"
INPUT_FILL, OUTPUT_FILL, OP_FILL = "#dcfce7", "#ffe4e6", "#eef2ff"
# The blue, yellow and green come last, since they also stand for the modes of loops.
PALETTE = ("#fed7aa", "#e9d5ff", "#a5f3fc", "#fbcfe8", "#d9f99d", "#fecaca", "#c7d2fe", "#bfdbfe", "#fde68a", "#bbf7d0")
CELLS = '<table border="0" cellborder="1" cellspacing="0" cellpadding="3" color="#d1d5db">'
_LONGEST = 56
_STANDARD_ERROR = 2


class Markup(str):
    """An HTML-like label whose text has been escaped."""


def text(content: object, size: int = 11, colour: str = INK, bold: bool = False) -> str:
    """One line for a label, escaped, and cut short if it is long."""
    shown = printable(str(content)) or " "
    if len(shown) > _LONGEST:
        shown = shown[: _LONGEST - 3] + "..."
    # Graphviz reads backslashes even in HTML-like labels.
    escaped = html.escape(shown).replace("\\", "\\\\").replace("]", "&#93;")
    if bold:
        escaped = f"<b>{escaped}</b>"
    return f'<font point-size="{size}" color="{colour}">{escaped}</font>'


def lines(*texts: str) -> Markup:
    """A label with one row for each text that is not empty."""
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in texts if line)
    return Markup(f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>')


def wrapped(sentence: str) -> list[str]:
    """A long sentence as several texts for `lines`, since a single `text` would cut it short."""
    return [text(line, 9, FAINT) for line in textwrap.wrap(printable(sentence), _LONGEST, max_lines=6)]


class Dot:
    """A DOT graph that is being written. Nodes are numbered, so a user's text appears only in escaped labels."""

    def __init__(self, title: str) -> None:
        self._lines: list[str] = []
        self._count = 0
        self._indent = "  "
        label = lines(text(title, 13, bold=True))
        self._statement("graph", label=label, labelloc="t", fontname="Helvetica", bgcolor="white")
        self._statement("graph", nodesep=0.3, ranksep=0.28, pad=0.2, nslimit=5, mclimit=0.5)
        self._statement("node", fontname="Helvetica", shape="box", height=0.2, width=0.2, margin="0.1,0.04", color=LINE)
        self._statement("edge", fontname="Helvetica", color=LINE, arrowsize=0.6)

    def _statement(self, start: str, **attributes: object) -> None:
        line = self._indent + start
        if attributes:
            settings = (f"{name}={_quoted(value)}" for name, value in attributes.items())
            line += f" [{', '.join(settings)}]"
        self._lines.append(line)

    def node(self, label: Markup, kind: str, **attributes: object) -> str:
        """Add a node, and return its identifier. `kind` becomes its class in SVG."""
        self._count += 1
        self._statement(f"n{self._count}", label=label, **{"class": kind}, **attributes)
        return f"n{self._count}"

    def edge(self, source: str, target: str, **attributes: object) -> None:
        self._statement(f"{source} -> {target}", **attributes)

    @contextmanager
    def cluster(self, title: str) -> Iterator[None]:
        """Put a titled frame around the nodes that are added meanwhile."""
        self._count += 1
        self._statement(f"subgraph cluster_{self._count} {{")
        self._indent += "  "
        self._statement("graph", label=lines(text(title, 11, FAINT)), style="rounded", color="#d1d5db", labeljust="l")
        yield
        self._indent = self._indent[:-2]
        self._statement("}")

    def __str__(self) -> str:
        return "\n".join(["digraph {", *self._lines, "}", ""])


def _quoted(value: object) -> str:
    return f"<{value}>" if isinstance(value, Markup) else f'"{value}"'


def render(dot: str, format: str) -> bytes:
    """Lay a graph out, and draw it as "svg" or "png"."""
    # Graphviz has global state, so neither another thread nor a fork may come in between.
    with explaining("write", tempfile.gettempdir()), NO_FORK, _without_font_warnings():
        graph = import_module("pygraphviz").AGraph(string=dot)
        if format == "png":
            graph.graph_attr.update(dpi=120, size="130,130")  # in inches, so that a huge drawing is scaled down
        return bytes(graph.draw(format=format, prog="dot"))


@contextmanager
def _without_font_warnings() -> Iterator[None]:
    """Filter Fontconfig's warnings out of standard error, and pass all else on.

    The wheel's Fontconfig is older than most systems' settings for it, and says so from C.
    """
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STANDARD_ERROR), "wb") as original:
        os.dup2(held.fileno(), _STANDARD_ERROR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STANDARD_ERROR)
            held.seek(0)
            original.writelines(line for line in held if not line.startswith(b"Fontconfig warning"))
