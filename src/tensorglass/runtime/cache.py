"""The compilation cache: compiled programs and their units on disk, keyed by a hash of their source, with LRU eviction.

Whatever goes wrong with the cache, the program is just compiled again. The cache holds code, so it is used only in a
folder that nobody else can write to.
"""

import io
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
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
from tensorglass.ir.targets import Target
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
        self.path = _path_of(self._key)

    def read(self) -> Any:
        """The stored value, or None if it is missing or damaged."""
        data = self._carried.get(self._key) or _read_file(self.path)
        pickled = _checked(self._key, data)
        if pickled is None:
            return None
        self._carry(data)
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        unpickler.persistent_load = self._arrays.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def write(self, value: object) -> None:
        """Store a value if that is possible, and evict older entries to make room for it."""
        numbers = {id(array): number for number, array in enumerate(self._arrays)}
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.persistent_id = lambda part: numbers.get(id(part))  # type: ignore[method-assign]
        with suppress(OSError, Error, RecursionError):
            pickler.dump(value)
            data = _with_checksum(self._key, buffer.getvalue())
            self._carry(data)
            _write_files({self.path: data})

    def _carry(self, data: bytes) -> None:
        if len(self._carried) < _MOST_CARRIED:
            self._carried[self._key] = data


class UnitCache:
    """The object files of single compilation units, which a program that changed a little need not compile again."""

    def read(self, text: str, target: Target) -> bytes | None:
        """The object file for a module of LLVM IR, or None if it is missing or damaged."""
        key = self._key(text, target)
        return _checked(key, _read_file(_path_of(key)))

    def write(self, objects: Mapping[str, bytes], target: Target) -> None:
        """Store the object file of each module of LLVM IR, if that is possible."""
        keys = {text: self._key(text, target) for text in objects}
        _write_files({_path_of(key): _with_checksum(key, objects[text]) for text, key in keys.items()})

    @staticmethod
    def _key(text: str, target: Target) -> bytes:
        return xxh3_128_digest(f"unit {_compiler_version()} {target!r} {text}".encode())


def _path_of(key: bytes) -> Path:
    folder = os.environ.get("TENSORGLASS_CACHE_DIR") or user_cache_path("tensorglass")
    return Path(folder, f"programs-{key[0] % _SHARDS:x}", key.hex())


def _with_checksum(key: bytes, content: bytes) -> bytes:
    return xxh3_128_digest(key + content) + content


def _checked(key: bytes, data: bytes) -> bytes | None:
    """The content of a file without its checksum, or None if the two do not agree."""
    checksum, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return content if checksum == xxh3_128_digest(key + content) else None


def _read_file(path: Path) -> bytes:
    """The bytes of a file, which are none if it cannot be read or trusted. It counts as used now."""
    data = b""
    with suppress(OSError):
        if is_private(path.parent):
            data = path.read_bytes()
            os.utime(path)  # eviction goes by this time
    return data


def _write_files(files: Mapping[Path, bytes]) -> None:
    """Write those files that can be written, and evict older ones to make room for them."""
    shards = set()
    for path, data in files.items():
        with suppress(OSError, Error):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if is_private(path.parent) and len(data) <= MOST_BYTES // _SHARDS:
                with replacing(path) as file:
                    file.write(data)
                shards.add(path.parent)
    for shard in shards:
        with suppress(OSError):
            _evict(shard)


def _evict(shard: Path) -> None:
    """Delete the least recently used files of a shard, until the rest fit into its share."""
    room = MOST_BYTES // _SHARDS
    for file in sorted(os.scandir(shard), key=lambda file: -file.stat().st_mtime_ns):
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
