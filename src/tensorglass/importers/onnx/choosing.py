"""Ops that choose some elements, so that the size of the result may depend on data."""

from collections.abc import Sequence

from tensorglass.importers.onnx.movement import scalar
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, ordering
from tensorglass.tracing.library.control_flow import repeat
from tensorglass.tracing.tracer import Traced, concatenate

op("NonZero")(lambda x: ordering.nonzero(x, 0))


@op("TopK")
def _top_k(x: Traced, k: Traced | int, *, axis: int, largest: int = 1, sorted: int = 1) -> Sequence[Traced]:
    return ordering.top_k(x, scalar(k, "k").sizes()[0] if isinstance(k, Traced) else k, axis, bool(largest))


def _along(x: Traced, axis: int | None) -> tuple[Traced, int]:
    return (x.reshape([x.size]), 0) if axis is None else (x, x.axis(axis))


@op("Compress")
def _compress(x: Traced, condition: Traced, *, axis: int | None = None) -> Traced:
    if condition.rank != 1 or condition.dtype is not dtypes.pred:
        raise Error("the condition must be a vector of booleans")
    x, axis = _along(x, axis)
    return indexing.take(x, ordering.true_positions(condition), axis, from_end=False)


def _rows(x: Traced, chosen: Traced) -> Traced:
    return indexing.gather(x, [0], [chosen])


def _lexicographic_order(rows: Traced) -> Traced:
    """By stable sorts, from the last column to the first."""

    def by_column(number: Traced, columns: Traced, order: Traced) -> list[Traced]:
        keys = _rows(indexing.dynamic_index(columns, number), order)
        return [columns, _rows(order, ordering.sort(keys, 0)[1])]

    start = [rows.flip(1).move(1, 0), rows.tracer.iota(rows.shape[:1])]
    order: Traced = repeat(rows.tracer, rows.shape[1], start, by_column)[1]
    return order


def _inverse(order: Traced, values: Traced) -> Traced:
    """Each value at the place that a permutation gives for it."""
    return indexing.scatter(values, [0], [order], values)


@op("Unique")
def _unique(x: Traced, *, sorted: int, axis: int | None = None) -> Sequence[Traced]:
    x, axis = _along(x, axis)
    tracer, length = x.tracer, x.shape[axis]
    rows = x.move(axis, 0).reshape([length, sizes.product(x.shape[:axis] + x.shape[axis + 1 :])])
    order, places = _lexicographic_order(rows), tracer.iota([length])
    here, previous = _rows(rows, order), _rows(rows, _rows(order, (places - 1).maximum(0)))
    is_new = places.equals(0) | ordering.exceeds(here, previous).reduce("or", [1])
    starts = ordering.true_positions(is_new)
    counts = concatenate([starts, tracer.vector([length])], 0).slice(0, 1, starts.size + 1) - starts
    firsts, groups = _rows(order, starts), ordering.running_count(is_new) + is_new.to(dtypes.s64) - 1
    if not sorted:
        firsts, ranking = ordering.sort(firsts, 0)
        counts, groups = _rows(counts, ranking), _rows(_inverse(ranking, tracer.iota(ranking.shape)), groups)
    return indexing.gather(x, [axis], [firsts], axis), firsts, _inverse(order, groups), counts
