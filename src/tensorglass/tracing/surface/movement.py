"""Surface ops that move elements."""

from collections.abc import Sequence

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size
from tensorglass.primitives.attributes import AXES, Attribute, Form
from tensorglass.tracing.library import indexing, movement
from tensorglass.tracing.surface.definition import surface
from tensorglass.tracing.tracer import Traced, concatenate, stack

_SHAPE = {"shape": Attribute(Form.SIZES)}
_AXIS = {"axis": Attribute(Form.INTEGER, 0)}
_ANY_AXES = Attribute(Form.INTEGERS, None)

surface("transpose", attributes={"axes": _ANY_AXES})(movement.permute)
surface("expand_dims", attributes={"axis": AXES})(lambda x, axis: x.unsqueeze(*axis))
surface("flip", attributes={"axis": _ANY_AXES})(lambda x, axis: x.flip(*x.axes(axis)))
surface("take", arity=2, attributes=_AXIS, peers=(0, 1))(indexing.take_clamped)


def _check_shape(shape: Shape) -> None:
    if any(sizes.at_most(extent, -1) for extent in shape):
        raise Error(f"the shape {list(shape)} has a negative size")


@surface("reshape", attributes=_SHAPE)
def _reshape(x: Traced, shape: Shape) -> Traced:
    if shape.count(-1) == 1:
        given = sizes.product(extent for extent in shape if extent != -1)
        if given == 0 or sizes.at_most(1, x.size % given):
            raise Error(f"its elements do not fill the shape {list(shape)}")
        shape = tuple(x.size // given if extent == -1 else extent for extent in shape)
    _check_shape(shape)
    return x.reshape(shape)


@surface("broadcast_to", attributes=_SHAPE)
def broadcast_to(x: Traced, shape: Shape) -> Traced:
    """`Traced.stretch`, for a shape that a user gave."""
    _check_shape(shape)
    if x.rank > len(shape):
        raise Error(f"it cannot be broadcast to {list(shape)}, which has fewer axes")
    return x.stretch(shape)


@surface("squeeze", attributes={"axis": _ANY_AXES})
def _squeeze(x: Traced, axis: Sequence[int] | None) -> Traced:
    chosen = x.axes(axis)
    dropped = [number for number in chosen if x.shape[number] == 1]
    if axis is not None and len(dropped) < len(chosen):
        raise Error("only an axis of size 1 can be squeezed")
    return x.squeeze(*dropped)


@surface("pad", arity=2, attributes={"widths": Attribute(Form.PAIRS)})
def _pad(x: Traced, filler: Traced, widths: Sequence[tuple[Size, Size]]) -> Traced:
    if any(sizes.at_most(amount, -1) for pair in widths for amount in pair):
        raise Error("a width cannot be negative")
    if len(widths) == 1:
        widths = tuple(widths) * x.rank
    # Unlike `Traced.pad`, this refuses a filler that has axes.
    return x.primitive("pad", filler, padding=tuple((before, after, 0) for before, after in widths))


@surface("concatenate", arity=None, attributes=_AXIS)
def _concatenate(*parts: Traced, axis: int) -> Traced:
    return concatenate(parts, parts[0].axis(axis))


@surface("stack", arity=None, attributes=_AXIS)
def _stack(*parts: Traced, axis: int) -> Traced:
    return stack(parts, axis)
