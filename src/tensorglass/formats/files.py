"""Reading a program in whichever format it is in."""

import gc
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tensorglass.formats import stablehlo
from tensorglass.formats.hlo.finding import Found, Span, find_modules, resembles_hlo
from tensorglass.formats.hlo.reader import Progress
from tensorglass.formats.onnx import reader as onnx
from tensorglass.formats.pt2 import loading as pt2
from tensorglass.formats.tg.parser import parse_tg
from tensorglass.ir.errors import Error
from tensorglass.ir.limits import MOST_TEXT_BYTES, SURELY_FREE
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.weights import DataFile
from tensorglass.system.forking import after_fork_in_child
from tensorglass.system.resources import free_memory

_STARTS_AS_TG = re.compile(r"(?:\s|#[^\n]*+)*+(?:tensorglass\s+\d|(?:def|kernel)\s*@|type\s+\w|attributes\s*\{|\Z)")
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7": lzma.open}
_COMPRESSION_SUFFIXES = {b"\x1f\x8b": ".gz", b"\xfd7": ".xz"}
_TG_COMMENTS = re.compile(r"(?:\s|#[^\n]*+)*+")
_PIECE = 4 << 20
_FROM_OBJECTS: dict[str, Callable[[Any], Module]] = {
    "ModelProto": onnx.from_model,
    "ExportedProgram": pt2.from_program,
}
_pausing: list[bool] = []
"""Not empty while a reader has the garbage collector switched off."""

Choice = int | str | None
"""A module among those of a file: by its position from 0, or by its name."""


class NotAProgram(Error):
    """For a file of some other kind, which a search of a folder passes over."""


def is_hlo(module: Module) -> bool:
    """Whether that is what it was read from."""
    place = module.entry.location
    return bool(place and place.source and not _STARTS_AS_TG.match(place.source))


def parse(text: str, *, file: str = "<text>", module: Choice = None) -> Module:
    """Read HLO, StableHLO or `.tg` text. The program need not be well typed.

    `file` is the name that errors give. `module` chooses among several, by name or by position from 0.
    """
    if not isinstance(text, str):
        raise Error(f"parse takes text, not {type(text).__name__}; load takes a path")
    return choose(modules_in(text, file), module, file)


def load(path: Any, *, module: Choice = None) -> Module:
    """Read a file, which may be compressed. The format is told from the content, not from the name.

    In place of a path it also takes an `onnx.ModelProto`, or a program from `pt2.export`.
    """
    if from_object := _FROM_OBJECTS.get(type(path).__name__):
        return from_object(path)
    return choose(modules_of(read_bytes(path), os.fspath(path), Path(path)), module, os.fspath(path))


def read_bytes(path: str | os.PathLike[str]) -> bytes | DataFile:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes a path, not {type(path).__name__}")
    with explaining("read", path), open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        if length >= onnx.LARGE and file.peek(1).startswith(onnx.FIRST_BYTE):
            return DataFile(path)
        return read_stream(file, os.fspath(path), length)


def read_text(path: str | os.PathLike[str]) -> str:
    data = read_bytes(path)
    return decode(data.read(0, len(data)) if isinstance(data, DataFile) else data, os.fspath(path))


def compression_of(path: str) -> str:
    """The suffix that goes with the way in which a file is compressed. It is empty if the file is not."""
    with explaining("read", path), open(path, "rb") as file:
        return _COMPRESSION_SUFFIXES.get(file.read(2), "")


def first_bytes(path: str, count: int) -> bytes:
    """The start of a regular file, decompressed. It is empty if the compression is damaged."""
    with explaining("read", path), open(path, "rb") as file:
        decompressor = _DECOMPRESSORS.get(file.read(2))
        file.seek(0)
        with suppress(gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError):
            return bytes((decompressor(file) if decompressor else file).read(count))
    return b""


def read_stream(stream: BinaryIO, file: str, length: int = 0) -> bytes:
    """It is decompressed, if it is compressed."""
    data = _read_within_limits(stream, file, length)
    if not (opened := _DECOMPRESSORS.get(data[:2])):
        return data
    try:
        return _read_within_limits(opened(io.BytesIO(data)), file)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Error(f"cannot decompress it, and it ends after {len(data):,} bytes: {error}", Location(file)) from None


