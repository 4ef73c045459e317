"""The order of computations. XLA's numbering depends on it, so it must survive the alphabetical order of `.tg`."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.ir.attributes import Reference, references_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function

ORDER = "order"
"""The attribute of a module that records the order."""
_MOST_COMPARED = 100
"""With more computations than this, recording their order is cheaper than comparing it with the default."""


def with_order(module: Module) -> Module:
    """Record the order of a module's computations in an attribute, unless it is the default order."""
    names = list(module.functions)
    if len(names) < _MOST_COMPARED and names == [function.name for function in in_order(module)]:
        return module
    return replace(module, attributes={**module.attributes, ORDER: tuple(map(Reference, names))})


def in_order(module: Module) -> Iterator[Function]:
    """The computations in printing order: callees first, then as recorded, then by name with the entry last."""
    recorded = references_in({ORDER: module.attributes.get(ORDER)})
    by_name = sorted(module.functions, key=lambda name: (name == module.entry_name, name))
    return module.callees_first([*recorded, *by_name])
