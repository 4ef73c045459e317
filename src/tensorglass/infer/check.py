"""`check`: infer what was left out, elaborate it to primitives, and verify every node."""

from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Overview
from tensorglass.infer.checker import verify
from tensorglass.infer.elaboration import elaborate
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import UNKNOWN, DataType, FunctionType, Type, TypeVariable, is_plain, types_in
from tensorglass.primitives.context import Condition
from tensorglass.primitives.language import OPS_BEYOND_HLO
from tensorglass.tracing.surface import PREFIX


def check(module: Module) -> Module:
    """The module with its types inferred and verified, and with primitives in place of surface ops.

    A generic function stays as it was written, and gets a copy for each way in which it is used.
    The ops of ONNX and PyTorch stay too.
    Raises one `Error` for all that is wrong.
    """
    return check_with_conditions(module)[0]


def check_with_conditions(module: Module) -> tuple[Module, list[Condition]]:
    """The checked module, and what could not be proved of its symbolic sizes, which each call must test."""
    if not isinstance(module, Module):
        raise Error(f"check takes a module, not {type(module).__name__}; load, parse and Builder make one")
    try:
        if is_foreign(module):
            return Overview(module).typed(), []
        if _needs_inference(module):
            elaborated, generic = elaborate(module)
            return verify(elaborated, generic)
        return verify(module)
    except Error as error:
        raise error.at(module.entry.location) from None
    except RecursionError:
        raise Error("types are nested too deeply", module.entry.location) from None


def _needs_inference(module: Module) -> bool:
    """Whether some type does not simply follow from those before it. If all do, the checker alone is far quicker."""
    functions = module.functions.values()
    if any(_is_beyond_hlo(function.returns) for function in functions):
        return True
    return any(_node_needs_inference(node, module) for function in functions for node in function.nodes)


def _node_needs_inference(node: Node, module: Module) -> bool:
    if node.op == "call":
        callee_name = getattr(node.attributes.get("to_apply"), "name", "")  # the checker reports a malformed call
        callee = module.functions.get(callee_name)
        return callee is not None and (node.type is UNKNOWN or bool(symbols_in(callee.type)))
    if node.op == "literal" or node.op in OPS_BEYOND_HLO or node.op.startswith(PREFIX):
        return True
    if node.type is UNKNOWN:
        return node.op == "parameter"
    return _is_beyond_hlo(node.type)


def _is_beyond_hlo(type: Type) -> bool:
    """Whether a type has algebraic data, a function or a type variable in it."""
    if is_plain(type):
        return False
    return any(isinstance(part, DataType | FunctionType | TypeVariable) for part in types_in(type))
