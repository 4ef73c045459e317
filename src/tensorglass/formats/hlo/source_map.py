"""Finding the line of the user's program that an HLO instruction came from."""

import re
from functools import lru_cache

from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node


class SourceMap:
    """Older dumps name the file and line in each node's metadata, and newer ones refer to tables."""

    def __init__(self, module: Module) -> None:
        tables = module.attributes.get("stack_frames")
        text = tables.text if isinstance(tables, Verbatim) else ""
        files = dict(re.findall(r'^(\d+) "(.*)"', text.partition("\nFunctionNames")[0], re.MULTILINE))
        rows = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d{1,9})", text, re.MULTILINE)
        places = {key: Location(files[file], int(line)) for key, file, line in rows if file in files}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+)", text, re.MULTILINE)
        self._frames = {key: places.get(place) for key, place in frames}
        self._known: dict[str, Location | None] = {}

    def of(self, node: Node) -> Location | None:
        metadata = node.attributes.get("metadata")
        if not isinstance(metadata, Verbatim):
            return None
        if metadata.text not in self._known:
            self._known[metadata.text] = self._named_in(metadata.text)
        place = self._known[metadata.text]
        return place._replace(name=node.location.name) if place and node.location and node.location.name else place

    def _named_in(self, metadata: str) -> Location | None:
        if (found := re.search(r"\bstack_frame_id=(\d+)", metadata)) and self._frames.get(found[1]):
            return self._frames[found[1]]
        found = re.search(r'\bsource_file="([^"]*)" source_line=(\d{1,9})', metadata)
        return Location(found[1], int(found[2])) if found else None


def scope_of(node: Node) -> tuple[str, ...]:
    """The layers and transformations around it, from the outermost, as JAX and others write them in `op_name`."""
    metadata = node.attributes.get("metadata")
    return _scope_in(metadata.text) if isinstance(metadata, Verbatim) else ()


@lru_cache(4096)
def _scope_in(metadata: str) -> tuple[str, ...]:
    found = re.search(r'\bop_name="([^"\[;]*)', metadata)
    return tuple(filter(None, found[1].split("/")[:-1])) if found else ()
