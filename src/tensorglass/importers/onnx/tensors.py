"""Converting ONNX's element types to dtypes, and its tensors to arrays."""

import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType
from tensorglass.ir.errors import Error
from tensorglass.ir.weights import DataFile, StoredArray

STRING = dtypes.DTYPES["opaque"]
"""Strings can be described, but not run."""
_LARGEST_READ_AT_ONCE = 4096
"""External data of up to this many bytes is not left in its file: inference needs shapes, axes and scalars."""


def dtype_of(number: int) -> DType:
    """The dtype for a number of `TensorProto.DataType`."""
    if number == TensorProto.STRING:
        return STRING
    try:
        return dtypes.FROM_NUMPY[helper.tensor_dtype_to_np_dtype(number)]
    except KeyError:
        raise Error(f"{number} is not the number of an element type") from None


def number_of(dtype: DType) -> int:
    """The number of a dtype in `TensorProto.DataType`."""
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


class Tensors:
    """Reads the tensors of one model. Large ones in external data stay in their files until they are needed."""

    def __init__(self, model: Path | None = None, mapped: Mapping[str, memoryview] | None = None) -> None:
        """`mapped` has external data that is already in memory, by its location."""
        self._model = model
        self._sources: dict[str, DataFile | memoryview] = dict(mapped or {})

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array | StoredArray:
        """The data of a tensor, checked against its type. A sparse tensor is made dense."""
        if isinstance(tensor, SparseTensorProto):
            return self._dense(tensor)
        dtype = dtype_of(tensor.data_type)
        try:
            array: Array | StoredArray
            if tensor.data_location == TensorProto.EXTERNAL:
                array = self._external(tensor, dtype)
            else:
                array = numpy_helper.to_array(tensor)
            if array.shape != tuple(tensor.dims):
                raise ValueError("a size is negative")
        except (ValueError, TypeError, OverflowError, MemoryError) as error:
            raise Error(f"the data of {tensor.name or 'a tensor'} is not {dtype}{list(tensor.dims)}: {error}") from None
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        return array

    def _dense(self, tensor: SparseTensorProto) -> Array:
        values = np.asarray(self.array(tensor.values))
        indices = np.asarray(self.array(tensor.indices))
        try:
            dense = np.zeros(tensor.dims, values.dtype)
            if indices.ndim != 1:
                indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
            dense.flat[indices] = values
        except (ValueError, IndexError, TypeError, MemoryError) as error:
            raise Error(f"the sparse tensor {tensor.values.name} is not valid: {error}") from None
        return dense

    def _external(self, tensor: TensorProto, dtype: DType) -> Array | StoredArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        shape = tuple(tensor.dims)
        is_packed = dtype.bits < 8 and dtype is not dtypes.pred
        bits = dtype.bits if is_packed else 8 * dtype.bytes
        length = (math.prod(shape) * bits + 7) // 8
        start = int(entries.get("offset") or 0)
        stated_length = int(entries.get("length") or 0) or length  # some writers say 0 for "all that it takes"
        if stated_length != length or min(start, *shape, 0) < 0:
            raise ValueError(f"it takes {length:,} bytes, but has {entries.get('length')} from {start}")
        if location not in self._sources:
            self._sources[location] = self._open(location)
        source = self._sources[location]
        end = start + length
        if len(source) < end:
            raise Error(f"the external data {location} ends before the data of {tensor.name} does")
        unpack = partial(_unpacked, tensor.data_type, shape) if is_packed else None
        if isinstance(source, DataFile) and length > _LARGEST_READ_AT_ONCE:
            return StoredArray(source, (start, end), dtype.numpy, shape, unpack)
        if isinstance(source, DataFile):
            data: bytes | memoryview = source.read(start, end)
        else:
            data = source[start:end]
        if unpack:
            return unpack(bytes(data))
        return np.frombuffer(data, dtype.numpy).reshape(shape)

    def _open(self, location: str) -> DataFile:
        """Open a file of external data, which must lie in the model's folder."""
        if not self._model:
            raise Error(f"its weights are in {location}, so it must be loaded from the path of its file")
        path = self._model.parent / location
        # A download cache makes links of both the model and its data, into one folder.
        folders = self._model.parent.resolve(), self._model.resolve().parent
        is_inside = not (os.path.isabs(location) or ".." in Path(location).parts or "\0" in location)
        if not (is_inside and any(path.resolve().is_relative_to(folder) for folder in folders)):
            raise Error(f"the external data {location} is outside the model's folder")
        if not path.is_file():
            raise Error(f"the external data {location} is missing from the model's folder")
        try:
            return DataFile(path)
        except OSError as error:
            raise Error(f"cannot read the external data {location}: {error.strerror}") from None


def _unpacked(element_type: int, shape: tuple[int, ...], data: bytes) -> Array:
    """An array with a byte for each element, from data that has several elements in each byte."""
    return numpy_helper.to_array(TensorProto(data_type=element_type, dims=shape, raw_data=data))
