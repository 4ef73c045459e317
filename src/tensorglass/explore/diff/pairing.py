"""Deciding which node of one function is which of another.

Nodes that compute the same are paired first. From those and from the results, pairs spread to operands,
the likeliest first, so that a doubtful pair is decided only when all around it is known.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from heapq import heappop, heappush
from itertools import count, product

from tensorglass.explore.diff.fingerprints import Fingerprints, Numbering
from tensorglass.ir.nodes import Function, Node

_DEPTH = 4
_SAME = _DEPTH + 2
_LONGEST_DETOUR = 24
"""In nodes that were put in or taken out at one place."""


class Side:
    def __init__(self, function: Function, prints: Fingerprints, numbering: Numbering) -> None:
        self.function, self.whole = function, prints.of_nodes(function)
        self.levels = [{node: prints.attributes(node)[0] for node in function.nodes}]
        """Ever more particular: the op and attributes, and then with types and ever more steps of operands."""
        for _ in range(_DEPTH):
            last = self.levels[-1]
            keys = ((last[x], prints.type(x.type), *[last[y] for y in x.operands]) for x in function.nodes)
            self.levels.append(dict(zip(function.nodes, map(numbering.__getitem__, keys), strict=True)))
        self.partner: dict[Node, Node] = {}
        self._prints = prints

    def own(self, node: Node) -> Hashable:
        """All about it but its operands."""
        label, callees = self._prints.attributes(node)
        return label, self._prints.type(node.type), *map(self._prints.functions.get, callees)

    def fused(self, node: Node) -> Hashable:
        """A fusion is known by what is in it, whatever has become of its operands. Any other node is like none."""
        return self.own(node) if node.op == "fusion" else (self, node)

    def unpaired(self) -> list[Node]:
        return [node for node in self.function.nodes if node not in self.partner]

    def behind(self, node: Node) -> list[Node]:
        """What a short stretch of unpaired nodes, from this one on, is made from."""
        found = [node]
        for current in found:
            if current not in self.partner and len(found) < _LONGEST_DETOUR:
                found += [x for x in dict.fromkeys(current.operands[:_LONGEST_DETOUR]) if x not in found]
        return found[1:]


class Pairing:
    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        self._queue: list[tuple[int, int, Node, Node]] = []
        self._order = count()
        self._pair_by(lambda side, node: side.whole[node], only_unique=True)
        self._pair_by(Side.fused, only_unique=True)
        self._propose(before.function.result, after.function.result)
        self._spread()
        self._pair_forwards(Side.own)
        self._pair_by(lambda side, node: side.whole[node])
        self._spread()
        for key in (lambda side, node: side.levels[0][node]), (lambda side, node: node.op), (lambda side, node: 0):
            self._pair_forwards(key)
            self._spread()

    def likeness(self, a: Node, b: Node) -> int:
        if a in self.before.partner or b in self.after.partner:
            return _SAME + 1 if self.before.partner.get(a) is b else 0
        if self.before.whole[a] == self.after.whole[b]:
            return _SAME
        likeness = len(self.before.levels)  # each level includes those below it
        while likeness and self.before.levels[likeness - 1][a] != self.after.levels[likeness - 1][b]:
            likeness -= 1
        return likeness

    def _pair(self, a: Node, b: Node) -> None:
        self.before.partner[a], self.after.partner[b] = b, a
        if len(a.operands) == len(b.operands) != 2:
            candidates: Iterable[tuple[Node, Node]] = zip(a.operands, b.operands, strict=True)
        elif len(a.operands) + len(b.operands) < _LONGEST_DETOUR:
            straight = list(zip(a.operands, b.operands, strict=False))
            crossed = (x for x in product(a.operands, b.operands) if x not in straight and self.likeness(*x) > 1)
            candidates = [*straight, *crossed]
        else:  # some were put in or taken out, so count from both ends
            candidates = [
                *zip(a.operands, b.operands, strict=False),
                *zip(a.operands[::-1], b.operands[::-1], strict=False),
            ]
        for x, y in candidates:
            self._propose(x, y)

    def _propose(self, a: Node, b: Node) -> None:
        if a not in self.before.partner or b not in self.after.partner:
            heappush(self._queue, (-self.likeness(a, b), next(self._order), a, b))

    def _spread(self) -> None:
        while self._queue:
            _, _, a, b = heappop(self._queue)
            if a in self.before.partner and b in self.after.partner:
                continue
            if (likeness := self.likeness(a, b)) <= 1:
                a, b = self._past_a_detour(a, b, likeness)
            is_free = a not in self.before.partner and b not in self.after.partner
            if is_free and (a.op == b.op or self._beneath(a, b) or len(a.operands) == len(b.operands)):
                self._pair(a, b)

    def _beneath(self, a: Node, b: Node) -> int:
        """How alike their operands are, at the worst."""
        is_comparable = len(a.operands) == len(b.operands)
        return min(map(self._likeness_if_edited, a.operands, b.operands), default=_SAME) if is_comparable else 0

    def _likeness_if_edited(self, a: Node, b: Node) -> int:
        """Two nodes on the same operands are most likely one that was edited, however unlike they look."""
        is_free = a not in self.before.partner and b not in self.after.partner
        is_edit = is_free and len(a.operands) == len(b.operands) and (a.operands or a.op == b.op)
        are_same = is_edit and all(likeness >= _SAME for likeness in map(self.likeness, a.operands, b.operands))
        return _SAME if are_same else self.likeness(a, b)

    def _past_a_detour(self, a: Node, b: Node, likeness: int) -> tuple[Node, Node]:
        """Either the node was changed, or one side has further nodes before it comes to the other's."""
        detours = [(a, y) for y in self.after.behind(b)] + [(x, b) for x in self.before.behind(a)]
        best = max(detours, key=lambda pair: self.likeness(*pair), default=(a, b))
        is_free = a not in self.before.partner and b not in self.after.partner
        return best if self.likeness(*best) > (likeness + self._beneath(a, b)) * is_free else (a, b)

    def _pair_by(self, key: Callable[[Side, Node], Hashable], only_unique: bool = False) -> None:
        groups: defaultdict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for position, side in enumerate((self.before, self.after)):
            for node in side.unpaired():
                groups[key(side, node)][position].append(node)
        for olds, news in groups.values():
            for a, b in zip(olds, news, strict=False) if not only_unique or len(olds) == len(news) == 1 else ():
                self._pair(a, b)

    def _pair_forwards(self, key: Callable[[Side, Node], Hashable]) -> None:
        """Nodes on the same operands, or on equal ones. This reaches what no result depends on."""
        waiting: defaultdict[Hashable, list[Node]] = defaultdict(list)
        whole, partner = self.after.whole, self.before.partner
        for node in reversed(self.after.unpaired()):
            waiting[key(self.after, node), tuple(whole[x] for x in node.operands) or node.op].append(node)
        for node in self.before.unpaired():
            operands = tuple(whole[partner[x]] if x in partner else None for x in node.operands)
            if alike := waiting.get((key(self.before, node), operands or node.op)):
                self._pair(node, alike.pop())
