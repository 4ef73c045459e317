"""Run-time values: NumPy arrays, tuples, algebraic data, closures and arrays on a device.

A value may be nested to any depth, as a long linked list is, so nothing here recurses.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tensorglass.ir.dtypes import Array
from tensorglass.ir.nodes import Function

T = TypeVar("T")
_LONGEST_TEXT = 300

_Entry = tuple[str | None, Any]
"""One value in a pickle: `(None, leaf)`, or a constructor and the positions of its fields. A tuple's is `""`."""


class Data:
    """A value of an algebraic data type, such as `Data("Cons", head, tail)`."""

    __slots__ = ("constructor", "fields")
    __match_args__ = ("constructor", "fields")

    def __init__(self, constructor: str, /, *fields: Any) -> None:
        self.constructor = constructor
        self.fields = fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and all(map(_same_head, everything_in(self), everything_in(other)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the value as a flat list in post-order, so that the pickler need not recurse."""
        entries: list[_Entry] = []

        def add_entry(item: Any, positions: list[int]) -> int:
            if isinstance(item, Data):
                entries.append((item.constructor, positions))
            elif isinstance(item, tuple):
                entries.append(("", positions))
            else:
                entries.append((None, item))
            return len(entries) - 1

        fold(self, parts_in, add_entry)
        return _from_listed, (entries,)

    def __repr__(self) -> str:
        def text(value: Any, parts: list[str]) -> str:
            if isinstance(value, Data):
                return f"Data({_abbreviated([repr(value.constructor), *parts])})"
            if isinstance(value, tuple):
                return f"({_abbreviated(parts)})"
            return repr(value)

        return fold(self, parts_in, text)


def _abbreviated(parts: list[str]) -> str:
    text = ", ".join(parts)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _from_listed(entries: Sequence[_Entry]) -> Any:
    values: list[Any] = []
    for constructor, content in entries:
        if constructor is None:
            values.append(content)
        else:
            parts = tuple(values[position] for position in content)
            values.append(Data(constructor, *parts) if constructor else parts)
    return values[-1]


@dataclass(frozen=True)
class Closure:
    """A function as a value, with the captured values that fill its first parameters."""

    function: Function
    captured: tuple[Any, ...]


class Resident(ABC):
    """An array in the memory of a device, in row-major order."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """A copy in the host's memory. This waits for the device."""

    @abstractmethod
    def copy(self) -> Resident:
        """A copy on the same device."""

    @abstractmethod
    def overlaps(self, other: object) -> bool:
        """Whether `other` shares any memory with this array."""

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))


def _same_head(a: Any, b: Any) -> bool:
    """Whether two values are equal leaves, or have the same constructor and the same number of parts."""
    if not (isinstance(a, Data | tuple) or isinstance(b, Data | tuple)):
        return np.array_equal(a, b)
    head_a, head_b = (getattr(value, "constructor", type(value)) for value in (a, b))
    return bool(head_a == head_b) and len(parts_in(a)) == len(parts_in(b))


def parts_in(value: Any) -> Sequence[Any]:
    """The fields of data or the elements of a tuple. Any other value has no parts."""
    if isinstance(value, Data):
        return value.fields
    return value if isinstance(value, tuple) else ()


def fold(
    root: Any,
    children: Callable[[Any], Sequence[Any]],
    combine: Callable[[Any, list[T]], T],
    key: Callable[[Any], Hashable] = id,
) -> T:
    """Fold a tree bottom-up without recursion: `combine` gets each item and the results for its children.

    Results for items with children are memoised by `key`, so a shared subtree is folded once.
    """
    done: dict[Hashable, T] = {}
    stack: list[tuple[Any, Sequence[Any], list[T]]] = [(root, children(root), [])]
    while True:
        item, below, results = stack[-1]
        if len(results) == len(below):
            result = combine(stack.pop()[0], results)
            if not stack:
                return result
            if below:
                done[key(item)] = result
            stack[-1][2].append(result)
        else:
            child = below[len(results)]
            if key(child) in done:
                results.append(done[key(child)])
            else:
                stack.append((child, children(child), []))


def everything_in(value: Any) -> Iterator[Any]:
    """The value and its parts at any depth, from left to right."""
    stack = [value]
    while stack:
        item = stack.pop()
        yield item
        stack += reversed(parts_in(item))


def arrays_in(value: Any) -> Iterator[Any]:
    """The arrays in a value, on the host or on a device, from left to right."""
    return (item for item in everything_in(value) if isinstance(item, np.ndarray | Resident))


def as_contiguous(array: Array) -> Array:
    """The array in row-major order and native byte order, copied only if need be. It may be unaligned."""
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.array(array, dtype, order="C")


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value's tuples and data, rebuilt with `change` applied to each leaf."""

    def rebuild(item: Any, parts: list[Any]) -> Any:
        if isinstance(item, Data):
            return Data(item.constructor, *parts)
        return tuple(parts) if isinstance(item, tuple) else change(item)

    return fold(value, parts_in, rebuild)


def copied(value: Any) -> Any:
    """A deep copy of a value, which shares no array with it."""
    return map_arrays(value, lambda leaf: leaf.copy() if isinstance(leaf, Resident) else np.array(leaf, order="C"))
