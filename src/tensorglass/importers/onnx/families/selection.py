"""Ops that select some elements, so that the size of the result may depend on data."""

from collections.abc import Sequence

from tensorglass.importers.onnx.arguments import scalar
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, ordering
from tensorglass.tracing.library.control_flow import repeat
from tensorglass.tracing.tracer import Traced, concatenate

op("NonZero")(lambda x: ordering.nonzero(x, 0))


@op("TopK")
def _top_k(x: Traced, k: Traced | int, *, axis: int, largest: int = 1, sorted: int = 1) -> Sequence[Traced]:
    count = scalar(k, "k").sizes()[0] if isinstance(k, Traced) else k
    return ordering.top_k(x, count, axis, bool(largest))


def _along(x: Traced, axis: int | None) -> tuple[Traced, int]:
    """The tensor and the axis to work along. Without an axis, the tensor is flattened."""
    if axis is None:
        return x.reshape([x.size]), 0
    return x, x.axis(axis)


@op("Compress")
def _compress(x: Traced, condition: Traced, *, axis: int | None = None) -> Traced:
    if condition.rank != 1 or condition.dtype is not dtypes.pred:
        raise Error("the condition must be a vector of booleans")
    x, axis = _along(x, axis)
    return indexing.take(x, ordering.true_positions(condition), axis, from_end=False)


def _rows(x: Traced, chosen: Traced) -> Traced:
    return indexing.gather(x, [0], [chosen])


def _lexicographic_order(rows: Traced) -> Traced:
    """The permutation that sorts the rows of a matrix, by stable sorts from the last column to the first."""

    def by_column(number: Traced, columns: Traced, order: Traced) -> list[Traced]:
        keys = _rows(indexing.dynamic_index(columns, number), order)
        _, permutation = ordering.sort(keys, 0)
        return [columns, _rows(order, permutation)]

    start = [rows.flip(1).move(1, 0), rows.tracer.iota(rows.shape[:1])]
    order: Traced = repeat(rows.tracer, rows.shape[1], start, by_column)[1]
    return order


def _unpermute(order: Traced, values: Traced) -> Traced:
    """Put `values[i]` at `order[i]`, which undoes `_rows` for a permutation."""
    return indexing.scatter(values, [0], [order], values)


@op("Unique")
def _unique(x: Traced, *, sorted: int, axis: int | None = None) -> Sequence[Traced]:
    """The distinct slices, the first position of each, the group of every slice, and the size of each group."""
    x, axis = _along(x, axis)
    tracer = x.tracer
    length = x.shape[axis]
    rows = x.move(axis, 0).reshape([length, sizes.product(x.shape[:axis] + x.shape[axis + 1 :])])

    # In sorted order, a group starts at each row that differs from the one before it.
    order = _lexicographic_order(rows)
    positions = tracer.iota([length])
    current = _rows(rows, order)
    previous = _rows(rows, _rows(order, (positions - 1).maximum(0)))
    is_start = positions.equals(0) | ordering.exceeds(current, previous).reduce("or", [1])
    starts = ordering.true_positions(is_start)
    ends = concatenate([starts, tracer.vector([length])], 0).slice(0, 1, starts.size + 1)
    counts = ends - starts
    firsts = _rows(order, starts)
    groups = ordering.running_count(is_start) + is_start.to(dtypes.s64) - 1

    if not sorted:  # number the groups by their first occurrence instead
        firsts, ranking = ordering.sort(firsts, 0)
        counts = _rows(counts, ranking)
        new_numbers = _unpermute(ranking, tracer.iota(ranking.shape))
        groups = _rows(new_numbers, groups)
    return indexing.gather(x, [axis], [firsts], axis), firsts, _unpermute(order, groups), counts
