"""Evaluating loop kernels one scalar at a time: slowly, and with a bounds check on every access."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.loops import Block, Buffer, Clamped, For, If, Kernel, Local, Shuffle, Store, mask_of
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, leaves, substitute


def run_kernel(
    kernel: Kernel, arguments: Sequence[Array], sizes: Mapping[Atom, int], evaluate: Callable[..., Any]
) -> Any:
    """Run a kernel, and return its output or a tuple of them. `evaluate` computes a node from its operands."""
    run = _KernelState(kernel, sizes, evaluate)
    for buffer in kernel.outputs:
        run.allocate(buffer)
    for buffer, argument in zip(kernel.inputs, arguments, strict=True):
        run.memory[buffer] = argument.flatten()
    run.block(kernel.body)
    results = tuple(map(run.shaped, kernel.outputs))
    return results[0] if len(results) == 1 else results


class _KernelState:
    """One run of a kernel: its flat buffers, its scalars, and the values of its sizes and loop variables."""

    def __init__(self, kernel: Kernel, sizes: Mapping[Atom, int], evaluate: Callable[..., Any]) -> None:
        self.kernel = kernel
        self.evaluate = evaluate
        self.symbols = dict(sizes)
        self.values: dict[Node, Any] = {}
        self.memory: dict[Buffer, Array] = {}

    def allocate(self, buffer: Buffer) -> None:
        size = max(0, self.index(buffer.type.size))
        self.memory[buffer] = np.zeros(size, buffer.type.dtype.numpy)

    def shaped(self, buffer: Buffer) -> Array:
        shape = [self.index(extent) for extent in buffer.type.shape]
        return self.memory[buffer].reshape(shape)

    def index(self, index: Size) -> int:
        """Evaluate an index expression, including its clamped parts, which depend on data."""
        for atom in leaves(index):
            if isinstance(atom, Clamped):
                unclamped = int(self.values[atom.node])
                self.symbols[atom] = max(min(unclamped, self.index(atom.highest)), 0)
        value = substitute(index, self.symbols)
        assert isinstance(value, int)
        return value

    def checked_index(self, verb: str, buffer: Buffer, index: Size, location: Location | None) -> int:
        position = self.index(index)
        size = len(self.memory[buffer])
        if not 0 <= position < size:
            cause = f"@{self.kernel.name} {verb} %{buffer.name} out of bounds"
            raise Error(cause, location or self.kernel.location, [f"the position is {position}, of {size}"])
        return position

    def block(self, block: Block) -> None:
        """Run statements in order. Every loop runs serially, so barriers and prefetches do nothing."""
        for statement in block:
            match statement:
                case Node():
                    self.values[statement] = self.node(statement)
                case Store(buffer, index, value, location):
                    position = self.checked_index("stores to", buffer, index, location)
                    self.memory[buffer][position] = self.values[value]
                case Local(buffer):
                    self.allocate(buffer)
                case Shuffle(target, source, distance):
                    rows = self.shaped(source)  # one for each lane of a butterfly exchange
                    self.memory[target] = rows[np.arange(len(rows)) ^ distance].reshape(-1)
                case If(condition, body) if self.values[condition]:
                    self.block(body)
                case For(variable, extent, _, body):
                    for iteration in range(self.index(extent)):
                        self.symbols[variable] = iteration
                        self.block(body)

    def node(self, node: Node) -> Any:
        if node.op == "index":
            return np.asarray(self.index(node.attributes["index"])).astype(node.dtype.numpy)
        if node.op == "load":
            return self.load(node)
        return self.evaluate(node, *(self.values[operand] for operand in node.operands))

    def load(self, node: Node) -> Array:
        mask = mask_of(node)
        if mask and not self.values[mask]:
            return np.zeros((), node.dtype.numpy)
        buffer = node.attributes["buffer"]
        position = self.checked_index("loads from", buffer, node.attributes["index"], node.location)
        return np.array(self.memory[buffer][position])
