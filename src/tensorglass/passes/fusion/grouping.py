"""The second half of fusion: which roots share a kernel.

A root can join the kernel of something that it reads in two ways. If it needs just the element
that a loop has at hand, it follows in that loop. If it needs more, but only from one row, it gets
a loop of its own, and the kernel runs all its loops a row at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from tensorglass.ir import sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.indexing import flatten
from tensorglass.ir.loops import Buffer
from tensorglass.ir.modules import Module
from tensorglass.ir.nests import Axis, Role
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Index, Size, Symbol, estimate
from tensorglass.ir.types import tensors_in
from tensorglass.passes.fusion.elements import Elements, cone, domain, follow, is_scalar_constant
from tensorglass.passes.fusion.roots import choose_roots, is_computed
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import Category
from tensorglass.primitives.scope import Draft, NestBuilder

_MOST_NODES = 400
_FEWEST_ROWS = 16
"""Rows are what threads share out."""
_SHORTEST_ROW = 16
"""Vectors run along a row."""
KeepsAlone = Callable[[Node], Refusal | None]
"""A back end's reason, if it has one, that nothing may join the kernel of a node."""


@dataclass(eq=False)
class Group:
    """The roots of one kernel or, if it has no nests, nodes that need no kernel."""

    position: int
    nodes: dict[Node, None] = field(default_factory=dict)
    """In order, with those that are computed inside the roots."""
    nests: list[dict[Node, Index]] = field(default_factory=list)
    """For each loop nest its roots, the leader first, with the element of each that one point computes."""
    rows: Size | None = None
    is_read: bool = False
    edges: dict[tuple[Node, Node], Refusal | None] = field(default_factory=dict)
    """For each edge from a computed node to one of `nodes`: why it comes from another kernel, if it does."""

    @property
    def roots(self) -> list[Node]:
        return [root for nest in self.nests for root in nest]


