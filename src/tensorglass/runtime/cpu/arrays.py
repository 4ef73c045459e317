"""The memory of arrays on the CPU: their addresses, their alignment, and recycling the results that callers dropped."""

import ctypes
from collections.abc import Iterable, Sequence
from sys import getrefcount

import numpy as np

from tensorglass.codegen.executables import OutputLayout
from tensorglass.ir.dtypes import Array
from tensorglass.kernels.memory.arena import ALIGNMENT, with_headroom

_WORTH_ALIGNING = 4096
_LARGEST_RECYCLED = 4 << 20
"""NumPy asks for huge pages for an array of this many bytes, and those fault rarely."""
_MOST_RECYCLED = 128 << 20
"""The most bytes of one call's results that are recycled. Each result has an equal share."""
_DATA_POINTER = object.__basicsize__
"""The offset of an array's data pointer, which in NumPy's C interface is the first field after the header."""
_DATA_POINTERS = ctypes.cast(_DATA_POINTER, ctypes.POINTER(ctypes.c_int64))
"""All of memory as words of 8 bytes, shifted so that an array's `id`, which is its address, leads to that field."""


def address_of(array: Array) -> int:
    """The address of an array's data. `array.ctypes.data` takes ten times as long."""
    address: int = _DATA_POINTERS[id(array) >> 3]
    return address


def addresses_of(arrays: Iterable[Array]) -> list[int]:
    """The `address_of` each array, without the cost of a call for each."""
    return [_DATA_POINTERS[id(array) >> 3] for array in arrays]


def overlapping(arrays: Sequence[Array]) -> set[int]:
    """The `id` of each of some contiguous arrays that shares memory with another, or is listed twice."""
    found: set[int] = set()
    furthest_end, furthest = 0, 0
    for start, position in sorted(zip(addresses_of(arrays), range(len(arrays)), strict=True)):
        array = arrays[position]
        if not array.size:
            continue
        if start < furthest_end:
            found.update((id(array), furthest))
        if start + array.nbytes > furthest_end:
            furthest_end, furthest = start + array.nbytes, id(array)
    return found


def empty(shape: Sequence[int], dtype: np.dtype[np.generic], length: int) -> Array:
    """An uninitialised array of `length` bytes. A large one starts on a cache line, so that no vector straddles two."""
    if length < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    block = _Block(length)
    return np.ndarray(shape, dtype, block.memory, block.offset)


class _Block:
    """`capacity` bytes that start on a cache line, at `offset` in `memory`."""

    __slots__ = ("capacity", "memory", "offset", "references")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.memory = np.empty(capacity + ALIGNMENT, np.uint8)
        self.references = getrefcount(self.memory)
        """The count while the block is unused. Each array, view or buffer over the memory keeps it higher."""
        self.offset = -address_of(self.memory) % ALIGNMENT


class ResultPool:
    """Allocates a routine's outputs, in the memory of earlier results to which nothing refers any more.

    `malloc` gives such memory back to the system, and a decoder's caches would then take thousands of page faults in
    each call. Each output remembers two blocks, since one call's results are often the inputs of the next. It has
    them to itself, so a caller who keeps one result does not keep the others alive. A pool serves one call at a time.
    """

    def __init__(self, outputs: int) -> None:
        self._blocks: list[list[_Block]] = [[] for _ in range(outputs)]
        self._largest = min(_LARGEST_RECYCLED, _MOST_RECYCLED // max(1, outputs))

    def allocate(self, layouts: Sequence[OutputLayout]) -> list[Array]:
        """An uninitialised array for each output."""
        arrays: list[Array] = []
        for shape, dtype, length in layouts:
            if length < _WORTH_ALIGNING:
                arrays.append(np.empty(shape, dtype))
                continue
            blocks = self._blocks[len(arrays)]
            for block in blocks:
                if getrefcount(block.memory) == block.references and length <= block.capacity <= 2 * length:
                    break
            else:
                block = self._new_block(blocks, length)
            arrays.append(np.ndarray(shape, dtype, block.memory, block.offset))
        return arrays

    def _new_block(self, blocks: list[_Block], length: int) -> _Block:
        """A new block for an output. It takes the place of the output's other `blocks`, but for one that is in use."""
        if length > self._largest:
            blocks.clear()
            return _Block(length)
        is_growing = any(block.capacity < length for block in blocks)
        blocks[:] = [block for block in blocks if getrefcount(block.memory) > block.references][-1:]
        blocks.append(_Block(with_headroom(length) if is_growing else length))
        return blocks[-1]
