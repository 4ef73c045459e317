"""Evaluating functions node by node, with the NumPy reference of each op."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorglass.interpreter.driver import Driver
from tensorglass.interpreter.kernels import run_kernel
from tensorglass.ir.attributes import map_parts
from tensorglass.ir.dtypes import Array
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Atom
from tensorglass.ir.specialisation import specialise
from tensorglass.ir.types import tensors_in
from tensorglass.primitives import OPS
from tensorglass.primitives.context import Evaluation
from tensorglass.primitives.op import Category


class Interpreter(Driver):
    """Evaluates the functions of a checked module, for given values of its symbolic sizes."""

    def __init__(self, module: Module, sizes: Mapping[Atom, int] | None = None) -> None:
        super().__init__()
        self.sizes = sizes or {}
        self.module = specialise(module, self.sizes)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        op = OPS[node.op]
        ctx = _Evaluation(node, self)
        if op.category is Category.STRUCTURE:
            return op.reference(ctx, *operands)
        with np.errstate(all="ignore"):  # overflow and NaN are results here, not accidents
            return map_parts(op.reference(ctx, *operands), np.asarray)

    def map(self, function: Function, *arrays: Array) -> tuple[Array, ...]:
        """Apply a function of scalars to each element of some arrays: in one call, if all its ops broadcast."""
        shape = arrays[0].shape
        if all(map(_broadcasts, function.nodes)):
            results = _as_tuple(self.call(function, *arrays))
            return tuple(np.broadcast_to(result, shape) for result in results)
        outputs = tuple(np.empty(shape, type.dtype.numpy) for type in tensors_in(function.result.type))
        for index in np.ndindex(*shape):
            scalars = [np.asarray(array[index]) for array in arrays]
            results = _as_tuple(self.call(function, *scalars))
            for output, result in zip(outputs, results, strict=True):
                output[index] = result
        return outputs


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _broadcasts(node: Node) -> bool:
    """Whether a node on scalars can be given whole arrays, which NumPy then broadcasts."""
    is_plumbing = node.op in ("parameter", "constant", "tuple", "get-tuple-element")
    is_scalar = all(type.rank == 0 for type in tensors_in(node.type))
    is_elementwise = node.op in OPS and OPS[node.op].category is Category.ELEMENTWISE
    return is_scalar and (is_plumbing or is_elementwise)


class _Evaluation(Evaluation):
    """The context that an op's reference is given, through which it calls back into the interpreter."""

    def __init__(self, node: Node, interpreter: Interpreter) -> None:
        super().__init__(node, interpreter.module)
        self._interpreter = interpreter

    def launch(self, kernel: Kernel, *arguments: Any) -> Any:
        return run_kernel(kernel, arguments, self._interpreter.sizes, self._interpreter.evaluate)

    def map(self, function: Function, *arrays: Array) -> tuple[Array, ...]:
        return self._interpreter.map(function, *arrays)

    def call(self, function: Function, *arguments: Any) -> Any:
        return self._interpreter.call(function, *arguments)
