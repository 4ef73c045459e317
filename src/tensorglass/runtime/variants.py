"""The in-memory cache of the code that one program has compiled, with least-recently-used (LRU) eviction."""

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, TypeVar

from tensorglass.system.forking import ForkSafeLock

CAPACITY = 256


class Variant:
    """Something that was compiled for some calls: for their types, or for one path through a model."""

    last_used = 0


V = TypeVar("V", bound=Variant)


class VariantTable:
    """An LRU cache of variants. Several may share a key, and their guards then decide. A hit takes no lock."""

    def __init__(self) -> None:
        self._variants: dict[Hashable, tuple[Any, ...]] = {}
        """The tuples are replaced and never changed, so that readers and forked children always see a whole one."""
        self._capacity = CAPACITY
        self._clock = count(1)
        self._lock = ForkSafeLock()

    def under(self, key: Hashable) -> Sequence[Any]:
        """All the variants that have this key."""
        return self._variants.get(key, ())

    def find(self, key: Hashable, suits: Callable[[V], bool], compile: Callable[[], V]) -> V:
        """The first variant under a key that suits a call. If there is none, one is compiled and kept."""
        if variant := self._first(key, suits):
            return variant
        with self._lock:  # another thread may have compiled it in the meantime
            return self._first(key, suits) or self.add(key, compile())

    def add(self, key: Hashable, variant: V) -> V:
        with self._lock:
            variant.last_used = next(self._clock)
            self._variants[key] = (*self.under(key), variant)
            self._evict()
        return variant

    def make_room_for(self, length: int) -> None:
        """Raise the capacity for a call that uses `length` variants, which would otherwise evict one another."""
        self._capacity = max(self._capacity, 2 * length)

    def _first(self, key: Hashable, suits: Callable[[V], bool]) -> V | None:
        variant: V
        for variant in self._variants.get(key, ()):
            if suits(variant):
                variant.last_used = next(self._clock)
                return variant
        return None

    def _evict(self) -> None:
        entries = [(key, variant) for key, variants in self._variants.items() for variant in variants]
        if len(entries) <= self._capacity:
            return
        key, oldest = min(entries, key=lambda entry: entry[1].last_used)
        if others := tuple(variant for variant in self._variants[key] if variant is not oldest):
            self._variants[key] = others
        else:
            del self._variants[key]
