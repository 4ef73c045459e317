"""Refusing work that needs more memory than there is, before any of it is taken."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorglass.backends.shapes import Sizes, value_of
from tensorglass.ir.errors import Error
from tensorglass.ir.limits import SURELY_FREE
from tensorglass.ir.locations import Location
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.ir.units import in_bytes
from tensorglass.system.resources import free_memory

_MOST_LISTED = 5


class Claim(NamedTuple):
    """One buffer, as a user knows it."""

    name: str
    type: TensorType
    location: Location | None

    @staticmethod
    def of(node: Node, type: TensorType) -> "Claim":
        """Without the text of the file, since it may go into the cache."""
        return Claim(node.name or node.op, type, node.location and node.location._replace(source=""))


def need_room(needed: int, claims: Iterable[Claim], known: Sizes) -> None:
    """The system would mostly grant the memory, and then kill the process that uses it."""
    if needed > SURELY_FREE and needed > (free := free_memory()):
        raise no_room(needed, f"only {in_bytes(free)} is free", claims, known)


def no_room(needed: int, shortage: str, claims: Iterable[Claim], known: Sizes) -> Error:
    largest = sorted(claims, key=lambda claim: -value_of(claim.type.bytes, known))[:_MOST_LISTED]
    notes = []
    for name, type, location in largest:
        fixed = TensorType(type.dtype, tuple(value_of(extent, known) for extent in type.shape))
        notes.append(
            f"%{name} is {fixed}, of {in_bytes(value_of(type.bytes, known))}" + (f", at {location}" if location else "")
        )
    cause = f"there is not enough memory: it needs {in_bytes(needed)}, and {shortage}"
    return Error(cause, largest[0].location if largest else None, notes)
