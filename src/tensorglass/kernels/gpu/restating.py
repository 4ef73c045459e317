"""Other nests that compute the same, with more of their work free to run at once."""

from collections.abc import Mapping
from dataclasses import replace

from tensorglass.ir import sizes
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Buffer, Substitution, load, mask_of, nodes_in
from tensorglass.ir.nests import Axis, Fold, Nest, Role, Write
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Atom, Size, Symbol
from tensorglass.ir.types import TensorType
from tensorglass.kernels.schedule.scheduler import even_block
from tensorglass.primitives import scalar
from tensorglass.primitives.scalar import Scalar


class _OnlyWhere(Substitution):
    """Its loads touch memory only where a condition holds."""

    def __init__(self, symbols: Mapping[Atom, Size], condition: Scalar | None) -> None:
        super().__init__(symbols, {x: x for x in post_order([condition.node])} if condition else None)
        self._condition = condition

    def rewritten(self, node: Node) -> Node:
        new = super().rewritten(node)
        if new.op != "load" or not self._condition:
            return new
        mask = self._condition & Scalar(own) if (own := mask_of(new)) else self._condition
        return load(new.attributes["buffer"], new.attributes["index"], mask.node)


def in_parts(nest: Nest, count: int) -> tuple[list[Nest], list[Buffer]]:
    """For a fold that allows any order: a nest that folds about `count` parts of it, and one that folds those."""
    fold, free = nest.fold, [axis for axis in nest.axes if axis.role is not Role.REDUCED]
    assert fold and fold.identity
    whole, reduced = list[Axis](), [axis for axis in nest.axes if axis.role is Role.REDUCED]
    while len(reduced) > 1 and isinstance(extent := reduced[0].extent, int) and extent <= count:
        count //= extent
        whole.append(reduced.pop(0))
    extent = reduced[0].extent
    length = (
        even_block(extent, max(2, -(-extent // count)))
        if isinstance(extent, int)
        else sizes.ceiling_divide(extent, count)
    )
    part = Symbol("part", sizes.ceiling_divide(extent, length) if isinstance(extent, int) else count)
    inner = Symbol(reduced[0].name, length)
    position = part.size * length + inner.size
    exists = scalar.at_most(position + 1, extent)
    term = scalar.where(
        exists, Scalar(_OnlyWhere({reduced[0].symbol: position}, exists).node(fold.term)), Scalar(fold.identity)
    )

    parts = [*(axis.symbol for axis in whole), part]
    shape = tuple(Axis(x, Role.FREE).extent for x in (*parts, *(axis.symbol for axis in free)))
    results = Buffer("parts", TensorType(fold.identity.dtype, shape))
    index = flatten([x.size for x in (*parts, *(axis.symbol for axis in free))], shape)

    def folding(initial: Node, term: Node) -> Fold:
        return replace(fold, initial=(initial,), updated=(fold.updated[0].with_operands([fold.totals[0], term]),))

    axes = (*(Axis(x, Role.FREE) for x in parts), *free, Axis(inner, Role.REDUCED), *reduced[1:])
    first = Nest(axes, (Write(results, index, fold.totals[0]),), folding(fold.identity, term.node))
    second = Nest(
        (*free, *(Axis(x, Role.REDUCED) for x in parts)), nest.writes, folding(fold.initial[0], load(results, index))
    )
    return [first, second], [results]


def by_owner(nest: Nest, count: int) -> Nest:
    """For updates in order at places that data decides: `count` owners each go through all, and make their own.

    Two updates of one place have one owner, so they keep their order. Any other nest is left as it is.
    """
    index, written = nest.writes[0].index, {write.buffer for write in nest.writes}
    updated = [x for x in nest.final if x.op == "load" and x.attributes["buffer"] in written]
    is_scatter = {x.index for x in nest.writes} | {x.attributes["index"] for x in updated} == {index} and nodes_in(
        index
    )
    deciding = post_order([*nodes_in(index), *(write.guard for write in nest.writes if write.guard)])
    if not is_scatter or not set(updated).isdisjoint(deciding):
        return nest
    owner = Symbol("owner", count)
    place = sizes.substitute(index, {axis.symbol: 0 for axis in nest.axes if axis.role is Role.FREE})
    is_own = scalar.is_zero(place % count - owner.size)
    assert is_own
    own = _OnlyWhere({}, is_own)
    guards = (is_own & Scalar(own.node(write.guard)) if write.guard else is_own for write in nest.writes)
    writes = (
        replace(x, value=own.node(x.value), guard=guard.node) for x, guard in zip(nest.writes, guards, strict=True)
    )
    return Nest((Axis(owner, Role.FREE), *nest.axes), tuple(writes))
