"""Taking the weights out of a large ONNX file before protobuf parses it, which would copy them twice.

They go to a temporary file, which is then mapped. So they take no memory once they are
packed, and the model's own file may change without changing the module.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import IO

from tensorglass.ir.weights import DataFile, append_aligned
from tensorglass.system.files import temporary_file
from tensorglass.system.memory import map_private_file

LOCATION = "(the model itself)"
"""What the extracted tensors give as the file of their external data."""
_WEIGHT_FIELDS = (7, 5, 9)
"""The numbers of the fields that lead to weights: `graph`, `initializer` and `raw_data`."""
_SMALLEST_EXTRACTED = 4096
"""In bytes."""

# Protobuf's wire types. A field's tag has one in its low three bits, and the field's number above them.
_VARINT, _FIXED_64, _LENGTH_DELIMITED = 0, 1, 2


def extract_weights(data: DataFile) -> tuple[bytes, memoryview]:
    """The model, with external data at `LOCATION` in place of its weights, and that data."""
    with temporary_file() as file:
        model = _rewrite_message(data, 0, len(data), _WEIGHT_FIELDS, partial(_move_to_file, data, file))
        file.write(b"\0")  # an empty file cannot be mapped
        return model, memoryview(map_private_file(file))


def without_weights(data: DataFile) -> bytes:
    """The model without the data of its large tensors, which is not even read."""
    return _rewrite_message(data, 0, len(data), _WEIGHT_FIELDS, lambda start, end: b"")


def _rewrite_message(
    data: DataFile, start: int, end: int, path: Sequence[int], replacement: Callable[[int, int], bytes]
) -> bytes:
    """Copy a message, replacing each large field that the field numbers in `path` lead to.

    `replacement` is given the range of that field's content, and returns whole encoded fields.
    """
    wanted_tag = path[0] << 3 | _LENGTH_DELIMITED
    parts = []
    replacements = []
    for tag, field_start, content_start, field_end in _fields(data, start, end):
        if tag != wanted_tag or field_end - content_start < _SMALLEST_EXTRACTED:
            parts.append(data.read(field_start, field_end))
        elif len(path) > 1:
            inner = _rewrite_message(data, content_start, field_end, path[1:], replacement)
            parts += [_encode_varint(tag), _encode_varint(len(inner)), inner]
        else:
            replacements.append(replacement(content_start, field_end))
    # Of two values for one field the last counts, and the message may have a `data_location` of its own.
    return b"".join([*parts, *replacements])


def _move_to_file(data: DataFile, file: IO[bytes], start: int, end: int) -> bytes:
    """Append a tensor's data to the file, and return the encoded fields that say where it is now."""
    offset = append_aligned(file, data.pieces(start, end))
    entries = {"location": LOCATION, "offset": offset, "length": end - start}
    tensor = import_module("onnx").TensorProto
    external = [{"key": key, "value": str(value)} for key, value in entries.items()]
    return bytes(tensor(data_location=tensor.EXTERNAL, external_data=external).SerializeToString())


def _fields(data: DataFile, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field of a message: its tag, its start, the start of its content, and its end."""
    while start < end:
        tag, content_start = _decode_varint(data, start)
        wire_type = tag & 7
        if wire_type == _LENGTH_DELIMITED:
            length, content_start = _decode_varint(data, content_start)
            field_end = content_start + length
        elif wire_type == _VARINT:
            _, field_end = _decode_varint(data, content_start)
        else:
            field_end = content_start + (8 if wire_type == _FIXED_64 else 4)
        if field_end > end:
            raise EOFError
        yield tag, start, content_start, field_end
        start = field_end


def _decode_varint(data: DataFile, start: int) -> tuple[int, int]:
    """The value of a varint, and where it ends. Each byte has seven bits, the lowest first."""
    number = 0
    for count, byte in enumerate(data.read(start, start + 10)):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise EOFError


def _encode_varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)
