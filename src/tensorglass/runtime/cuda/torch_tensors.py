"""The GPU side of `torch.compile`: sharing tensors and streams with PyTorch, and tracing without cuDNN."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensorglass.importers.aten import storage
from tensorglass.importers.aten.tensors import FROM_NUMPY, dtype_of
from tensorglass.ir.errors import Error
from tensorglass.primitives.context import inverse_order
from tensorglass.runtime.cuda import device
from tensorglass.runtime.cuda.device import DeviceArray

_VENDOR_OPS = re.compile(r"scaled_dot_product_attention|conv(\dd|_transpose|olution)|batch_norm|instance_norm")


def is_on_a_gpu(value: Any) -> bool:
    """Whether a value is a CUDA tensor."""
    return isinstance(value, torch.Tensor) and value.is_cuda


def gpu_of(values: Iterable[Any]) -> torch.device | None:
    """The GPU that a graph's CUDA tensors are on, or None if it has none."""
    found = {value.device for value in values if is_on_a_gpu(value)}
    if len(found) > 1:
        raise Error(f"one graph runs on one GPU, and this has tensors on {' and '.join(sorted(map(str, found)))}")
    return next(iter(found), None)


def on_current_stream(gpu: torch.device | None) -> AbstractContextManager[None]:
    """Send our work to PyTorch's current stream on a GPU, if one is given."""
    if gpu is None:
        return nullcontext()
    return device.working_on(gpu.index or 0, torch.cuda.current_stream(gpu).cuda_stream)


@contextmanager
def without_vendor_ops() -> Iterator[None]:
    """Keep PyTorch from tracing attention and batch norm on CUDA tensors as calls of its own kernels and of cuDNN's."""
    # `cudnn.flags()` would also read the old flags for TF32, which raises once `fp32_precision` has been set.
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def keep_memory_orders(traced: fx.GraphModule) -> None:
    """Give each op that a vendor's kernel would run the strides of that kernel's result.

    Dynamo has traced the program with those strides, and a later `view` may depend on them.
    """
    for node in list(traced.graph.nodes):
        example = node.meta.get("example_value")
        if not (isinstance(example, torch.Tensor) and _VENDOR_OPS.match(getattr(node.target, "__name__", ""))):
            continue
        users = list(node.users)
        with traced.graph.inserting_after(node):
            reordered = traced.graph.call_function(_in_memory_order, (node, storage.memory_order(example)))
        reordered.meta.update(node.meta)
        for user in users:
            user.replace_input_with(node, reordered)
    traced.recompile()


def _in_memory_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    if storage.memory_order(tensor) == order:
        return tensor
    return tensor.permute(order).contiguous().permute(inverse_order(order))


def device_array_of(tensor: torch.Tensor, order: Sequence[int]) -> DeviceArray:
    """A tensor with its axes in `order` as a `DeviceArray`, without a copy if that is its order in memory."""
    if tensor.layout != torch.strided:
        raise Error(f"only dense tensors can be run, and this is {tensor.layout}")
    dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
    dtype = dtype_of(tensor.dtype).numpy
    if not dense.numel():
        return DeviceArray.empty(dense.shape, dtype)
    return DeviceArray(_bytes_of(dense), dtype, tuple(dense.shape))


@dataclass(frozen=True, eq=False)
class _ArrayOfTensor(DeviceArray):
    """An array whose memory is the whole of a PyTorch tensor."""

    tensor: torch.Tensor


def allocate_array(gpu: torch.device, shape: Sequence[int], dtype: np.dtype[np.generic], length: int) -> DeviceArray:
    """An uninitialised array of `length` bytes in PyTorch's memory, of which `tensor_on_gpu` makes no copy."""
    if dtype not in FROM_NUMPY:
        return DeviceArray.empty(shape, dtype)
    tensor = torch.empty(shape, dtype=FROM_NUMPY[dtype], device=gpu)
    memory = _bytes_of(tensor) if length else device.allocate(0)
    return _ArrayOfTensor(memory, dtype, tuple(shape), tensor)


def tensor_on_gpu(array: DeviceArray, gpu: torch.device) -> torch.Tensor:
    """A tensor with PyTorch's own storage, which can be resized: the one from `allocate_array`, or else a copy."""
    if isinstance(array, _ArrayOfTensor):
        return array.tensor
    tensor = torch.empty(array.shape, dtype=FROM_NUMPY[array.dtype], device=gpu)
    if tensor.numel():
        device.copy(_bytes_of(tensor), array.memory)
    return tensor


def _bytes_of(dense: torch.Tensor) -> device.Memory:
    """View a dense tensor as bytes, since CuPy lacks some of the dtypes."""
    flat = dense.as_strided([dense.numel()], [1])
    return device.through_dlpack(flat.view(torch.uint8)).memory
