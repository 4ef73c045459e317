"""How an ATen op is defined: by a function that takes the arguments of its schema, with their defaults filled in.

Those that the schema takes by position come by position. The function may also name `context`, and
`result`: the type that PyTorch worked out. What it returns is converted to the dtypes of that type.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Expand = TypeVar("Expand", bound=Callable[..., Any])


class Definition(NamedTuple):
    expand: Callable[..., Any]
    signature: inspect.Signature


DEFINITIONS: dict[str, Definition] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
"""Into other ATen ops, where PyTorch has none that suits."""


def op(*names: str) -> Callable[[Expand], Expand]:
    """Such as "add.Tensor", or "add" for all its overloads. Outside ATen, it begins with a namespace and `::`."""

    def define(expand: Expand) -> Expand:
        for name in (name if "::" in name else f"aten::{name}" for name in names):
            assert name not in DEFINITIONS, f"{name} is defined twice"
            DEFINITIONS[name] = Definition(expand, inspect.signature(expand))
        return expand

    return define
