"""Memory mappings: of private files, and on huge pages."""

import mmap
from typing import IO, Any

import numpy as np

_HUGE_PAGE = 2 << 20


class MappedFile(mmap.mmap):
    """A read-only mapping, whose pages can therefore be dropped at any time."""


def map_private_file(file: IO[bytes]) -> MappedFile:
    """Map a file that nobody else can reach. Reading a mapping of one that is then truncated kills the process."""
    file.flush()
    return MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)


def release_pages(array: np.ndarray[Any, Any]) -> None:
    """Let the system drop the pages of an array's mapped file, if it has one. The array stays valid."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, MappedFile) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)  # all of it, since the system maps much more than is read


def on_huge_pages(length: int) -> np.ndarray[Any, Any] | None:
    """`length` bytes on transparent huge pages, or None if the system has none or they would not fill one."""
    if length < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    memory = mmap.mmap(-1, length + _HUGE_PAGE, mmap.MAP_PRIVATE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    try:
        memory.madvise(mmap.MADV_HUGEPAGE, start, length - length % _HUGE_PAGE)
    except OSError:  # a kernel that was built without them
        return None
    return whole[start : start + length]
