"""Which kernels are matrix products that cuBLAS can take. Their indices tell, so views of operands cost nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.loops import Buffer, Kernel, mask_of
from tensorglass.ir.nests import Axis, Nest, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, Sizes, estimate, leaves, substitute, value_of
from tensorglass.kernels.schedule.scheduler import Scheduler
from tensorglass.kernels.schedule.schedules import KernelSchedule, Schedule
from tensorglass.primitives.context import other_axes, pick

_FEWEST_PRODUCTS = 1 << 22
_SHORTEST_SIDE = 16
_HALVES = (dtypes.f16, dtypes.bf16)
_DTYPES = (*_HALVES, dtypes.f32, dtypes.f64)


def is_large_product(node: Node) -> bool:
    """Beside a smaller or a thinner one, fusing what follows it gains more."""
    if node.op != "dot" or node.dtype not in _DTYPES:
        return False
    sides = []
    for name, operand in zip(("lhs", "rhs"), node.operands, strict=True):
        batch, summed = (node.attributes.get(f"{name}_{axes}_dims", ()) for axes in ("batch", "contracting"))
        sides.append(sizes.product(pick(operand.shape, other_axes(len(operand.shape), batch, summed))))
    return _is_large(sides[0], sides[1], node.operands[0].tensor.size * sides[1])


def _is_large(rows: Size, columns: Size, products: Size) -> bool:
    return min(estimate(rows), estimate(columns)) >= _SHORTEST_SIDE and estimate(products) >= _FEWEST_PRODUCTS


class Matrix(NamedTuple):
    buffer: int
    """Its position among the kernel's."""
    dtype: str
    start: Size
    """In bytes."""
    is_transposed: bool
    leading: Size
    step: Size
    """From one of the batch to the next."""


@dataclass(frozen=True)
class Product:
    """C = A B in cuBLAS's terms, where a matrix is stored by columns."""

    counts: Sequence[Size]
    """The rows of C, its columns, the length of each sum, and the batch."""
    matrices: Sequence[Matrix]

    def suits(self, known: Sizes) -> bool:
        """Its sizes have 32 bits, and the columns of a matrix may not overlap."""
        m, n, k, batch = (value_of(count, known) for count in self.counts)
        heights = (k if self.matrices[0].is_transposed else m, n if self.matrices[1].is_transposed else k, m)
        fits = (height <= value_of(x.leading, known) < 2**31 for x, height in zip(self.matrices, heights, strict=True))
        return all(0 < count < 2**31 for count in (m, n, k, batch)) and all(fits)


_Access = tuple[Buffer, Size]


def product_in(kernel: Kernel, schedule: KernelSchedule) -> Product | None:
    nests = (schedule.original or schedule.algorithm).nests
    if schedule.is_given or len(nests) != 1 or not (accesses := _accesses(nests[0])):
        return None
    scheduler = Scheduler(Schedule.of(nests[0]))
    scheduler.normalise()
    indices = [scheduler.schedule.indices[index] for _, index in accesses]
    if not (axes := _roles(scheduler.axes(), indices)):
        return None
    m, n, k, batch = axes
    if sizes.stride(indices[2], m.symbol) != 1:  # then it is the transpose that is stored by columns
        m, n, indices[:2], accesses[:2] = n, m, indices[1::-1], accesses[1::-1]
    counts = [m.extent, n.extent, k.extent, batch.extent if batch else 1]
    matrices = [
        _matrix(kernel, buffer, index, *pair, batch)
        for (buffer, _), index, pair in zip(accesses, indices, [(m, k), (k, n), (m, n)], strict=True)
    ]
    found = [matrix for matrix in matrices if matrix]
    is_valid = len(found) == 3 and not found[2].is_transposed
    return Product(counts, found) if is_valid and _is_large(m.extent, n.extent, sizes.product(counts)) else None


def _accesses(nest: Nest) -> list[_Access] | None:
    """Of the two factors and of the result, if the nest does nothing else."""
    fold, (write, *others) = nest.fold, nest.writes
    if (
        others
        or write.guard
        or not (fold and fold.identity and (fold.updated[0].op, fold.term.op) == ("add", "multiply"))
    ):
        return None
    a, b = (_unconverted(x, x.operands[0].dtype) if x.operands else x for x in fold.term.operands)
    starts_at_zero = fold.initial[0].op == "constant" and fold.initial[0].attributes["value"] == 0
    if not (starts_at_zero and _unconverted(write.value, write.value.dtype) is fold.totals[0]):
        return None
    if any(x.op != "load" or mask_of(x) or x.operands for x in (a, b)) or not a.dtype == b.dtype in _DTYPES:
        return None
    if write.value.dtype not in (a.dtype, fold.term.dtype) or (
        a.dtype in _HALVES and fold.term.dtype is not dtypes.f32
    ):
        return None
    return [*((x.attributes["buffer"], x.attributes["index"]) for x in (a, b)), (write.buffer, write.index)]


def _unconverted(node: Node, narrower: DType) -> Node:
    """cuBLAS itself sums half precision in f32."""
    return node.operands[0] if node.op == "convert" and narrower in _HALVES else node


def _roles(axes: Sequence[Axis], indices: Sequence[Size]) -> tuple[Axis, Axis, Axis, Axis | None] | None:
    def role(axis: Axis) -> str:
        moves = tuple(axis.symbol in leaves(index) for index in indices[:2])
        return "k" if axis.role is Role.REDUCED else {(True, False): "m", (False, True): "n"}.get(moves, "batch")  # type: ignore[arg-type]

    found = {role(axis): axis for axis in axes}
    if len(found) < len(axes) or not found.keys() >= {"m", "n", "k"}:
        return None
    return found["m"], found["n"], found["k"], found.get("batch")


def _matrix(kernel: Kernel, buffer: Buffer, index: Size, down: Axis, across: Axis, batch: Axis | None) -> Matrix | None:
    symbols = [axis.symbol for axis in (down, across, batch) if axis]
    start, strides = substitute(index, dict.fromkeys(symbols, 0)), [sizes.stride(index, x) or 0 for x in symbols]
    linear = start + sizes.total(stride * x.size for stride, x in zip(strides, symbols, strict=True))
    is_plain = linear == index and all(sizes.at_most(0, x) and leaves(x).isdisjoint(symbols) for x in strides)
    if not is_plain or 1 not in strides[:2]:
        return None
    dtype, is_transposed = buffer.type.dtype, strides[0] != 1
    leading, step = strides[0 if is_transposed else 1], strides[2] if batch else 0
    return Matrix(kernel.buffers.index(buffer), dtype.name, start * dtype.bytes, is_transposed, leading, step)
