"""Buffers with room to spare on one axis, and who may append to them.

A caller sees only views of a buffer's filled part, and the latest of those is its *tip*. Only a call that is given the
tip itself may append, and only once. After any other view, such as an older one or the caller's own slice, there may be
positions that belong to a result which the caller still holds.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import ref

import numpy as np

from tensorglass.ir.dtypes import Array
from tensorglass.kernels.memory.arena import ALIGNMENT
from tensorglass.runtime.cpu.arrays import address_of

_WHOLE = (slice(None),)


class _Memory(np.ndarray[Any, Any]):
    """The bytes of a buffer, which every view of it has as its `base.base`.

    NumPy shortens a chain of views only as far as they are of one class, so it stops at the buffer.
    """

    tips: dict[int, tuple[ref[Array], tuple[int, ...], int]]
    """Any tip, with its shape and the axis that grows. It is kept under its `id`, since `pop` is atomic."""


def new_buffer(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An uninitialised buffer that starts on a cache line."""
    memory = _Memory(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    memory.tips = {}
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def is_in_buffer(value: Any) -> bool:
    """Whether a value is a view of a buffer. Other results may share its memory, so it must not be overwritten."""
    return type(value) is np.ndarray and type(getattr(value.base, "base", None)) is _Memory


def new_tip(buffer: Array, axis: int, length: int) -> Array:
    """The view of the first positions of an array. It becomes the tip, unless the array is only a buffer's copy."""
    view = buffer[_WHOLE * axis + (slice(length),)]
    memory = buffer.base
    if type(memory) is _Memory:
        memory.tips = {id(view): (ref(view), view.shape, axis)}
    return view


def claim(array: Array, axis: int) -> Array | None:
    """The buffer of which an array is the tip along this axis, if any. The array is then no tip any more."""
    buffer: Any = array.base
    memory = getattr(buffer, "base", None)
    if type(memory) is not _Memory:
        return None
    tip = memory.tips.pop(id(array), None)
    if tip is None:
        return None
    view, shape, own_axis = tip
    # A dead tip's `id` may have gone to another view, and an array's shape and dtype can be assigned to.
    is_unchanged = view() is array and array.shape == shape and array.dtype is buffer.dtype
    return buffer if is_unchanged and own_axis == axis and array.flags.writeable else None
