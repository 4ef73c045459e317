"""The steps that the host takes to run a plan on a GPU. They are plain data, and refer to slots by number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorglass.codegen.cuda.cublas import Gemm
from tensorglass.codegen.cuda.kernels import EntryPoint


@dataclass(frozen=True, eq=False)
class HostLaunch:
    """Enqueue one kernel, or one copy."""

    number: int
    """The number of its entry in a profile."""
    slots: Sequence[int]
    entry_points: Sequence[EntryPoint] | None
    """The kernel's functions in order, or None for a copy from the first slot to the second."""
    gemm: Gemm | None = None
    """What cuBLAS does in place of the entry points, for sizes that it supports."""


@dataclass(frozen=True, eq=False)
class GraphLaunch:
    """Enqueue consecutive launches that one CUDA graph can hold. CuPy cannot capture a call of cuBLAS."""

    launches: Sequence[HostLaunch]
    external_slots: Sequence[int]
    """The inputs and outputs that it touches, whose addresses may differ from call to call."""


@dataclass(frozen=True, eq=False)
class HostLoop:
    """Run `test`, read the slot `condition` back, and while it holds run `body` and start again."""

    test: Sequence[HostStep]
    condition: int
    body: Sequence[HostStep]


@dataclass(frozen=True, eq=False)
class HostBranch:
    """Read the slot `selector` back, and run the branch that it selects."""

    selector: int
    branches: Sequence[Sequence[HostStep]]


@dataclass(frozen=True, eq=False)
class HostCheck:
    """Read the slot `condition` back, and raise the error with the number `fault` unless it holds."""

    condition: int
    fault: int


HostStep: TypeAlias = HostLaunch | GraphLaunch | HostLoop | HostBranch | HostCheck
