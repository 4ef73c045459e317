"""The arena: liveness analysis of the intermediate tensors, and best-fit offsets for them in one block."""

from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.sizes import Size
from tensorglass.kernels.memory.plans import Action, Plan, Slot, Switch, WhileLoop, slots_of

ALIGNMENT = 64
"""A cache line, and the widest vector."""
_LEAST_HEADROOM = 4096

_Region = tuple[int, int]
"""The start and the end of some bytes of the arena."""


class Lifetime(NamedTuple):
    """The live range of a slot: its size, and the times of the first and the last action that needs it."""

    bytes: Size
    first: int
    last: int


def aligned(size: Size) -> Size:
    """Round a number of bytes up to the alignment."""
    return sizes.ceiling_divide(size, ALIGNMENT) * ALIGNMENT


def with_headroom(length: int) -> int:
    """The bytes to reserve for a buffer that has outgrown its place, so that it can go on growing for many calls."""
    return -(-(length + max(length // 4, _LEAST_HEADROOM)) // ALIGNMENT) * ALIGNMENT


def timeline(plan: Plan) -> tuple[dict[Slot, tuple[int, int]], list[Action]]:
    """The live range of each slot in the arena, and the action at each time, counted from 1."""
    liveness = _Liveness()
    liveness.visit(plan.actions)
    callers = {*plan.inputs, *plan.outputs}
    in_arena = {slot: live for slot, live in liveness.ranges.items() if slot not in callers and slot.data is None}
    return in_arena, liveness.actions


class _Liveness:
    """Numbers the actions in program order, and records when each slot is first and last used."""

    def __init__(self) -> None:
        self.ranges: dict[Slot, tuple[int, int]] = {}
        self.actions: list[Action] = []
        self._uses: list[Slot] = []

    def visit(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, WhileLoop):
                self._visit_loop(action)
                continue
            self._use(action, slots_of(action))
            if isinstance(action, Switch):
                for branch in action.branches:
                    self.visit(branch)

    def _visit_loop(self, loop: WhileLoop) -> None:
        entry_time = len(self.actions)
        earlier_uses = len(self._uses)
        self.visit(loop.test)
        self._use(loop, slots_of(loop))
        self.visit(loop.body)
        # What is live into the loop is needed again in the next iteration, so it lasts until the back edge.
        used = dict.fromkeys(self._uses[earlier_uses:])
        self._use(loop, [slot for slot in used if self.ranges[slot][0] <= entry_time])

    def _use(self, action: Action, slots: Sequence[Slot]) -> None:
        self.actions.append(action)
        self._uses += slots
        now = len(self.actions)
        for slot in slots:
            first, _ = self.ranges.get(slot, (now, now))
            self.ranges[slot] = first, now


def lay_out(lifetimes: Mapping[int, Lifetime], value_of: Callable[[Size], int]) -> tuple[dict[int, int], int]:
    """Allocate the slots by linear scan, and return the offset of each and the size of the arena.

    The lifetimes must be in the order in which they begin. `value_of` evaluates a symbolic size.
    """
    offsets: dict[int, int] = {}
    live: list[_Region] = []  # by offset
    expiries: list[tuple[int, _Region]] = []  # a heap, by the time of the last use
    size = 0
    for slot, lifetime in lifetimes.items():
        while expiries and expiries[0][0] < lifetime.first:
            _, expired = heappop(expiries)
            live.remove(expired)
        length = -(-value_of(lifetime.bytes) // ALIGNMENT) * ALIGNMENT
        offset = _best_fit(live, length)
        offsets[slot] = offset
        region = offset, offset + length
        insort(live, region)
        heappush(expiries, (lifetime.last, region))
        size = max(size, offset + length)
    return offsets, size


def _best_fit(live: Sequence[_Region], length: int) -> int:
    """The offset of the smallest gap between live regions that is long enough, or else of their end."""
    gaps = []
    previous_end = 0
    for start, end in live:
        if start - previous_end >= length:
            gaps.append((start - previous_end, previous_end))
        previous_end = end
    if not gaps:
        return previous_end
    _, offset = min(gaps)
    return offset
