"""Nodes, values and misspelt names as short phrases, for messages and for one-line views."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

import numpy as np

from tensorglass.formats.tg.spelling import name_text, value_text
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.nodes import Node

_LONGEST_LINE = 160


def suggestion(word: str, known: Collection[str], cutoff: float = 0.6) -> str:
    """The known names that a misspelt one may stand for, as the end of a message."""
    longer = sorted(name for name in known if len(word) > 2 and name.startswith(word.lower()))
    alike = longer[:3] or get_close_matches(word.lower(), known, 1, cutoff)
    return f"; is it {' or '.join(alike)}?" if alike else ""


def shown(subject: Any) -> str:
    """A subject on one short line. A node is printed without the attributes that we do not interpret."""
    if isinstance(subject, Node):
        known = {name: value for name, value in subject.attributes.items() if not isinstance(value, Verbatim)}
        text = str(Node(subject.op, subject.operands, known, subject.type, subject.name))
    else:
        text = brief(subject)
    if len(text) > _LONGEST_LINE:
        return text[: _LONGEST_LINE - 3] + "..."
    return text


def brief(value: Any) -> str:
    """Anything that can be captured, on one line, with each node as its name."""
    if isinstance(value, Node):
        return f"%{name_text(value.name)}" if value.name else value.op
    if isinstance(value, tuple):
        return f"[{', '.join(map(brief, value))}]"
    text = str(value) if isinstance(value, np.ndarray) else value_text(value)
    return text.replace("\n", " ")
