"""Reading a program that `torch.export` made. PyTorch is imported only once there is one to read."""

from typing import Any

from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.system.forking import NO_FORK

FIRST_BYTES = b"PK\x03\x04"
"""A `.pt2` file is a zip archive."""
_PART_NAMES = b"/data/weights/", b"/archive_format", b"serialized_exported_program.json"
"""The first comes early, and so is also in a file that is cut short. The last is of the oldest layout."""


def is_archive(data: bytes) -> bool:
    """Whether the data is a zip archive with the parts of a `.pt2` file."""
    return data.startswith(FIRST_BYTES) and any(name in data for name in _PART_NAMES)


def read_archive(data: bytes, file: str) -> Module:
    """Read a `.pt2` file, without unpickling or running anything in it."""
    try:
        extra("torch", "reading a .pt2 file")
    except Error as error:
        raise error.at(Location(file)) from None
    with NO_FORK:
        from tensorglass.formats.pt2.reader import read_pt2

    return read_pt2(data, file)


def from_program(program: Any, file: str = "<program>") -> Module:
    """Import a `torch.export.ExportedProgram`."""
    extra("torch", "reading an ExportedProgram")
    with NO_FORK:
        from tensorglass.formats.pt2.programs import decompose, module_of

    return module_of(decompose(program, file), file, {})
