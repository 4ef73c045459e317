"""The record that one node has given way to another. An `Origin` leads back, and a `Merge` leads onwards."""

from enum import Enum, auto
from typing import NamedTuple

from tensorglass.ir.nodes import Node


class Merging(Enum):
    """Why one node may stand for another."""

    EQUAL = auto()
    """The other node computes the same in the same way, as common subexpression elimination finds."""
    FORWARDED = auto()
    """The node only passed the other's value on, as a copy or a product with 1 does."""
    ABSORBED = auto()
    """The other node has another value, but does this one's work on the way."""


class Merge(NamedTuple):
    """A node that is gone, and the node that stands for it from then on."""

    node: Node
    into: Node
    kind: Merging
    cause: str
    """The pass or the rule that merged them."""
    reason: str
    """A clause that follows "since"."""
