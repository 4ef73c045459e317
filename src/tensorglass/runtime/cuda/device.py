"""All that we ask of CuPy. Work goes to its current stream on its current GPU, which are the caller's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tensorglass.codegen.cuda.kernels import ALIGNMENT
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.values import Resident, plainly_laid_out
from tensorglass.system.forking import import_lazily

Memory: TypeAlias = Any
"""A CuPy vector of bytes."""
_ON_A_GPU = (2, 13)  # DLPack's numbers for device memory and for managed memory
_OLDEST = 75
_FULL_PRECISION = 16
"""cuBLAS's mode with neither TF32 nor partial sums in half precision. CuPy has no name for it."""


def _cupy() -> Any:
    try:
        return import_lazily("cupy")
    except ImportError as error:
        notes = ["install the extra `cuda`, or the build of CuPy for your version of CUDA", str(error).strip()[-300:]]
        raise Error("the back end cuda needs CuPy, which cannot be imported", None, notes) from None


def current() -> int:
    """The number of the GPU in use. It is an error if there is none that our code can run on."""
    cupy = _cupy()
    try:
        gpu = cupy.cuda.Device()
        capability = int(gpu.compute_capability)
    except RuntimeError as error:
        raise Error(f"the back end cuda needs an NVIDIA GPU and its driver: {error}") from None
    if capability < _OLDEST:
        raise Error(f"the back end cuda needs compute capability {_OLDEST / 10}, and this GPU has {capability / 10}")
    return int(gpu.id)


# Memory


def allocate(length: int) -> Memory:
    return _cupy().empty(length, np.uint8)


def copy(target: Memory, source: Memory) -> None:
    if target.size:
        target.data.copy_from_device_async(source.data, target.size)


def download(memory: Memory) -> Array:
    array: Array = memory.get()
    return array


@dataclass(frozen=True, eq=False)
class DeviceArray(Resident):
    """It is held as bytes, since CuPy lacks some of our dtypes."""

    memory: Memory
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype[np.generic]) -> DeviceArray:
        return DeviceArray(allocate(math.prod(shape) * dtype.itemsize), dtype, tuple(shape))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(download(self.memory).view(self.dtype).reshape(self.shape), dtype)

    def copy(self) -> DeviceArray:
        copy((new := DeviceArray.empty(self.shape, self.dtype)).memory, self.memory)
        return new

    def overlaps(self, other: object) -> bool:
        if not isinstance(other, DeviceArray):
            return False
        return bool(-other.memory.size < other.memory.data.ptr - self.memory.data.ptr < self.memory.size)

    def for_cupy(self) -> Any:
        return _cupy().ndarray(self.shape, self.dtype, self.memory.data)


def placed(value: Array | DeviceArray) -> DeviceArray:
    """Uploaded, unless it is on the GPU already."""
    if isinstance(value, DeviceArray):
        return value
    array = plainly_laid_out(np.asarray(value))
    new = DeviceArray.empty(array.shape, array.dtype)
    if array.size:
        new.memory.set(array.reshape(-1).view(np.uint8))
    return new


def adopted(value: Any) -> Any:
    """An array of any library that is on a GPU, as one of ours. It is copied only if it is strided or misaligned."""
    if isinstance(value, np.ndarray) or getattr(value, "__dlpack_device__", lambda: (1,))()[0] not in _ON_A_GPU:
        return value
    return through_dlpack(value)


def through_dlpack(value: Any) -> DeviceArray:
    cupy = _cupy()
    try:
        array = value if isinstance(value, cupy.ndarray) else cupy.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"an input of type {type(value).__name__} cannot be taken through DLPack: {error}") from None
    if array.size and array.device.id != current():
        raise Error(f"an input is on GPU {array.device.id}, but GPU {current()} is current")
    if not array.flags.c_contiguous or array.data.ptr % ALIGNMENT:
        array = array.copy(order="C")
    return DeviceArray(cupy.ndarray((array.nbytes,), np.uint8, array.data), array.dtype, array.shape)


# Work


def load_kernels(ptx: bytes) -> Callable[[str], Any]:
    """A kernel is called with its numbers of blocks and of threads, each in a tuple, and with its arguments."""
    module = _cupy().cuda.Module()
    module.load(ptx)
    return cache(module.get_function)


def stream() -> Any:
    return _cupy().cuda.get_current_stream()


class Loans:
    """Another library may reuse an array as soon as we let go of it, though our kernels may not yet have run."""

    def __init__(self) -> None:
        self._open: list[tuple[Any, object]] = []

    def keep(self, arrays: Sequence[object]) -> None:
        """Until a later call finds that the work so far is done."""
        cupy, self._open = _cupy(), [loan for loan in self._open if not loan[0].done]
        if foreign := [array for array in arrays if not isinstance(array, cupy.ndarray)]:
            (event := cupy.cuda.Event(disable_timing=True)).record()
            self._open.append((event, foreign))


def captured(work: Callable[[], None]) -> Any:
    """A graph of the work, which has not run. The default stream cannot be captured, so another one is."""
    with _cupy().cuda.Stream(non_blocking=True) as own:
        own.begin_capture()
        try:
            work()
        finally:
            graph = own.end_capture()
    return graph


@contextmanager
def timing(spans: list[Callable[[], float]]) -> Iterator[None]:
    """Add to `spans` a function that waits for the work in the block, and gives its time on the GPU in seconds."""
    cuda = _cupy().cuda
    start, end = cuda.Event(), cuda.Event()
    start.record()
    yield
    end.record()
    spans.append(lambda: end.synchronize() or cuda.get_elapsed_time(start, end) / 1e3)


@dataclass(frozen=True)
class _Stream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextmanager
def working_on(gpu: int, handle: int) -> Iterator[None]:
    """For a GPU and a stream that another library has chosen."""
    current()
    cuda = _cupy().cuda
    with cuda.Device(gpu), cuda.Stream.from_external(_Stream(handle)) if handle else cuda.Stream.null:
        yield


def multiply(
    counts: Sequence[int], transposed: Sequence[bool], matrices: Sequence[tuple[Memory, str, int, int]]
) -> None:
    """C = A B for each of a batch, by columns. Each matrix comes with its dtype, its leading size and its step."""
    cuda, (m, n, k, batch) = _cupy().cuda, counts
    try:
        cublas = cuda.cublas
    except ImportError as error:
        raise Error(f"large products need cuBLAS, which CuPy cannot load: {str(error).strip()}") from None
    names = {"f16": "CUDA_R_16F", "bf16": "CUDA_R_16BF", "f32": "CUDA_R_32F", "f64": "CUDA_R_64F"}
    a, b, c = ((x.data.ptr, getattr(cuda.runtime, names[dtype]), *strides) for x, dtype, *strides in matrices)
    is_double = matrices[0][1] == "f64"
    scales = np.array([1, 0], np.float64 if is_double else np.float32)
    one, zero = scales.ctypes.data, scales.ctypes.data + scales.itemsize
    compute = cublas.CUBLAS_COMPUTE_64F if is_double else cublas.CUBLAS_COMPUTE_32F
    handle = cuda.device.get_cublas_handle()
    mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, _FULL_PRECISION)
    try:
        operations = (cublas.CUBLAS_OP_T if is_on else cublas.CUBLAS_OP_N for is_on in transposed)
        cublas.gemmStridedBatchedEx(
            handle, *operations, m, n, k, one, *a, *b, zero, *c, batch, compute, cublas.CUBLAS_GEMM_DEFAULT
        )
    finally:
        cublas.setMathMode(handle, mode)
