"""Running something that may crash or hang, in a process of its own."""

import faulthandler
import os
import pickle
import select
import signal
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

CAN_ISOLATE = hasattr(os, "fork")


class Death(NamedTuple):
    """The outcome of isolated work that gave no result, because its process crashed, hung or exited."""

    how: str
    """What happened, as the end of a sentence: "does not end" or "dies of SIGSEGV"."""


def isolated(work: Callable[[], Any], seconds: float) -> Any:
    """Run `work` in a child process, and return its result, or a `Death` if there is none within `seconds`.

    The child is a fork, so it starts at once and has the user's rules. The result comes back pickled.
    """
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of threads, which the child never needs
        child = os.fork()
    if not child:
        _run_child(work, writing, seconds)
    os.close(writing)
    try:
        data = _read(reading, time.monotonic() + seconds)
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if data is None:
        return Death("does not end")
    if data:
        return pickle.loads(data)
    return Death(death_by(-status) if status < 0 else "exits")


def kill_group(leader: int) -> None:
    """Kill a process that leads a session of its own, along with whatever it has started."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def death_by(number: int) -> str:
    """The words for a process that a signal has killed, such as "dies of SIGSEGV"."""
    try:
        return f"dies of {signal.Signals(number).name}"
    except ValueError:
        return f"dies of the signal {number}"


def _run_child(work: Callable[[], Any], writing: int, seconds: float) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(seconds) + 2)  # in case its parent is killed
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        data = pickle.dumps(work())
        with open(writing, "wb") as pipe:
            pipe.write(data)
    finally:
        os._exit(0)


def _read(reading: int, deadline: float) -> bytes | None:
    """Everything in a pipe up to its end, or None if the deadline comes first."""
    pieces = []
    while select.select([reading], [], [], max(0, deadline - time.monotonic()))[0]:
        pieces.append(os.read(reading, 1 << 20))
        if not pieces[-1]:
            return b"".join(pieces)
    return None
