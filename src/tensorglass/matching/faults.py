"""Why a pattern missed, as data that is put into words only when it is printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any, NamedTuple, Protocol

from tensorglass.ir.locations import printable
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import Layout, Type
from tensorglass.matching.phrases import shown

Captures = Mapping[str, Any]
"""What each named capture has matched so far. It is never changed in place, so backtracking has nothing to undo."""

Place = tuple[str, Any, "Place | None"]
"""The path from the root of a match to a subject: a step such as "operand 1", its parent, and the parent's place."""

_MOST_RELATED = 10


class Expectation(Protocol):
    """The two halves of the message "expected ..., but found ..."."""

    @property
    def wanted(self) -> str:
        """What is asked for, such as "the op dot"."""

    def found(self, subject: Any) -> str:
        """What the subject has instead. Misses are grouped by this text, so it avoids the names of nodes."""


class Fault(NamedTuple):
    """An expectation that a subject does not meet."""

    expectation: Expectation
    subject: Any
    place: Place | None
    related: Sequence[Node] = ()
    """Other nodes that are to blame, such as the users that are too many."""
    hint: str = ""

    @property
    def reason(self) -> str:
        """The fault on one line."""
        where = ""
        if self.place and not isinstance(self.subject, (Node, Type, Layout)):
            where = f" as {self.place[0]}"  # a bare value says nothing without its role
        return f"expected {self.expectation.wanted}{where}, but found {self.expectation.found(self.subject)}"

    def __str__(self) -> str:
        lines = [self.reason]
        lines += [f"  - {shown(node)}" for node in self.related[:_MOST_RELATED]]
        if len(self.related) > _MOST_RELATED:
            lines.append(f"  - and {len(self.related) - _MOST_RELATED} more")
        lines.append(f"  in {shown(self.subject)}")
        place = self.place
        while place:
            step, parent, place = place
            lines.append(f"  which is {step} of {shown(parent)}")
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(map(printable, lines))


class FailedChoice(NamedTuple):
    """A choice point at which every alternative failed, with a label and an assessment for each."""

    heading: str
    labels: Sequence[object]
    attempts: Sequence[Assessment]
    closest: Assessment

    def __str__(self) -> str:
        lines = [f"{self.heading}:"]
        for label, attempt in zip(self.labels, self.attempts, strict=True):
            lines += [f"  {label}:", indent(str(attempt), "    ")]
        return "\n".join(lines)


class Assessment(NamedTuple):
    """How well a subject fits a pattern, when matching goes on past failures."""

    score: int
    """The number of conditions that hold."""
    faults: tuple[Fault | FailedChoice, ...]
    captures: Captures

    def nearest(self) -> list[Fault]:
        """The faults of the nearest miss, which takes the closest alternative at each choice point."""
        faults = []
        for fault in self.faults:
            if isinstance(fault, Fault):
                faults.append(fault)
            else:
                faults += fault.closest.nearest()
        return faults

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


NO_FAULTS: tuple[Fault | FailedChoice, ...] = ()


def closeness(assessment: Assessment) -> tuple[bool, int, int]:
    """A sort key that prefers a match, then more conditions that hold, then fewer faults."""
    return not assessment.faults, assessment.score, -len(assessment.faults)


def closest_of(heading: str, labels: Sequence[object], attempts: Sequence[Assessment]) -> Assessment:
    """The assessment of a choice point: that of its closest alternative, with the others kept if all failed."""
    closest = max(attempts, key=closeness)
    if not closest.faults:
        return closest
    choice = FailedChoice(heading, labels, attempts, closest)
    return Assessment(closest.score, (choice,), closest.captures)
