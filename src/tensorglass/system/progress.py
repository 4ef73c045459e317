"""Showing progress on a terminal: one line on standard error, which appears after a second and erases itself."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorglass.system.forking import after_fork_in_child

_PATIENCE_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 0.5
"""Steps with less than this between them are one wait for the user, so their times add up."""
_ERASE = "\x1b[K"
# The cursor is saved and restored, and wrapping is off meanwhile. So the user's own unfinished line is left whole.
_DRAW = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8"


class _StatusLine:
    """The line for one thread's work. A thread of its own draws it, since a step may take long."""

    def __init__(self, terminal: int, step: str, started: float) -> None:
        self.step = step
        self.started = started
        self.owner = threading.get_ident()
        self._terminal = terminal
        self._closed = threading.Lock()  # held until then. A forked child could find an `Event` locked.
        self._closed.acquire()
        self._painter = threading.Thread(target=self._paint, name="tensorglass-progress", daemon=True)

    def open(self) -> None:
        with suppress(RuntimeError):  # the system has no thread to give
            self._painter.start()

    def close(self) -> None:
        """Erase the line, if it was drawn."""
        self._closed.release()
        if self._painter.is_alive():
            self._painter.join()

    def _paint(self) -> None:
        is_drawn = False
        with suppress(OSError):  # the terminal has gone
            while not self._closed.acquire(timeout=_REDRAW_SECONDS):
                seconds = time.monotonic() - self.started
                if seconds >= _PATIENCE_SECONDS:
                    text = f"tensorglass is compiling: {self.step} ({int(seconds)} s)"
                    os.write(self._terminal, _DRAW.format(text).encode())
                    is_drawn = True
            if is_drawn:
                os.write(self._terminal, _ERASE.encode())


class _Display:
    """The process's one status line. The first thread that compiles has it, until its outermost step ends."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.line: _StatusLine | None = None
        self.claim = threading.Lock()
        self.last_started = self.last_ended = -float("inf")


_display = _Display()
after_fork_in_child(_display.reset)


@contextmanager
def showing_progress(step: str) -> Iterator[None]:
    """Name the step of compilation that runs inside. Steps may nest, and the innermost is shown."""
    line, claim = _display.line, _display.claim
    if line and line.owner == threading.get_ident():
        outer_step, line.step = line.step, step
        try:
            yield
        finally:
            line.step = outer_step
    elif (terminal := _terminal()) is not None and claim.acquire(blocking=False):
        try:
            with _status_line(terminal, step):
                yield
        finally:
            claim.release()
    else:
        yield


@contextmanager
def _status_line(terminal: int, step: str) -> Iterator[None]:
    now = time.monotonic()
    if now - _display.last_ended > _LONGEST_PAUSE_SECONDS:
        _display.last_started = now
    line = _StatusLine(terminal, step, _display.last_started)
    try:
        _display.line = line
        line.open()
        yield
    finally:
        _display.line, _display.last_ended = None, time.monotonic()
        line.close()


def _terminal() -> int | None:
    """The file descriptor of standard error, if that is a terminal that can move its cursor."""
    with suppress(AttributeError, OSError, ValueError):  # it may be None, closed, or any object with `write`
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return sys.stderr.fileno()
    return None
