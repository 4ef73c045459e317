"""Sequences, which are tuples: their length is settled when the program is compiled."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from tensorglass.importers.onnx.arguments import is_given, shape_in
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing
from tensorglass.tracing.tracer import Traced, Tracer, concatenate, stack

Items = tuple[Traced, ...]

op("SequenceEmpty")(lambda dtype=None: ())
op("SequenceLength")(lambda items, context: context.number(len(items)))


@op("SequenceConstruct")
def _construct(*items: Traced) -> Items:
    if len({item.dtype for item in items}) > 1:
        raise Error("the tensors of a sequence must have one dtype")
    return items


def _index(items: Items, position: Traced | None, last: int) -> int:
    """A position as an index from the front. It is at most `last`, which is also the default."""
    index = last if position is None else position.reshape(()).integers()[0]
    if not -len(items) <= index <= last or last < 0:
        raise Error(f"the position {index} is out of range for a sequence of length {len(items)}")
    return index + len(items) if index < 0 else index


@op("SequenceAt")
def _at(items: Items, position: Traced) -> Traced:
    if position.known() is None and len({item.node.type for item in items}) == 1:  # one program serves all positions
        return indexing.take(stack(items, 0), position.reshape(()), 0)
    return items[_index(items, position, len(items) - 1)]


@op("SequenceInsert")
def _insert(items: Items, item: Traced, position: Traced | None = None) -> Items:
    index = _index(items, position, len(items))
    return _construct(*items[:index], item, *items[index:])


@op("SequenceErase")
def _erase(items: Items, position: Traced | None = None) -> Items:
    index = _index(items, position, len(items) - 1)
    return items[:index] + items[index + 1 :]


@op("ConcatFromSequence")
def _concatenate(items: Items, *, axis: int, new_axis: int) -> Traced:
    if not items:
        raise Error("the sequence is empty")
    return stack(items, axis) if new_axis else concatenate(items, axis)


@op("SplitToSequence")
def _split(x: Traced, split: Traced | None = None, *, axis: int, keepdims: int) -> Items:
    split = split if is_given(split) else None
    axis = x.axis(axis)
    bounds = accumulate(_part_lengths(x.tracer, x.shape[axis], split), initial=0)
    parts = tuple(x.slice(axis, start, end) for start, end in pairwise(bounds))
    if keepdims or split is not None:
        return parts
    return tuple(part.squeeze(axis) for part in parts)


def _part_lengths(tracer: Tracer, extent: Size, split: Traced | None) -> Sequence[Size]:
    """The length of each part. `split` lists them, or is a scalar for all but the last, which may be shorter."""
    if split is not None and split.rank:
        lengths = shape_in(split, tracer)
        if not tracer.assume.equal(sizes.total(lengths), extent, guess=True):
            raise Error(f"the parts {list(lengths)} do not add up to {extent}")
        return lengths
    each = 1 if split is None else split.integers()[0]
    if each < 1:
        raise Error("the length of a part must be positive")
    count = tracer.assume.exact(sizes.ceiling_divide(extent, each))
    if not count:
        return []
    last = extent - each * (count - 1)
    return [*[each] * (count - 1), last]


@op("SequenceMap")
def _map(items: Items, *others: Items | Traced, body: Callable[..., Sequence[Any]], outputs: int) -> list[Items]:
    columns = [other if isinstance(other, tuple) else (other,) * len(items) for other in others]
    if any(len(column) != len(items) for column in columns):
        raise Error("the sequences differ in length")
    rows = [body(*row) for row in zip(items, *columns, strict=True)]
    if not rows:
        return [()] * outputs
    return list(zip(*rows, strict=True))
