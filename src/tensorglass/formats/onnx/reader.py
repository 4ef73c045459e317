"""Reading an ONNX model."""

from importlib import import_module
from pathlib import Path
from typing import Any

from tensorglass.formats.onnx.weights import LOCATION, set_apart
from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.weights import DataFile, no_temporary_file
from tensorglass.system.forking import NO_FORK

FIRST_BYTE = b"\x08"
"""The tag of its first field, the version of the format."""
LARGE = 16 << 20
"""A file of this size is read in pieces, and its weights are kept in a temporary file."""


def read_onnx(data: bytes | DataFile, file: str, path: Path | None) -> Module:
    try:
        onnx = extra("onnx", "reading an ONNX model")
        outline, weights = set_apart(data) if isinstance(data, DataFile) else (data, None)
        return from_model(onnx.load_model_from_string(outline), file, path, weights)
    except Error as error:
        raise error.at(Location(file)) from None
    except (EOFError, import_module("google.protobuf.message").DecodeError):
        raise Error(f"this ONNX model is corrupt, or is cut short at {len(data):,} bytes", Location(file)) from None
    except OSError as error:
        raise no_temporary_file(error).at(Location(file)) from None


def from_model(
    model: Any, file: str = "<model>", path: Path | None = None, weights: memoryview | None = None
) -> Module:
    """`path` is where external data is looked for, apart from the `weights` that were taken out of the model."""
    with NO_FORK:
        from tensorglass.importers.onnx.reading import read_model
        from tensorglass.importers.onnx.tensors import Tensors

    try:
        if not (model.HasField("graph") and model.opset_import):
            raise Error(f"this ONNX model has no {'opset' if model.HasField('graph') else 'graph'}; is it cut short?")
        _verify_text(model)
        tensors = Tensors(path, {LOCATION: weights} if weights else {})
        return read_model(model, file, tensors)
    except Error as error:
        raise error.at(Location(file)) from None


def _verify_text(model: Any) -> None:
    """Protobuf gives bytes for a name that is not UTF-8. Looking at all of a tensor would copy its data."""
    messages = [model]
    while messages:
        message = messages.pop()
        is_tensor = message.DESCRIPTOR.name == "TensorProto"
        for field, value in _fields(message, "name", "external_data") if is_tensor else message.ListFields():
            if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
                items = [value] if isinstance(value, str | bytes) or hasattr(value, "DESCRIPTOR") else value
                if field.type == field.TYPE_MESSAGE:
                    messages += items
                elif any(isinstance(item, bytes) for item in items):
                    raise Error(f"this ONNX model is corrupt: the field {field.full_name} is not UTF-8 text")


def _fields(message: Any, *names: str) -> list[tuple[Any, Any]]:
    return [(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in names]
