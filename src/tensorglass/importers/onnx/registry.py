"""How an ONNX op is defined: by a function that takes its inputs by position and its attributes by name.

An attribute that later versions made an input therefore needs only one parameter. One that is left out
has the default of the op's version or, failing that, of the function. A function may also name any of
`context`, `version` (that of the op), `outputs` (how many the node has) and
`stream` (its number among the nodes that draw random numbers). An op that may have several
outputs returns a tuple of them, or just the first.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeGuard, TypeVar

from tensorglass.ir.sizes import Size
from tensorglass.tracing.tracer import Traced

Expand = TypeVar("Expand", bound=Callable[..., Any])
Given = TypeVar("Given", bound=Traced | Sequence[int])


class Definition(NamedTuple):
    expand: Callable[..., Any]
    signature: inspect.Signature


DEFINITIONS: dict[str, dict[int, Definition]] = {}
"""For each op, by the first version that each is for."""


def op(*names: str, since: int = 1) -> Callable[[Expand], Expand]:
    """A name is of ONNX's main domain unless it has a dot."""

    def define(expand: Expand) -> Expand:
        for name in names:
            versions = DEFINITIONS.setdefault(name if "." in name else f"onnx.{name}", {})
            assert since not in versions, f"{name} is defined twice"
            versions[since] = Definition(expand, inspect.signature(expand))
        return expand

    return define


def rounding_once(expand: Expand) -> Expand:
    """Narrow floats are computed on in f32, and results in f32 get the dtype of the first input."""

    @wraps(expand)
    def widened(first: Traced, *others: Any, **attributes: Any) -> Any:
        def narrowed(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(narrowed, value))
            return value.to(first.dtype) if isinstance(value, Traced) and value.dtype is wide[0].dtype else value

        wide = [x.widened() if isinstance(x, Traced) else x for x in (first, *others)]
        return narrowed(expand(*wide, **attributes))

    return widened  # type: ignore[return-value]


def is_given(value: Given | None) -> TypeGuard[Given]:
    """Whether an optional input or list is there and has elements, for the ops that take an empty one as absent."""
    if isinstance(value, Traced):
        return not value.tracer.assume.equal(value.size, 0)
    return bool(value)


def sizes_of(value: Traced | Sequence[int]) -> tuple[Size, ...]:
    """Of an input, or of the attribute that it was in earlier versions."""
    return value.sizes() if isinstance(value, Traced) else tuple(value)


def integers_of(value: Traced | Sequence[int]) -> tuple[int, ...]:
    return value.integers() if isinstance(value, Traced) else tuple(value)
