"""The line that shows a long compilation's progress on a terminal."""

import os
import select
import sys
import threading

import pytest

import tensorglass as tg
from tensorglass.codegen.llvm import toolchain
from tensorglass.system import progress

DEADLINE = 60
NEGATE = "def @main(%x: f32[]) { %y = negate(%x) return %y }"


class Screen:
    """A pseudo-terminal, and what has been written to it."""

    def __init__(self):
        self.reader, writer = os.openpty()
        self.stream = open(writer, "w")  # noqa: SIM115 (the fixture closes it)
        self.text = ""

    def read_until(self, wanted):
        while wanted not in self.text:
            assert select.select([self.reader], [], [], DEADLINE)[0], self.text
            self.text += os.read(self.reader, 4096).decode()

    def everything(self):
        print("END", end="", file=self.stream, flush=True)
        self.read_until("END")
        return self.text.removesuffix("END")


@pytest.fixture
def screen(monkeypatch):
    screen = Screen()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.001)
    yield screen
    screen.stream.close()
    os.close(screen.reader)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_long_step_is_named_and_then_erased(screen, monkeypatch, is_interrupted):
    def slow_machine(target):
        screen.read_until("tensorglass is compiling: LLVM (")
        if is_interrupted:
            raise KeyboardInterrupt
        return machine(target)

    machine = toolchain._machine
    monkeypatch.setattr(toolchain, "_machine", slow_machine)
    monkeypatch.setattr(sys, "stderr", screen.stream)
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            tg.compile(tg.parse(NEGATE))
    else:
        tg.compile(tg.parse(NEGATE))
    text = screen.everything()
    assert text.endswith("\x1b8\x1b[K") and "\n" not in text and "\r" not in text
    assert "tensorglass-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_quick_compilation_shows_nothing(screen, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 10 * DEADLINE)
    monkeypatch.setattr(sys, "stderr", screen.stream)
    tg.compile(tg.parse(NEGATE))
    assert screen.everything() == ""


def test_nothing_is_shown_without_a_terminal(screen, monkeypatch, capfd):
    tg.compile(tg.parse(NEGATE))
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(sys, "stderr", None)
    assert tg.compile(tg.parse(NEGATE))(1.0) == -1
