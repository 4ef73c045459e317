"""Shape specialisation: which sizes of an imported model are worth fixing at compile time.

The first call gets a version for just its sizes, since many programs never see others. A call that no version suits
gets one for any sizes, except that those which are 1 stay so. After that, only sizes that keep coming are worth a
compilation, and each further version takes three times as many calls.
"""

from collections import Counter
from collections.abc import Sequence

FixedSizes = tuple[int | None, ...]
"""For each symbolic size its value, or None if it stays symbolic."""

_MOST_SPECIALISED = 8
_MOST_COUNTED = 4096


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
        best = min(suitable, key=lambda fixed: fixed.count(None), default=None)
        if len(compiled) < _MOST_SPECIALISED:
            calls_needed = max(3, 3 ** (len(compiled) - 1))
            if not compiled or self._calls[exact] >= calls_needed:
                return exact
            is_early_miss = best is None and len(compiled) < 3
            if is_early_miss or self._calls[only_ones] >= calls_needed:
                return only_ones
        return nothing_fixed(len(exact)) if best is None else best


def nothing_fixed(count: int) -> FixedSizes:
    return (None,) * count


def _covers(fixed: FixedSizes, exact: FixedSizes) -> bool:
    return all(size in (None, actual) for size, actual in zip(fixed, exact, strict=True))
