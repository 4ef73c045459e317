"""The types that a model declares, with a symbol for each size that it leaves open."""

import re

from onnx import TensorShapeProto, ValueInfoProto

from tensorglass.importers.onnx.tensors import STRING, dtype_of
from tensorglass.ir.nodes import Names
from tensorglass.ir.sizes import FUNCTIONS, Size, Symbol
from tensorglass.ir.types import UNKNOWN, TensorType, Type


class Declarations:
    """Reads the declared types of one model, in which all dimensions of one name share a symbol."""

    def __init__(self) -> None:
        # These words mean something else in our text format, so no symbol may have them.
        self._names = Names().take([*FUNCTIONS, "true", "false", "inf", "nan", "constant"])
        self._symbols: dict[str, Size] = {}

    def type_of(self, value: ValueInfoProto, may_add_symbols: bool = True) -> Type:
        """The declared type of a value. It is unknown for a sequence, or a tensor of unknown rank.

        Without `may_add_symbols`, a type that would need a new symbol is unknown too.
        """
        kind = value.type.WhichOneof("value")
        if kind in (None, "sequence_type"):
            return UNKNOWN
        if kind != "tensor_type":
            return TensorType(STRING)  # an optional, a map or the like is opaque, as a string is
        tensor = value.type.tensor_type
        if not (tensor.elem_type and tensor.HasField("shape")):
            return UNKNOWN
        dimensions = tensor.shape.dim
        needs_symbols = not all(_is_fixed(each) or each.dim_param in self._symbols for each in dimensions)
        if needs_symbols and not may_add_symbols:
            return UNKNOWN
        shape = (self._size(dimension, f"{value.name}_{axis}") for axis, dimension in enumerate(dimensions))
        return TensorType(dtype_of(tensor.elem_type), tuple(shape))

    def _size(self, dimension: TensorShapeProto.Dimension, fallback_name: str) -> Size:
        if _is_fixed(dimension):
            return dimension.dim_value
        name = dimension.dim_param
        if name in ("", "?", "-1", "None"):  # each of these is a size of its own
            return self._new_symbol(fallback_name)
        if name not in self._symbols:
            self._symbols[name] = self._new_symbol(name)
        return self._symbols[name]

    def _new_symbol(self, name: str) -> Size:
        word = re.sub(r"\W+", "_", name.replace("+", "plus"), flags=re.ASCII).strip("_")
        if not word[:1].isalpha():
            word = f"size_{word}"
        return Symbol(self._names.fresh(word)).size


def _is_fixed(dimension: TensorShapeProto.Dimension) -> bool:
    return dimension.HasField("dim_value") and dimension.dim_value >= 0
