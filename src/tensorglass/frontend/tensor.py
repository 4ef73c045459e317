"""A lazy tensor. Operations only build a graph, which is compiled when its values are asked for."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tensorglass.compiler import Compilation
from tensorglass.frontend.lazy import DATA, TRACED, data_node, function_for, module_for, program_for
from tensorglass.frontend.operands import caller, is_number, mistake, to_array, to_dtype
from tensorglass.frontend.operators import Operators
from tensorglass.frontend.scheduled import ScheduledKernel, scheduled_kernels
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import estimate
from tensorglass.ir.types import TensorType
from tensorglass.tracing import SURFACE, graph
from tensorglass.tracing.surface import default_dtype, literal
from tensorglass.tracing.templates import Templates


class Tensor(Operators):
    """An immutable array with NumPy's spelling, which computes nothing until `numpy()` is called."""

    def __init__(self, data: Any, dtype: Any = None) -> None:
        """Make a tensor from an array, a number or nested lists. The data is copied."""
        if isinstance(data, Tensor):
            self._node: Node = (data if dtype is None else data.astype(dtype)).node
        else:
            self._node = data_node(to_array(data, dtype), caller())

    @staticmethod
    def _of(node: Node) -> Tensor:
        tensor = Tensor.__new__(Tensor)
        tensor._node = node
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the nodes with operands first, so that the pickler need not recurse."""
        return Tensor._of_last, (list(post_order([self._node])),)

    @staticmethod
    def _of_last(nodes: list[Node]) -> Tensor:
        return Tensor._of(nodes[-1])

    # Creation

    @staticmethod
    def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
        """A tensor of this shape that repeats a value."""
        value = Tensor(fill_value, dtype)
        if not (value.shape or isinstance(fill_value, Tensor)):
            value = Tensor._of(graph.constant(value.numpy()))  # compiled in, rather than passed as an input
        filled: Tensor = value.broadcast_to(shape)
        return filled

    @staticmethod
    def zeros(shape: Any, dtype: Any = None) -> Tensor:
        return Tensor.full(shape, 0, dtype or float)

    @staticmethod
    def ones(shape: Any, dtype: Any = None) -> Tensor:
        return Tensor.full(shape, 1, dtype or float)

    @staticmethod
    def arange(start: float, stop: float | None = None, step: float = 1, dtype: Any = None) -> Tensor:
        """Evenly spaced numbers from `start` up to but without `stop`, as NumPy's `arange` gives them."""
        if stop is None:
            start, stop = 0, start
        if not (step and all(isinstance(x, Real) and math.isfinite(x) for x in (start, stop, step))):
            raise mistake("arange needs finite numbers, and a step that is not 0")
        is_whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
        wanted = to_dtype(dtype or (int if is_whole else float))
        if is_whole:
            count = len(range(int(start), int(stop), int(step)))
            exact = dtypes.s32 if wanted is dtypes.s32 else dtypes.s64
            if count and wanted.kind in Kind.INTEGER:
                to_array([int(start), int(start + (count - 1) * step)], wanted)  # both ends must fit
        else:
            count = max(0, math.ceil((stop - start) / step))
            exact = dtypes.f64
        values = Tensor._of(Node("iota", (), {"iota_dimension": 0}, TensorType(exact, (count,)), location=caller()))
        start, step = (np.asarray(number).item() for number in (start, step))
        return Tensor(values if (start, step) == (0, 1) else values * step + start, wanted)

    # What is known without computing

    @property
    def node(self) -> Node:
        return self._node

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(estimate, self._node.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        if self._node.op != DATA:
            return f"<Tensor {self._node.type}, not yet computed>"
        return f"Tensor({np.array2string(self._values(), separator=', ', prefix='Tensor(')}, {self._node.dtype})"

    def module(self) -> Module:
        """The tensor's graph, with a parameter for each array that it starts from."""
        return module_for(function_for(self._node)[0])

    def schedule(self) -> list[ScheduledKernel]:
        """The kernels that `numpy()` would run, in order."""
        return scheduled_kernels(Compilation(self.module()))

    # Computing

    def numpy(self) -> Array:
        """Compute the values, once, and return them in an array that is the caller's own."""
        return self._values().copy()

    def _values(self) -> Array:
        """The tensor's own array, not a copy. The first call compiles and runs the graph, and then drops it."""
        if self._node.op != DATA:
            function, leaves = function_for(self._node)
            if any(leaf.op == TRACED for leaf in leaves):
                raise mistake("the values of an argument are not known while jit traces a function")
            values = program_for(function)(*(leaf.attributes["value"] for leaf in leaves))
            self._node = data_node(values, self._node.location)
        array: Array = self._node.attributes["value"]
        return array

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise mistake(f"only a tensor of one element is a number, and this is {self._node.type}")
        return self._values().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(self._values())

    def __format__(self, specification: str) -> str:
        return format(self._values(), specification) if specification else repr(self)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            view = self._values().view()
            view.flags.writeable = False
            return np.asarray(view, dtype, copy=False)
        return np.array(self._values(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    # Operations

    def _apply(self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        location = caller()
        try:
            nodes = _promoted(op, [x if is_number(x) else Tensor(x).node for x in operands])
            template = Templates().of(Node(op, (), attributes), [node.type for node in nodes])
        except Error as error:
            raise error.at(location) from None
        result = template.copy(nodes, Node(op, location=location))[-1]
        if not all(isinstance(extent, int) for extent in result.shape):
            raise mistake(f"a Tensor has no symbolic sizes, but this would be {result.type}")
        return Tensor._of(result.operands[0] if result.op == "copy" else result)


def _promoted(op: str, operands: Sequence[Any]) -> list[Node]:
    """Type promotion: turn numbers into nodes, and convert the operands that must share a dtype (the op's peers)."""
    record = SURFACE[op]
    peers = record.peers_in(range(len(operands)))
    dtype = _common_dtype([operands[position] for position in peers], record.needs_floats)
    if op in ("ops.pad", "ops.full_like") and isinstance(operands[0], Node):
        dtype = operands[0].dtype  # the value only fills it
    other_dtype = dtypes.pred if op == "ops.where" else None
    nodes = []
    for position, operand in enumerate(operands):
        wanted = dtype if position in peers else other_dtype
        if is_number(operand):
            nodes.append(literal(operand, TensorType(wanted or default_dtype(operand))))
        elif wanted in (None, operand.dtype):
            nodes.append(operand)
        else:
            nodes.append(Node("convert", (operand,), {}, TensorType(wanted, operand.shape), location=caller()))
    return nodes


def _common_dtype(operands: Sequence[Any], needs_floats: bool) -> DType:
    """The dtype that NumPy would promote to, but with 32 bits where NumPy would default to 64."""
    tensors = [operand.dtype.numpy for operand in operands if isinstance(operand, Node)]
    numbers = {default_dtype(operand) for operand in operands if is_number(operand)}
    try:
        dtype = dtypes.FROM_NUMPY[np.result_type(*tensors)] if tensors else dtypes.pred
    except TypeError:  # NumPy relates bf16 to few other dtypes
        dtype = dtypes.f32
    if dtype.kind in Kind.BITS and (needs_floats or dtypes.f32 in numbers):
        return dtypes.f64 if dtype.bits == 64 else dtypes.f32
    return dtypes.s32 if dtype is dtypes.pred and dtypes.s32 in numbers else dtype
