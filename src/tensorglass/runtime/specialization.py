"""Shape specialisation: which sizes of an imported model are worth fixing at compile time.

The first call gets a version for just its sizes, since many programs never see others. A call that no version suits
gets one for any sizes, except that those which are 1 stay so. After that, only sizes that recur are worth a
recompilation, and each further version needs three times as many calls as the last. They must also have a fair share
of all calls: a decoder meets each length again in every text, but would never win back the time to compile for one.
"""

from collections import Counter
from collections.abc import Sequence

FixedSizes = tuple[int | None, ...]
"""For each symbolic size its value, or None if it stays symbolic."""

_MOST_SPECIALISED = 8
"""With this many versions, a call that none of them suits gets the fully symbolic one."""
_MOST_COUNTED = 8192
"""The counts are reset after this many calls, so that they follow the traffic and take little memory."""


class SizePolicy:
    """Counts the calls at each set of sizes, and chooses the version for the next."""

    def __init__(self) -> None:
        self._calls = Counter[FixedSizes]()
        self._total = 0

    def choose(self, exact: FixedSizes, compiled: Sequence[FixedSizes]) -> FixedSizes:
        """The version for a call with these sizes: one of those that are `compiled`, or else a new one."""
        if self._total >= _MOST_COUNTED:
            self._calls.clear()
            self._total = 0
        self._total += 1
        if exact in compiled:
            return exact
        only_ones = tuple([1 if size == 1 else None for size in exact])
        for fixed in {exact, only_ones}:
            self._calls[fixed] += 1

        suitable = [fixed for fixed in compiled if _covers(fixed, exact)]
        most_specific = min(suitable, key=lambda fixed: fixed.count(None), default=None)
        if len(compiled) < _MOST_SPECIALISED:
            calls_needed = max(3, 3 ** (len(compiled) - 1))
            fair_share = self._total / _MOST_SPECIALISED
            if not compiled or self._calls[exact] >= max(calls_needed, fair_share):
                return exact
            is_early_miss = most_specific is None and len(compiled) < 3
            if is_early_miss or self._calls[only_ones] >= calls_needed:
                return only_ones
        return nothing_fixed(len(exact)) if most_specific is None else most_specific


def nothing_fixed(count: int) -> FixedSizes:
    return (None,) * count


def _covers(fixed: FixedSizes, exact: FixedSizes) -> bool:
    """Whether the version with the sizes `fixed` can run a call with the sizes `exact`."""
    return all(size in (None, actual) for size, actual in zip(fixed, exact, strict=True))
