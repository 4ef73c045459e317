"""How a surface op is defined, checked and expanded to primitives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import REQUIRED, Attribute
from tensorglass.tracing.tracer import Traced, traced

PREFIX = "ops."
Expand = TypeVar("Expand", bound=Callable[..., Traced])


@dataclass(frozen=True)
class SurfaceOp:
    """The record of a surface op: what it takes, and how it expands."""

    expand: Callable[..., Traced]
    """Takes the traced operands by position, and the attributes by name."""
    arity: int | None = 1
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    peers: tuple[int, int | None] = (0, None)
    """The range of the operands that share a dtype, which a literal among them takes."""
    keeps_scalars: bool = False
    """Whether scalars of a type give a scalar of that type."""
    needs_floats: bool = False
    takes_tuples: bool = False

    def peers_in(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[slice(*self.peers)]


SURFACE: dict[str, SurfaceOp] = {}


def surface(name: str, **fields: Any) -> Callable[[Expand], Expand]:
    """A decorator that defines `ops.NAME` by its expansion. `fields` are those of `SurfaceOp`."""

    def define(expand: Expand) -> Expand:
        SURFACE[PREFIX + name] = SurfaceOp(expand, **fields)
        return expand

    return define


def expand(op: str, operands: Sequence[Node], attributes: Mapping[str, Any]) -> Node:
    """The primitives for a surface op. Raises an `Error` that names the op and the types of its operands."""
    record = SURFACE[op]
    defaults = {name: attribute.default for name, attribute in record.attributes.items()}
    try:
        _check_operands(record, operands)
        _check_attributes(record, attributes)
        _check_dtypes(record, operands)
        return record.expand(*map(traced, operands), **{**defaults, **attributes}).node
    except Error as error:
        types = " and ".join(str(operand.type) for operand in operands) or "nothing"
        raise Error(f"{op} cannot take {types}: {error.message}") from None


def _check_operands(record: SurfaceOp, operands: Sequence[Node]) -> None:
    if not operands or record.arity not in (None, len(operands)):
        raise Error(f"it needs {counted(record.arity or 1, 'operand')}")
    if not (record.takes_tuples or all(isinstance(operand.type, TensorType) for operand in operands)):
        raise Error("it needs tensors")


def _check_attributes(record: SurfaceOp, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if name not in record.attributes:
            raise Error(f"it has no attribute {name}")
        form = record.attributes[name].form
        if not form.admits(value):
            raise Error(f"{name} must be {form.value}")
    for name, attribute in record.attributes.items():
        if attribute.default is REQUIRED and name not in attributes:
            raise Error(f"it needs the attribute {name}")


def _check_dtypes(record: SurfaceOp, operands: Sequence[Node]) -> None:
    peers = [operand for operand in record.peers_in(operands) if isinstance(operand.type, TensorType)]
    if len({peer.dtype for peer in peers}) > 1:
        raise Error("their dtypes differ; astype converts")
    if record.needs_floats and peers[0].dtype.kind not in Kind.INEXACT:
        raise Error("it needs floats; astype converts")