def _read_within_limits(stream: BinaryIO, file: str, length: int = 0) -> bytes:
    """Neither a pipe nor a compressed file tells its `length` beforehand."""
    whole, most = io.BytesIO(), None
    while whole.write(stream.read(_PIECE)):
        if (length := max(length, whole.tell())) > SURELY_FREE and length > (most := most or _most_bytes(whole)):
            cause = f"it has over {most:,} bytes, which is more than can be read"
            raise Error(cause, Location(file), ["text may have 4 GiB, and a quarter of the free memory"])
    return whole.getvalue()


def _most_bytes(start: io.BytesIO) -> int:
    """A program takes several times the room of its text. An archive holds mostly weights."""
    is_archive = start.getbuffer()[: len(pt2.FIRST_BYTES)] == pt2.FIRST_BYTES
    return free_memory() // 2 if is_archive else min(MOST_TEXT_BYTES, free_memory() // 4)


def modules_of(data: bytes | DataFile, file: str, path: Path | None, progress: Progress | None = None) -> list[Found]:
    if isinstance(data, DataFile) or data.startswith(onnx.FIRST_BYTE):
        return [Found((module := onnx.read_onnx(data, file, path)).name, module)]
    if pt2.is_archive(data):
        return [Found((module := pt2.read_archive(data, file)).name, module)]
    text = decode(data, file)
    del data  # a dump may be large
    return modules_in(text, file, progress)


def decode(data: bytes, file: str) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        place = Location(file, data.count(b"\n", 0, error.start) + 1)
        kind = Error if b"HloModule" in data or _STARTS_AS_TG.match(data[: error.start].decode() + "?") else NotAProgram
        raise kind(f"this is not UTF-8 text: it holds the byte {data[error.start]:#04x}", place) from None


def modules_in(text: str, file: str, progress: Progress | None = None) -> list[Found]:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise NotAProgram("there is no program here: it is empty", Location(file))
    if is_converted := bool(stablehlo.LOOKS_LIKE.match(text)):
        text, file = stablehlo.to_hlo(text, file), f"{file} (as HLO)"
    try:
        with _no_collection():
            if _STARTS_AS_TG.match(text):
                return [Found((module := parse_tg(text, file)).name, module, _span_of_tg(text))]
            found = list(find_modules(text, file, progress))
    except Error as refusal:
        raise refusal.at(Location(file)) from None
    except RecursionError:
        raise Error("brackets are nested too deeply", Location(file)) from None
    if isinstance(error := found[0].module, Error) and not (found[0].name or resembles_hlo(text)):
        raise NotAProgram("this is not HLO, StableHLO or .tg text", error.location, [f"as HLO, {error.message}"])
    return [x._replace(span=None) for x in found] if is_converted else found


def _span_of_tg(text: str) -> Span:
    """All the text but the comments before it and the lines of comments after it."""
    comments = _TG_COMMENTS.match(text)
    assert comments
    end = len(text)
    while end > comments.end():
        line_start = text.rfind("\n", 0, end) + 1
        if not _TG_COMMENTS.fullmatch(text, line_start, end):
            break
        end = line_start - 1
    return Span.of(text, comments.end(), max(end, comments.end()))


def choose(found: Sequence[Found], choice: Choice, file: str) -> Module:
    chosen = [x.module for position, x in enumerate(found) if choice in (None, position, x.name)]
    if len(chosen) != 1:
        listed = ", ".join(f"{position} ({x.name})" for position, x in enumerate(found[:20])) + ", ..." * (
            len(found) > 20
        )
        cause = f"{len(chosen)} modules are named {choice}" if chosen else f"there is no module {choice}"
        cause = cause if choice is not None else f"there are {len(found)} modules here"
        raise Error(cause, Location(file), [f"choose with --module or module=, among {listed}"])
    if isinstance(chosen[0], Error):
        raise chosen[0]
    return chosen[0]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Reading makes millions of objects and no garbage, and looking for some would double the time."""
    was_enabled = gc.isenabled()
    if was_enabled:
        _pausing.append(True)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _resume_collection()


def _resume_collection() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


after_fork_in_child(_resume_collection)  # the thread that was reading is not there to do it


@contextmanager
def explaining(action: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the system's errors about a file into ours."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {action} it: {error.strerror or error}", Location(os.fspath(path))) from None
