"""Finding the files in which an ONNX model keeps its weights, without reading the model."""

import os
import re
from pathlib import Path

from tensorglass.formats.files import first_bytes, read_bytes
from tensorglass.formats.onnx import reader
from tensorglass.formats.onnx.weights import without_weights
from tensorglass.ir.weights import DataFile

# An entry of a tensor's `external_data` as protobuf encodes it: the key, then the length of the value in base 128.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")


def external_data_files(path: str) -> list[Path]:
    """The external data of any tensor in the model at `path`. A file of another kind has none."""
    if not os.path.isfile(path) or first_bytes(path, 1) != reader.FIRST_BYTE:
        return []
    data = read_bytes(path)
    if isinstance(data, DataFile):
        try:
            data = without_weights(data)
        except EOFError:  # loading it will say that it is cut short
            return []
    locations = set()
    for entry in _LOCATION.finditer(data):
        length = sum((byte & 0x7F) << 7 * position for position, byte in enumerate(entry[1]))
        locations.add(os.fsdecode(data[entry.end() : entry.end() + length]))
    return [Path(path).parent / location for location in sorted(locations) if "\0" not in location]
