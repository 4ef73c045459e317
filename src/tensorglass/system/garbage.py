"""Pausing Python's cycle collector, which is shared by all threads and inherited by a forked child."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from tensorglass.system.forking import after_fork_in_child

_pauses: list[bool] = []
"""Not empty while it is we who have disabled the collector."""


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector for work that makes many objects and few cycles, such as parsing or compiling."""
    was_enabled = gc.isenabled()
    if was_enabled:
        _pauses.append(True)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _resume()


def _resume() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


after_fork_in_child(_resume)  # the thread that paused it is not there to resume it
