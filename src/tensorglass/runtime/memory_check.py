"""Refusing work that needs more memory than there is, before any of it is taken."""

from collections.abc import Iterable

from tensorglass.codegen.executables import Allocation
from tensorglass.ir.errors import Error
from tensorglass.ir.limits import SURELY_FREE
from tensorglass.ir.sizes import Sizes, value_of
from tensorglass.ir.types import TensorType
from tensorglass.ir.units import in_bytes
from tensorglass.system.resources import free_memory

_MOST_LISTED = 5


def is_free(needed: int) -> bool:
    """Whether `needed` bytes are free."""
    return needed <= SURELY_FREE or needed <= free_memory()


def check_memory(needed: int, allocations: Iterable[Allocation], known: Sizes) -> None:
    """Raise an error if `needed` bytes are not free. The system would grant them, and then kill the process."""
    if needed <= SURELY_FREE:
        return
    free = free_memory()
    if needed > free:
        raise out_of_memory(needed, f"only {in_bytes(free)} is free", allocations, known)


def out_of_memory(needed: int, shortage: str, allocations: Iterable[Allocation], known: Sizes) -> Error:
    """The error for a shortage of memory, which lists the largest allocations and points at the first."""
    by_size = sorted(allocations, key=lambda allocation: value_of(allocation.type.bytes, known), reverse=True)
    largest = by_size[:_MOST_LISTED]
    cause = f"there is not enough memory: it needs {in_bytes(needed)}, and {shortage}"
    location = largest[0].location if largest else None
    return Error(cause, location, [_describe(allocation, known) for allocation in largest])


def _describe(allocation: Allocation, known: Sizes) -> str:
    name, type, location = allocation
    concrete = TensorType(type.dtype, tuple(value_of(extent, known) for extent in type.shape))
    description = f"%{name} is {concrete}, of {in_bytes(value_of(type.bytes, known))}"
    return f"{description}, at {location}" if location else description
