"""Provenance: which node of the input each node stands for, and which pass or rule made it.

Nodes are immutable, so a pass makes a new `Node` whenever an operand changes. The `Origin` goes along, and is thus the
identity of a node from one stage to the next. A node that takes the place of another gets a child of its origin.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """The history of one node. Origins compare by identity, and no two nodes of a stage have the same."""

    parent: Origin | None = None
    """The origin of the node that this one was made from. A node of the input has none."""
    cause: str = ""
    """The pass or the rule that made it."""
    is_value: bool = True
    """Whether it computes the value of its parent, rather than a step on the way to that value."""

    def __repr__(self) -> str:
        return f"<Origin {self.cause or 'input'}>"

    def ancestry(self) -> Iterator[Origin]:
        """This origin, its parent, and so on. The last is that of a node of the input, unless a pass made it anew."""
        origin: Origin | None = self
        while origin:
            yield origin
            origin = origin.parent


def as_value(parent: Origin | None, cause: str) -> Origin | None:
    """The origin of a node that computes the same value as an earlier one. Outside the compiler, neither has one."""
    return parent and Origin(parent, cause, is_value=True)


def as_part(parent: Origin | None, cause: str) -> Origin | None:
    """The origin of a node that does a part of the work of an earlier one."""
    return parent and Origin(parent, cause, is_value=False)
