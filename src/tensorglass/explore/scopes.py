"""Folding the nodes of a large function into a tree of groups, each small enough to look at."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from tensorglass.formats.hlo.source_map import scope_of
from tensorglass.ir.nodes import Function, Node

_MOST_UNFOLDED = 60
_USUAL_STRETCH = 40
_MOST_STRETCHES = 12
_DEEPEST = 64
_SMALLEST_GROUP = 4
_LONGEST_NAME = 40
_PLUMBING = ("broadcast", "reshape", "constant", "get-tuple-element", "bitcast")
_DULL = (*_PLUMBING, "parameter", "tuple")
_HEAVY = ("dot", "convolution", "while", "custom-call")


@dataclass(eq=False)
class NodeGroup:
    """A titled part of a function, whose members are nodes or smaller groups."""

    title: str
    members: Sequence["NodeGroup | Node"]

    def nodes(self) -> Iterator[Node]:
        """All nodes in the group, at any depth."""
        for member in self.members:
            if isinstance(member, NodeGroup):
                yield from member.nodes()
            else:
                yield member

    @property
    def size(self) -> int:
        return sum(1 for _ in self.nodes())

    def main_ops(self) -> list[str]:
        """The three ops that say most about the group: heavy ones first, and then the most frequent."""
        counts = Counter(node.op for node in self.nodes())
        return sorted(counts, key=lambda op: (op in _DULL, op not in _HEAVY, -counts[op]))[:3]

    def landmark(self) -> Node:
        """A node to know the group by: the first of its main op, if possible with a name short enough to show whole."""
        op = self.main_ops()[0]
        candidates = (node for node in self.nodes() if node.op == op)
        return min(candidates, key=lambda node: len(node.name) > _LONGEST_NAME)

    def path_to(self, member: "NodeGroup") -> str:
        """A title for a member that is shown outside this group."""
        return member.title if member.title.startswith(f"{self.title}.") else f"{self.title} / {member.title}"


def fold(function: Function, nodes: Sequence[Node] | None = None) -> NodeGroup:
    """Group nodes by the scopes in their metadata and, where those do not divide them, into consecutive stretches."""
    scopes: dict[Node, tuple[str, ...]] = {}
    for node in reversed(function.nodes):
        scope = scope_of(node) if node.op != "parameter" else ()
        users = function.users[node]
        if not scope and users:  # a node without a scope goes with its first user
            scope = scopes[users[0]]
        scopes[node] = scope
    ordered = _beside_users(function, nodes or function.nodes)
    return NodeGroup(function.name, _members(ordered, scopes, 0))


def _beside_users(function: Function, nodes: Sequence[Node]) -> list[Node]:
    """The nodes in order, but with each parameter and constant moved to just before its first user."""
    position = {node: float(number) for number, node in enumerate(function.nodes)}
    for node in reversed(function.nodes):
        is_source = not node.operands or (node.op in _PLUMBING and not node.operands[0].operands)
        if is_source and function.users[node]:
            position[node] = min(position[user] for user in function.users[node]) - 0.001
    return sorted(nodes, key=position.__getitem__)


def _members(nodes: Sequence[Node], scopes: Mapping[Node, tuple[str, ...]], depth: int) -> Sequence[NodeGroup | Node]:
    """Divide nodes at the first level of their scopes, from `depth` on, at which they differ."""
    if len(nodes) <= _MOST_UNFOLDED:
        return nodes

    by_scope: defaultdict[str, list[Node]] = defaultdict(list)
    while depth < _DEEPEST:
        by_scope.clear()
        for node in nodes:
            by_scope[scopes[node][depth] if depth < len(scopes[node]) else ""].append(node)
        depth += 1
        if len(by_scope) > 1 or "" in by_scope:
            break

    least = max(_SMALLEST_GROUP, len(nodes) / 40)
    home = {node: name for name, inside in by_scope.items() if name and len(inside) >= least for node in inside}
    if 2 * len(home) < len(nodes) or depth >= _DEEPEST:
        return _stretches(nodes)
    # What is left over goes with the node before it, since a group of scraps would be linked to everything.
    groups: dict[str, list[Node]] = {}
    name = next(home[node] for node in nodes if node in home)
    for node in nodes:
        name = home.get(node, name)
        groups.setdefault(name, []).append(node)
    if len(groups) == 1:
        return _members(nodes, scopes, depth)
    return [NodeGroup(name, _members(inside, scopes, depth)) for name, inside in groups.items()]


def _stretches(nodes: Sequence[Node], prefix: str = "part ") -> Sequence[NodeGroup | Node]:
    """Divide nodes into numbered stretches of equal length, and those again until each is small."""
    if len(nodes) <= _MOST_UNFOLDED:
        return nodes
    count = min(_MOST_STRETCHES, ceil(len(nodes) / _USUAL_STRETCH))
    length = ceil(len(nodes) / count)
    parts = [nodes[start : start + length] for start in range(0, len(nodes), length)]
    return [NodeGroup(f"{prefix}{at}", _stretches(part, f"{prefix}{at}.")) for at, part in enumerate(parts, 1)]
