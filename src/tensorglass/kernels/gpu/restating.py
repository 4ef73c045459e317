"""Rewriting a nest to expose more parallelism, without atomics, so that results stay deterministic."""

from collections.abc import Mapping
from dataclasses import replace

from tensorglass.ir import sizes
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Buffer, Substitution, load, mask_of, nodes_in
from tensorglass.ir.nests import Axis, Fold, Nest, Role, Write
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Atom, Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.kernels.schedule.scheduler import balanced_tile_size, ceil_div
from tensorglass.primitives import scalar
from tensorglass.primitives.scalar import Scalar


class _MaskLoads(Substitution):
    """A substitution that also masks every load, so that it touches memory only where a condition holds."""

    def __init__(self, symbols: Mapping[Atom, Size], condition: Scalar | None) -> None:
        # The loads that the condition itself needs stay as they are.
        unchanged = {node: node for node in post_order([condition.node])} if condition else {}
        super().__init__(symbols, unchanged)
        self._condition = condition

    def rewritten(self, node: Node) -> Node:
        new = super().rewritten(node)
        if new.op != "load" or not self._condition:
            return new
        mask = self._condition
        if old_mask := mask_of(new):
            mask = mask & Scalar(old_mask)
        return load(new.attributes["buffer"], new.attributes["index"], mask.node)


def split_reduction(nest: Nest, count: int) -> tuple[list[Nest], list[Buffer]]:
    """Factor a reorderable reduction into two nests and a temporary: Halide's `rfactor`, or split-K.

    The first nest reduces each of about `count` parts of the terms, and the second reduces those.
    """
    fold = nest.fold
    assert fold and fold.identity
    free = [axis for axis in nest.axes if axis.role is not Role.REDUCED]
    reduced = [axis for axis in nest.axes if axis.role is Role.REDUCED]

    # Short outer axes number the parts as they are. The next axis is split to make up the count.
    parts: list[Symbol] = []
    while len(reduced) > 1 and isinstance(reduced[0].extent, int) and reduced[0].extent <= count:
        count //= reduced[0].extent
        parts.append(reduced.pop(0).symbol)
    axis = reduced.pop(0)
    length: Size
    if isinstance(axis.extent, int):
        length = balanced_tile_size(axis.extent, max(2, ceil_div(axis.extent, count)))
        count = ceil_div(axis.extent, length)
    else:
        length = sizes.ceiling_divide(axis.extent, count)
    part = Symbol("part", count)
    inner = Symbol(axis.name, length)
    parts.append(part)

    # The last part is padded with the identity.
    position = part.size * length + inner.size
    exists = scalar.at_most(position + 1, axis.extent)
    masked_term = _MaskLoads({axis.symbol: position}, exists).node(fold.term)
    term = scalar.where(exists, Scalar(masked_term), Scalar(fold.identity))

    partial_axes = [*(Axis(symbol, Role.FREE) for symbol in parts), *free]
    shape = tuple(each.extent for each in partial_axes)
    partials = Buffer("parts", TensorType(fold.identity.dtype, shape))
    index = flatten([each.symbol.size for each in partial_axes], shape)
    first = Nest(
        axes=(*partial_axes, Axis(inner, Role.REDUCED), *reduced),
        writes=(Write(partials, index, fold.totals[0]),),
        fold=_with_terms(fold, fold.identity, term.node),
    )
    second = Nest(
        axes=(*free, *(Axis(symbol, Role.REDUCED) for symbol in parts)),
        writes=nest.writes,
        fold=_with_terms(fold, fold.initial[0], load(partials, index)),
    )
    return [first, second], [partials]


def _with_terms(fold: Fold, initial: Node, term: Node) -> Fold:
    """A fold with the same operator, over other terms."""
    updated = fold.updated[0].with_operands([fold.totals[0], term])
    return replace(fold, initial=(initial,), updated=(updated,))


def partition_scatter(nest: Nest, count: int) -> Nest:
    """Parallelise a scatter by the owner-computes rule. Any other nest is left as it is.

    Each of `count` owners goes through all the updates, and makes those whose address is its own modulo
    `count`. Two updates of one address have one owner, so they keep their order and do not race.
    """
    if not _is_scatter(nest):
        return nest
    owner = Symbol("owner", count)
    origin: dict[Atom, Size] = {axis.symbol: 0 for axis in nest.axes if axis.role is Role.FREE}
    address = sizes.substitute(nest.writes[0].index, origin)
    is_own = scalar.is_zero(address % count - owner.size)
    assert is_own
    masked = _MaskLoads({}, is_own)
    writes = []
    for write in nest.writes:
        guard = is_own
        if write.guard:
            guard = is_own & Scalar(masked.node(write.guard))
        writes.append(replace(write, value=masked.node(write.value), guard=guard.node))
    return Nest((Axis(owner, Role.FREE), *nest.axes), tuple(writes))


def _is_scatter(nest: Nest) -> bool:
    """Whether a nest touches its outputs at just one index, which depends on data but not on those outputs."""
    index = nest.writes[0].index
    written = {write.buffer for write in nest.writes}
    old_values = {node for node in nest.final if node.op == "load" and node.attributes["buffer"] in written}
    touched = {write.index for write in nest.writes} | {node.attributes["index"] for node in old_values}
    if touched != {index} or not nodes_in(index):
        return False
    guards = [write.guard for write in nest.writes if write.guard]
    return old_values.isdisjoint(post_order([*nodes_in(index), *guards]))
