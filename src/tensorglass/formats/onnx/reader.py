"""Reading an ONNX model."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tensorglass.formats.onnx.weights import LOCATION, extract_weights
from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.weights import DataFile, no_temporary_file
from tensorglass.system.forking import NO_FORK
from tensorglass.system.garbage import gc_paused

FIRST_BYTE = b"\x08"
"""How an ONNX file starts: the protobuf tag of `ir_version`."""
LARGE = 16 << 20
"""A file of this size is read in pieces, and its weights are kept in a temporary file."""


def read_onnx(data: bytes | DataFile, file: str, path: Path | None) -> Module:
    """Parse the content of an ONNX file. External data is looked for beside `path`."""
    try:
        onnx = extra("onnx", "reading an ONNX model")
        serialised, weights = extract_weights(data) if isinstance(data, DataFile) else (data, None)
        return from_model(onnx.load_model_from_string(serialised), file, path, weights)
    except Error as error:
        raise error.at(Location(file)) from None
    except (EOFError, import_module("google.protobuf.message").DecodeError):
        raise Error(f"this ONNX model is corrupt, or is cut short at {len(data):,} bytes", Location(file)) from None
    except OSError as error:
        raise no_temporary_file(error).at(Location(file)) from None


def from_model(
    model: Any, file: str = "<model>", path: Path | None = None, weights: memoryview | None = None
) -> Module:
    """Import an `onnx.ModelProto`. Its external data lies beside `path`, or is the `weights` of `extract_weights`."""
    with NO_FORK:
        from tensorglass.importers.onnx.reading import read_model
        from tensorglass.importers.onnx.tensors import Tensors

    try:
        if not model.HasField("graph"):
            raise Error("this ONNX model has no graph; is it cut short?")
        if not model.opset_import:
            raise Error("this ONNX model has no opset; is it cut short?")
        _check_strings(model)
        tensors = Tensors(path, {LOCATION: weights} if weights else {})
        with gc_paused():
            return read_model(model, file, tensors)
    except Error as error:
        raise error.at(Location(file)) from None


def _check_strings(model: Any) -> None:
    """Refuse a model with a name that is not UTF-8, which protobuf would give us as bytes."""
    messages = [model]
    while messages:
        for field, value in _fields_to_check(messages.pop()):
            holds_messages, holds_text = _content_of(field)
            if holds_messages:
                messages += [value] if hasattr(value, "DESCRIPTOR") else value
            elif holds_text and not isinstance(value, str) and (isinstance(value, bytes) or bytes in map(type, value)):
                raise Error(f"this ONNX model is corrupt: the field {field.full_name} is not UTF-8 text")


@cache
def _content_of(field: Any) -> tuple[bool, bool]:
    """Whether a field holds messages, and whether it holds text that we use. Asking protobuf each time is slow."""
    return field.type == field.TYPE_MESSAGE, field.type == field.TYPE_STRING and field.name != "doc_string"


def _fields_to_check(message: Any) -> list[tuple[Any, Any]]:
    if message.DESCRIPTOR.name != "TensorProto":
        return list(message.ListFields())
    # Listing all the fields of a tensor would copy its data.
    fields = message.DESCRIPTOR.fields_by_name
    return [(fields[name], getattr(message, name)) for name in ("name", "external_data")]
