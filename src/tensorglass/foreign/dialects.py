"""Which ops are foreign, and where their expansions are."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tensorglass.foreign.context import Context
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.system.forking import import_lazily

OPSETS = "onnx_opsets"
"""The attribute of a module that gives the version of each ONNX domain."""
TORCH = "torch_version"
"""The attribute of a module that PyTorch made, whose custom ops may have any prefix."""
_PACKAGES = {"onnx.": "onnx", "ai.onnx.": "onnx", "aten.": "aten", "prims.": "aten", "higher_order.": "aten"}
_PREFIXES = tuple(_PACKAGES)

Expansion = Callable[[Context, Node, list[Any]], Any]
"""From a foreign node and the values of its operands, as `Context.wrap` gives them, to its own value."""


def is_foreign(module: Module) -> bool:
    nodes = (node for function in module.functions.values() for node in function.nodes)
    return bool({OPSETS, TORCH} & module.attributes.keys()) or any(node.op.startswith(_PREFIXES) for node in nodes)


def extra(name: str, purpose: str) -> ModuleType:
    """An optional package."""
    try:
        return import_lazily(name)
    except ImportError:
        raise Error(f"{purpose} needs {name}; install it with: pip install 'tensorglass[{name}]'") from None


def expansion_of(node: Node, module: Module) -> Expansion | None:
    package = next((name for prefix, name in _PACKAGES.items() if node.op.startswith(prefix)), None)
    if package is None:
        return None
    extra("onnx" if package == "onnx" else "torch", f"the op {node.op}")
    found: Expansion | None = import_lazily(f"tensorglass.foreign.{package}.ops").expansion_of(node, module)
    return found
