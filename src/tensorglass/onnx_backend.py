"""ONNX's standard interface for back ends, on native code. It needs the extra `onnx`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.compiler import compile
from tensorglass.formats.files import load
from tensorglass.importers.dialects import extra
from tensorglass.ir.errors import Error, counted
from tensorglass.runtime.devices import DEVICES
from tensorglass.runtime.programs import Program

extra("onnx", "tensorglass.onnx_backend")

import onnx  # noqa: E402
from onnx.backend.base import BackendRep, namedtupledict  # noqa: E402

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Model = onnx.ModelProto | str | os.PathLike[str]


class _Prepared(BackendRep):
    def __init__(self, program: Program, outputs: Sequence[str]) -> None:
        self._program, self._count, self._results = program, len(outputs), namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The inputs are a list, a dictionary by name, or one array. A sequence is a list of arrays."""
        if isinstance(inputs, Mapping):
            result = self._program(**{name: _ours(value) for name, value in inputs.items()})
        else:
            result = self._program(*map(_ours, inputs if isinstance(inputs, list | tuple) else [inputs]))
        values = [result] if self._count == 1 else result
        results: tuple[Any, ...] = self._results(*(list(x) if isinstance(x, tuple) else x for x in values))
        return results


def _ours(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def supports_device(device: str) -> bool:
    """CUDA stands for the current GPU, if there is one."""
    try:
        _backend_for(device)
    except Error:
        return False
    return True


def _backend_for(device: str) -> str:
    if (name := device.lower().removesuffix(":0")) not in DEVICES:
        raise Error(f"there is no device {device}; there are CPU and CUDA")
    DEVICES[name](1)
    return name


def is_compatible(model: Model, device: str = "CPU", **options: Any) -> bool:
    """Only the device is looked at. `prepare` says why a model cannot be run."""
    return supports_device(device)


def prepare(model: Model, device: str = "CPU", **options: Any) -> BackendRep:
    """Compile a model, or the file of one. Of the options, `threads` and `fast_math` go to `tensorglass.compile`."""
    program = compile(
        load(model),
        _backend_for(device),
        **{name: options[name] for name in ("threads", "fast_math") if name in options},
    )
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    return _Prepared(program, [output.name for output in proto.graph.output])


def run_model(model: Model, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """It has a value for each input that is not left out. The option `opset_version` is by default the newest."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) != len(names):
            raise Error(f"{node.op_type} has {counted(len(names), 'input')}, but is given {len(values)}")
        inputs = dict(zip(names, values, strict=True))
    given, wanted = ([onnx.ValueInfoProto(name=x) for x in dict.fromkeys(xs) if x] for xs in (names, node.output))
    opset = onnx.helper.make_opsetid(node.domain, options.get("opset_version", onnx.defs.onnx_opset_version()))
    model = onnx.helper.make_model(onnx.helper.make_graph([node], node.op_type, given, wanted), opset_imports=[opset])
    return run_model(
        model, {name: x if isinstance(x, list) else np.asarray(x) for name, x in inputs.items()}, device, **options
    )
