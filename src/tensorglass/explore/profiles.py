"""Where the time of a native program goes, kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.compiler import Compilation
from tensorglass.ir.nodes import Function, Node
from tensorglass.kernels.memory.plans import Copy, Launch
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.runtime.native import NativeProgram, Timing
from tensorglass.runtime.signature import Call

_MOST_RUNS = 50
_SECONDS = 0.5


@dataclass(frozen=True)
class Entry:
    kernel: str
    calls: int
    seconds: float
    """For all its calls in one run of the program."""
    result: str
    ops: list[str]
    sources: list[str]
    library: str | None
    """The one that does its work, if that is not our own code."""


def profile(compilation: Compilation, call: Call) -> list[Entry]:
    """The slowest first. Each time is the median of as many runs as fit in half a second, up to 50."""
    entries = [entry for part in compilation.native_parts(call) for entry in _entries(*part)]
    return sorted(entries, key=lambda entry: -entry.seconds)


def _entries(program: NativeProgram, call: Call) -> list[Entry]:
    start = time.perf_counter()
    program.profile(call, 1)  # which also waits for a GPU
    runs = min(_MOST_RUNS, max(1, int(_SECONDS / (time.perf_counter() - start))))
    by_kernel: defaultdict[str, list[Timing]] = defaultdict(list)
    for timing in program.profile(call, runs):
        by_kernel[_name_and_node(timing)[0]].append(timing)
    return [_entry(name, program.details.fused.functions.get(name), timings) for name, timings in by_kernel.items()]


def _name_and_node(timing: Timing) -> tuple[str, Node]:
    match timing.action:
        case Launch(node, kernel):
            return kernel.name, node
        case Copy(_, target):
            return "(copies)", target.origin
        case node:
            return f"({node.op})", node


def _entry(name: str, fused: Function | None, timings: Sequence[Timing]) -> Entry:
    calls, seconds = sum(x.calls for x in timings), sum(x.seconds for x in timings)
    nodes = [_name_and_node(timing)[1] for timing in timings]
    sources = list(dict.fromkeys(x.location.without_column() for x in nodes if x.location))
    if fused is None:
        return Entry(name, calls, seconds, "", [], sources, timings[0].library)
    return Entry(name, calls, seconds, str(fused.result.type), main_ops(fused), sources, timings[0].library)


def main_ops(function: Function) -> list[str]:
    """Views are named only if the kernel has nothing else."""
    ops = [OPS[op] for op in dict.fromkeys(node.op for node in function.nodes)]
    ops = [op for op in ops if op.category is not Category.STRUCTURE]
    return [op.name for op in [op for op in ops if op.weight or op.category is not Category.VIEW] or ops]
