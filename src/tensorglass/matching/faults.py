"""Why a pattern missed, as data. Nothing here is put into words until it is printed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from textwrap import indent
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorglass.formats.tg.spelling import name_text, value_text
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.locations import printable
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import Layout, Type

Captures = Mapping[str, Any]
_LONGEST = 160


class Condition(Protocol):
    @property
    def wanted(self) -> str:
        """What it asks for, such as "the op dot"."""

    def found(self, subject: Any) -> str:
        """What there is instead. Misses that agree in this are counted together, so it avoids names."""


Place = tuple[str, Any, "Place | None"]
"""How matching came to a subject: a step such as "operand 1", from what, and how it came to that."""


class Fault(NamedTuple):
    condition: Condition
    subject: Any
    place: Place | None
    listed: Sequence[Node] = ()
    """Other nodes that are to blame."""
    hint: str = ""

    @property
    def reason(self) -> str:
        is_value = not isinstance(self.subject, (Node, Type, Layout))
        where = f" as {self.place[0]}" if self.place and is_value else ""
        return f"expected {self.condition.wanted}{where}, but found {self.condition.found(self.subject)}"

    def __str__(self) -> str:
        lines = [self.reason, *(f"  - {shown(node)}" for node in self.listed[:10])]
        lines += [f"  - and {len(self.listed) - 10} more"] * (len(self.listed) > 10)
        lines.append(f"  in {shown(self.subject)}")
        place = self.place
        while place:
            step, whole, place = place
            lines.append(f"  which is {step} of {shown(whole)}")
        return "\n".join(map(printable, lines + [f"  hint: {self.hint}"] * bool(self.hint)))


class Choice(NamedTuple):
    """Alternatives that all failed."""

    heading: str
    labels: Sequence[object]
    attempts: Sequence[Assessment]
    best: Assessment

    def __str__(self) -> str:
        each = zip(self.labels, self.attempts, strict=True)
        return "\n".join([f"{self.heading}:", *(f"  {label}:\n{indent(str(x), '    ')}" for label, x in each)])


class Assessment(NamedTuple):
    """How well a subject fits, when matching goes on past what fails."""

    score: int
    """The number of conditions that hold."""
    faults: tuple[Fault | Choice, ...]
    captures: Captures

    def nearest(self) -> list[Fault]:
        """The faults of the alternatives that came closest."""
        return [x for fault in self.faults for x in ([fault] if isinstance(fault, Fault) else fault.best.nearest())]

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


NO_FAULTS: tuple[Fault | Choice, ...] = ()


def merit(assessment: Assessment) -> tuple[bool, int, int]:
    return not assessment.faults, assessment.score, -len(assessment.faults)


def best_of(heading: str, labels: Sequence[object], attempts: Sequence[Assessment]) -> Assessment:
    best = max(attempts, key=merit)
    return Assessment(best.score, (Choice(heading, labels, attempts, best),), best.captures) if best.faults else best


def suggestion(word: str, known: Collection[str], cutoff: float = 0.6) -> str:
    """The known names that a misspelt one may stand for, as the end of a message."""
    longer = sorted(name for name in known if len(word) > 2 and name.startswith(word.lower()))
    alike = longer[:3] or get_close_matches(word.lower(), known, 1, cutoff)
    return f"; is it {' or '.join(alike)}?" if alike else ""


def shown(subject: Any) -> str:
    """On one short line. A node goes without the attributes that we do not interpret."""
    if isinstance(subject, Node):
        known = {name: value for name, value in subject.attributes.items() if not isinstance(value, Verbatim)}
        text = str(Node(subject.op, subject.operands, known, subject.type, subject.name))
    else:
        text = brief(subject)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def brief(value: Any) -> str:
    """Whatever can be captured, with nodes by their names."""
    if isinstance(value, Node):
        return f"%{name_text(value.name)}" if value.name else value.op
    return (
        f"[{', '.join(map(brief, value))}]"
        if isinstance(value, tuple)
        else " ".join((str(value) if isinstance(value, np.ndarray) else value_text(value)).split("\n"))
    )
