"""Measures the current GPU's roofline: cuBLAS on a large matrix product, and copies of several sizes."""

from collections.abc import Callable

import numpy as np

from tensorglass.runtime.cuda import device
from tensorglass.runtime.roofline import Roofline, bandwidth_levels

_SIDE = 4096
_COPIED = 1 << 28
"""The bytes of the largest copy, which is far larger than any cache."""
_SMALLEST_WORKING_SET = 1 << 20
"""Below this, a copy takes as long as its launch."""
_TRIES = 5
_COPIES_PER_TRY = 8


def measure_roofline(threads: int) -> Roofline:
    """The peak and the bandwidths of the current GPU, which do not depend on the host's threads."""
    return Roofline(_peak_flops(), bandwidth_levels(_bandwidth, _SMALLEST_WORKING_SET, 2 * _COPIED))


def _peak_flops() -> float:
    matrices = [(device.placed(np.ones(_SIDE**2, np.float32)).memory, "f32", _SIDE, 0) for _ in range(3)]
    seconds = _best_seconds(lambda: device.multiply([_SIDE, _SIDE, _SIDE, 1], [False, False], matrices))
    return 2 * _SIDE**3 / seconds


def _bandwidth(working_set: int) -> float:
    """The bytes read and written each second by copies within a working set."""
    source = device.allocate(working_set // 2)
    target = device.allocate(working_set // 2)

    def copy_repeatedly() -> None:
        for _ in range(_COPIES_PER_TRY):
            device.copy(target, source)

    return working_set * _COPIES_PER_TRY / _best_seconds(copy_repeatedly)


def _best_seconds(work: Callable[[], None]) -> float:
    spans: list[Callable[[], float]] = []
    for _ in range(_TRIES):
        with device.timing(spans):
            work()
    return min(span() for span in spans)
