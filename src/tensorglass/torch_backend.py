"""What `torch.compile(model, backend="tensorglass")` calls. It is found through an entry point, and is not public.

Weights are inputs like any other and are read at each call, so they can never be stale.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tensorglass.compiler import compile
from tensorglass.importers.aten import storage
from tensorglass.importers.aten.losses import replace_losses
from tensorglass.importers.aten.mutation import ExactViewWrites
from tensorglass.importers.aten.ops import decompositions
from tensorglass.importers.aten.randomness import GPU_DECOMPOSITIONS, drawing, is_drawn
from tensorglass.importers.aten.range_checks import insert_range_checks
from tensorglass.importers.aten.reading import Reader
from tensorglass.importers.aten.tensors import allocate_array, array_of, size_of, tensor_of, type_of
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Atom
from tensorglass.ir.types import TensorType
from tensorglass.primitives.context import pick
from tensorglass.runtime.cpu.routines import address_of
from tensorglass.runtime.cuda import torch_tensors
from tensorglass.runtime.cuda.device import placed
from tensorglass.runtime.outputs import Allocator, output_allocator
from tensorglass.system.resources import available_cores
from tensorglass.tracing import graph

_FILE = "<torch.compile>"
_NO_VIEW = None, None, None

_Values = dict[fx.Node, Any]


def backend(traced: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Any:
    """`options` go to `tensorglass.compile`. By default it takes PyTorch's threads, within the CPU quota."""
    threads = min(torch.get_num_threads(), available_cores())
    compiler = partial(_Compiled, {"threads": threads, **(options or {})})
    values = (*examples, *(node.meta.get("example_value") for node in traced.graph.nodes))
    on_gpu = any(map(torch_tensors.is_on_a_gpu, values))
    for module in (x for x in traced.modules() if isinstance(x, fx.GraphModule)):  # branches and checkpoints too
        insert_range_checks(module)
        replace_losses(module)
        if on_gpu:
            torch_tensors.keep_memory_orders(module)
    table = decompositions() | GPU_DECOMPOSITIONS if on_gpu else decompositions()
    with torch_tensors.without_vendor_ops() if on_gpu else nullcontext(), ExactViewWrites():
        return aot_autograd(fw_compiler=compiler, decompositions=table)(traced, examples)


def _is_size(example: Any) -> bool:
    """Whether it is a symbol that is never negative, as ours are."""
    if not (isinstance(example, torch.SymInt) and example.node.expr.is_Symbol):
        return False
    return bool(example.node.shape_env.bound_sympy(example.node.expr).lower >= 0)


class _Compiled:
    """One forward or backward graph.

    PyTorch draws the random numbers first. An output that is a view is taken by PyTorch too, from the
    tensor that owns the memory, so that it has the aliases and the strides that it has in eager mode.
    """

    def __init__(self, options: Mapping[str, Any], traced: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._boxed_call = True  # it takes one list; PyTorch's wrappers copy only the attributes of the instance
        reader, nodes = Reader(traced, _FILE), traced.graph.nodes
        self._placeholders = traced.graph.find_nodes(op="placeholder")
        given = zip(self._placeholders, examples, strict=True)
        self._inputs = {node: _input(reader, node, node.meta.get("val", example)) for node, example in given}
        self._draws = {node: drawing(node, reader.scalars) for node in nodes if is_drawn(node.target)}
        self._inputs |= {node: _input(reader, node, node.meta["val"]) for node in self._draws}
        self._symbols = _sources_of_symbols(self._placeholders) if self._draws else {}
        self._offsets = _relied_offsets(nodes)
        self._outputs, self._views, computed = reader.read(), *_needed(nodes, self._inputs)
        self._results = {node: _permutation_back(node) for node in computed}
        results = [graph.transpose(reader.operand(node), _order(node)) for node in computed]
        spare = [graph.constant(True)] if reader.checks else []  # to carry them, since the others may be empty
        self._gpu = torch_tensors.gpu_of(node.meta.get("val") for node in nodes)
        options = {"backend": "cuda" if self._gpu else "cpu", **options}
        self._allocate = _allocator(options["backend"], self._gpu)
        with torch_tensors.on_current_stream(self._gpu):
            self.program = compile(reader.module(results + spare), **options)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        values: _Values = dict(zip(self._placeholders, inputs, strict=True))
        for node in (node for node, offset in self._offsets.items() if values[node].storage_offset() != offset):
            raise Error(f"as_strided was compiled for an input at offset {self._offsets[node]}; clone the input")
        values |= self._drawn(values)
        with torch_tensors.on_current_stream(self._gpu):
            values |= self._computed(values)
        for node in self._views:
            positional, named = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*positional, **named)
        return list(fx.map_arg(self._outputs, values.__getitem__))

    def _drawn(self, values: _Values) -> _Values:
        sources = self._symbols.items()
        known = {x: values[node] if axis is None else values[node].shape[axis] for x, (node, axis) in sources}
        return {node: draw(known) for node, draw in self._draws.items()}

    def _computed(self, values: _Values) -> _Values:
        arguments = [convert(values[node]) for node, convert in self._inputs.items()]
        previous = output_allocator.set(self._allocate)
        try:
            arrays = self.program(*arguments)
        finally:
            output_allocator.reset(previous)
        each = zip(self._results.items(), arrays if isinstance(arrays, tuple) else [arrays], strict=False)
        return {node: _output(x, node.meta["val"], order) for (node, order), x in each}