class Grouping:
    def __init__(self, function: Function, module: Module, keeps_alone: KeepsAlone) -> None:
        self.module, self._keeps_alone = module, keeps_alone
        self.roots = choose_roots(function)
        given = (node for node in function.nodes if not (is_computed(node) or is_scalar_constant(node)))
        self._boundary = {*self.roots, *given}
        self._positions = count()
        self._given = Group(next(self._positions))
        self._group_of: dict[Node, Group] = {}
        for node in function.nodes:
            if node in self.roots:
                self._place_root(node)
            elif not is_computed(node):
                self._place_structure(node)
        self.groups = sorted(set(self._group_of.values()), key=lambda group: group.position)

    def _place_structure(self, node: Node) -> None:
        if node.op == "get-tuple-element":
            group = self._group_of[node.operands[0]]
        else:
            group = Group(next(self._positions)) if node.operands else self._given
        self._enter(node, [node], group)

    def _enter(self, node: Node, nodes: Sequence[Node], group: Group) -> None:
        self._group_of[node] = group
        group.nodes.update(dict.fromkeys(nodes))
        for source in (self._group_of.get(operand) for inner in nodes for operand in inner.operands):
            if source and source is not group:
                source.is_read = True

    def _place_root(self, root: Node) -> None:
        nodes = cone(root, self._boundary)
        read = [x for node in nodes for x in node.operands if x in self._boundary]
        read.sort(key=lambda x: (-_bytes(x), -self._group_of[x].position))
        sources = list(dict.fromkeys(self._group_of[x] for x in read))
        home, refusals = None, {}
        for group in filter(lambda source: source.nests, sources):
            if home:
                refusals[group] = Refusal("it joined the kernel of %{other.name}", other=home.roots[0])
            elif (refusal := self._join(nodes, group, sources)) is None:
                home = group
            else:
                refusals[group] = refusal
        self._enter(root, nodes, home or Group(next(self._positions), nests=[_new_nest(root)]))
        self._record(nodes, refusals)

    def _record(self, nodes: Sequence[Node], refusals: Mapping[Group, Refusal]) -> None:
        template = "%{x.name} is kept because {kept}, and %{root.name} is in another kernel because {apart}"
        edges = self._group_of[nodes[-1]].edges
        for node in nodes:
            for x in filter(is_computed, dict.fromkeys(node.operands)):
                apart = refusals.get(self._group_of[x]) if x in self.roots else None
                details = {"x": x, "kept": self.roots.get(x), "root": nodes[-1], "apart": apart}
                edges[x, node] = None if apart is None else Refusal(template, **details)

    def _join(self, nodes: Sequence[Node], group: Group, sources: Sequence[Group]) -> Refusal | None:
        """Add the last of `nodes` to a group, or say why not."""
        root, latest = nodes[-1], max(sources, key=lambda source: source.position)
        if root.op == "get-tuple-element":
            nest = next(nest for nest in group.nests if root.operands[0] in nest)
            nest[root] = nest[root.operands[0]]
            return None
        if OPS[group.roots[0].op].fill:
            return Refusal("%{leader.name} writes its result piece by piece", leader=group.roots[0])
        if (refusal := self._keeps_alone(group.roots[0])) is not None:
            return refusal
        if latest is not group and group.is_read:
            later = (latest.roots or list(latest.nodes))[0]
            return Refusal("it must wait for %{later.name}, and other users cannot", later=later)
        if len(group.nodes) + len(nodes) > _MOST_NODES:
            return Refusal("that kernel already has {count} ops", count=len(group.nodes))
        in_loop = self._follow(nodes, group)
        if in_loop is not None and (in_rows := self._add_nest(nodes, group)) is not None:
            return Refusal("{in_loop}, and {in_rows}", in_loop=in_loop, in_rows=in_rows)
        if latest is not group:
            group.position = next(self._positions)  # nothing reads it yet, so it can wait
        return None

    def _follow(self, nodes: Sequence[Node], group: Group) -> Refusal | None:
        root, nest = nodes[-1], group.nests[-1]
        index = follow(nodes, nest)
        if isinstance(index, Refusal):
            return index
        if group.rows is not None:
            if not _keeps_order({**nest, root: index}) or group.rows not in _row_counts(root):
                return Refusal("it rearranges the rows")
            if (refusal := self._try_rows(root, group, group.rows)) is not None:
                return refusal
        nest[root] = index
        return None

    def _add_nest(self, nodes: Sequence[Node], group: Group) -> Refusal | None:
        root, leader = nodes[-1], group.roots[0]
        for node in leader, root:
            if OPS[node.op].category in (Category.PRODUCT, Category.MULTI_NEST):
                return Refusal("a {node.op} does not run a row at a time", node=node)
        if not _keeps_order(group.nests[0]):
            return Refusal("that kernel rearranges the rows")
        shared = [n for n in _row_counts(leader) if n in _row_counts(root) and group.rows in (None, n)]
        refusal: Refusal | None = Refusal("they have fewer than {least} rows in common", least=_FEWEST_ROWS)
        for rows in (n for n in reversed(shared) if estimate(n) >= _FEWEST_ROWS):
            refusal = self._try_rows(root, group, rows)
            if refusal is None and group.rows is None:
                refusal = self._start_rows(root, group, rows)
            if refusal is None:
                group.rows = rows
                group.nests.append(_new_nest(root))
                break
        return refusal

    def _start_rows(self, root: Node, group: Group, rows: Size) -> Refusal | None:
        leader = group.roots[0]
        work = [sizes.product(domain(n)) * OPS[n.op].steps(OpContext(n, self.module)) for n in (leader, root)]
        if max(map(estimate, work)) < _SHORTEST_ROW * estimate(rows):
            return Refusal("their rows are too short to fill vectors")
        return self._try_rows(leader, group, rows)

    def _try_rows(self, root: Node, group: Group, rows: Size) -> Refusal | None:
        """Whether a row of the root reads only that row of the group's roots, and reads along it."""
        row = Symbol("row", rows)
        read = {x for node in cone(root, self._boundary) for x in node.operands if x in self._boundary}
        memory = {x: (Buffer(x.name, x.tensor), 0) for x in read}
        elements = Elements(self.module, Draft(), memory, Axis(row, Role.FREE))
        elements.compute(root, elements.axes(domain(root)))
        for node, position in elements.reads:
            length = sizes.floor_divide(node.tensor.size, rows)
            if self._group_of[node] is group and not sizes.within(position - row.size * length, length):
                return Refusal("a row of it needs other rows of %{node.name}", node=node)
            first, second = (sizes.substitute(position, {row: number}) for number in (0, 1))
            if second - first == 1 and sizes.leaves(first):
                return Refusal("%{root.name} reads %{node.name} by columns", root=root, node=node)
        return None


def _bytes(node: Node) -> int:
    return estimate(sizes.total(tensor.bytes for tensor in tensors_in(node.type)))


def _new_nest(leader: Node) -> dict[Node, Index]:
    return {leader: NestBuilder(Draft()).axes(domain(leader))}


def _row_counts(node: Node) -> list[Size]:
    shape = domain(node)
    return list(dict.fromkeys(sizes.product(shape[:length]) for length in range(len(shape) + 1)))


def _keeps_order(nest: Mapping[Node, Index]) -> bool:
    """Whether all roots of a nest are at the same row-major position at each point."""
    return len({flatten(index, domain(root)) for root, index in nest.items()}) == 1
