"""The weights and tensor constants of a `.pt2` file, which are strided views of parts that hold raw bytes."""

import math
from typing import Any

import torch
from torch._export.serde import schema, serialize

from tensorglass.formats.pt2.archive import Archive, needs_trust
from tensorglass.formats.pt2.validation import Validator
from tensorglass.ir.errors import Error


class TensorFolder:
    """The tensors under `data/weights` or `data/constants`. Those that shared memory when saved do so again."""

    def __init__(self, archive: Archive, program_name: str, kind: str) -> None:
        self._archive = archive
        self._folder = f"data/{kind}"
        self._index_part = f"{self._folder}/{program_name}_{kind}_config.json"
        index = archive.read_json(self._index_part)
        self._payloads = Validator().convert(schema.PayloadConfig, index, self._index_part).config
        self._storages: dict[str, torch.Tensor] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def tensor(self, name: str) -> torch.Tensor:
        """The tensor that has this name in the file. One that is stored as a pickle is refused."""
        if name not in self._payloads:
            raise Error(f"the tensor {name} is missing from {self._index_part}")
        payload = self._payloads[name]
        part = f"{self._folder}/{payload.path_name}"
        if payload.use_pickle or payload.tensor_meta is None:
            raise needs_trust(f"{name} is not a plain tensor, and its part {part} is a pickle")

        description = repr(payload)
        if description not in self._tensors:  # tied weights are one object
            view = self._view(name, part, payload.tensor_meta)
            requires_grad = bool(payload.tensor_meta.requires_grad)
            self._tensors[description] = torch.nn.Parameter(view, requires_grad) if payload.is_param else view
        return self._tensors[description]

    def _view(self, name: str, part: str, meta: Any) -> torch.Tensor:
        if meta.layout != schema.Layout.Strided:
            raise Error(f"{name} is not a dense tensor")
        dtype = serialize.deserialize_scalar_type(meta.dtype)
        shape, strides = serialize.deserialize_size(meta.sizes), serialize.deserialize_stride(meta.strides)
        offset = serialize.deserialize_storage_offset(meta.storage_offset)
        device = serialize.deserialize_device(meta.device)
        if len(shape) != len(strides) or min(offset, 0, *shape, *strides) < 0:
            raise Error(f"{name} cannot have the shape {list(shape)}, strides {list(strides)} and offset {offset}")
        if 0 in shape:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        storage = self._storage(name, part, device)
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        needed = (last + 1) * dtype.itemsize
        if needed > len(storage):
            raise Error(f"{name} needs {needed:,} bytes, and its part {part} has {len(storage):,}")
        # The module holds a dense copy, and a view that repeats elements is larger than its storage.
        self._archive.reserve(max(0, math.prod(shape) * dtype.itemsize - len(storage)), name)
        return storage[:needed].view(dtype).as_strided(shape, strides, offset)

    def _storage(self, name: str, part: str, device: torch.device) -> torch.Tensor:
        if part not in self._storages:
            content = self._archive.read(part)
            if not content:
                raise Error(f"{name} has no values in {part}, as when a model is exported with fake or meta tensors")
            self._storages[part] = torch.frombuffer(content, dtype=torch.uint8).to(device)
        return self._storages[part]
