"""Where a foreign node came from, in the form that XLA uses, so that every view reads both alike."""

import json
import re

from tensorglass.ir.attributes import Verbatim


def metadata(path: str, file: str = "", line: int = 0) -> dict[str, Verbatim]:
    """The `metadata` attribute. `path` has the layers around the node and then its own name, joined by slashes."""
    fields = []
    if path:
        fields.append(f"op_name={json.dumps(path)}")
    if file:
        fields.append(f"source_file={json.dumps(file)} source_line={line}")
    return {"metadata": Verbatim("{" + " ".join(fields) + "}")} if fields else {}


def layers_in(path: str) -> list[str]:
    """The layers in the dotted path of a PyTorch module. A number stays with its list, as in `layer.3`."""
    return re.findall(r"[^.]+(?:\.\d+\b)*", path)
