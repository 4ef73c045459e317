"""Patterns on lists: operands, sizes, the elements of a tuple and lists in attributes.

A part of a list pattern matches one item, or else a *run*: any number of consecutive items, as `...` does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from tensorglass.ir.errors import counted
from tensorglass.matching.faults import Assessment, Captures, Fault, Place, closeness, closest_of
from tensorglass.matching.patterns import (
    ANYTHING,
    MISSING,
    Capture,
    Pattern,
    Users,
    as_pattern,
    assess_all,
    bullets,
    captures_anything,
    solve_all,
    solve_any,
)

_MOST_SPLITS = 10_000
"""How many ways to split a list into runs an explanation compares."""


class Many(Pattern):
    """`many(each)`: a run, all of whose items fit one pattern. Its subject is the tuple of those items."""

    is_run = True

    def __init__(self, each: Pattern) -> None:
        self.each = each
        self.parts = (each,)
        self.text = f"many({each})"

    def solve(self, subject: Any, captures: Captures, users: Users) -> Iterable[Captures]:
        if not isinstance(subject, tuple):
            return self.each.solve(subject, captures, users)
        if self.each is ANYTHING:
            return (captures,)
        return solve_all([self.each] * len(subject), subject, captures, users)

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        if self.each is ANYTHING:
            return Assessment(0, (), captures)
        items = subject if isinstance(subject, tuple) else [subject]
        whole = assess_all(((self.each, item, place) for item in items), captures, users)
        # A run counts as one condition, so that its length does not make a miss nearer or further.
        return Assessment(min(whole.score, 1), whole.faults[:1], whole.captures)

    def clauses(self) -> list[str]:
        if self.each is ANYTHING:
            return []
        return [f"each one being {self.each.describe_as(self.each.noun or 'value')}"]


def many(each: Any = ANYTHING) -> Pattern:
    """In a list, match any number of consecutive items that all fit. `...` is short for `many()`."""
    return Many(as_pattern(each))


def item_text(item: Pattern) -> str:
    """The text of a pattern in a list, where `many(_)` is written `...` and `$rest=many(_)` is `$rest...`."""
    if item.text == "many(_)":
        return "..."
    if len(item.parts) == 2 and isinstance(item.parts[0], Capture) and item.text.endswith("=many(_)"):
        return f"{item.parts[0]}..."
    return item.text


class ListPattern(Pattern):
    """A pattern on a list that the subject has, with a part for each item or run of items.

    `get` gives the list, or MISSING. For messages, `item` is the role of one item, such as "operand",
    and `item_noun` is its kind, such as "node".
    """

    def __init__(
        self,
        text: str,
        get: Callable[[Any], Any],
        parts: Sequence[Pattern],
        *,
        noun: str,
        item: str,
        item_noun: str,
        either_order: bool = False,
    ) -> None:
        self.text = text
        self.get = get
        self.parts = parts
        self.noun = noun
        self.item = item
        self.item_noun = item_noun
        self.either_order = either_order
        self.names = frozenset().union(*(part.names for part in parts))
        self._run_positions = [position for position, part in enumerate(parts) if part.is_run]
        self._least_length = len(parts) - len(self._run_positions)
        self._may_capture = captures_anything(self)
        length = counted(self._least_length, item)
        self.wanted = f"at least {length}" if self._run_positions else length

    def found(self, subject: Any) -> str:
        items = self.get(subject)
        return "no list of them" if items is MISSING else str(len(items))

    def _has_right_length(self, items: Any) -> bool:
        if items is MISSING:
            return False
        if self._run_positions:
            return len(items) >= self._least_length
        return len(items) == self._least_length

    def _may_swap(self, items: Sequence[Any]) -> bool:
        return self.either_order and len(items) == 2 and items[0] is not items[1]

    def solve(self, subject: Any, captures: Captures, users: Users) -> Iterable[Captures]:
        items = self.get(subject)
        if not self._has_right_length(items):
            return ()
        if self._may_swap(items):
            orders = (items, items[::-1])
            return solve_any(lambda order: self._solve_in_order(order, captures, users), orders, self._may_capture)
        return self._solve_in_order(items, captures, users)

    def _solve_in_order(self, items: tuple[Any, ...], captures: Captures, users: Users) -> Iterable[Captures]:
        if not self._run_positions:
            return solve_all(self.parts, items, captures, users)
        spare = len(items) - self._least_length
        if len(self._run_positions) == 1:
            return solve_all(self.parts, self._split(items, [spare]), captures, users)
        # With several runs, each way to share the spare items among them is an alternative.
        splits = (self._split(items, lengths) for lengths in _run_lengths(spare, len(self._run_positions)))
        return (solution for split in splits for solution in solve_all(self.parts, split, captures, users))

    def _split(self, items: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
        """A subject for each part, if the runs have these lengths. That of a run is a tuple."""
        subjects = list(items)
        for start, length in zip(self._run_positions, lengths, strict=True):
            subjects[start : start + length] = [tuple(subjects[start : start + length])]
        return subjects

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        items = self.get(subject)
        if not self._has_right_length(items):
            return Assessment(0, (Fault(self, subject, place),), captures)
        places = [(step, subject, place) for step in _steps(self.item, len(items))]
        run_place = (f"among the {self.item}s", subject, place)
        written = self._assess_in_order(items, places, run_place, captures, users)
        if not (written.faults and self._may_swap(items)):
            return written
        swapped = self._assess_in_order(items[::-1], places[::-1], run_place, captures, users)
        heading = f"neither order of the {self.item}s fits"
        return closest_of(heading, ("as written", "swapped"), (written, swapped))

    def _assess_in_order(
        self, items: Sequence[Any], places: Sequence[Place], run_place: Place, captures: Captures, users: Users
    ) -> Assessment:
        if not self._run_positions:
            return assess_all(zip(self.parts, items, places, strict=True), captures, users)
        attempts = []
        spare = len(items) - self._least_length
        for lengths in islice(_run_lengths(spare, len(self._run_positions)), _MOST_SPLITS):
            part_places = self._split(places, lengths)
            for position in self._run_positions:
                part_places[position] = run_place
            goals = zip(self.parts, self._split(items, lengths), part_places, strict=True)
            attempts.append(assess_all(goals, captures, users))
        return max(attempts, key=closeness)

    def clauses(self) -> list[str]:
        heading = self.wanted
        if self.either_order:
            heading += ", in either order"
        if all(part is ANYTHING for part in self.parts):
            return [heading]
        items = [part.describe_as(f"run of {self.item}s" if part.is_run else self.item_noun) for part in self.parts]
        return [f"{heading}:{bullets(items)}"]


def _run_lengths(total: int, runs: int) -> Iterator[tuple[int, ...]]:
    """Each way to share `total` items among one or more runs. An earlier run takes as few as it can."""
    if runs == 1:
        yield (total,)
        return
    for first in range(total + 1):
        for rest in _run_lengths(total - first, runs - 1):
            yield (first, *rest)


@lru_cache(64)
def _steps(item: str, count: int) -> list[str]:
    return [f"{item} {number}" for number in range(count)]
