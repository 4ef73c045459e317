"""How PyTorch lays tensors out. Our values have no layout, so this matters at the edges and to `as_strided`."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from tensorglass.ir.errors import Error

ORDER = "order"
"""The attribute that lists an operand's axes from the outermost in memory."""
_TYPICAL_SIZE = 64


def _typical(size: int | torch.SymInt) -> int:
    """The value of a size in the call that was traced. Asking PyTorch would add a guard on that value."""
    if isinstance(size, int):
        return size
    expression = size.node.expr.subs(size.node.shape_env.backed_var_to_val)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL_SIZE)))


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """A tensor's axes from the outermost in memory. In that order a transposed tensor needs no copy."""
    strides = [_typical(stride) for stride in tensor.stride()]
    moving = [axis for axis, extent in enumerate(tensor.shape) if _typical(extent) != 1 and strides[axis]]
    in_order = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(in_order) if axis in moving else axis for axis in range(tensor.ndim))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor has no gaps or repeats in memory, in whatever order its axes are."""
    length = 1
    for axis in reversed(memory_order(tensor)):
        extent = _typical(tensor.shape[axis])
        if extent != 1 and length and _typical(tensor.stride(axis)) != length:
            return False
        length *= extent
    return True


def is_view(node: fx.Node) -> bool:
    """Whether a node shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def owner(node: fx.Node) -> fx.Node:
    """The node whose memory a chain of views shares."""
    return owner(node.args[0]) if is_view(node) else node


def is_read_by(node: fx.Node) -> bool:
    """Whether a node addresses storage directly, so that its result depends on the layout of its operand."""
    return getattr(node.target, "_opname", "") in ("as_strided", "as_strided_scatter")


def strided_arguments(given: Mapping[str, Any], scatters: bool) -> dict[str, Any]:
    """The arguments that make `as_strided` read the owner of the memory, and count from where that starts."""
    first = next(iter(given))
    base = given[first] if scatters else owner(given[first])
    view, whole = given[first].meta["val"], base.meta["val"]
    if not is_dense(whole) or whole.dtype != view.dtype:
        raise Error("as_strided needs a tensor without gaps or repeats in memory; call contiguous() first")
    offset = given.get("storage_offset")
    if offset is None:
        offset = view.storage_offset()
    elif isinstance(offset, fx.Node):
        offset = offset.meta["val"]
    return {first: base, "storage_offset": offset - whole.storage_offset(), ORDER: memory_order(whole)}


def has_offset(node: fx.Node) -> bool:
    """Whether `as_strided` is told where to start."""
    position = [argument.name for argument in node.target._schema.arguments].index("storage_offset")
    if position < len(node.args):
        return node.args[position] is not None
    return node.kwargs.get("storage_offset") is not None
