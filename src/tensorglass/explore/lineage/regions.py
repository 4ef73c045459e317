"""Which code the views show of an imported model: the regions that a call would run."""

import numpy as np

from tensorglass.compiler import Compilation
from tensorglass.explore.measures import Ruler
from tensorglass.importers.context import IMPORT
from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Region, ResumePoint
from tensorglass.ir.modules import Module


def regions_of(whole: Compilation) -> list[Compilation]:
    """A compilation for each region of a model that has code, or that of the whole if only a call can tell those."""
    if not is_foreign(whole.input):
        return [whole]
    model = whole.stage("bound")
    with whole.blaming(IMPORT):
        regions = _foreseen_regions(model)
    return [whole.of_region(region) for region in regions if region.has_work] if regions else [whole]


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
