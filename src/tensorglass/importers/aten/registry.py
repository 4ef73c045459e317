"""The tables of ATen ops, and the decorator that defines one.

A definition is a function that takes the arguments of the op's schema, with their defaults filled in. Those that the
schema takes by position come by position. The function may also name `context`, and `result`: the type that PyTorch
worked out. What it returns is converted to the dtypes of that type.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Expand = TypeVar("Expand", bound=Callable[..., Any])


class Definition(NamedTuple):
    """The function that expands an op into primitives, with its signature."""

    expand: Callable[..., Any]
    signature: inspect.Signature


DEFINITIONS: dict[str, Definition] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
"""Our decompositions into other ATen ops, which PyTorch traces. They are for where it has none that suits."""


def op(*names: str) -> Callable[[Expand], Expand]:
    """A decorator that registers a function as the definition of some ops.

    A name is one overload, as in "add.Tensor", or all of them, as in "add". Outside ATen it is like "prims::add".
    """

    def define(expand: Expand) -> Expand:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            assert qualified not in DEFINITIONS, f"{qualified} is defined twice"
            DEFINITIONS[qualified] = Definition(expand, inspect.signature(expand))
        return expand

    return define
