"""Making sure, before a command starts work, that its outputs replace none of its inputs, nor one another."""

import os
import stat
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import TextIO

from tensorglass.formats.onnx.external_data import external_data_files
from tensorglass.formats.writing import FilePath, need_writable
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location


def check_outputs(
    outputs: Sequence[FilePath], program: str | None, inputs: Iterable[str | None] = (), *, prints: bool = False
) -> None:
    """Refuse outputs that cannot be written, or that would destroy another of the command's files.

    `program` is the command's FILE, and `inputs` are the other files that it reads. If the command `prints`
    data, then standard output is one more output.
    """
    taken = {_identity(path): f"the input {path}" for path in inputs if path}
    if program == "-":
        taken[_stream_identity(sys.stdin)] = "the file on standard input"
    elif program:
        taken[_identity(program)] = f"the input {program}"
        if any(map(os.path.isfile, outputs)):
            taken |= {_identity(path): f"{path}, the weights of {program}" for path in external_data_files(program)}
    if prints:
        taken.setdefault(_stream_identity(sys.stdout), "the file on standard output")
    for output in outputs:
        identity = _identity(output)
        if identity and identity in taken:
            cause = f"this output would take the place of {taken[identity]}; give it another name"
            raise Error(cause, Location(os.fspath(output)))
        need_writable(output)
        taken[identity] = f"the output {output}"


def is_same_file(program: str, output: str) -> bool:
    """Whether an output is the command's FILE, by any name or link, or as its standard input."""
    identity = _stream_identity(sys.stdin) if program == "-" else _identity(program)
    return os.path.isfile(output) and identity == _identity(output)


def _identity(path: FilePath) -> Hashable:
    """A key that is equal for all names of one regular file, even one that is yet to be made. None for a device."""
    try:
        return _inode(os.stat(path))
    except OSError:
        return os.path.realpath(path)


def _stream_identity(stream: TextIO | None) -> Hashable:
    try:
        return _inode(os.fstat(stream.fileno())) if stream else None
    except OSError:  # it is not backed by a file
        return None


def _inode(status: os.stat_result) -> Hashable:
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
