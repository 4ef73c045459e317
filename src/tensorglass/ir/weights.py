"""Weights that stay in a user's file until something needs their values.

Searching a model or counting its FLOPs needs only their types, and should not read gigabytes. But the file may be
overwritten at any time. So it is never mapped, each read checks that it is still the version that was loaded, and a
program takes a private copy of all its weights when it is compiled.
"""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from tempfile import gettempdir
from typing import IO, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.system.files import read_at, temporary_file
from tensorglass.system.memory import map_private_file

_PIECE = 1 << 17
"""Linux caches a file in blocks as large as its writes, and reading one row of a table maps a whole block."""
_ALIGNMENT = 64
_SECOND = 1_000_000_000
_FINE_TICK = _SECOND // 50
"""A file system's clock moves once in this time or sooner, unless it counts whole seconds."""


class DataFile:
    """An open file that gives the bytes that it had when it was opened, or else an error."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.place = Location(os.fspath(path))
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self._file.close)
        self._opened = os.fstat(self._file.fileno())
        self._wait_until_changes_show()

    def __len__(self) -> int:
        return self._opened.st_size

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` to `end`, a piece at a time."""
        while start < end:
            try:
                piece = read_at(self._file, start, min(_PIECE, end - start))
            except OSError as error:
                raise Error(f"cannot read it: {error.strerror}", self.place) from None
            if not piece or self._has_changed():
                notes = ["load the model again; a program that is already compiled keeps its weights"]
                raise Error("this file has changed since its model was loaded", self.place, notes)
            start += len(piece)
            yield piece

    def read(self, start: int, end: int) -> bytes:
        """The bytes from `start` to `end`, or to the end of the file if that comes first."""
        return b"".join(self.pieces(start, min(end, len(self))))

    def _wait_until_changes_show(self) -> None:
        """Sleep until the file system's clock has ticked since the last write, so that any later write shows."""
        changed = self._opened.st_ctime_ns
        tick = _FINE_TICK if changed % _SECOND else 2 * _SECOND
        remaining = min(tick, changed + tick - time.time_ns())
        time.sleep(max(0, remaining) / _SECOND)

    def _has_changed(self) -> bool:
        before, now = self._opened, os.fstat(self._file.fileno())
        if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            return True
        # A copy may restore the time of modification, but not the time of change. That also moves when the file is
        # deleted, or another is renamed over it, and then we still have the old one open.
        return before.st_ctime_ns != now.st_ctime_ns and before.st_nlink == now.st_nlink


class StoredArray(NDArrayOperatorsMixin):
    """The value of a constant that still lies in a file. It acts as a read-only array, and is read at first use."""

    def __init__(
        self,
        file: DataFile,
        span: tuple[int, int],
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        unpack: Callable[[bytes], Array] | None = None,
    ) -> None:
        """`span` has the offsets of its first byte and past its last. `unpack` is for elements of under a byte."""
        self.dtype = dtype
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self._file = file
        self._span = span
        self._unpack = unpack
        self._array: Array | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._array is None:
            self._keep(b"".join(self._pieces()), 0)
        return np.asarray(self._array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, /, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(x) if isinstance(x, StoredArray) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<StoredArray {self.dtype}{list(self.shape)} in {self._file.place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def _pieces(self) -> Iterable[bytes]:
        if self._unpack:
            return [self._unpack(self._file.read(*self._span)).tobytes()]
        return self._file.pieces(*self._span)

    def _keep(self, buffer: Any, offset: int) -> None:
        # Programs share packed weights by the identity of their source, so the first array must stay.
        if self._array is None:
            self._array = np.frombuffer(buffer, self.dtype, self.size, offset).reshape(self.shape)


ARRAY = np.ndarray | StoredArray
"""The classes that a tensor in an attribute may have, for `isinstance`."""


def append_aligned(file: IO[bytes], pieces: Iterable[bytes]) -> int:
    """Add the data of one tensor to a file of weights, and return its offset."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.writelines(pieces)
    return offset


def read_together(arrays: Iterable[StoredArray]) -> None:
    """Copy weights to one temporary file and map that, so that they take no memory once they are packed."""
    unread = {id(array): array for array in arrays if array._array is None}
    if not unread:
        return
    try:
        with temporary_file() as file:
            offsets = [append_aligned(file, array._pieces()) for array in unread.values()]
            mapping = map_private_file(file)
    except OSError as error:
        raise no_temporary_file(error) from None
    for array, offset in zip(unread.values(), offsets, strict=True):
        array._keep(mapping, offset)


def no_temporary_file(error: OSError) -> Error:
    """The error for a failure to write weights to the temporary folder."""
    notes = ["the variable TMPDIR chooses another folder"]
    return Error(f"cannot copy the model's weights to {gettempdir()}: {error.strerror}", None, notes)
