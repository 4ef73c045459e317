"""A program of `torch.export` as a module.

Weights become constants. One that the program changes is an input with a default instead. The new
value of whatever it changes, a weight or an input, follows its own outputs.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument

from tensorglass.importers.aten.ops import decomposed
from tensorglass.importers.aten.reading import Reader
from tensorglass.importers.aten.tensors import array_of, type_of
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.sizes import Size


def decompose(program: Any, file: str) -> Any:
    """Trace the program again on fake tensors, into one without mutation whose ops are those that we define."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's own insides
            return decomposed(program)
    except Exception as error:  # of whatever type an op's decomposition raises
        raise Error(f"PyTorch cannot decompose this program: {first_line(error)}", Location(file)) from error


def module_of(program: Any, file: str, original_names: Mapping[str, str]) -> Module:
    """Convert a decomposed program. `original_names` has the true name of each weight that it holds under an alias."""
    reader = Reader(program.graph_module, file)
    _give_inputs(reader, program, original_names)
    outputs = zip(reader.read(), program.graph_signature.output_specs, strict=True)
    in_order = [value for value, spec in sorted(outputs, key=lambda pair: pair[1].target is not None)]
    results = [reader.operand(value) for value in in_order if value is not None]
    limits = tuple(_limits(reader, program))
    return reader.module(results, **({"requires": limits} if limits else {}))


def first_line(error: BaseException) -> str:
    """A one-line description of one of PyTorch's exceptions."""
    return str(error).partition("\n")[0] or type(error).__name__


def _give_inputs(reader: Reader, program: Any, original_names: Mapping[str, str]) -> None:
    signature, state = program.graph_signature, {**program.state_dict, **program.constants}
    changed = {spec.target for spec in signature.output_specs}
    inputs = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    for node, spec in sorted(inputs, key=lambda pair: pair[1].target is not None):
        type = type_of(node.meta.get("val"))
        if spec.target is None:
            if not isinstance(spec.arg, ConstantArgument):
                reader.give(node, reader.parameter(node.name, type))
            continue
        name, weight = original_names.get(spec.target, spec.target), state[spec.target]
        if not isinstance(weight, torch.Tensor):
            raise Error(f"{name} is not a tensor", Location(reader.file))
        if spec.target in changed:
            reader.give(node, reader.parameter(name, type, default=array_of(weight.cpu()).copy()))
        else:
            reader.give(node, reader.constant(name, weight))


def _limits(reader: Reader, program: Any) -> Iterator[tuple[Size, Size]]:
    """The ranges of the sizes, as pairs `a <= b`. PyTorch writes a least size of 2 where it also allows 0 and 1."""
    for expression, bounds in program.range_constraints.items():
        if (size := reader.scalars.size(expression)) is None:
            continue
        if bounds.lower > 2:
            yield int(bounds.lower), size
        if bounds.upper < 2**62:
            yield size, int(bounds.upper)
