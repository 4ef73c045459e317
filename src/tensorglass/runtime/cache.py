"""The compilation cache: compiled programs on disk, keyed by a hash of their source, with LRU eviction.

Whatever goes wrong with the cache, the program is just compiled again. The cache holds code, so it is used only in a
folder that nobody else can write to.
"""

import io
import os
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from platformdirs import user_cache_path
from xxhash import xxh3_128, xxh3_128_digest

from tensorglass.formats.writing import replacing
from tensorglass.ir.attributes import parts_of
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.system.files import is_private
from tensorglass.system.memory import release_pages

MOST_BYTES = 1 << 30
_SHARDS = 16
"""The number of folders. Each has an equal share of the room, so eviction looks at only a few of the files."""
_CHUNK_BYTES = 1 << 23
_DIGEST_BYTES = 16
_MOST_CARRIED = 16


@cache
def _compiler_version() -> str:
    """A text that changes with any of our source files, and with the versions of Python, NumPy and LLVM."""
    hasher = xxh3_128()
    # Every process that compiles waits for this, and pathlib would take three times as long.
    for folder, subfolders, names in os.walk(Path(__file__).parent.parent):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".ll")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    hasher.update(file.read())
    return repr([sys.version_info[:2], np.__version__, llvmlite.__version__, hasher.digest()])


class CacheEntry:
    """The place in the cache of one module with certain options.

    Its file is a checksum and then a pickle. The module's own constants are pickled by number, so it holds no weights.
    """

    def __init__(self, module: Module, options: object, carried: dict[bytes, bytes] | None = None) -> None:
        """`carried` has the entries of one program, which go with it when it is pickled."""
        self._carried = {} if carried is None else carried
        nodes = [node for function in module.functions.values() for node in function.nodes]
        self._arrays = [part for node in nodes for part in parts_of(node.attributes) if isinstance(part, np.ndarray)]
        # Their versions decide what a foreign op expands to.
        readers = [sys.modules[name].__version__ for name in _readers_of(module)]
        locations = [str(node.location) for node in nodes]
        locations += [str(kernel.location) for kernel in module.kernels.values()]
        description = repr([_compiler_version(), readers, options, locations, module.text()])
        self._key = _hash_of(description, self._arrays)
        folder = os.environ.get("TENSORGLASS_CACHE_DIR") or user_cache_path("tensorglass")
        self.path = Path(folder, f"programs-{self._key[0] % _SHARDS:x}", self._key.hex())

    def read(self) -> Any:
        """The stored value, or None if it is missing or damaged."""
        data = self._carried.get(self._key) or self._read_file()
        checksum, pickled = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if checksum != xxh3_128_digest(self._key + pickled):
            return None
        with suppress(OSError):
            os.utime(self.path)  # eviction goes by this time
        self._carry(data)
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        unpickler.persistent_load = self._arrays.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def _read_file(self) -> bytes:
        try:
            return self.path.read_bytes() if is_private(self.path.parent) else b""
        except OSError:
            return b""

    def write(self, value: object) -> None:
        """Store a value if that is possible, and evict older entries to make room for it."""
        numbers = {id(array): number for number, array in enumerate(self._arrays)}
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.persistent_id = lambda part: numbers.get(id(part))  # type: ignore[method-assign]
        with suppress(OSError, Error, RecursionError):
            pickler.dump(value)
            pickled = buffer.getvalue()
            data = xxh3_128_digest(self._key + pickled) + pickled
            self._carry(data)
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if is_private(self.path.parent) and len(pickled) <= MOST_BYTES // _SHARDS:
                with replacing(self.path) as file:
                    file.write(data)
                self._evict()

    def _carry(self, data: bytes) -> None:
        if len(self._carried) < _MOST_CARRIED:
            self._carried[self._key] = data

    def _evict(self) -> None:
        """Delete the least recently used files of this shard, until the rest fit into its share."""
        room = MOST_BYTES // _SHARDS
        for file in sorted(os.scandir(self.path.parent), key=lambda file: -file.stat().st_mtime_ns):
            room -= max(file.stat().st_size, 1 << 16)  # which also limits the number of files
            if room < 0:
                os.unlink(file)


def _hash_of(description: str, arrays: Iterable[Array]) -> bytes:
    """A hash of a text and some arrays. They are read in chunks, so that mapped weights never all stay in memory."""
    hasher = xxh3_128(description.encode(errors="backslashreplace"))
    for array in arrays:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            hasher.update(chunk.data)
            release_pages(chunk)
    return hasher.digest()


def _readers_of(module: Module) -> list[str]:
    """The imported packages that define the foreign ops of a module."""
    ops = {node.op.partition(".")[0] for function in module.functions.values() for node in function.nodes}
    return [name for prefix, name in (("onnx", "onnx"), ("aten", "torch")) if prefix in ops and name in sys.modules]
