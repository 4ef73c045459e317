"""Where a foreign node came from, in the form that XLA uses, so that every view reads both alike."""

import json
import re

from tensorglass.ir.attributes import Verbatim


def metadata(path: str, file: str = "", line: int = 0) -> dict[str, Verbatim]:
    """An attribute. `path` has the layers around the node and then its own name, with slashes between."""
    fields = [f"op_name={json.dumps(path)}"] if path else []
    fields += [f"source_file={json.dumps(file)} source_line={line}"] if file else []
    return {"metadata": Verbatim("{" + " ".join(fields) + "}")} if fields else {}


def layers_in(path: str) -> list[str]:
    """From that of a PyTorch module. A number stays with the list that it counts in, as in `layer.3`."""
    return re.findall(r"[^.]+(?:\.\d+\b)*", path)
