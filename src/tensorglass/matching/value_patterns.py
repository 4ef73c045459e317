"""Patterns on sizes and on the values of attributes."""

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
from tensorglass.matching.faults import brief, shown
from tensorglass.matching.hlo_values import entry_of, interpreted, items_of, words_of
from tensorglass.matching.lists import Listed, items_text, many
from tensorglass.matching.patterns import MISSING, Part, Pattern, Test, all_of
from tensorglass.primitives.elementwise.definition import computable

_LARGEST_LISTED = 4096


def _plain(value: Any) -> Any:
    """Whatever has a name or a spelling compares as that."""
    if isinstance(value, Polynomial | DType):
        return str(value)
    if isinstance(value, np.ndarray | np.generic) and not value.shape:
        return value.item()
    return value.name if isinstance(value, Reference) else value


def value(wanted: Any) -> Pattern:
    """A size or the value of an attribute. Lists and dictionaries may hold patterns, and lists also `...`."""
    wanted = _plain(wanted)
    match wanted:
        case Pattern():
            return wanted
        case bool() | int() | float():
            return _number(wanted)
        case str():
            return Test(string(wanted), "value", string(wanted), lambda x: _is_text(x, wanted), shown)
        case list() | tuple():
            items = [many() if item is ... else value(item) for item in wanted]
            text = f"[{', '.join(items_text(items))}]"
            return Listed(text, _as_list, items, noun="value", item="item", item_noun="value")
        case dict():
            return all_of(*(field(name, x) for name, x in wanted.items()))
    raise Error(f"a pattern cannot ask for a value of the kind {type(wanted).__name__}")


def _is_text(subject: Any, wanted: str) -> bool:
    return isinstance(text := _plain(subject), str) and text == wanted


def _as_list(subject: Any) -> Any:
    """A small constant is the list of its rows, and HLO's text in brackets is that of its items."""
    if isinstance(subject, str):
        items = items_of(subject)
        return MISSING if items is None else items
    data = constant_data(subject) if isinstance(subject, Node) and not subject.operands else subject
    if isinstance(data, np.ndarray) and data.ndim and data.size <= _LARGEST_LISTED:
        return tuple(computable(data))
    return subject if isinstance(subject, tuple) else MISSING


def field(name: str, wanted: Any) -> Pattern:
    """An entry of a record, such as the size of a window, or the op_name in HLO's metadata."""
    inner = value(wanted)

    def get(record: Any) -> Any:
        if isinstance(record, str) and (entry := entry_of(record, name)) is not None:
            return entry
        return record.get(name, MISSING) if isinstance(record, dict) else MISSING

    return Part(f"field({string(name)}, {inner})", f"the field {name}", ("value", "value"), get, inner)


def hlo(text: str) -> Pattern:
    """The value of an attribute, exactly as a dump spells it, such as "{size=3x3 pad=1_1x1_1}"."""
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
    """Text in which a regular expression finds something. For a node, that is its name."""
    try:
        search = re.compile(expression).search
    except (re.error, TypeError, OverflowError) as error:
        raise Error(f"{expression!r} is not a regular expression: {error}") from None

    def holds(subject: Any) -> object:
        return search(
            subject.name if isinstance(subject, Node) else subject if type(subject) is str else brief(subject)
        )

    wanted = f"text that has {string(expression)}"
    return Test(f"containing({string(expression)})", "value", wanted, holds, lambda _: "other text")


# Numbers


def _number(number: float) -> Pattern:
    """On a node, every element must be that number."""

    def holds(subject: Any) -> bool:
        if isinstance(subject, Node):
            return (data := constant_data(subject)) is not None and is_everywhere(data, number)
        return isinstance(plain := _plain(subject), int | float) and plain == number

    def found(subject: Any) -> str:
        if not isinstance(subject, Node):
            return shown(subject)
        return f"the op {subject.op}" if (data := constant_data(subject)) is None else data_words(data)

    return Test(value_text(number), "value", f"the value {value_text(number)}", holds, found)


def constant_data(node: Node) -> Array | None:
    """That of a constant, or of the constant that a node only repeats."""
    while node.op in ("broadcast", "reshape") and node.operands:
        node = node.operands[0]
    data = node.attributes.get("value") if node.op in ("constant", "literal") else None
    if isinstance(data, StoredArray):
        return cast(Array, data)  # unread, since most callers first ask for its size
    return np.asarray(data) if isinstance(data, np.ndarray | int | float) else None


def data_words(data: Array) -> str:
    return f"the value {brief(data.reshape(()))}" if data.size == 1 else "other values"


def is_everywhere(data: Array, number: float) -> bool:
    """A fraction is rounded to a float dtype, but never to 0 or infinity. The two zeros differ."""
    if not data.size or data.dtype not in dtypes.FROM_NUMPY:
        return False
    kind, values = dtypes.FROM_NUMPY[data.dtype].kind, computable(np.asarray(data)).reshape(-1)
    if kind in Kind.BITS:
        return bool(values[0].item() == number and (values == values[0]).all())
    if isinstance(number, int) and number.bit_length() > 1023:
        return False
    if number != number:
        return bool(np.isnan(values).all())
    with np.errstate(all="ignore"):
        rounded = complex(np.float64(number).astype(data.dtype)).real
    if rounded != number and (isinstance(number, int) or rounded == 0 or not math.isfinite(rounded)):
        return False
    return bool(values[0] == rounded and ((values == rounded) & (np.signbit(values.real) == np.signbit(rounded))).all())
