"""What the GPU at hand can do at best, as a measure for kernels."""

from collections.abc import Callable

import numpy as np

from tensorglass.runtime.cuda import device

_SIDE = 4096
_COPIED = 1 << 28
_RUNS = 5


def _best_seconds(work: Callable[[], None]) -> float:
    spans: list[Callable[[], float]] = []
    for _ in range(_RUNS):
        with device.timing(spans):
            work()
    return min(span() for span in spans)


def peak() -> float:
    """In FLOPs a second, of cuBLAS on f32."""
    matrices = [(device.placed(np.ones(_SIDE**2, np.float32)).memory, "f32", _SIDE, 0) for _ in range(3)]
    return 2 * _SIDE**3 / _best_seconds(lambda: device.multiply([_SIDE] * 3 + [1], [False] * 2, matrices))


def bandwidth() -> float:
    """In bytes a second, those read and those written, of a copy that is far larger than the cache."""
    source, target = device.allocate(_COPIED), device.allocate(_COPIED)
    return 2 * _COPIED / _best_seconds(lambda: device.copy(target, source))
