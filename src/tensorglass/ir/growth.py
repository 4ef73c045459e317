"""The record of which donated inputs grow in place, by which the compiler tells the runtime how to call its code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorglass.ir.sizes import Atom, Size


class GrowingInput(NamedTuple):
    """A parameter that has become a buffer with room to spare on one axis, and is returned as one of the results."""

    name: str
    parameter: int
    axis: int
    result: int
    """Its position among all the tensors of the result."""


@dataclass(frozen=True)
class Growth:
    """Inputs that all grow from one length to another, in buffers of one capacity, such as a decoder's caches."""

    inputs: Sequence[GrowingInput]
    before: Size
    after: Size
    capacity: Atom

    @property
    def has_witness(self) -> bool:
        """Whether the entry has gained a parameter `pred[before, 0]`, since the buffers' shapes lack that length."""
        return not isinstance(self.before, int)


def capacity_for(length: int) -> int:
    """The capacity of a new buffer. It is geometric, so each element is copied a constant number of times overall."""
    return length + length // 2 + 1
