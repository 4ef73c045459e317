"""StableHLO text, which JAX turns into HLO for us."""

import re

from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.system.forking import import_lazily

LOOKS_LIKE = re.compile(
    r'(?:\s|//[^\n]*+)*+(?:#\w+\s*=\s*(?:loc|#)|"?(?:builtin\.)?module\b\s*(?:@|attributes|"|\{\s*(?:func|sdy))|func\.func\b)'
)


def to_hlo(text: str, file: str) -> str:
    try:
        extra("jaxlib", "reading StableHLO")
    except Error as error:
        raise error.at(Location(file)) from None
    # JAX has renamed its native module between versions, but has kept this alias for it.
    bridge = import_lazily("jaxlib.xla_client")._xla.mlir
    try:
        computation = bridge.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)
    except RuntimeError as error:
        found = re.search(r":(\d{1,9}):(\d{1,9}): error: (.*)", str(error))
        if found and int(found[1]) <= text.count("\n") + 1:
            raise Error(
                f"JAX cannot read this StableHLO: {found[3]}", Location(file, int(found[1]), int(found[2]), text)
            ) from None
        raise Error(f"JAX cannot read this StableHLO: {' '.join(str(error).split())[:300]}", Location(file)) from None
    return str(computation.as_hlo_text(print_large_constants=True))
