"""Looking rows up in a table, alone or in bags that are folded together."""

from tensorglass.importers.aten.families.selection import group_numbers
from tensorglass.importers.aten.registry import op
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TupleType, tensors_in
from tensorglass.tracing.library import indexing
from tensorglass.tracing.tracer import Traced, select

_MEAN, _MAXIMUM = 1, 2

op("embedding")(lambda table, indices, *_: indexing.take(table, indices, 0, from_end=False))


def _bags(indices: Traced, offsets: Traced, count: Size, padding: int) -> tuple[Traced, Traced]:
    """The bag of each index, and a column of the bags' sizes. A padding index is in the bag after the last."""
    starts = indexing.checked_indices(offsets, indices.size + 1, from_end=False)
    tracer = starts.tracer
    previous = starts.pad([(1, 0)]).slice(0, 0, starts.shape[0])
    is_first = tracer.iota(starts.shape[:1]).equals(0)
    in_order = select(is_first, starts.equals(0), previous <= starts)
    starts = tracer.require(starts, in_order, "the offsets of embedding_bag must start at 0 and never decrease")
    bags = select(indices.equals(padding), count, group_numbers(starts, indices.size) - 1)
    members = indexing.scatter(bags.like(0).stretch([count, 1]), [0], [bags], bags.like(1), "add")
    return bags, members


def _folded(rows: Traced, bags: Traced, count: Size, primitive: str) -> Traced:
    """The reduction of the rows in each bag."""
    identity = rows.slice(0, 0, 0).reduce(primitive, [0])
    return indexing.scatter(identity.stretch([count, rows.shape[1]]), [0], [bags], rows, primitive)


def _for_each_index(rows: Traced, bags: Traced) -> Traced:
    """The row of each index's bag, or zeros for a padding index."""
    return indexing.gather(rows.pad([(0, 1), (0, 0)]), [0], [bags])


@op("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    table: Traced,
    indices: Traced,
    offsets: Traced,
    scales_gradient: bool,
    mode: int,
    is_sparse: bool,
    weights: Traced | None,
    has_last_offset: bool,
    padding: int,
    *,
    result: TupleType,
) -> list[Traced]:
    """The reduced bags, and three results for the gradient. Ours reads only the last: the rows that won a maximum."""
    count = offsets.shape[0] - int(has_last_offset)
    bags, members = _bags(indices, offsets, count, padding)
    rows = indexing.take(table, indices, 0, from_end=False).widened()
    if weights is not None:
        rows = rows * weights.widened().unsqueeze(1)
    total = _folded(rows, bags, count, "maximum" if mode == _MAXIMUM else "add")
    others = [table.tracer.full(type.shape, 0, type.dtype) for type in list(tensors_in(result))[1:]]
    if mode == _MAXIMUM:
        wins = rows.equals(indexing.gather(total, [0], [bags]))
        first = _folded(select(wins, table.tracer.iota(rows.shape), indices.size), bags, count, "minimum")
        others[2] = indexing.gather(indices.pad([(0, 1)]), [0], [first])
    elif mode == _MEAN:
        total = total / members.to(total.dtype)
    return [select(members > 0, total, 0), *others]


@op("_embedding_bag_backward")
def _embedding_bag_backward(
    gradient: Traced,
    indices: Traced,
    offsets: Traced,
    bag_numbers: Traced,
    bag_sizes: Traced,
    winners: Traced,
    rows: Size,
    scales_gradient: bool,
    mode: int,
    is_sparse: bool,
    weights: Traced | None,
    padding: int,
) -> Traced:
    if is_sparse or scales_gradient:
        raise Error("sparse and scale_grad_by_freq are not supported")
    gradient = gradient.widened()
    bags, members = _bags(indices, offsets, gradient.shape[0], padding)
    zeros = gradient.like(0).stretch([rows, gradient.shape[1]])
    if mode == _MAXIMUM:
        return indexing.put_along(zeros, winners, select(members > 0, gradient, 0), 0, "add")
    if mode == _MEAN:
        gradient = gradient / members.to(gradient.dtype)
    shares = _for_each_index(gradient, bags)
    if weights is not None:
        shares = shares * weights.widened().unsqueeze(1)
    return indexing.scatter(zeros, [0], [indices], shares, "add")


@op("_embedding_bag_per_sample_weights_backward")
def _per_sample_weights_backward(
    gradient: Traced, table: Traced, indices: Traced, offsets: Traced, bag_numbers: Traced, mode: int, padding: int
) -> Traced:
    bags, _ = _bags(indices, offsets, gradient.shape[0], padding)
    shares = _for_each_index(gradient.widened(), bags)
    return (shares * indexing.gather(table, [0], [indices]).widened()).sum([1])
