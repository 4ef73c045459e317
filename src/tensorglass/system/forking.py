"""Fork safety. A child has only the thread that forked, so a lock that another thread held would stay held for ever.

There are two remedies. State that is valid between any two Python statements is guarded by a `ForkSafeLock`, which
the child finds free. For the rest, such as a library in the middle of a call, the fork waits.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakSet

NO_FORK = threading.RLock()
"""A lock that holds off forks: one in another thread waits until it is released."""

_awaited: list[AbstractContextManager[Any]] = [NO_FORK]
_locks: "WeakSet[ForkSafeLock]" = WeakSet()
_held = threading.local()


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _recover(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def fork_waits_for(lock: AbstractContextManager[Any]) -> None:
    """Make every fork wait for a library's reentrant lock. Code under that lock must not ask for `NO_FORK`."""
    _awaited.append(lock)


def after_fork_in_child(action: Callable[[], object]) -> None:
    """Run `action` in the child after every fork, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def import_lazily(name: str) -> ModuleType:
    """Import a module at its first use. A child that was forked halfway through would hang on the same import."""
    with NO_FORK:
        return import_module(name)


def _before_fork() -> None:
    _held.locks = []
    for lock in _awaited:
        lock.__enter__()
        _held.locks.append(lock)


def _after_fork() -> None:
    while _held.locks:
        _held.locks.pop().__exit__(None, None, None)


def _recover_locks() -> None:
    for lock in _locks:
        lock._recover()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
after_fork_in_child(_recover_locks)
