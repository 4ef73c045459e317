"""The zip container of a `.pt2` file: its layout, its checksums and the limit on what is unpacked."""

import copy
import io
import json
import sys
import zipfile
import zlib
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.limits import SURELY_FREE
from tensorglass.system.resources import free_memory

_PIECE = 4 << 20
_JSON_GROWTH = 16
"""About how many bytes of Python objects one byte of JSON can become."""
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


def needs_trust(cause: str) -> Error:
    """The error for a file that may well be sound, but that cannot be read without running code."""
    return Error(cause, notes=["if you trust the file, use tg.load(torch.export.load(path)), which can run any code"])


class Archive:
    """The parts of a `.pt2` file, by their paths below its one top folder. A part is unpacked only on request."""

    def __init__(self, data: bytes) -> None:
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        except _ZIP_ERRORS as error:
            raise Error(f"the zip archive is damaged or cut short: {error}") from None
        self._entries = {entry.filename.split("/", 1)[-1]: entry for entry in self._zip.infolist()}
        self._reserved = 0
        self._limit: int | None = None

    def program_name(self) -> str:
        """The name of the exported program to read, once the layout is known to be one that needs no unpickling."""
        if "serialized_exported_program.json" in self._entries:
            raise needs_trust("it has an old layout, in which serialized_state_dict.pt is a pickle")
        self._expect("archive_format", "pt2")
        self._expect("archive_version", "0")
        if "byteorder" in self._entries:
            self._expect("byteorder", sys.byteorder)

        graphs = [part for part in self._entries if part.startswith("models/") and part.endswith(".json")]
        names = [part.removeprefix("models/").removesuffix(".json") for part in graphs]
        if not names and any(part.startswith("data/aotinductor/") for part in self._entries):
            raise Error("it has no graph, only the machine code in data/aotinductor; save one with torch.export.save")
        if len(names) != 1 and "model" not in names:
            raise Error(f"it has {len(names)} programs under models/, and none is named model")
        name = "model" if "model" in names else names[0]

        for part in f"data/weights/{name}.pt", f"data/constants/{name}.pt":
            if part in self._entries:
                raise needs_trust(f"it has an old layout, in which {part} is a pickle")
        return name

    def read(self, part: str, growth: int = 1) -> bytearray:
        """Unpack a part and verify its checksum. Each byte counts `growth` times towards the limit on memory."""
        if part not in self._entries:
            raise Error(f"the part {part} is missing")
        entry = copy.copy(self._entries[part])
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # With the other methods, zipfile does not stop at the declared size.
            raise Error(f"the part {part} is compressed by a method other than deflate")
        self.reserve(entry.file_size * growth, part)
        if entry.CRC == 0:
            del entry.CRC  # PyTorch can be told to write no checksums, and then writes 0

        content = bytearray()
        try:
            with self._zip.open(entry) as stream:
                while piece := stream.read(_PIECE):
                    content += piece
        except _ZIP_ERRORS as error:
            raise Error(f"the part {part} is damaged: {error}") from None
        if len(content) != entry.file_size:
            raise Error(f"the part {part} is damaged: it has {len(content):,} of its {entry.file_size:,} bytes")
        return content

    def read_json(self, part: str) -> Any:
        content = self.read(part, _JSON_GROWTH)
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise Error(f"the part {part} is not JSON: {error}") from None

    def reserve(self, size: int, what: str) -> None:
        """Count `size` bytes towards the limit, which is half of the free memory, before they are allocated."""
        self._reserved += size
        if self._reserved <= SURELY_FREE:
            return
        if self._limit is None:
            self._limit = free_memory() // 2
        if self._reserved > self._limit:
            cause = f"with {what} it unpacks to {self._reserved:,} bytes, which is more than can be read"
            raise Error(cause, notes=["it may take half of the free memory"])

    def _expect(self, part: str, expected: str) -> None:
        found = self.read(part)[:40].decode(errors="replace").strip()
        if found != expected:
            raise Error(f"its {part} is {found!r}, and only {expected!r} can be read")
