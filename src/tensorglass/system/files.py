"""Files that several threads and processes use at once, and asking who may write to a folder."""

import os
import tempfile
from pathlib import Path
from typing import IO, BinaryIO

from tensorglass.system.forking import NO_FORK


def read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    """Read without using the file's position, which threads and forked children share."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), length, offset)
    with NO_FORK:
        file.seek(offset)
        return file.read(length)


def temporary_file() -> IO[bytes]:
    """A file with no name, which is deleted once it is closed."""
    with NO_FORK:  # `tempfile` sets itself up under a lock, which a child would inherit
        return tempfile.TemporaryFile()


def is_private(folder: Path) -> bool:
    """Whether a folder is this user's and closed to all others. Without POSIX permissions, that cannot be told."""
    status = folder.stat()
    return hasattr(os, "geteuid") and status.st_uid == os.geteuid() and not status.st_mode & 0o077
