"""The cache-aware roofline model: upper bounds on a device's arithmetic, and on its bandwidth at each working set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_RATIO = 4
"""Each working set that is measured is this many times as large as the one before."""


@dataclass(frozen=True)
class Roofline:
    """The most that a device was measured to do in a second, against which kernels are judged."""

    flops: float
    """The peak in f32, with a multiply-add counted as two."""
    bandwidths: Sequence[tuple[int, float]]
    """For each level, the largest working set in bytes and the bytes a second. Ascending: the last is main memory."""

    def bandwidth_for(self, bytes_moved: int) -> float:
        """The rate of the fastest level that could hold this many bytes."""
        for capacity, rate in self.bandwidths:
            if bytes_moved <= capacity:
                return rate
        _, memory_rate = self.bandwidths[-1]
        return memory_rate

    def best_of(self, other: Roofline) -> Roofline:
        """The higher of two measurements of one device, at each level."""
        pairs = zip(self.bandwidths, other.bandwidths, strict=True)
        bandwidths = [(capacity, max(rate, other_rate)) for (capacity, rate), (_, other_rate) in pairs]
        return Roofline(max(self.flops, other.flops), bandwidths)


def bandwidth_levels(measure: Callable[[int], float], smallest: int, largest: int) -> list[tuple[int, float]]:
    """The levels of a roofline, from the bandwidth that `measure` finds at working sets from `largest` down.

    The sizes of the caches need not be known. A rate bounds all larger working sets, so each level reaches up to
    the next size that is measured. What fits a slow level fits the faster ones too, so rates never rise with size.
    """
    levels: list[tuple[int, float]] = []
    working_set = largest
    rate = 0.0
    while working_set >= smallest or not levels:
        rate = max(rate, measure(working_set))
        levels.append((working_set * _RATIO, rate))
        working_set //= _RATIO
    return levels[::-1]
