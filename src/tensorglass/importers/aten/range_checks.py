"""The checks that eager kernels make on values, and that PyTorch's decompositions leave out.

Each takes the arguments of its op, and adds assertions to the graph that is being traced.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tensorglass.importers.aten.promotion import check_fits
from tensorglass.importers.aten.tensors import dtype_of

aten = torch.ops.aten


def _require(holds: Tensor, complaint: str) -> None:
    aten._assert_async.msg(holds.all(), complaint)


def _require_fractions(x: Tensor, name: str) -> None:
    _require((x >= 0) & (x <= 1), f"all elements of {name} should be between 0 and 1")


def _binary_cross_entropy(x: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    _require_fractions(x, "the input of binary_cross_entropy")
    _require_fractions(target, "the target of binary_cross_entropy")


def _max_unpool(x: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any) -> None:
    """Refuse an index that the decomposition would let reach into another channel."""
    _require((indices >= 0) & (indices < math.prod(output_size)), "an index of max_unpool is out of range")


def _index_from_front(x: Tensor, axis: int, indices: Tensor, *_: Any, **__: Any) -> None:
    """Refuse a negative index, which the decomposition would count from the end."""
    _require(indices >= 0, "an index is out of range, since it is negative")


def _bernoulli(probabilities: Tensor, **_: Any) -> None:
    _require_fractions(probabilities, "the input of bernoulli")


def _normal(mean: Tensor | float, deviation: Tensor, **_: Any) -> None:
    _require(deviation >= 0, "all elements of the std of normal should be at least 0")


def _quantile(input: Tensor, q: Tensor | float, *_: Any, **__: Any) -> None:
    if isinstance(q, Tensor):  # PyTorch checks a number while it traces
        _require_fractions(q, "the q of quantile")


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> None:
    if not isinstance(value, Tensor):
        check_fits(value, dtype_of(x.dtype))
    elif value.dtype != x.dtype and x.dtype != torch.bool and not (x.is_complex() or value.is_complex()):
        wide = value.double()
        if x.is_floating_point():
            fits = (wide.abs() <= torch.finfo(x.dtype).max) | ~wide.isfinite()
        else:
            limits = torch.iinfo(x.dtype)
            fits = (wide >= (limits.min or -limits.max)) & (wide <= limits.max)
        _require(fits, f"the value of masked_fill cannot be converted to {dtype_of(x.dtype)} without overflow")


_CHECKS: dict[Any, Callable[..., None]] = {
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.max_unpool2d.default: _max_unpool,
    aten.max_unpool3d.default: _max_unpool,
    aten.index_add.default: _index_from_front,
    aten.index_copy.default: _index_from_front,
    aten.bernoulli.default: _bernoulli,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.float_Tensor: _normal,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill.Tensor: _masked_fill,
    aten.quantile.default: _quantile,
    aten.nanquantile.default: _quantile,
}
_COMPOSITE_CHECKS = {"quantile": _quantile, "nanquantile": _quantile}
"""The checks of ops that `torch.compile` expands before it looks in our table, by the name of the function."""


def with_range_checks(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """A table of decompositions in which each op that has checks makes them first."""
    return table | {op: partial(_checked, check, table[op]) for op, check in _CHECKS.items() if op in table}


def _checked(check: Callable[..., None], decompose: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    check(*args, **kwargs)
    return decompose(*args, **kwargs)


def insert_range_checks(traced: fx.GraphModule) -> None:
    """Add to one of Dynamo's graphs the checks of the ops that no table of decompositions gets to see."""
    for node in list(traced.graph.nodes):
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", None)
        if name in _COMPOSITE_CHECKS:
            with traced.graph.inserting_before(node):
                check = traced.graph.call_function(_COMPOSITE_CHECKS[name], node.args, node.kwargs)
            check.stack_trace = node.stack_trace
            traced.recompile()
