"""The registry of ONNX op definitions: functions that take inputs by position and attributes by name.

An attribute that later versions made an input therefore needs only one parameter. An omitted attribute has the default
of the op's version or, failing that, of the function. An op that may have several outputs returns a sequence of them,
or just the first. A definition also gets any of these that it names:

    context   the tracer
    version   the version of the op
    outputs   how many outputs the node has
    stream    its number among the nodes that draw random numbers
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from tensorglass.tracing.tracer import Traced

Expand = TypeVar("Expand", bound=Callable[..., Any])

BOOKKEEPING = ("metadata", "outputs", "captures", "opset", "stream")
"""The attributes that the reader adds to a node, which ONNX does not know."""


class OnnxDefinition(NamedTuple):
    """The function that expands an op, and its signature, against which each node is checked."""

    expand: Callable[..., Any]
    signature: inspect.Signature


DEFINITIONS: dict[str, dict[int, OnnxDefinition]] = {}
"""The definitions of each op, keyed by the first version to which each applies."""


def op(*names: str, since: int = 1) -> Callable[[Expand], Expand]:
    """Register a definition for some ops from a version on. A name without a dot is in ONNX's main domain."""

    def define(expand: Expand) -> Expand:
        for name in names:
            versions = DEFINITIONS.setdefault(name if "." in name else f"onnx.{name}", {})
            assert since not in versions, f"{name} is defined twice"
            versions[since] = OnnxDefinition(expand, inspect.signature(expand))
        return expand

    return define


def standard(name: str) -> Callable[..., Any]:
    """The newest definition of an op in the main domain, for another to build on. No schema's defaults apply."""
    versions = DEFINITIONS[f"onnx.{name}"]
    return versions[max(versions)].expand


def rounding_once(expand: Expand) -> Expand:
    """Make a definition compute narrow floats in f32, and round its results to the dtype of its first input."""

    @wraps(expand)
    def widened(first: Traced, *others: Any, **attributes: Any) -> Any:
        wide = [x.widened() if isinstance(x, Traced) else x for x in (first, *others)]

        def narrowed(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(narrowed, value))
            if isinstance(value, Traced) and value.dtype is wide[0].dtype:
                return value.to(first.dtype)
            return value

        return narrowed(expand(*wide, **attributes))

    return widened  # type: ignore[return-value]