def _allocator(backend: str, gpu: torch.device | None) -> Allocator | None:
    """What puts a program's outputs straight into tensors, if it runs on the device where they belong."""
    if gpu is None:
        return None if backend == "cuda" else allocate_array
    return partial(torch_tensors.allocate_array, gpu) if backend == "cuda" else None


def _input(reader: Reader, node: fx.Node, example: Any) -> Callable[[Any], Any]:
    """Give it a parameter, and say how a value becomes its argument."""
    if _is_size(example):  # it comes as the shape of an empty tensor
        reader.parameter(node.name, TensorType(dtypes.pred, (0, size_of(example))))
        return lambda size: np.empty((0, size), bool)
    if not isinstance(type := type_of(example), TensorType):
        raise Error(f"the input {node.name} is not a tensor or a number")
    order = storage.memory_order(example) if isinstance(example, torch.Tensor) else ()
    stored = reader.parameter(node.name, TensorType(type.dtype, pick(type.shape, order)))
    reader.give(node, graph.transpose(stored, storage.inverse(order)))
    if not isinstance(example, torch.Tensor):
        return np.asarray
    if torch_tensors.is_on_a_gpu(example):
        return partial(torch_tensors.device_array_of, order=order)
    is_fixed = all(isinstance(n, int) for n in (*example.shape, *example.stride()))
    return _LastView(order).of if is_fixed else lambda tensor: array_of(tensor).transpose(order)


class _LastView:
    """A model gives the same hundreds of weights to each call, and making a view of one takes microseconds.

    A resize may free the memory under the last view, so that is used only for a tensor that is at its address now.
    """

    def __init__(self, order: Sequence[int]) -> None:
        self._order = order
        self._last: tuple[object, int | None, Any] = _NO_VIEW

    def of(self, tensor: torch.Tensor) -> Any:
        _, address, array = self._last
        if address != tensor.data_ptr():  # PyTorch's guards have tested all else
            array = array_of(tensor.detach()).transpose(self._order)  # an alias, so that `tensor` can die
            if address_of(array) == tensor.data_ptr():  # a copy could go stale
                self._last = weakref.ref(tensor, self._forget), tensor.data_ptr(), array
        return array

    def _forget(self, _: object) -> None:
        self._last = _NO_VIEW


def _output(array: Any, example: Any, order: Sequence[int] | None) -> Any:
    if not isinstance(example, torch.Tensor):
        return np.asarray(array).item()
    if torch_tensors.is_on_a_gpu(example):
        tensor = torch_tensors.tensor_on_gpu(placed(array), example.device)
    else:
        tensor = tensor_of(np.asarray(array))
    if order is None:
        return tensor
    return tensor.permute(order).detach()  # autograd would forbid changing a view in place


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor)


def _order(node: fx.Node) -> tuple[int, ...]:
    return storage.memory_order(node.meta["val"]) if _is_tensor(node) else ()


def _permutation_back(node: fx.Node) -> tuple[int, ...] | None:
    """What turns a result from its order in memory to its order of axes, or None if those are the same."""
    order = _order(node)
    return None if list(order) == sorted(order) else storage.inverse(order)


def _needed(nodes: Sequence[fx.Node], given: Mapping[fx.Node, Any]) -> tuple[list[fx.Node], list[fx.Node]]:
    """For the outputs: the views to take, and what the program must compute."""
    needed: set[fx.Node] = set()
    for node in reversed(nodes):
        if node.op == "output" or (node in needed and storage.is_view(node)):
            needed.update(node.all_input_nodes)
    wanted = [node for node in nodes if node in needed and node not in given]
    return [node for node in wanted if storage.is_view(node)], [node for node in wanted if not storage.is_view(node)]


def _sources_of_symbols(placeholders: Sequence[fx.Node]) -> dict[Atom, tuple[fx.Node, int | None]]:
    """An input that is each symbol, or has it as the size of an axis."""
    found: dict[Atom, tuple[fx.Node, int | None]] = {}
    for node in placeholders:
        example = node.meta.get("val")
        for axis, extent in enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]:
            if isinstance(extent, torch.SymInt) and (symbol := sizes.as_atom(size_of(extent))):
                found[symbol] = node, axis
    return found


def _relied_offsets(nodes: Sequence[fx.Node]) -> dict[fx.Node, int]:
    """`as_strided` may count from the start of an input's storage, and PyTorch does not guard where that is."""
    counting = [x for x in nodes if storage.is_read_by(x) and storage.has_offset(x)]
    inputs = [x for x in map(storage.owner, (node.args[0] for node in counting)) if x.op == "placeholder"]
    return {x: offset for x in inputs if isinstance(offset := x.meta["val"].storage_offset(), int)}
