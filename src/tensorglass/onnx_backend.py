"""ONNX's standard interface for back ends, on native code. It needs the extra `onnx`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.formats.files import load
from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error, counted
from tensorglass.runtime.devices import DEVICES
from tensorglass.runtime.programs import Program, compile

extra("onnx", "tensorglass.onnx_backend")

import onnx  # noqa: E402
from onnx.backend.base import BackendRep, namedtupledict  # noqa: E402

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Model = onnx.ModelProto | str | os.PathLike[str]


class _PreparedModel(BackendRep):
    """A compiled model, which returns its outputs as a tuple that can also be indexed by name."""

    def __init__(self, program: Program, outputs: Sequence[str]) -> None:
        self._program = program
        self._output_count = len(outputs)
        self._outputs_type = namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Run the model on a list of inputs, a dictionary by name, or one array. An ONNX sequence is a list."""
        if isinstance(inputs, Mapping):
            result = self._program(**{name: _from_onnx(value) for name, value in inputs.items()})
        else:
            result = self._program(*map(_from_onnx, _positional(inputs)))
        values = [result] if self._output_count == 1 else result
        results: tuple[Any, ...] = self._outputs_type(*map(_to_onnx, values))
        return results


def _positional(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, list | tuple) else [inputs]


def _from_onnx(value: Any) -> Any:
    """A value as a program takes it, where a sequence is a tuple."""
    return tuple(value) if isinstance(value, list) else value


def _to_onnx(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def supports_device(device: str) -> bool:
    """Whether this machine can run models on "CPU" or on "CUDA", which stands for the current GPU."""
    try:
        _backend_for(device)
    except Error:
        return False
    return True


def _backend_for(device: str) -> str:
    name = device.lower().removesuffix(":0")
    if name not in DEVICES:
        raise Error(f"there is no device {device}; there are CPU and CUDA")
    DEVICES[name](1)  # which raises an error if this machine has no such device
    return name


def is_compatible(model: Model, device: str = "CPU", **options: Any) -> bool:
    """Whether the device is supported. The model is not examined: `prepare` says why one cannot be run."""
    return supports_device(device)


def prepare(model: Model, device: str = "CPU", **options: Any) -> BackendRep:
    """Compile a model, or the file of one. Of the options, `threads` and `fast_math` go to `tensorglass.compile`."""
    compile_options = {name: options[name] for name in ("threads", "fast_math") if name in options}
    program = compile(load(model), _backend_for(device), **compile_options)
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    return _PreparedModel(program, [output.name for output in proto.graph.output])


def run_model(model: Model, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Compile a model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """Run one node, given a value for each input that it does not omit.

    The option `opset_version` is by default the newest.
    """
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        values = _positional(inputs)
        if len(values) != len(names):
            raise Error(f"{node.op_type} has {counted(len(names), 'input')}, but is given {len(values)}")
        inputs = dict(zip(names, values, strict=True))
    version = options.get("opset_version", onnx.defs.onnx_opset_version())
    graph = onnx.helper.make_graph([node], node.op_type, _untyped(names), _untyped(node.output))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
    arrays = {name: value if isinstance(value, list) else np.asarray(value) for name, value in inputs.items()}
    return run_model(model, arrays, device, **options)


def _untyped(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
