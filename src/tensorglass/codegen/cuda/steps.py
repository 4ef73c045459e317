"""What the host does to run a plan on a GPU. It is plain data, and slots go by their numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorglass.codegen.cuda.cublas import Product
from tensorglass.codegen.cuda.kernels import Function


@dataclass(frozen=True, eq=False)
class Launch:
    number: int
    """That of its entry in a profile."""
    slots: Sequence[int]
    functions: Sequence[Function] | None
    """None for a copy from the first slot to the second."""
    product: Product | None = None
    """What cuBLAS does in place of the functions, for sizes that suit it."""


@dataclass(frozen=True, eq=False)
class Stretch:
    """Launches that one CUDA graph can hold. CuPy lets no call of cuBLAS into one."""

    launches: Sequence[Launch]
    outside: Sequence[int]
    """The slots that it touches among the inputs and outputs, whose addresses may differ from call to call."""


@dataclass(frozen=True, eq=False)
class Repeat:
    test: Sequence[Step]
    condition: int
    body: Sequence[Step]


@dataclass(frozen=True, eq=False)
class Choose:
    selector: int
    branches: Sequence[Sequence[Step]]


@dataclass(frozen=True, eq=False)
class Require:
    condition: int
    fault: int


Step: TypeAlias = Launch | Stretch | Repeat | Choose | Require
