"""Laying the tensors that a program makes for itself into one block of memory."""

from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.sizes import Size
from tensorglass.kernels.memory.plans import Action, Choose, Plan, Repeat, Slot, slots_of

ALIGNMENT = 64
"""A cache line, and the widest vector."""


class Lifetime(NamedTuple):
    """Of a slot: its size, and the first and the last action that needs it."""

    bytes: Size
    first: int
    last: int


def aligned(size: Size) -> Size:
    return sizes.ceiling_divide(size, ALIGNMENT) * ALIGNMENT


def timeline(plan: Plan) -> tuple[dict[Slot, tuple[int, int]], list[Action]]:
    """When each slot in the arena is first and last needed, and the action at each time, counted from 1."""
    clock = _Clock()
    clock.run(plan.actions)
    outside = {*plan.inputs, *plan.outputs}
    return {
        slot: span for slot, span in clock.spans.items() if slot not in outside and slot.data is None
    }, clock.actions


class _Clock:
    def __init__(self) -> None:
        self.now = 0
        self.spans: dict[Slot, tuple[int, int]] = {}
        self.actions: list[Action] = []
        self.touched: list[Slot] = []

    def run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            began, mark = self.now, len(self.touched)
            self.run(action.test if isinstance(action, Repeat) else ())
            self._touch(action, slots_of(action))
            if isinstance(action, Repeat):
                self.run(action.body)
                # What comes from before the loop is needed again in the next round.
                self._touch(
                    action, [slot for slot in dict.fromkeys(self.touched[mark:]) if self.spans[slot][0] <= began]
                )
            for branch in action.branches if isinstance(action, Choose) else ():
                self.run(branch)

    def _touch(self, action: Action, slots: Sequence[Slot]) -> None:
        self.actions.append(action)
        self.now += 1
        self.touched += slots
        self.spans.update({slot: (self.spans.get(slot, (self.now,))[0], self.now) for slot in slots})


def lay_out(spans: Mapping[int, Lifetime], value_of: Callable[[Size], int]) -> tuple[dict[int, int], int]:
    """The offset of each slot, and the size of the arena. Each takes the smallest gap that it fits."""
    offsets: dict[int, int] = {}
    taken: list[tuple[int, int]] = []
    endings: list[tuple[int, tuple[int, int]]] = []
    size = 0
    for slot, (needed, first, last) in spans.items():  # in the order in which they begin
        while endings and endings[0][0] < first:
            taken.remove(heappop(endings)[1])
        length = -(-value_of(needed) // ALIGNMENT) * ALIGNMENT
        ends = [0, *(end for _, end in taken)]
        gaps = [(start - end, end) for (start, _), end in zip(taken, ends, strict=False) if start - end >= length]
        offset = offsets[slot] = min(gaps)[1] if gaps else ends[-1]
        insort(taken, (offset, offset + length))
        heappush(endings, (last, (offset, offset + length)))
        size = max(size, offset + length)
    return offsets, size
