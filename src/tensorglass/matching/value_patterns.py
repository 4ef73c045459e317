"""Patterns on sizes, on the values of attributes and on the elements of constants."""

import math
import re
from typing import Any, cast

import numpy as np

from tensorglass.formats.hlo.attributes import readings_of
from tensorglass.formats.tg.spelling import string, value_text
from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Reference, frozen
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Polynomial
from tensorglass.ir.weights import StoredArray
from tensorglass.matching.hlo_values import entry_of, interpreted, items_of, words_of
from tensorglass.matching.lists import ListPattern, item_text, many
from tensorglass.matching.patterns import MISSING, Pattern, Projection, Test, all_of
from tensorglass.matching.phrases import brief, shown
from tensorglass.primitives.elementwise.definition import computable

_LARGEST_LISTED = 4096
"""The most elements that a constant may have and still match a list pattern."""


def _plain(value: Any) -> Any:
    """A value as the Python number or string that it compares as, such as a dtype as its name."""
    if isinstance(value, Polynomial | DType):
        return str(value)
    if isinstance(value, np.ndarray | np.generic) and not value.shape:
        return value.item()
    return value.name if isinstance(value, Reference) else value


def value(wanted: Any) -> Pattern:
    """Match a size or the value of an attribute. Lists and dictionaries may hold patterns, and lists also `...`."""
    wanted = _plain(wanted)
    match wanted:
        case Pattern():
            return wanted
        case bool() | int() | float():
            return _number(wanted)
        case str():
            quoted = string(wanted)
            return Test(quoted, "value", quoted, lambda subject: _is_text(subject, wanted), shown)
        case list() | tuple():
            items = [many() if item is ... else value(item) for item in wanted]
            text = f"[{', '.join(map(item_text, items))}]"
            return ListPattern(text, _as_list, items, noun="value", item="item", item_noun="value")
        case dict():
            return all_of(*(field(name, entry) for name, entry in wanted.items()))
    raise Error(f"a pattern cannot ask for a value of the kind {type(wanted).__name__}")


def _is_text(subject: Any, wanted: str) -> bool:
    text = _plain(subject)
    return isinstance(text, str) and text == wanted


def _as_list(subject: Any) -> Any:
    """The items of a tuple, the rows of a small constant or the items of HLO's text in brackets, or MISSING."""
    if isinstance(subject, str):
        items = items_of(subject)
        return MISSING if items is None else items
    data = subject
    if isinstance(subject, Node) and not subject.operands:
        data = constant_data(subject)
    if isinstance(data, np.ndarray) and data.ndim and data.size <= _LARGEST_LISTED:
        return tuple(computable(data))
    return subject if isinstance(subject, tuple) else MISSING


def field(name: str, wanted: Any) -> Pattern:
    """Match a record by one entry, such as the size of a window, or the op_name in HLO's metadata."""
    inner = value(wanted)

    def get(record: Any) -> Any:
        if isinstance(record, str) and (entry := entry_of(record, name)) is not None:
            return entry
        return record.get(name, MISSING) if isinstance(record, dict) else MISSING

    text = f"field({string(name)}, {inner})"
    return Projection(text, get, inner, step=f"the field {name}", noun="value", inner_noun="value")


def hlo(text: str) -> Pattern:
    """Match the value of an attribute as a dump spells it, such as "{size=3x3 pad=1_1x1_1}"."""
    if not isinstance(text, str):
        raise Error(f"hlo takes the text of an attribute, not {type(text).__name__}")
    values = {frozen(interpreted(reading)) for reading in readings_of(text.strip())}
    words = words_of(text)

    def holds(subject: Any) -> bool:
        if isinstance(subject, Node):
            return False
        return frozen(subject) in values or (isinstance(subject, str) and words_of(subject) == words)

    return Test(f"hlo({string(text)})", "value", text, holds, shown)


def containing(expression: str) -> Pattern:
    """Match text in which a regular expression finds something. The text of a node is its name."""
    try:
        search = re.compile(expression).search
    except (re.error, TypeError, OverflowError) as error:
        raise Error(f"{expression!r} is not a regular expression: {error}") from None

    def holds(subject: Any) -> object:
        if isinstance(subject, Node):
            return search(subject.name)
        return search(subject if type(subject) is str else brief(subject))

    wanted = f"text that has {string(expression)}"
    return Test(f"containing({string(expression)})", "value", wanted, holds, lambda _: "other text")


# Numbers


def _number(number: float) -> Pattern:
    """Match a number, or a constant all of whose elements are that number."""

    def holds(subject: Any) -> bool:
        if isinstance(subject, Node):
            data = constant_data(subject)
            return data is not None and is_everywhere(data, number)
        plain = _plain(subject)
        return isinstance(plain, int | float) and plain == number

    def found(subject: Any) -> str:
        if not isinstance(subject, Node):
            return shown(subject)
        data = constant_data(subject)
        return f"the op {subject.op}" if data is None else describe_data(data)

    spelling = value_text(number)
    return Test(spelling, "value", f"the value {spelling}", holds, found)


def constant_data(node: Node) -> Array | None:
    """The array of the constant that a node is, or that it only broadcasts or reshapes. Otherwise None."""
    while node.op in ("broadcast", "reshape") and node.operands:
        node = node.operands[0]
    if node.op not in ("constant", "literal"):
        return None
    data = node.attributes.get("value")
    if isinstance(data, StoredArray):
        return cast(Array, data)  # left unread, since most callers first ask for its size
    return np.asarray(data) if isinstance(data, np.ndarray | int | float) else None


def describe_data(data: Array) -> str:
    """A constant's elements, as the end of "but found ..."."""
    return f"the value {brief(data.reshape(()))}" if data.size == 1 else "other values"


def is_everywhere(data: Array, number: float) -> bool:
    """Whether an array has elements, and each is the given number.

    A float is first rounded to the array's float dtype, so that 0.1 matches an f16, but never to 0 or
    infinity. An integer must be exact. NaN matches NaN, and the two zeros differ.
    """
    if not data.size or data.dtype not in dtypes.FROM_NUMPY:
        return False
    values = computable(np.asarray(data)).reshape(-1)
    # The first element is tested on its own, which rejects most large arrays without a pass over them.
    if dtypes.FROM_NUMPY[data.dtype].kind in Kind.BITS:
        return bool(values[0].item() == number and (values == values[0]).all())
    if isinstance(number, int) and number.bit_length() > 1023:
        return False  # it would overflow an f64
    if math.isnan(number):
        return bool(np.isnan(values).all())
    with np.errstate(all="ignore"):
        rounded = complex(np.float64(number).astype(data.dtype)).real
    if rounded != number and (isinstance(number, int) or rounded == 0 or not math.isfinite(rounded)):
        return False
    if values[0] != rounded:
        return False
    has_same_sign = np.signbit(values.real) == np.signbit(rounded)
    return bool(((values == rounded) & has_same_sign).all())
