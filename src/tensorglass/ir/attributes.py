"""The values of attributes.

Besides the classes here they are booleans, numbers, strings, sizes and arrays, and tuples and
dictionaries of those.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir.weights import ARRAY

_SAMPLE = 256


@dataclass(frozen=True, slots=True)
class Reference:
    """A function or a kernel of the module, by name."""

    name: str


@dataclass(frozen=True, slots=True)
class Enclosed(Reference):
    """A function that is not in a module yet, so that nodes which need one can be built without a module."""

    function: Any


@dataclass(frozen=True, slots=True)
class Verbatim:
    """HLO text that we keep without interpreting it."""

    text: str


@dataclass(frozen=True, slots=True)
class Elided:
    """Stands for the data of a constant that was left out of the text. It can never be run."""

    is_numbered: bool = False
    """Whether it was written as a reference to a section of constants that is not there."""


def parts_of(value: Any) -> Iterator[Any]:
    """The values inside nested tuples and dictionaries."""
    if isinstance(value, tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from parts_of(part)
    else:
        yield value


def map_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(map_parts(part, change) for part in value)
    if isinstance(value, dict):
        return {key: map_parts(part, change) for key, part in value.items()}
    return change(value)


def references_in(attributes: Mapping[str, Any]) -> list[str]:
    return [part.name for part in parts_of(attributes) if isinstance(part, Reference)]


def renaming(attributes: Mapping[str, Any], rename: Callable[[Reference], str]) -> Mapping[str, Any]:
    """The attributes, with each reference leading to another name."""
    if not references_in(attributes):
        return attributes
    return dict(map_parts(attributes, lambda x: Reference(rename(x)) if isinstance(x, Reference) else x))


class _Bits:
    """A large array as a key. Weights are not copied, and seldom even read, to be told apart."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array = array
        self.sample = array.dtype, array.shape, array.flat[:_SAMPLE].tobytes()

    def __hash__(self) -> int:
        return hash(self.sample)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Bits) or self.sample != other.sample:
            return False
        return self.array is other.array or self.array.tobytes() == other.array.tobytes()


def frozen(value: Any) -> Hashable:
    """A key that is equal for values that mean the same. Arrays compare by their bits."""
    if isinstance(value, tuple):
        return tuple(map(frozen, value))
    if isinstance(value, dict):
        return frozenset((key, frozen(part)) for key, part in value.items())
    if isinstance(value, ARRAY):
        return (value.dtype, value.shape, value.tobytes()) if value.size <= _SAMPLE else _Bits(np.asarray(value))
    key: Hashable = value.hex() if isinstance(value, float) else value
    return key
