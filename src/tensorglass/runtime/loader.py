"""Making the constants of a program from their recipes, once, when it is loaded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from xxhash import xxh3_128_digest

from tensorglass.codegen.executables import ConstantInitializer, Executable, RoutineABI
from tensorglass.ir.dtypes import Array
from tensorglass.ir.sizes import Sizes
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


def _sources(item: Array | ConstantInitializer) -> Sequence[Array | ConstantInitializer]:
    return item.sources if isinstance(item, ConstantInitializer) else ()


class Routine(Protocol):
    def run(self, inputs: Sequence[Any], known: Sizes, profile: Array | None = None) -> list[Any]:
        """`profile` has a count and a time in nanoseconds for each launch, which are added to."""


class Loader(ABC):
    def __init__(self, executable: Executable, place: str) -> None:
        """Programs share the constants that they have in one `place`."""
        self.executable, self._place = executable, place
        self._held: list[_Made] = []

    @abstractmethod
    def routine(self, abi: RoutineABI, constants: Mapping[int, Any]) -> Routine: ...

    @abstractmethod
    def placed(self, array: Array) -> Any:
        """A constant, where the kernels can read it."""

    def made(self, routine: Routine, sources: Sequence[Any], known: Sizes) -> list[Any]:
        return routine.run(sources, known)

    def load(self, abi: RoutineABI) -> Routine:
        return self.routine(abi, {slot: self._value(source) for slot, source in abi.constants.items()})

    def _value(self, source: Array | ConstantInitializer) -> Any:
        leaves: list[Array] = []

        def key_of(item: Array | ConstantInitializer, parts: list[bytes]) -> bytes:
            if isinstance(item, ConstantInitializer):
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

    def _make(self, item: Array | ConstantInitializer, sources: list[Any]) -> Any:
        if not isinstance(item, ConstantInitializer):
            return self.placed(item)
        known = dict.fromkeys(self.executable.symbols, 0)  # it uses none
        return self.made(self.load(item.routine), sources, known)[item.output]
