"""Compiled programs on disk. Whatever goes wrong with the cache, the program is just compiled again.

It holds code, so it is used only in a folder that nobody else can write to.
"""

import io
import os
import pickle
import sys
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
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.system.files import is_private
from tensorglass.system.memory import release_pages

MOST_BYTES = 1 << 30
_SHELVES = 16
"""Folders, each with an equal share of the room. So a write looks at only a few of the files."""
_PIECE = 1 << 23
_DIGEST = 16
_MOST_CARRIED = 16


@cache
def _compiler() -> str:
    """Any change to a source file counts as another compiler."""
    files = sorted(x for x in Path(__file__).parent.parent.rglob("*") if x.suffix in (".py", ".ll"))
    contents = xxh3_128_digest(b"".join(file.read_bytes() for file in files))
    return repr([sys.version_info[:2], np.__version__, llvmlite.__version__, contents])


class CacheEntry:
    """The place in the cache of one module with certain options. It holds none of the module's own constants."""

    def __init__(self, module: Module, options: object, carried: dict[bytes, bytes] | None = None) -> None:
        """`carried` has the entries of one program, which go with it when it is pickled."""
        self._carried = {} if carried is None else carried
        nodes = [node for function in module.functions.values() for node in function.nodes]
        self._arrays = [x for node in nodes for x in parts_of(node.attributes) if isinstance(x, np.ndarray)]
        # Their versions decide what a foreign op expands to.
        readers = [sys.modules[name].__version__ for name in _readers_of(module)]
        places = [str(x.location) for x in nodes] + [str(x.location) for x in module.kernels.values()]
        key = xxh3_128(repr([_compiler(), readers, options, places, module.text()]).encode(errors="backslashreplace"))
        for array in self._arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for piece in (data[start : start + _PIECE] for start in range(0, data.size, _PIECE)):
                key.update(piece.data)
                release_pages(piece)
        self._key = key.digest()
        folder = os.environ.get("TENSORGLASS_CACHE_DIR") or user_cache_path("tensorglass")
        self.path = Path(folder, f"programs-{self._key[0] % _SHELVES:x}", self._key.hex())

    def read(self) -> Any:
        """None if there is nothing whole."""
        try:
            data = self._carried.get(self._key) or (self.path.read_bytes() if is_private(self.path.parent) else b"")
        except OSError:
            return None
        if data[:_DIGEST] != xxh3_128_digest(self._key + data[_DIGEST:]):
            return None
        with suppress(OSError):
            os.utime(self.path)
        self._carry(data)
        unpickler = pickle.Unpickler(io.BytesIO(data[_DIGEST:]))
        unpickler.persistent_load = self._arrays.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def write(self, value: object) -> None:
        numbers, pickler = {id(x): n for n, x in enumerate(self._arrays)}, pickle.Pickler(buffer := io.BytesIO())
        pickler.persistent_id = lambda part: numbers.get(id(part))  # type: ignore[method-assign]
        with suppress(OSError, Error, RecursionError):
            pickler.dump(value)
            self._carry(data := xxh3_128_digest(self._key + buffer.getvalue()) + buffer.getvalue())
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if is_private(self.path.parent) and buffer.tell() <= MOST_BYTES // _SHELVES:
                with replacing(self.path) as file:
                    file.write(data)
                self._make_room()

    def _carry(self, data: bytes) -> None:
        if len(self._carried) < _MOST_CARRIED:
            self._carried[self._key] = data

    def _make_room(self) -> None:
        room = MOST_BYTES // _SHELVES
        for file in sorted(os.scandir(self.path.parent), key=lambda file: -file.stat().st_mtime_ns):
            room -= max(file.stat().st_size, 1 << 16)  # which also limits the number of files
            if room < 0:
                os.unlink(file)


def _readers_of(module: Module) -> list[str]:
    ops = {node.op.partition(".")[0] for function in module.functions.values() for node in function.nodes}
    return [name for prefix, name in (("onnx", "onnx"), ("aten", "torch")) if prefix in ops and name in sys.modules]
