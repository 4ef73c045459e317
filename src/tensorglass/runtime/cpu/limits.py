"""What this machine can do at most: f32 multiply-adds in a loop that does nothing else, and plain copies."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorglass.codegen.llvm.toolchain import Library, host, object_code

CHAINS = 12
"""Independent totals: more than any current core has multiply-adds under way."""
ROUNDS = 4_000_000
_COPIED = 128 << 20


def _loop(lanes: int) -> str:
    vector = f"<{lanes} x float>"
    chains = range(CHAINS)
    lines = [
        "define void @spin(ptr %data, i64 %rounds) {",
        "entry:",
        f"%x = load {vector}, ptr %data, align 4",
    ]
    lines += [f"%start{n} = load volatile {vector}, ptr %data, align 4" for n in chains]
    lines += ["br label %loop", "loop:", "%round = phi i64 [0, %entry], [%next, %loop]"]
    lines += [f"%old{n} = phi {vector} [%start{n}, %entry], [%new{n}, %loop]" for n in chains]
    lines += [f"%new{n} = call {vector} @llvm.fma({vector} %x, {vector} %x, {vector} %old{n})" for n in chains]
    lines += ["%next = add i64 %round, 1", "%more = icmp ult i64 %next, %rounds"]
    lines += ["br i1 %more, label %loop, label %exit", "exit:"]
    lines += [f"store volatile {vector} %new{n}, ptr %data, align 4" for n in chains]
    return "\n".join([*lines, "ret void", "}"])


class Peak:
    def __init__(self, threads: int) -> None:
        self.threads, self.lanes = threads, host().vector_bytes // 4
        self.library = Library(object_code(_loop(self.lanes), host()), ["spin"])
        self.spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self.library.address("spin"))

    def measure(self) -> float:
        """In FLOP/s, with all threads running at once. Each times itself, so starting them costs nothing."""
        with ThreadPoolExecutor(self.threads) as pool:
            return sum(pool.map(self._one_thread, range(self.threads)))

    def _one_thread(self, _: int) -> float:
        data = (ctypes.c_float * self.lanes)()
        start = time.perf_counter()
        self.spin(data, ROUNDS)
        return 2 * self.lanes * CHAINS * ROUNDS / (time.perf_counter() - start)


def bandwidth(threads: int) -> float:
    """In bytes read and written each second, for arrays far larger than the caches. The best of three."""
    sources, targets = np.ones((2, threads, _COPIED // threads), np.uint8)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            times.append(time.perf_counter() - start)
    return float(2 * sources.size / min(times))
