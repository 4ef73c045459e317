"""`jit`: tracing a function of tensors into one program."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, wraps
from types import NoneType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tensorglass.frontend.lazy import TRACED, data_node, function_for, program_for
from tensorglass.frontend.operands import caller, mistake, to_dtype
from tensorglass.frontend.tensor import Tensor
from tensorglass.ir.dtypes import Array
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.types import TensorType
from tensorglass.tracing import graph

P = ParamSpec("P")
R = TypeVar("R")
_MOST_SIGNATURES = 128


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Trace and compile a function once for each signature, and from then on run only the program.

    Tensors and NumPy arrays, also inside tuples, lists and dictionaries, count by dtype and shape.
    Any other argument counts by its value, which is compiled in. So are tensors that the function closes over.
    """

    @lru_cache(_MOST_SIGNATURES)
    def trace(structure: Hashable, types: tuple[TensorType, ...]) -> Callable[[list[Array]], Any] | None:
        """Trace and compile for one signature. It gives None if the function closes over an outer `jit`'s argument."""
        parameters = [Node(TRACED, type=type, location=caller()) for type in types]
        arguments, named = _unflatten(structure, map(Tensor._of, parameters))
        results: list[Any] = []
        result_structure = _flatten(function(*arguments, **named), results)
        _need_plain(result_structure)
        result_tuple = graph.apply("tuple", *(Tensor(x).node for x in results))
        whole, closed_over = function_for(result_tuple, parameters)
        if any(leaf.op == TRACED for leaf in closed_over):
            return None
        program = program_for(whole)
        constants = [leaf.attributes["value"] for leaf in closed_over]
        place = caller()

        def run(arrays: list[Array]) -> Any:
            outputs = program(*arrays, *constants)
            return _unflatten(result_structure, (Tensor._of(data_node(output, place)) for output in outputs))

        return run

    @wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        tensors: list[Any] = []
        structure = _flatten((arguments, named), tensors)
        run = None if any(map(_is_traced, tensors)) else trace(structure, tuple(map(_type_of, tensors)))
        if run is None:  # it is part of a larger trace
            return function(*arguments, **named)
        result: R = run([x._values() if isinstance(x, Tensor) else x for x in tensors])
        return result

    return call


def _is_traced(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and any(node.op == TRACED for node in post_order([tensor.node]))


def _type_of(tensor: Any) -> TensorType:
    return TensorType(to_dtype(tensor.dtype), tensor.shape)


def _flatten(value: Any, tensors: list[Any]) -> Hashable:
    """The structure of nested tuples, lists and dictionaries, without their tensors, which go to the list.

    A tensor becomes None, and anything else a triple: its type, its own value, and the structures of its parts.
    """
    if isinstance(value, Tensor | np.ndarray | np.generic):
        tensors.append(value)
        return None
    if isinstance(value, dict):
        factory = (value.default_factory,) if isinstance(value, defaultdict) else ()
        return type(value), factory, tuple(_flatten(item, tensors) for item in value.items())
    if isinstance(value, tuple | list):
        return type(value), None, tuple(_flatten(part, tensors) for part in value)
    if not isinstance(value, Hashable):
        raise mistake(f"jit cannot tell one {type(value).__name__} from another, since it cannot be hashed")
    # Equal keys must trace alike: the type tells 1 from 1.0, and the spelling tells 0.0 from -0.0.
    spelling = repr(value) if isinstance(value, float) else None
    return type(value), value, spelling


def _need_plain(structure: Any) -> None:
    """Refuse a result with an object of any other type, whose hidden tensors would be left without values."""
    kind, _, parts = structure or (NoneType, None, None)
    for part in parts if isinstance(parts, tuple) else ():
        _need_plain(part)
    if not (isinstance(parts, tuple) or issubclass(kind, NoneType | int | float | str | np.dtype)):
        raise mistake(
            f"jit can return tensors, numbers and text in tuples, lists and dictionaries, not {kind.__name__}"
        )


def _unflatten(structure: Any, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `_flatten`."""
    if structure is None:
        return next(tensors)
    kind, value, parts = structure
    if not isinstance(parts, tuple):
        return value
    filled = [_unflatten(part, tensors) for part in parts]
    if issubclass(kind, dict):
        return kind(*value, filled)  # `value` holds the factory of a defaultdict
    from_iterable = getattr(kind, "_make", kind)  # a named tuple has `_make`
    return from_iterable(filled)
