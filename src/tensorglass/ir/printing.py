"""How the IR's classes print themselves without depending on a printer.

Each printer registers itself here when it is imported, and importing `tensorglass` imports them all.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

Form = Literal["type", "definition", "node", "function", "kernel", "module", "hlo", "svg"]
Printer = TypeVar("Printer", bound=Callable[..., str])

_PRINTERS: dict[Form, Callable[..., str]] = {}


def prints(form: Form) -> Callable[[Printer], Printer]:
    """Register a function as the printer of one form."""

    def register(printer: Printer) -> Printer:
        _PRINTERS[form] = printer
        return printer

    return register


def printed(form: Form, *arguments: Any) -> str:
    """The text that the registered printer of a form gives for `arguments`."""
    return _PRINTERS[form](*arguments)
