"""A compiled program as plain data, without the graphs that it was made from. This is what the cache holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, Sizes, value_of
from tensorglass.ir.types import TensorType, Type
from tensorglass.kernels.memory.arena import Lifetime, lay_out


class Allocation(NamedTuple):
    """One buffer, as a user knows it."""

    name: str
    type: TensorType
    location: Location | None

    @staticmethod
    def of(node: Node, type: TensorType) -> Allocation:
        """Without the text of the file, since it may go into the cache."""
        return Allocation(node.name or node.op, type, node.location and node.location._replace(source=""))


@dataclass(frozen=True, eq=False)
class RoutineABI:
    """What it takes to call one routine. Slots go by number: first the inputs, and then the new outputs."""

    name: str
    slots: int
    outputs: Sequence[TensorType | int]
    """A number is that of the donated input in whose place the output is made."""
    temporaries: Mapping[int, Lifetime]
    allocations: Sequence[Allocation]
    """The outputs and the temporaries, for an error."""
    constants: Mapping[int, Array | ConstantInitializer] = field(default_factory=dict)
    shared: Sequence[Size] = ()
    """The scratch memory that each kernel needs."""
    private: Sequence[Size] = ()
    """That which each needs for each thread."""
    is_parallel: bool = False
    steps: Sequence[Any] = ()
    """For a back end whose host, and not its code, leads from one kernel to the next."""


@dataclass(frozen=True, eq=False)
class ConstantInitializer:
    """For a constant that a kernel makes of others when the program is loaded, such as packed weights."""

    routine: RoutineABI
    text: str
    """That of the kernel. Programs share what equal kernels have made of the same arrays."""
    sources: Sequence[Array | ConstantInitializer]
    output: int


@dataclass(frozen=True, eq=False)
class Executable:
    code: bytes
    exports: Sequence[str]
    routines: Mapping[str, RoutineABI]
    """By the names of their functions."""
    result: Type
    symbols: Sequence[Atom]
    faults: Sequence[Error]
    """What each number above 0 in `FAULT` means."""


class Arena:
    """The tensors of a routine, then scratch memory for one kernel, then some for each thread."""

    def __init__(self, routine: RoutineABI, known: Sizes, threads: int) -> None:
        self.offsets, self.shared_at = lay_out(routine.temporaries, lambda size: value_of(size, known))
        self.private_at = self.shared_at + max((value_of(size, known) for size in routine.shared), default=0)
        self.private = max((value_of(size, known) for size in routine.private), default=0)
        self.bytes = self.private_at + (threads if routine.is_parallel else 1) * self.private
