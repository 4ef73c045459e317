"""Footprints: which elements of a tensor are touched, in a form that passes cheaply from a result to its operands.

A footprint is a strided bounding box with a count of the elements touched inside it. It is exact for a box, such as
a slice. For positions that come from data, as in a gather, the box is the whole axis and only the count is known.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

_MOST_COMPARED = 16
"""A union looks for overlaps only among this many neighbours, which keeps it linear."""


class Progression(NamedTuple):
    """Evenly spaced positions along one axis, of which `touched` are in fact used."""

    start: int
    step: int
    length: int
    touched: int

    @staticmethod
    def whole(extent: int) -> Progression:
        return Progression(0, 1, extent, extent)

    @staticmethod
    def between(first: int, last: int, step: int, touched: int) -> Progression:
        """From one position to another, inclusive. A step of 0 is for a single position."""
        step = step or 1
        length = max(0, (last - first) // step + 1)
        return Progression(first, step, length, min(touched, length))

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step

    @property
    def spacing(self) -> int:
        """The step, or 0 for a single position, so that it does not affect a greatest common divisor."""
        return self.step if self.length > 1 else 0

    def scaled(self, factor: int, offset: int = 0) -> Progression:
        """The positions `offset + factor * position`, in ascending order."""
        first = self.start if factor > 0 else self.last
        return Progression(offset + factor * first, abs(factor) * self.step, self.length, self.touched)

    def plus(self, other: Progression) -> Progression:
        """The sums of a position of each, such as where a window starts and an offset in it."""
        step = math.gcd(self.spacing, other.spacing)
        return Progression.between(self.start + other.start, self.last + other.last, step, self.touched * other.touched)

    def intersection(self, other: Progression) -> Progression:
        """The common positions. If either is only partly touched, the two are taken to be independent."""
        common = math.gcd(self.step, other.step)
        distance = other.start - self.start
        if distance % common or not (self.length and other.length):
            return Progression.whole(0)
        # By the Chinese remainder theorem, the two meet at one position in every `step`.
        period = other.step // common
        step = self.step * period
        meeting = self.start + self.step * (distance // common * pow(self.step // common, -1, period))
        lowest = max(self.start, other.start)
        first = lowest + (meeting - lowest) % step
        length = max(0, (min(self.last, other.last) - first) // step + 1)
        touched = -(-length * self.touched * other.touched // (self.length * other.length))
        return Progression(first, step, length, touched)

    def unpadded(self, low: int, interior: int, extent: int) -> Progression:
        """Which of `extent` elements lie at these positions of a padded axis."""
        spacing = interior + 1
        hits = self.intersection(Progression.whole(extent).scaled(spacing, low))
        return Progression((hits.start - low) // spacing, max(1, hits.step // spacing), hits.length, hits.touched)


class Footprint(NamedTuple):
    """The touched elements of a tensor: where they lie along each axis, and how many they are."""

    axes: tuple[Progression, ...]
    elements: int
    picked_by: Hashable = None
    """The nodes whose values choose the positions, if any. Two gathers overlap for certain only if they share them."""

    @staticmethod
    def whole(shape: Sequence[int]) -> Footprint:
        return Footprint(tuple(map(Progression.whole, shape)), math.prod(shape))

    def mapped(self, axes: Iterable[Progression], fan_out: int = 1) -> Footprint:
        """The footprint in an operand, of which each element here reads at most `fan_out`, all within these axes."""
        axes = tuple(axes)
        in_box = math.prod(axis.touched for axis in axes)
        return Footprint(axes, min(in_box, self.elements * fan_out), self.picked_by)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Footprint:
        """The same elements in another shape. Each run of axes that is merged or split is handled on its own."""
        boundaries = sorted({*accumulate(old, mul)} & {*accumulate(new, mul)})
        old_runs = _runs(old, boundaries)
        axes: list[Progression] = []
        for old_run, new_run in zip(old_runs, _runs(new, boundaries), strict=True):
            flat = Progression.whole(1)
            for axis in old_run:
                flat = flat.scaled(old[axis]).plus(self.axes[axis])
            axes += _unflattened(flat, [new[axis] for axis in new_run])
        return self.mapped(axes)


NOTHING = Footprint((), 0)
"""No element, of a tensor of any shape."""


def union(footprints: Iterable[Footprint]) -> Footprint:
    """The elements that are in any of several footprints of one tensor, none of them empty.

    Each adds what it does not share with the earlier one that it overlaps most. That is exact for boxes that are
    disjoint, nested, or shifted along one axis.
    """
    parts = sorted(dict.fromkeys(footprints), key=lambda part: (-part.elements, part.axes))
    if len(parts) == 1:
        return parts[0]
    elements = 0
    for number, part in enumerate(parts):
        neighbours = {parts[0], *parts[max(0, number - _MOST_COMPARED) : number]} - {part}
        elements += part.elements - max((_overlap(part, other) for other in neighbours), default=0)
    axes = [_hull(along) for along in zip(*(part.axes for part in parts), strict=True)]
    pickers = frozenset(part.picked_by for part in parts) - {None}
    return Footprint(tuple(axes), elements, pickers or None).mapped(axes)


def _overlap(a: Footprint, b: Footprint) -> int:
    """The elements that two footprints are expected to share: the common box, times the density of each."""
    shared = a.elements * b.elements
    volumes = 1
    for first, second in zip(a.axes, b.axes, strict=True):
        shared *= first.intersection(second).length
        volumes *= first.length * second.length
    return shared // volumes


def _hull(progressions: Sequence[Progression]) -> Progression:
    first = min(each.start for each in progressions)
    last = max(each.last for each in progressions)
    step = math.gcd(*(each.spacing for each in progressions), *(each.start - first for each in progressions))
    return Progression.between(first, last, step, sum(each.touched for each in progressions))


def _runs(shape: Sequence[int], boundaries: Sequence[int]) -> list[list[int]]:
    """The axes of a shape, cut wherever the product of the sizes so far reaches a boundary."""
    runs: list[list[int]] = [[] for _ in range(len(boundaries) + 1)]
    for axis in range(len(shape)):
        runs[bisect_right(boundaries, math.prod(shape[:axis]))].append(axis)
    return runs


def _unflattened(flat: Progression, shape: Sequence[int]) -> list[Progression]:
    """A box in a shape that holds these row-major positions."""
    axes = []
    wraps = False  # whether an outer axis varies, so that this one may start again from 0
    for axis, extent in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        first = flat.start // stride % extent
        last = flat.last // stride % extent
        step = flat.spacing // stride if flat.spacing % stride == 0 else 1
        if wraps:
            step = math.gcd(step, extent)
            first, last = first % step, extent - 1
        axes.append(Progression.between(first, last, step, flat.touched))
        wraps = wraps or first != last
    return axes
