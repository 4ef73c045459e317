"""Matching the nodes of one function with those of another, for a structural diff.

Nodes with a unique value number on both sides are paired first. From those and from the results,
pairs spread to operands, the most similar first, so that a doubtful pair is decided only when all
around it is known. Last, nodes that no result depends on are paired by their operands.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from heapq import heappop, heappush
from itertools import count, product

from tensorglass.explore.diff.fingerprints import Fingerprints
from tensorglass.ir.nodes import Function, Node

_DEPTH = 4
"""How many steps of operands a comparison of two nodes looks at."""
_LONGEST_DETOUR = 24
"""The most nodes that are recognised as inserted or deleted at one place."""

# The scale of similarity. In between, each further level on which two nodes agree adds one.
_SAME_HEAD = 1
_SAME_VALUE = _DEPTH + 2
_PAIRED = _SAME_VALUE + 1


class Side:
    """One of the two functions, with its nodes' numbers and their partners so far."""

    def __init__(self, function: Function, fingerprints: Fingerprints) -> None:
        self.function = function
        self.value_numbers = fingerprints.value_numbers(function)
        self.partner: dict[Node, Node] = {}
        self.levels = [{node: fingerprints.head(node).number for node in function.nodes}]
        """Value numbers of bounded depth. Level 0 has the head, and each next one adds a step of operands."""
        self._fingerprints = fingerprints
        for _ in range(_DEPTH):
            self.levels.append(self._refined(self.levels[-1]))

    def _refined(self, level: dict[Node, int]) -> dict[Node, int]:
        numbering, type_number = self._fingerprints.numbering, self._fingerprints.type
        return {
            node: numbering[level[node], type_number(node.type), *[level[operand] for operand in node.operands]]
            for node in self.function.nodes
        }

    def value_key(self, node: Node) -> Hashable:
        return self.value_numbers[node]

    def local_key(self, node: Node) -> Hashable:
        """A key for all about a node but its operands."""
        head = self._fingerprints.head(node)
        callees = map(self._fingerprints.functions.get, head.callees)
        return head.number, self._fingerprints.type(node.type), *callees

    def fusion_key(self, node: Node) -> Hashable:
        """A key for what is in a fusion, whatever has become of its operands. Any other node's key matches none."""
        return self.local_key(node) if node.op == "fusion" else (self, node)

    def head_key(self, node: Node) -> Hashable:
        return self.levels[0][node]

    def unpaired(self) -> list[Node]:
        return [node for node in self.function.nodes if node not in self.partner]

    def near_ancestors(self, node: Node) -> list[Node]:
        """The nodes that a short search reaches from this one, going to the operands of unpaired nodes."""
        found = [node]
        for current in found:
            if current not in self.partner and len(found) < _LONGEST_DETOUR:
                operands = dict.fromkeys(current.operands[:_LONGEST_DETOUR])
                found += [operand for operand in operands if operand not in found]
        return found[1:]


_Key = Callable[[Side, Node], Hashable]


