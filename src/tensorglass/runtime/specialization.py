"""Shape specialisation: which sizes of an imported model are worth fixing at compile time.

The first call gets a version for just its sizes, since many programs never see others. A call that no version suits
gets one for any sizes, except that those which are 1 stay so. After that, only sizes that recur are worth a
recompilation, and each further version needs three times as many calls as the last.
"""

from collections import Counter
from collections.abc import Sequence

FixedSizes = tuple[int | None, ...]
"""For each symbolic size its value, or None if it stays symbolic."""

_MOST_SPECIALISED = 8
"""With this many versions, a call that none of them suits gets the fully symbolic one."""
_MOST_COUNTED = 4096
"""The counts of calls are reset once they cover more sets of sizes than this."""


class SizePolicy:
    """Counts the calls at each set of sizes, and chooses the version for the next."""

    def __init__(self) -> None:
        self._calls = Counter[FixedSizes]()

    def choose(self, exact: FixedSizes, compiled: Sequence[FixedSizes]) -> FixedSizes:
        """The version for a call with these sizes: one of those that are `compiled`, or else a new one."""
        if exact in compiled:
            return exact
        only_ones = tuple(1 if size == 1 else None for size in exact)
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls.update({exact, only_ones})

        suitable = [fixed for fixed in compiled if _covers(fixed, exact)]
        most_specific = min(suitable, key=lambda fixed: fixed.count(None), default=None)
        if len(compiled) < _MOST_SPECIALISED:
            calls_needed = max(3, 3 ** (len(compiled) - 1))
            if not compiled or self._calls[exact] >= calls_needed:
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
