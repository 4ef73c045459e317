"""How many cores and how much memory this process may use."""

import math
import os
from functools import cache
from types import ModuleType

from tensorglass.system import cgroups
from tensorglass.system.forking import import_lazily


def available_cores() -> int:
    """The cores that the process may run on, or its container's CPU quota, rounded up, if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quota = cgroups.cpu_quota()
    return cores if quota is None else min(cores, math.ceil(quota))


def free_memory() -> int:
    """The bytes that are still free: the least that the machine, the container and `ulimit -v` allow."""
    psutil = _psutil()
    allowances: list[int] = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if hasattr(psutil, "RLIMIT_AS"):  # other systems do not enforce it
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            allowances.append(limit - process.memory_info().vms)
    headroom = cgroups.memory_headroom()
    if headroom is not None:
        allowances.append(int(headroom))
    return max(0, min(allowances))


@cache
def _psutil() -> ModuleType:
    """The package `psutil`. Only large allocations need it, and it takes 10 ms to import."""
    return import_lazily("psutil")
