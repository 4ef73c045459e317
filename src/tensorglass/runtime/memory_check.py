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


def check_memory(needed: int, allocations: Iterable[Allocation], known: Sizes) -> None:
    """The system would mostly grant the memory, and then kill the process that uses it."""
    if needed > SURELY_FREE and needed > (free := free_memory()):
        raise out_of_memory(needed, f"only {in_bytes(free)} is free", allocations, known)


def out_of_memory(needed: int, shortage: str, allocations: Iterable[Allocation], known: Sizes) -> Error:
    largest = sorted(allocations, key=lambda allocation: -value_of(allocation.type.bytes, known))[:_MOST_LISTED]
    notes = []
    for name, type, location in largest:
        fixed = TensorType(type.dtype, tuple(value_of(extent, known) for extent in type.shape))
        notes.append(
            f"%{name} is {fixed}, of {in_bytes(value_of(type.bytes, known))}" + (f", at {location}" if location else "")
        )
    cause = f"there is not enough memory: it needs {in_bytes(needed)}, and {shortage}"
    return Error(cause, largest[0].location if largest else None, notes)
