"""The types that a model declares, with a symbol for each size that it leaves open."""

import re

from onnx import TensorShapeProto, ValueInfoProto

from tensorglass.importers.onnx.tensors import STRING, dtype_of
from tensorglass.ir.nodes import Names
from tensorglass.ir.sizes import FUNCTIONS, Size, Symbol
from tensorglass.ir.types import UNKNOWN, TensorType, Type


class Declarations:
    def __init__(self) -> None:
        self._names = Names().take([*FUNCTIONS, "true", "false", "inf", "nan", "constant"])
        self._symbols: dict[str, Size] = {}

    def type_of(self, value: ValueInfoProto, may_add_symbols: bool = True) -> Type:
        """A sequence, or a tensor of unknown rank, has no type until the program is called."""
        kind = value.type.WhichOneof("value")
        if kind != "tensor_type":
            return UNKNOWN if kind in (None, "sequence_type") else TensorType(STRING)
        tensor = value.type.tensor_type
        if not (tensor.elem_type and tensor.HasField("shape")):
            return UNKNOWN
        dimensions = tensor.shape.dim
        if not (may_add_symbols or all(_is_fixed(x) or x.dim_param in self._symbols for x in dimensions)):
            return UNKNOWN
        shape = (self._size(dimension, f"{value.name}_{axis}") for axis, dimension in enumerate(dimensions))
        return TensorType(dtype_of(tensor.elem_type), tuple(shape))

    def _size(self, dimension: TensorShapeProto.Dimension, otherwise: str) -> Size:
        if _is_fixed(dimension):
            return dimension.dim_value
        name = dimension.dim_param
        if name in ("", "?", "-1", "None"):  # each of these is a size of its own
            return self._symbol(otherwise)
        if name not in self._symbols:
            self._symbols[name] = self._symbol(name)
        return self._symbols[name]

    def _symbol(self, name: str) -> Size:
        word = re.sub(r"\W+", "_", name.replace("+", "plus"), flags=re.ASCII).strip("_")
        return Symbol(self._names.fresh(word if word[:1].isalpha() else f"size_{word}")).size


def _is_fixed(dimension: TensorShapeProto.Dimension) -> bool:
    return dimension.HasField("dim_value") and dimension.dim_value >= 0
