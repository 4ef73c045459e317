"""StableHLO text, which JAX turns into HLO for us."""

import re

from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.system.forking import import_lazily

LOOKS_LIKE = re.compile(
    r"(?:\s|//[^\n]*+)*+"
    r"(?:#\w+\s*=\s*(?:loc|#)"  # the alias of a location or an attribute
    r'|"?(?:builtin\.)?module\b\s*(?:@|attributes|"|\{\s*(?:func|sdy))'
    r"|func\.func\b)"
)
"""The start of MLIR text."""
_DIAGNOSTIC = re.compile(r":(\d{1,9}):(\d{1,9}): error: (.*)")


def to_hlo(text: str, file: str) -> str:
    """Convert StableHLO text to HLO text, with jaxlib's converter."""
    try:
        extra("jaxlib", "reading StableHLO")
    except Error as error:
        raise error.at(Location(file)) from None
    # JAX has renamed its native module between versions, but has kept this alias for it.
    bridge = import_lazily("jaxlib.xla_client")._xla.mlir
    try:
        computation = bridge.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)
    except RuntimeError as error:
        cause, location = _diagnostic(str(error), text, file)
        raise Error(f"JAX cannot read this StableHLO: {cause}", location) from None
    return str(computation.as_hlo_text(print_large_constants=True))


def _diagnostic(message: str, text: str, file: str) -> tuple[str, Location]:
    """The cause and the place in one of MLIR's messages. A line beyond the text is one of some other file."""
    lines = text.split("\n")
    found = _DIAGNOSTIC.search(message)
    if not found or not 1 <= int(found[1]) <= len(lines):
        return " ".join(message.split())[:300], Location(file)
    line, byte_column = int(found[1]), int(found[2])
    before = lines[line - 1].encode()[: max(byte_column - 1, 0)]  # MLIR counts bytes, and we count characters
    column = len(before.decode(errors="ignore")) + 1
    return found[3], Location(file, line, column, text)
