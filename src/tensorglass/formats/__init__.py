"""Reading and writing programs."""

from tensorglass.formats.hlo import printer as hlo_printer
from tensorglass.formats.tg import printer as tg_printer

# Importing a printer is what lets the IR's classes print themselves.
__all__ = ["hlo_printer", "tg_printer"]
