"""Surface ops that move elements."""

from collections.abc import Sequence
from typing import Any

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Shape, Size
from tensorglass.ir.types import TensorType, TupleType
from tensorglass.primitives.attributes import AXES, Attribute, Form
from tensorglass.primitives.context import other_axes, pick
from tensorglass.tracing import graph
from tensorglass.tracing.reductions import size_as_number
from tensorglass.tracing.surface import axes_of, compare, convert, each, stretch, surface

_SHAPE = {"shape": Attribute(Form.SIZES)}
_ANY_AXES = Attribute(Form.INTEGERS, None)
_AXIS = {"axis": Attribute(Form.INTEGER, 0)}


def _need_shape(shape: Sequence[Size]) -> None:
    if any(sizes.at_most(extent, -1) for extent in shape):
        raise Error(f"the shape {list(shape)} has a negative size")


@surface("reshape", attributes=_SHAPE)
def _reshape(x: Node, shape: Shape) -> Node:
    if shape.count(-1) == 1:
        known = sizes.product(extent for extent in shape if extent != -1)
        if known == 0 or sizes.at_most(1, x.tensor.size % known):
            raise Error(f"its elements do not fill the shape {list(shape)}")
        shape = tuple(x.tensor.size // known if extent == -1 else extent for extent in shape)
    _need_shape(shape)
    return graph.reshape(x, shape)


@surface("broadcast_to", attributes=_SHAPE)
def _broadcast_to(x: Node, shape: Shape) -> Node:
    _need_shape(shape)
    return stretch(x, shape)


@surface("transpose", attributes={"axes": _ANY_AXES})
def _transpose(x: Node, axes: Sequence[int] | None) -> Node:
    order = axes_of(axes, len(x.shape))
    if len(order) != len(x.shape):
        raise Error(f"{list(order)} does not name every axis")
    return graph.transpose(x, order[::-1] if axes is None else order)


@surface("expand_dims", attributes={"axis": AXES})
def _expand_dims(x: Node, axis: Sequence[int]) -> Node:
    rank, old = len(x.shape) + len(axis), iter(x.shape)
    new = axes_of(axis, rank)
    return graph.reshape(x, [1 if number in new else next(old) for number in range(rank)])


@surface("squeeze", attributes={"axis": _ANY_AXES})
def _squeeze(x: Node, axis: Sequence[int] | None) -> Node:
    chosen = axes_of(axis, len(x.shape))
    dropped = [number for number in chosen if x.shape[number] == 1]
    if axis is not None and len(dropped) < len(chosen):
        raise Error("only an axis of size 1 can be squeezed")
    return graph.reshape(x, pick(x.shape, other_axes(len(x.shape), dropped)))


@surface("flip", attributes={"axis": _ANY_AXES})
def _flip(x: Node, axis: Sequence[int] | None) -> Node:
    axes = tuple(number for number in sorted(axes_of(axis, len(x.shape))) if x.shape[number] != 1)
    return graph.apply("reverse", x, dimensions=axes) if axes else x


@surface("pad", arity=2, attributes={"widths": Attribute(Form.PAIRS)})
def _pad(x: Node, filler: Node, widths: Sequence[tuple[Size, Size]]) -> Node:
    if any(sizes.at_most(amount, -1) for pair in widths for amount in pair):
        raise Error("a width cannot be negative")
    pairs = tuple(widths) * len(x.shape) if len(widths) == 1 else widths
    return graph.apply("pad", x, filler, padding=tuple((before, after, 0) for before, after in pairs))


@surface("concatenate", arity=None, attributes=_AXIS)
def _concatenate(*parts: Node, axis: int) -> Node:
    return graph.apply("concatenate", *parts, dimensions=axes_of([axis], len(parts[0].shape)))


@surface("stack", arity=None, attributes=_AXIS)
def _stack(*parts: Node, axis: int) -> Node:
    return _concatenate(*(_expand_dims(part, [axis]) for part in parts), axis=axis)


@surface("take", arity=2, attributes=_AXIS, peers=(0, 1))
def _take(x: Node, indices: Node, axis: int) -> Node:
    (axis,), rank = axes_of([axis], len(x.shape)), len(indices.shape)
    if indices.dtype.kind not in Kind.INTEGER:
        raise Error("indices must be integers")
    if indices.dtype.kind is Kind.SIGNED:
        indices = convert(indices, dtypes.s64)
        from_end = each("add", indices, size_as_number(x.shape[axis]))
        indices = each("select", compare(indices, "LT", 0), from_end, indices)
    return graph.apply(
        "gather",
        x,
        indices,
        offset_dims=tuple(other_axes(len(x.shape) - 1 + rank, range(axis, axis + rank))),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=rank,
        slice_sizes=(*x.shape[:axis], 1, *x.shape[axis + 1 :]),
    )


@surface("index", attributes={"key": Attribute(Form.KEY)}, takes_tuples=True)
def _index(x: Node, key: Sequence[Any]) -> Node:
    if isinstance(x.type, TupleType):
        count = len(x.type.elements)
        if len(key) != 1 or not isinstance(key[0], int) or not -count <= key[0] < count:
            raise Error(f"a tuple takes one index, below {count}")
        return graph.apply("get-tuple-element", x, index=key[0] % count)
    if not isinstance(x.type, TensorType):
        raise Error("it needs a tensor or a tuple")
    entries = _with_every_axis(key, len(x.shape))
    along_axes = [entry for entry in entries if entry != "new"]
    x = _flip(
        x, [axis for axis, entry in enumerate(along_axes) if isinstance(entry, dict) and entry.get("step", 1) < 0]
    )
    ranges = tuple(_range(entry, extent) for entry, extent in zip(along_axes, x.shape, strict=True))
    if ranges != tuple((0, extent, 1) for extent in x.shape):
        x = graph.apply("slice", x, slice=ranges)
    kept = (extent for extent, entry in zip(x.shape, along_axes, strict=True) if isinstance(entry, dict))
    return graph.reshape(x, [1 if e == "new" else next(kept) for e in entries if isinstance(e, dict | str)])


def _with_every_axis(key: Sequence[Any], rank: int) -> list[Any]:
    entries = list(key) if "..." in key else [*key, "..."]
    spare = rank - sum(not isinstance(entry, str) for entry in entries)
    if spare < 0 or entries.count("...") > 1:
        raise Error(f"it takes at most {counted(rank, 'position')} and one '...'")
    at = entries.index("...")
    return entries[:at] + [{}] * spare + entries[at + 1 :]


def _range(entry: Any, extent: Size) -> tuple[Size, Size, int]:
    """The start, limit and stride of a slice. For a negative step they are those in the reversed axis."""

    def from_front(position: Size) -> Size:
        return position + extent if sizes.at_most(position, -1) else position

    if not isinstance(entry, dict):
        if sizes.at_most(extent, position := from_front(entry)) or sizes.at_most(position, -1):
            raise Error(f"the index {entry} is outside an axis of size {extent}")
        return position, position + 1, 1
    if not (step := entry.get("step", 1)):
        raise Error("a step cannot be 0")

    def position_of(name: str, default: Size) -> Size:
        if name not in entry:
            return default
        return from_front(entry[name]) if step > 0 else extent - 1 - from_front(entry[name])

    # The length is written on its own, since the difference of two clamped bounds would not simplify.
    start, stop = position_of("start", 0), position_of("stop", extent)
    length = sizes.maximum(sizes.minimum(stop - start, stop, extent - start, extent), 0)
    first = sizes.minimum(sizes.maximum(start, 0), extent)
    return first, first + length, abs(step)
