"""Making the constants of a program from their recipes, once, when it is loaded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from xxhash import xxh3_128_digest

from tensorglass.backends.executables import Blueprint, Executable, Recipe
from tensorglass.backends.shapes import Sizes
from tensorglass.ir.dtypes import Array
from tensorglass.ir.values import fold
from tensorglass.system.memory import release_pages

_SMALL = 1 << 16


@dataclass(eq=False)
class _Made:
    array: Any
    leaves: Sequence[Array]
    """What it was made of. Their identities are in its key, so they must outlive it."""


_in_use: WeakValueDictionary[tuple[str, bytes], _Made] = WeakValueDictionary()
"""So the versions of a program for different sizes have one copy of its packed weights."""


def _sources(item: Array | Recipe) -> Sequence[Array | Recipe]:
    return item.sources if isinstance(item, Recipe) else ()


class Routine(Protocol):
    def run(self, inputs: Sequence[Any], known: Sizes, profile: Array | None = None) -> list[Any]:
        """`profile` has a count and a time in nanoseconds for each launch, which are added to."""


class Preparation(ABC):
    def __init__(self, executable: Executable, place: str) -> None:
        """Programs share the constants that they have in one `place`."""
        self.executable, self._place = executable, place
        self._held: list[_Made] = []

    @abstractmethod
    def routine(self, blueprint: Blueprint, constants: Mapping[int, Any]) -> Routine: ...

    @abstractmethod
    def placed(self, array: Array) -> Any:
        """A constant, where the kernels can read it."""

    def made(self, routine: Routine, sources: Sequence[Any], known: Sizes) -> list[Any]:
        return routine.run(sources, known)

    def load(self, blueprint: Blueprint) -> Routine:
        return self.routine(blueprint, {slot: self._value(source) for slot, source in blueprint.constants.items()})

    def _value(self, source: Array | Recipe) -> Any:
        leaves: list[Array] = []

        def key_of(item: Array | Recipe, parts: list[bytes]) -> bytes:
            if isinstance(item, Recipe):
                return xxh3_128_digest(b"".join([f"{item.output} {item.text}".encode(), *parts]))
            leaves.append(item)
            is_by_content = item.nbytes < _SMALL and item is not source
            return xxh3_128_digest(item.tobytes() if is_by_content else f"at {id(item)}".encode())

        key = self._place, fold(source, _sources, key_of)
        made = _in_use.get(key) or _in_use.setdefault(key, _Made(fold(source, _sources, self._make), leaves))
        self._held.append(made)
        for leaf in (leaf for leaf in leaves if leaf is not made.array):
            release_pages(leaf)
        return made.array

    def _make(self, item: Array | Recipe, sources: list[Any]) -> Any:
        if not isinstance(item, Recipe):
            return self.placed(item)
        known = dict.fromkeys(self.executable.symbols, 0)  # it uses none
        return self.made(self.load(item.routine), sources, known)[item.output]
