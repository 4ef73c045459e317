"""Taking the weights out of a large ONNX file before protobuf parses it, which would copy them twice.

They go to a temporary file, which is then mapped. So they take no memory once they are
packed, and the model's own file may change without changing the module.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from tempfile import TemporaryFile
from typing import IO

from tensorglass.ir.weights import DataFile, append_aligned
from tensorglass.system.memory import map_private_file

LOCATION = "(the model itself)"
_PATH = (7, 5, 9)
"""The numbers of the fields that lead to weights: `graph`, `initializer` and `raw_data`."""
_FEWEST_BYTES = 4096


def set_apart(data: DataFile) -> tuple[bytes, memoryview]:
    """The model, with external data at `LOCATION` in place of its weights, and that data."""
    with TemporaryFile() as file:
        model = _message(data, 0, len(data), _PATH, partial(_moved, data, file))
        file.write(b"\0")  # an empty file cannot be mapped
        return model, memoryview(map_private_file(file))


def without_weights(data: DataFile) -> bytes:
    """The model without the data of its large tensors, which is not even read."""
    return _message(data, 0, len(data), _PATH, lambda start, end: b"")


def _message(data: DataFile, start: int, end: int, path: Sequence[int], instead: Callable[[int, int], bytes]) -> bytes:
    """A copy of a message, with the fields that `instead` gives in place of the weights at the end of `path`."""
    parts = []
    for tag, opening, inside, closing in _fields(data, start, end):
        if tag != path[0] << 3 | 2 or closing - inside < _FEWEST_BYTES:
            parts.append(data.read(opening, closing))
        elif path[1:]:
            inner = _message(data, inside, closing, path[1:], instead)
            parts += [_varint(tag), _varint(len(inner)), inner]
        else:
            parts.append(instead(inside, closing))
    return b"".join(parts)


def _moved(data: DataFile, file: IO[bytes], start: int, end: int) -> bytes:
    """The fields of a tensor that say where its data has gone."""
    offset = append_aligned(file, data.pieces(start, end))
    entries = {"location": LOCATION, "offset": offset, "length": end - start}
    tensor = import_module("onnx").TensorProto
    external = [{"key": key, "value": str(value)} for key, value in entries.items()]
    return bytes(tensor(data_location=tensor.EXTERNAL, external_data=external).SerializeToString())


def _fields(data: DataFile, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The tag of each, and where it begins, where its content does, and where it ends."""
    while (opening := at) < end:
        tag, inside = _number_at(data, at)
        if tag & 7 == 2:
            length, inside = _number_at(data, inside)
            at = inside + length
        else:
            at = _number_at(data, inside)[1] if tag & 7 == 0 else inside + (8 if tag & 7 == 1 else 4)
        if at > end:
            raise EOFError
        yield tag, opening, inside, at


def _number_at(data: DataFile, at: int) -> tuple[int, int]:
    """Seven bits in each byte, the lowest first. Also returns where it ends."""
    number = 0
    for count, byte in enumerate(data.read(at, at + 10)):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, at + count + 1
    raise EOFError


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
