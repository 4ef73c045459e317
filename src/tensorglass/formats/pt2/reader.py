"""From the bytes of a `.pt2` file to a module, by way of a `torch.export.ExportedProgram` made of checked parts."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._export.serde import schema, serialize
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from tensorglass.formats.pt2.archive import Archive
from tensorglass.formats.pt2.programs import decompose, first_line, module_of
from tensorglass.formats.pt2.validation import Validator
from tensorglass.formats.pt2.weights import TensorFolder
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module


def read_pt2(data: bytes, file: str) -> Module:
    """Validate, deserialise, decompose and import the program in an archive."""
    validator = Validator()
    with _silencing_pytorch():
        try:
            program = _exported_program(Archive(data), validator)
        except Error as error:
            raise Error(f"cannot load this .pt2 file: {error.message}", Location(file), error.notes) from None
        except Exception as error:  # PyTorch has no type of its own for a graph that makes no sense
            raise Error(f"cannot load this .pt2 file: {_root_cause(error)}", Location(file)) from None
        with _contained_tracing(validator.has_custom_ops):
            program = decompose(program, file)
    return module_of(program, file, validator.original_names)


def _exported_program(archive: Archive, validator: Validator) -> Any:
    name = archive.program_name()
    program = validator.program(archive.read_json(f"models/{name}.json"))
    signature = program.graph_module.signature
    program.graph_module.module_call_graph = [schema.ModuleCallEntry("", _flat_call_signature(signature))]

    weight_folder, constant_folder = TensorFolder(archive, name, "weights"), TensorFolder(archive, name, "constants")
    state_dict, constants = {}, {}
    for spec in signature.input_specs:
        if spec.type == "parameter":
            target, is_state = spec.value.parameter_name, True
        elif spec.type == "buffer":
            target, is_state = spec.value.buffer_name, spec.value.persistent
        elif spec.type == "tensor_constant":
            target, is_state = spec.value.tensor_constant_name, False
        else:
            continue
        if is_state:
            state_dict[target] = weight_folder.tensor(validator.original_names[target])
        else:
            constants[target] = constant_folder.tensor(validator.original_names[target])

    # PyTorch takes each key for a symbol, and later fails on that of a derived dimension, such as `2*s0`.
    expressions = validator.expressions_by_text()
    ranges = {expressions[text]: bounds for text, bounds in program.range_constraints.items() if text in expressions}
    program.range_constraints = {str(size): bounds for size, bounds in ranges.items() if size.is_Symbol}
    exported = serialize.ExportedProgramDeserializer().deserialize(program, state_dict, constants)
    _restore_ranges(exported, ranges)
    return exported


def _restore_ranges(exported: Any, ranges: dict[Any, Any]) -> None:
    """Give the program all the ranges of its file, those of derived dimensions included."""
    exported.range_constraints.clear()
    for size, bounds in ranges.items():
        lower = -int_oo if bounds.min_val is None else bounds.min_val
        upper = int_oo if bounds.max_val is None else bounds.max_val
        exported.range_constraints[size] = ValueRanges(lower, upper)


def _flat_call_signature(signature: Any) -> Any:
    """A call with flat inputs and outputs, as a module has. The file's own names the classes that they nest in."""
    input_names = []
    for position, spec in enumerate(signature.input_specs):
        if spec.type == "constant_input":
            input_names.append(spec.value.name or f"constant_{position}")
        elif spec.type == "user_input":
            argument = spec.value.arg
            input_names.append(argument.value.name if argument.type == "as_tensor" else argument.value.as_name)
    outputs = [0 for spec in signature.output_specs if spec.type in ("user_output", "loss_output")]
    in_spec = pytree.treespec_dumps(pytree.tree_structure((tuple(input_names), {})))
    out_spec = pytree.treespec_dumps(pytree.tree_structure(tuple(outputs)))
    return schema.ModuleCallSignature([], [], in_spec, out_spec, input_names)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, KeyError):
        return f"the graph uses {error}, which it does not define"
    return first_line(error)[:200]


@contextmanager
def _contained_tracing(has_custom_ops: bool) -> Iterator[None]:
    """Keep the tracing of a file's graph from running a custom op's kernel, and from leaving a `vmap` open."""
    with ExitStack() as stack:
        if has_custom_ops:
            # Both tracers fold small constants by running the real kernel.
            for tracer in fake_tensor, proxy_tensor:
                stack.enter_context(patch.object(tracer, "CONSTANT_NUMEL_LIMIT", -1))
        depth = torch._C._functorch.get_dynamic_layer_stack_depth()
        stack.callback(torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth, depth)
        yield


@contextmanager
def _silencing_pytorch() -> Iterator[None]:
    """Drop what PyTorch logs on this thread. It logs a traceback before it raises the error that we report."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch.")]
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_of_another_thread)
            stack.callback(logger.removeFilter, is_of_another_thread)
        yield
