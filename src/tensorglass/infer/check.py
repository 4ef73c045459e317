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
    """Also returns what could not be proved of symbolic sizes, which must be tested at each call."""
    if not isinstance(module, Module):
        raise Error(f"check takes a module, not {type(module).__name__}; load, parse and Builder make one")
    try:
        if is_foreign(module):
            return Overview(module).typed(), []
        functions = module.functions.values()
        is_open = any(_is_of_the_language(function.returns) for function in functions)
        if is_open or any(_needs_inference(node, module) for function in functions for node in function.nodes):
            return verify(*elaborate(module))
        return verify(module)
    except Error as error:
        raise error.at(module.entry.location) from None
    except RecursionError:
        raise Error("types are nested too deeply", module.entry.location) from None


def _needs_inference(node: Node, module: Module) -> bool:
    """Otherwise each type follows from those before it, as in HLO, and the checker alone is far quicker."""
    if node.op == "call":
        callee = module.functions.get(getattr(node.attributes.get("to_apply"), "name", ""))
        return callee is not None and (node.type is UNKNOWN or bool(symbols_in(callee.type)))
    if node.op == "literal" or node.op in OPS_BEYOND_HLO or node.op.startswith(PREFIX):
        return True
    return node.op == "parameter" if node.type is UNKNOWN else _is_of_the_language(node.type)


def _is_of_the_language(type: Type) -> bool:
    return not is_plain(type) and any(isinstance(x, DataType | FunctionType | TypeVariable) for x in types_in(type))
