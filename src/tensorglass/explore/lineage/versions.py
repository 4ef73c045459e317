"""Which code the views show of an imported model: the version and the regions that a call would run."""

from collections.abc import Mapping

import numpy as np

from tensorglass.compiler import Compilation
from tensorglass.explore.measures import Ruler
from tensorglass.importers.context import IMPORT
from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Region, ResumePoint
from tensorglass.ir.modules import Module
from tensorglass.ir.specialisation import symbols_in


def version_at(compilation: Compilation, sizes: Mapping[str, int] | None) -> Compilation:
    """The compilation that a first call with these sizes gets. Only an imported model is specialised to them."""
    if not (sizes and is_foreign(compilation.input)):
        return compilation
    ruler, parameters = Ruler(sizes), compilation.input.entry.parameters
    symbols = (symbol for node in parameters for symbol in symbols_in(node.type))
    return compilation.specialised({symbol: ruler.size(symbol.size) for symbol in symbols})


def regions_of(version: Compilation) -> list[Compilation]:
    """A compilation for each region of a version that has code, or the version itself if only a call can tell those."""
    if not is_foreign(version.input):
        return [version]
    model = version.stage("bound")
    with version.blaming(IMPORT):
        regions = _foreseen_regions(model)
    return [version.of_region(region) for region in regions if region.has_work] if regions else [version]


def _foreseen_regions(model: Module) -> list[Region] | None:
    """The regions of a model whose graph breaks all ask for sizes. Those become symbols, so any answer will do."""
    regions = []
    point = ResumePoint.start(model)
    while region := point.speculate():
        regions.append(region)
        if not region.graph_break:
            return regions
        if not region.graph_break.is_of_sizes:
            break
        shape = [Ruler().size(size) for size in region.graph_break.node.shape]
        point = region.resume_with(np.ones(shape, np.int64))
    return None