class Pairing:
    """A greedy one-to-one matching of two sides. Constructing it fills in the `partner` of each."""

    def __init__(self, before: Side, after: Side) -> None:
        self.before = before
        self.after = after
        self._proposals: list[tuple[int, int, Node, Node]] = []  # a heap, with the most similar first
        self._order = count()

        # First the pairs that are certain, and all that follows from them.
        self._pair_by(Side.value_key, only_unique=True)
        self._pair_by(Side.fusion_key, only_unique=True)
        self._propose(before.function.result, after.function.result)
        self._spread()
        # Then what is left, on ever weaker evidence.
        self._pair_forwards(Side.local_key)
        self._pair_by(Side.value_key)
        self._spread()
        for key in Side.head_key, (lambda side, node: node.op), (lambda side, node: 0):
            self._pair_forwards(key)
            self._spread()

    def similarity(self, a: Node, b: Node) -> int:
        """How alike two nodes are, from 0 to `_PAIRED`. A node with a partner is like no other."""
        if a in self.before.partner or b in self.after.partner:
            return _PAIRED if self.before.partner.get(a) is b else 0
        if self.before.value_numbers[a] == self.after.value_numbers[b]:
            return _SAME_VALUE
        level = _DEPTH  # agreeing on one level implies agreeing on those below it
        while level >= 0 and self.before.levels[level][a] != self.after.levels[level][b]:
            level -= 1
        return level + 1

    def _are_free(self, a: Node, b: Node) -> bool:
        return a not in self.before.partner and b not in self.after.partner

    def _pair(self, a: Node, b: Node) -> None:
        self.before.partner[a] = b
        self.after.partner[b] = a
        for old, new in self._operand_candidates(a.operands, b.operands):
            self._propose(old, new)

    def _operand_candidates(self, olds: Sequence[Node], news: Sequence[Node]) -> list[tuple[Node, Node]]:
        """The pairs of operands that may correspond, for two nodes that do."""
        in_order = list(zip(olds, news, strict=False))
        if len(olds) == len(news) != 2:  # two operands may have been swapped
            return in_order
        if len(olds) + len(news) < _LONGEST_DETOUR:
            crossed = (pair for pair in product(olds, news) if pair not in in_order)
            return in_order + [pair for pair in crossed if self.similarity(*pair) > _SAME_HEAD]
        # Some of many were inserted or deleted, so count from both ends.
        return in_order + list(zip(reversed(olds), reversed(news), strict=False))

    def _propose(self, a: Node, b: Node) -> None:
        if a not in self.before.partner or b not in self.after.partner:
            heappush(self._proposals, (-self.similarity(a, b), next(self._order), a, b))

    def _spread(self) -> None:
        """Decide each proposal. An accepted one proposes the operands in turn."""
        while self._proposals:
            _, _, a, b = heappop(self._proposals)
            if a in self.before.partner and b in self.after.partner:
                continue
            similarity = self.similarity(a, b)
            if similarity <= _SAME_HEAD:
                a, b = self._past_a_detour(a, b, similarity)
            if self._are_free(a, b) and (a.op == b.op or len(a.operands) == len(b.operands)):
                self._pair(a, b)

    def _operand_similarity(self, a: Node, b: Node) -> int:
        """The least similarity of the operands of two nodes, position by position."""
        if len(a.operands) != len(b.operands):
            return 0
        return min(map(self._similarity_if_edited, a.operands, b.operands), default=_SAME_VALUE)

    def _similarity_if_edited(self, a: Node, b: Node) -> int:
        """Two nodes on the same operands are most likely one that was edited, however unlike they look."""
        may_be_edit = self._are_free(a, b) and len(a.operands) == len(b.operands) and (a.operands or a.op == b.op)
        if may_be_edit and all(each >= _SAME_VALUE for each in map(self.similarity, a.operands, b.operands)):
            return _SAME_VALUE
        return self.similarity(a, b)

    def _past_a_detour(self, a: Node, b: Node, similarity: int) -> tuple[Node, Node]:
        """The best pair to take for two unlike nodes.

        Either one was edited into the other, or nodes were inserted or deleted: from `f(x)` to
        `g(f(x))`, the old `f` belongs with the new `f` and not with `g`.
        """
        detours = [(a, new) for new in self.after.near_ancestors(b)]
        detours += [(old, b) for old in self.before.near_ancestors(a)]
        best = max(detours, key=lambda pair: self.similarity(*pair), default=(a, b))
        as_edit = similarity + self._operand_similarity(a, b) if self._are_free(a, b) else 0
        return best if self.similarity(*best) > as_edit else (a, b)

    def _pair_by(self, key: _Key, only_unique: bool = False) -> None:
        """Pair the unpaired nodes that have equal keys, in order."""
        groups: defaultdict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for position, side in enumerate((self.before, self.after)):
            for node in side.unpaired():
                groups[key(side, node)][position].append(node)
        for olds, news in groups.values():
            if not only_unique or len(olds) == len(news) == 1:
                for a, b in zip(olds, news, strict=False):
                    self._pair(a, b)

    def _pair_forwards(self, key: _Key) -> None:
        """Pair nodes that have equal keys and corresponding operands. This reaches what no result depends on."""
        numbers, partner = self.after.value_numbers, self.before.partner
        waiting: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in reversed(self.after.unpaired()):
            operands = tuple(numbers[operand] for operand in node.operands)
            waiting[key(self.after, node), operands or node.op].append(node)
        for node in self.before.unpaired():
            wanted = tuple(numbers[partner[operand]] if operand in partner else None for operand in node.operands)
            if alike := waiting.get((key(self.before, node), wanted or node.op)):
                self._pair(node, alike.pop())
