"""The frame: the one array of 64-bit words from which native code learns all about a call."""

from collections.abc import Sequence
from enum import IntEnum

from tensorglass.codegen.llvm.indices import Indices
from tensorglass.codegen.llvm.writer import Value, Writer
from tensorglass.ir.sizes import Atom


class Word(IntEnum):
    """The first words. After them come the symbolic sizes, and then the address of each slot."""

    TEAM = 0
    SPREAD = 1
    """The function that shares tasks out among the team."""
    PROFILE = 2
    """Null, or a count and a time for each launch."""
    SHARED = 3
    """Scratch memory for a whole kernel."""
    PRIVATE = 4
    """Scratch memory for the first thread."""
    PRIVATE_BYTES = 5
    """How much further on that of each next thread is."""
    FAULT = 6
    """0, or the number of an access that was out of bounds or of a requirement that failed. It ends every loop."""
    LAST_POLL = 7
    """When Python was last asked about signals, or 0 at the start of a call."""
    MAIN_THREAD = 8
    """The address of a word with the identity of Python's main thread, the only one that handles signals."""
    EXCEPTION, EXCEPTION_VALUE, EXCEPTION_TRACEBACK = 9, 10, 11
    """What the handler of a signal raised, as `PyErr_Fetch` gives it."""


FRAME = Value("%frame", "ptr")


def read_word(writer: Writer, number: Value | int, element: str = "ptr") -> Value:
    """One of those that never change during a call."""
    address = writer.offset(FRAME, "i64", number if isinstance(number, Value) else int(number))
    return writer.pure(element, 0, f"load {element}, {address}, !invariant.load !{{}}")


def read_sizes(writer: Writer, symbols: Sequence[Atom]) -> Indices:
    indices = Indices(writer)
    for number, symbol in enumerate(symbols, len(Word)):
        indices.symbols[symbol] = read_word(writer, number, "i64")
    return indices
