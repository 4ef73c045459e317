"""HLO's spellings of the attributes that we interpret."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tensorglass.formats.hlo.lexicon import COMMENT, NAME
from tensorglass.ir.attributes import Reference, Verbatim
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import WINDOW_FIELDS, Form

# On any op, even one that we do not know, these name computations.
_CALLEES = {
    **dict.fromkeys(["to_apply", "calls", "condition", "body", "select", "scatter"], Form.FUNCTION),
    **dict.fromkeys(["branch_computations", "called_computations"], Form.FUNCTIONS),
}


class _Spelling(NamedTuple):
    read: Callable[[str], Any]
    """Raises ValueError for text of another form."""
    write: Callable[[Any], str]


def _whole(pattern: str, text: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text.strip(), re.DOTALL):
        return found
    raise ValueError(text)


def _in_braces(text: str) -> str:
    return re.sub(COMMENT, "", _whole(r"\{(.*)\}", text)[1]).strip()


def _list_of(item: _Spelling, separator: str = ",") -> _Spelling:
    return _Spelling(
        lambda text: tuple(map(item.read, inside.split(","))) if (inside := _in_braces(text)) else (),
        lambda values: "{" + separator.join(map(item.write, values)) + "}",
    )


def _read_range(text: str) -> tuple[int, ...]:
    return tuple(map(int, _whole(r"\[([^:]+):([^:]+)(?::([^:]+))?\]", text).groups("1")))


def _write_range(bounds: tuple[int, int, int]) -> str:
    return "[" + ":".join(map(str, bounds[:2] if bounds[2] == 1 else bounds)) + "]"


def _read_padding(text: str) -> tuple[tuple[int, ...], ...]:
    axes = (_whole(r"(-?\d+)_(-?\d+)(?:_(-?\d+))?", axis) for axis in text.split("x"))
    return tuple(tuple(map(int, axis.groups("0"))) for axis in axes)


def _write_padding(padding: tuple[tuple[int, ...], ...]) -> str:
    shown = 3 if any(any(axis[2:]) for axis in padding) else 2
    return "x".join("_".join(map(str, axis[:shown])) for axis in padding)


def _read_window(text: str) -> dict[str, Any]:
    window: dict[str, Any] = {}
    for field in _in_braces(text).split():
        name, value = _whole(rf"({'|'.join(WINDOW_FIELDS)})=(.+)", field).groups()
        is_pad = name == "pad"
        window[name] = tuple(x[:2] for x in _read_padding(value)) if is_pad else tuple(map(int, value.split("x")))
    return window


def _write_window(window: dict[str, Any]) -> str:
    fields = (f"{k}={_write_padding(v) if k == 'pad' else 'x'.join(map(str, v))}" for k, v in window.items() if v)
    return "{" + " ".join(fields) + "}"


def identifier(name: str) -> str:
    """A name that XLA accepts."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"


_INTEGER = _Spelling(int, str)
_FUNCTION = _Spelling(lambda text: Reference(_whole(f"%?({NAME}):?", text)[1]), lambda r: f"%{identifier(r.name)}")
_SPELLINGS = {
    Form.FLAG: _Spelling(lambda text: _whole("true|false", text)[0] == "true", lambda flag: str(flag).lower()),
    Form.INTEGER: _INTEGER,
    Form.NUMBER: _Spelling(float, repr),
    Form.INTEGERS: _list_of(_INTEGER),
    Form.SIZES: _list_of(_INTEGER),
    Form.WORD: _Spelling(str, str),
    Form.FUNCTION: _FUNCTION,
    Form.FUNCTIONS: _list_of(_FUNCTION, ", "),
    Form.SLICES: _list_of(_Spelling(_read_range, _write_range), ", "),
    Form.PADDING: _Spelling(_read_padding, _write_padding),
    Form.WINDOW: _Spelling(_read_window, _write_window),
}


def _form(op: str, name: str) -> Form | None:
    attribute = OPS[op].attributes.get(name) if op in OPS else None
    return attribute.form if attribute else _CALLEES.get(name)


def callee_form(op: str, name: str) -> Form | None:
    """That of an attribute which names computations."""
    return form if (form := _form(op, name)) in (Form.FUNCTION, Form.FUNCTIONS) else None


def read_attribute(op: str, name: str, text: str) -> Any:
    """What we do not interpret, or cannot, is kept as it was written. `check` reports the latter."""
    if (form := _form(op, name)) in _SPELLINGS:
        assert form
        with suppress(ValueError):
            return _SPELLINGS[form].read(text)
    return Verbatim(text)


def readings_of(text: str) -> list[Any]:
    """Each value that the reader may make of an attribute's text. Which it does depends on the op and the name."""
    readings = [Verbatim(text)]
    for spelling in _SPELLINGS.values():
        with suppress(ValueError):
            readings.append(spelling.read(text))
    return readings


def write_attribute(op: str, name: str, value: Any) -> str | None:
    """None for a value that HLO has no spelling for."""
    if isinstance(value, Verbatim):
        return value.text
    form = _form(op, name)
    return _SPELLINGS[form].write(value) if form and form in _SPELLINGS and form.admits(value) else None
