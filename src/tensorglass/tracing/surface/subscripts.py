"""`ops.index`: Python's subscripts with integers, slices, None and `...`.

In the `key`, a slice is a dictionary of the parts that were given, None is "new", and the ellipsis is "...".
Bounds are clamped by symbolic minima and maxima, so one expansion serves every size.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorglass.ir import sizes
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType, TupleType
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.tracing.surface.definition import surface
from tensorglass.tracing.tracer import Traced

Range = tuple[Size, Size, int]
"""The start, the limit and the stride of a `slice` along one axis."""


@surface("index", attributes={"key": Attribute(Form.KEY)}, takes_tuples=True)
def _index(x: Traced, key: Sequence[Any]) -> Traced:
    if isinstance(x.node.type, TupleType):
        count = len(x.node.type.elements)
        if len(key) != 1 or not isinstance(key[0], int) or not -count <= key[0] < count:
            raise Error(f"a tuple takes one index, below {count}")
        return x.primitive("get-tuple-element", index=key[0] % count)
    if not isinstance(x.node.type, TensorType):
        raise Error("it needs a tensor or a tuple")
    return _index_tensor(x, _without_ellipsis(key, x.rank))


def _index_tensor(x: Traced, entries: Sequence[Any]) -> Traced:
    ranges: list[Range] = []
    reversed_axes = []
    for axis, entry in enumerate(entry for entry in entries if entry != "new"):
        if isinstance(entry, dict):
            ranges.append(_slice_range(entry, x.shape[axis]))
            if entry.get("step", 1) < 0:
                reversed_axes.append(axis)
        else:
            ranges.append(_position_range(entry, x.shape[axis]))
    sliced = x.flip(*reversed_axes)
    if ranges != [(0, extent, 1) for extent in x.shape]:
        sliced = sliced.primitive("slice", slice=tuple(ranges))

    # None adds an axis, a slice keeps its axis, and an integer drops it.
    extents = iter(sliced.shape)
    shape = []
    for entry in entries:
        extent = 1 if entry == "new" else next(extents)
        if isinstance(entry, dict | str):
            shape.append(extent)
    return sliced.reshape(shape)


def _without_ellipsis(key: Sequence[Any], rank: int) -> list[Any]:
    """The key with a whole slice for each axis that it does not mention."""
    entries = list(key) if "..." in key else [*key, "..."]
    unmentioned = rank - sum(not isinstance(entry, str) for entry in entries)
    if unmentioned < 0 or entries.count("...") > 1:
        raise Error(f"it takes at most {counted(rank, 'position')} and one '...'")
    ellipsis = entries.index("...")
    return entries[:ellipsis] + [{}] * unmentioned + entries[ellipsis + 1 :]


def _from_front(position: Size, extent: Size) -> Size:
    return position + extent if sizes.at_most(position, -1) else position


def _position_range(index: Size, extent: Size) -> Range:
    position = _from_front(index, extent)
    if sizes.at_most(extent, position) or sizes.at_most(position, -1):
        raise Error(f"the index {index} is outside an axis of size {extent}")
    return position, position + 1, 1


def _slice_range(parts: Mapping[str, Any], extent: Size) -> Range:
    """The range of a Python slice. For a negative step it is a range of the reversed axis."""
    step = parts.get("step", 1)
    if not step:
        raise Error("a step cannot be 0")

    def bound(name: str, default: Size) -> Size:
        if name not in parts:
            return default
        position = _from_front(parts[name], extent)
        return position if step > 0 else extent - 1 - position

    start, stop = bound("start", 0), bound("stop", extent)
    # The length is written on its own, since the difference of two clamped bounds would not simplify.
    length = sizes.maximum(sizes.minimum(stop - start, stop, extent - start, extent), 0)
    first = sizes.minimum(sizes.maximum(start, 0), extent)
    return first, first + length, abs(step)
