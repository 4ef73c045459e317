"""Calling code whose donated inputs grow in place: the run-time half of `passes/grow_in_place.py`.

The code takes and returns buffers with room to spare, and the caller sees only views of their filled parts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.codegen.executables import Allocation
from tensorglass.ir.dtypes import FROM_NUMPY
from tensorglass.ir.growth import GrowingInput, Growth, capacity_for
from tensorglass.ir.sizes import Sizes, value_of
from tensorglass.ir.types import TensorType, Type
from tensorglass.ir.values import arrays_in
from tensorglass.runtime.cpu.buffers import claim, is_in_buffer, new_buffer, new_tip
from tensorglass.runtime.memory_check import check_memory
from tensorglass.runtime.outputs import output_allocator
from tensorglass.runtime.signature import Call, assemble, is_flat_tuple


class GrowingInputs:
    """Converts between the arrays of a caller and the buffers of one piece of code."""

    def __init__(self, growths: Sequence[Growth], result: Type) -> None:
        self._growths = growths
        self._result = result
        self._is_flat = is_flat_tuple(result)
        self._growing = frozenset(input.parameter for growth in growths for input in growth.inputs)

    def enter(self, call: Call) -> Call:
        """The call as the code takes it, with a buffer for each input that grows. Other views of buffers are copied."""
        growing = self._growing
        arguments = [x if at in growing or not is_in_buffer(x) else x.copy() for at, x in enumerate(call.arguments)]
        if not growing:
            return Call(arguments, call.sizes)
        sizes = dict(call.sizes)
        for growth in self._growths:
            sizes[growth.capacity] = self._find_room(growth, arguments, sizes)
            if growth.has_witness:
                arguments.append(np.empty((value_of(growth.before, sizes), 0), bool))
        return Call(arguments, sizes)

    def leave(self, result: Any, sizes: Sizes) -> Any:
        """The result as the caller gets it: each buffer gives way to the view of its filled part, which is its tip."""
        if not self._growths:
            return result
        outputs = list(result if self._is_flat else arrays_in(result))
        allocate = output_allocator.get()
        for growth in self._growths:
            length = value_of(growth.after, sizes)
            for _, _, axis, position in growth.inputs:
                view = outputs[position] = new_tip(outputs[position], axis, length)
                if allocate:  # the caller wants its results row-major, and in memory of its own
                    outputs[position] = allocate(view.shape, view.dtype, view.nbytes)
                    outputs[position][...] = view
        return tuple(outputs) if self._is_flat else assemble(self._result, iter(outputs))

    def _find_room(self, growth: Growth, arguments: list[Any], sizes: Sizes) -> int:
        """Replace the inputs of a growth by buffers that have room for it, and return their capacity.

        That is the capacity of the first input's own buffer that will do. The inputs without such a one are copied.
        """
        needed = value_of(growth.after, sizes)
        capacity = 0
        to_copy = []
        for input in growth.inputs:
            _, position, axis, _ = input
            buffer = claim(arguments[position], axis)
            own_capacity = -1 if buffer is None else buffer.shape[axis]
            if not capacity and own_capacity >= needed:
                capacity = own_capacity
            if own_capacity == capacity:
                arguments[position] = buffer
            else:
                to_copy.append(input)
        if to_copy:
            capacity = capacity or capacity_for(needed)
            _copy_to_buffers(to_copy, capacity, arguments)
        return capacity


def _copy_to_buffers(inputs: Sequence[GrowingInput], capacity: int, arguments: list[Any]) -> None:
    """Replace some arguments by new buffers that start with their elements."""
    pasts = [arguments[input.parameter] for input in inputs]
    shapes = []
    allocations = []
    for input, past in zip(inputs, pasts, strict=True):
        shapes.append((*past.shape[: input.axis], capacity, *past.shape[input.axis + 1 :]))
        allocations.append(Allocation(input.name, TensorType(FROM_NUMPY[past.dtype], shapes[-1]), None))
    check_memory(sum(value_of(each.type.bytes, {}) for each in allocations), allocations, {})
    for input, past, shape in zip(inputs, pasts, shapes, strict=True):
        buffer = arguments[input.parameter] = new_buffer(shape, past.dtype)
        buffer[tuple(map(slice, past.shape))] = past
