"""How an op declares its attributes."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from tensorglass.ir.attributes import Elided, Reference, parts_of
from tensorglass.ir.sizes import Polynomial
from tensorglass.ir.weights import ARRAY

WINDOW_FIELDS = ("size", "stride", "pad", "lhs_dilate", "rhs_dilate", "rhs_reversal")


class Form(Enum):
    """What an attribute holds. The value of each member describes it in errors."""

    FLAG = "true or false"
    INTEGER = "an integer"
    NUMBER = "a number"
    INTEGERS = "a list of integers"
    SIZE = "a size"
    SIZES = "a list of sizes"
    WORD = "a word"
    NAME_LISTS = "lists of names"
    FUNCTION = "a function"
    FUNCTIONS = "a list of functions"
    CASES = "a function for each constructor"
    SLICES = "a start, a limit and a stride for each axis"
    PADDING = "a low, a high and an interior amount for each axis"
    PAIRS = "a list of pairs of sizes"
    KEY = 'a list of positions, of records with some of start, stop and step, and of "new" and "..."'
    WINDOW = f"a window, with lists for some of {', '.join(WINDOW_FIELDS)}"
    LITERAL = "the data of a constant"

    def admits(self, value: Any) -> bool:
        """Whether a value has this form."""
        match self:
            case Form.FLAG:
                return isinstance(value, bool)
            case Form.INTEGER:
                return type(value) is int
            case Form.NUMBER:
                return type(value) in (int, float)
            case Form.WORD:
                return isinstance(value, str)
            case Form.FUNCTION:
                return isinstance(value, Reference)
            case Form.INTEGERS:
                return _is_list(value, int)
            case Form.SIZE:
                return type(value) in (int, Polynomial)
            case Form.SIZES:
                return _is_list(value, int, Polynomial)
            case Form.FUNCTIONS:
                return _is_list(value, Reference)
            case Form.CASES:
                return isinstance(value, dict) and _is_list(tuple(value.values()), Reference)
            case Form.NAME_LISTS:
                return _is_list(value, tuple) and all(_is_list(names, str) for names in value)
            case Form.SLICES | Form.PADDING:
                return _is_table(value, 3)
            case Form.PAIRS:
                return _is_table(value, 2)
            case Form.KEY:
                return isinstance(value, tuple) and all(map(_is_key_entry, value))
            case Form.WINDOW:
                return isinstance(value, dict) and all(map(_is_window_field, value.items()))
        return all(isinstance(part, ARRAY | Elided) for part in parts_of(value))


def _is_list(value: Any, *classes: type) -> bool:
    return isinstance(value, tuple) and all(type(item) in classes for item in value)


def _is_table(value: Any, width: int) -> bool:
    return _is_list(value, tuple) and all(Form.SIZES.admits(row) and len(row) == width for row in value)


def _is_key_entry(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return entry in ("new", "...") or Form.SIZES.admits((entry,))
    is_slice = entry.keys() <= {"start", "stop", "step"} and Form.SIZES.admits(tuple(entry.values()))
    return is_slice and Form.INTEGER.admits(entry.get("step", 1))


def _is_window_field(field: tuple[str, Any]) -> bool:
    name, value = field
    if name not in WINDOW_FIELDS:
        return False
    form = {"pad": Form.PAIRS, "size": Form.SIZES}.get(name, Form.INTEGERS)
    return form.admits(value)


REQUIRED: Any = object()
"""The default of an attribute that must be given."""


@dataclass(frozen=True)
class Attribute:
    """The declaration of one attribute: its form, its default, and for a word the values that it may have."""

    form: Form
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()


AXES = Attribute(Form.INTEGERS)
OPTIONAL_AXES = Attribute(Form.INTEGERS, ())
FUNCTION = Attribute(Form.FUNCTION)
INTEGER = Attribute(Form.INTEGER)
HINT = Attribute(Form.FLAG, False)
