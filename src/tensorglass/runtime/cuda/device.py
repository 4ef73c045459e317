"""The only module that calls CuPy. Work goes to the caller's current stream on the caller's current GPU."""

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
from tensorglass.ir.values import Resident, as_contiguous
from tensorglass.system.forking import import_lazily

Memory: TypeAlias = Any
"""A CuPy vector of bytes."""
_ON_A_GPU = (2, 13)  # DLPack's numbers for device memory and for managed memory
_OLDEST_CAPABILITY = 75
_FULL_PRECISION = 16
"""cuBLAS's mode with neither TF32 nor partial sums in half precision. CuPy has no name for it."""
_CUDA_DTYPES = {"f16": "CUDA_R_16F", "bf16": "CUDA_R_16BF", "f32": "CUDA_R_32F", "f64": "CUDA_R_64F"}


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
    if capability < _OLDEST_CAPABILITY:
        needed = _OLDEST_CAPABILITY / 10
        raise Error(f"the back end cuda needs compute capability {needed}, and this GPU has {capability / 10}")
    return int(gpu.id)


# Memory


def allocate(length: int) -> Memory:
    """Uninitialised bytes from CuPy's memory pool."""
    return _cupy().empty(length, np.uint8)


def copy(target: Memory, source: Memory) -> None:
    """Enqueue a copy that fills `target`."""
    if target.size:
        target.data.copy_from_device_async(source.data, target.size)


def download(memory: Memory) -> Array:
    """Wait for the stream, and copy bytes to the host."""
    array: Array = memory.get()
    return array


@dataclass(frozen=True, eq=False)
class DeviceArray(Resident):
    """A row-major array on a GPU. It is held as bytes, since CuPy lacks some of our dtypes."""

    memory: Memory
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype[np.generic]) -> DeviceArray:
        """An uninitialised array."""
        return DeviceArray(allocate(math.prod(shape) * dtype.itemsize), dtype, tuple(shape))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(download(self.memory).view(self.dtype).reshape(self.shape), dtype)

    def copy(self) -> DeviceArray:
        new = DeviceArray.empty(self.shape, self.dtype)
        copy(new.memory, self.memory)
        return new

    def overlaps(self, other: object) -> bool:
        if not isinstance(other, DeviceArray):
            return False
        distance = other.memory.data.ptr - self.memory.data.ptr
        return bool(-other.memory.size < distance < self.memory.size)

    def for_cupy(self) -> Any:
        """A CuPy array that shares this one's memory."""
        return _cupy().ndarray(self.shape, self.dtype, self.memory.data)


def placed(value: Array | DeviceArray) -> DeviceArray:
    """An array on the GPU: the value itself if it is there already, or else an uploaded copy."""
    if isinstance(value, DeviceArray):
        return value
    array = as_contiguous(np.asarray(value))
    new = DeviceArray.empty(array.shape, array.dtype)
    if array.size:
        new.memory.set(array.reshape(-1).view(np.uint8))
    return new


def adopted(value: Any) -> Any:
    """Any library's GPU array as a `DeviceArray`. Other values are returned as they are."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return value
    device_type = value.__dlpack_device__()[0]
    return through_dlpack(value) if device_type in _ON_A_GPU else value


def through_dlpack(value: Any) -> DeviceArray:
    """View a GPU array through DLPack. It is copied only if it is strided or misaligned."""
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
    """Load PTX, and return a lookup of its entry points. Each is called as `kernel(grid, block, arguments)`."""
    module = _cupy().cuda.Module()
    module.load(ptx)
    return cache(module.get_function)


def stream() -> Any:
    """CuPy's current stream."""
    return _cupy().cuda.get_current_stream()


class Loans:
    """Keeps other libraries' arrays alive until the kernels that read them have run.

    Their allocators may reuse an array as soon as it is dropped, since they know nothing of our stream.
    """

    def __init__(self) -> None:
        self._open: list[tuple[Any, object]] = []

    def keep(self, arrays: Sequence[object]) -> None:
        """Hold arrays until a later call finds that the work enqueued so far is done."""
        cupy = _cupy()
        self._open = [(event, held) for event, held in self._open if not event.done]
        foreign = [array for array in arrays if not isinstance(array, cupy.ndarray)]
        if foreign:
            event = cupy.cuda.Event(disable_timing=True)
            event.record()
            self._open.append((event, foreign))


def capture(work: Callable[[], None]) -> Any:
    """Record work as a CUDA graph without running it. The default stream cannot be captured, so another one is."""
    with _cupy().cuda.Stream(non_blocking=True) as own:
        own.begin_capture()
        try:
            work()
        finally:
            graph = own.end_capture()
    return graph


@contextmanager
def timing(timers: list[Callable[[], float]]) -> Iterator[None]:
    """Add to `timers` a function that waits for the work in the block, and gives its time on the GPU in seconds."""
    cuda = _cupy().cuda
    start, end = cuda.Event(), cuda.Event()
    start.record()
    yield
    end.record()

    def seconds() -> float:
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end)) / 1e3

    timers.append(seconds)


@dataclass(frozen=True)
class _ExternalStream:
    """Another library's stream, in the protocol by which CuPy takes one."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextmanager
def working_on(gpu: int, handle: int) -> Iterator[None]:
    """Make another library's GPU and stream current. A `handle` of 0 is the default stream."""
    current()  # for its error, if there is no usable GPU
    cuda = _cupy().cuda
    with cuda.Device(gpu):
        chosen = cuda.Stream.from_external(_ExternalStream(handle)) if handle else cuda.Stream.null
        with chosen:
            yield


def multiply(
    extents: Sequence[int], transposed: Sequence[bool], matrices: Sequence[tuple[Memory, str, int, int]]
) -> None:
    """Enqueue a strided, batched, column-major GEMM, C = A B, in full precision.

    `extents` are m, n, k and the size of the batch. Each of A, B and C comes as its memory, its dtype,
    its leading dimension and its batch stride.
    """
    cuda = _cupy().cuda
    m, n, k, batch = extents
    try:
        cublas = cuda.cublas
    except ImportError as error:
        raise Error(f"large products need cuBLAS, which CuPy cannot load: {str(error).strip()}") from None
    a, b, c = (
        (memory.data.ptr, getattr(cuda.runtime, _CUDA_DTYPES[dtype]), leading_dimension, batch_stride)
        for memory, dtype, leading_dimension, batch_stride in matrices
    )
    is_double = matrices[0][1] == "f64"
    scales = np.array([1, 0], np.float64 if is_double else np.float32)
    alpha = scales.ctypes.data
    beta = alpha + scales.itemsize
    compute = cublas.CUBLAS_COMPUTE_64F if is_double else cublas.CUBLAS_COMPUTE_32F
    handle = cuda.device.get_cublas_handle()
    callers_mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, _FULL_PRECISION)
    try:
        operations = (cublas.CUBLAS_OP_T if is_transposed else cublas.CUBLAS_OP_N for is_transposed in transposed)
        cublas.gemmStridedBatchedEx(
            handle, *operations, m, n, k, alpha, *a, *b, beta, *c, batch, compute, cublas.CUBLAS_GEMM_DEFAULT
        )
    finally:
        cublas.setMathMode(handle, callers_mode)
