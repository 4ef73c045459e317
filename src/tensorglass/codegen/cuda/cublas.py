"""Recognising the kernels that are matrix products (GEMMs), for cuBLAS to run.

The match is on a kernel's indices, so a transposed or sliced operand needs no copy.
"""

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
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule
from tensorglass.primitives.context import other_axes, pick

_FEWEST_PRODUCTS = 1 << 22
_SHORTEST_SIDE = 16
_HALVES = (dtypes.f16, dtypes.bf16)
_DTYPES = (*_HALVES, dtypes.f32, dtypes.f64)
_INT_LIMIT = 2**31


def is_large_product(node: Node) -> bool:
    """Whether a node is a `dot` that is worth a call of cuBLAS. A small or thin one gains more from fusion."""
    if node.op != "dot" or node.dtype not in _DTYPES:
        return False
    lhs, rhs = node.operands
    rows = _free_size(node, "lhs", lhs)
    columns = _free_size(node, "rhs", rhs)
    return _is_large(rows, columns, lhs.tensor.size * columns)


def _free_size(dot: Node, side: str, operand: Node) -> Size:
    """The product of an operand's axes that are neither batched nor contracted."""
    batch = dot.attributes.get(f"{side}_batch_dims", ())
    contracted = dot.attributes.get(f"{side}_contracting_dims", ())
    return sizes.product(pick(operand.shape, other_axes(len(operand.shape), batch, contracted)))


def _is_large(rows: Size, columns: Size, products: Size) -> bool:
    shortest_side = min(estimate(rows), estimate(columns))
    return shortest_side >= _SHORTEST_SIDE and estimate(products) >= _FEWEST_PRODUCTS


class GemmOperand(NamedTuple):
    """Where one matrix of a GEMM lies in a buffer, in cuBLAS's column-major terms."""

    buffer: int
    """The position of the buffer among the kernel's."""
    dtype: str
    start: Size
    """In bytes."""
    is_transposed: bool
    leading_dimension: Size
    batch_stride: Size


@dataclass(frozen=True)
class Gemm:
    """A strided, batched matrix product C = A B, as cuBLAS takes it."""

    extents: Sequence[Size]
    """m, n, k and the size of the batch, where A is m by k and B is k by n."""
    matrices: Sequence[GemmOperand]
    """A, B and C."""

    def is_supported(self, known: Sizes) -> bool:
        """Whether cuBLAS accepts these sizes: they fit in 32 bits, and no matrix has overlapping columns."""
        m, n, k, batch = (value_of(extent, known) for extent in self.extents)
        if not all(0 < extent < _INT_LIMIT for extent in (m, n, k, batch)):
            return False
        for matrix, (rows, columns) in zip(self.matrices, [(m, k), (k, n), (m, n)], strict=True):
            stored_rows = columns if matrix.is_transposed else rows
            if not stored_rows <= value_of(matrix.leading_dimension, known) < _INT_LIMIT:
                return False
        return True


class _IndexedBuffer(NamedTuple):
    buffer: Buffer
    position: Size


def product_in(kernel: Kernel, schedule: KernelSchedule) -> Gemm | None:
    """The GEMM that computes a whole kernel, if it is a large one and the user has not scheduled it."""
    nests = (schedule.original or schedule.algorithm).nests
    if schedule.is_given or len(nests) != 1:
        return None
    accesses = _product_accesses(nests[0])
    if not accesses:
        return None
    # Normalising merges adjacent axes, so that a product of higher rank may come down to m, n, k and a batch.
    scheduler = Scheduler(NestSchedule.of(nests[0]))
    scheduler.normalise()
    a, b, c = (_IndexedBuffer(buffer, scheduler.schedule.indices[index]) for buffer, index in accesses)
    axes = _gemm_axes(scheduler.axes(), a.position, b.position)
    if not axes:
        return None
    m, n, k, batch = axes
    if sizes.stride(c.position, m.symbol) != 1:
        # C is row-major, so compute its transpose, which is the transpose of B times that of A.
        m, n = n, m
        a, b = b, a
    left = _operand(kernel, a, m, k, batch)
    right = _operand(kernel, b, k, n, batch)
    result = _operand(kernel, c, m, n, batch)
    if not (left and right and result) or result.is_transposed:
        return None
    extents = [m.extent, n.extent, k.extent, batch.extent if batch else 1]
    if not _is_large(m.extent, n.extent, sizes.product(extents)):
        return None
    return Gemm(extents, [left, right, result])


def _product_accesses(nest: Nest) -> list[_IndexedBuffer] | None:
    """The loads of the two factors and the store of the result, if a nest only sums their products."""
    fold = nest.fold
    write, *other_writes = nest.writes
    if other_writes or write.guard or not (fold and fold.identity):
        return None
    if (fold.updated[0].op, fold.term.op) != ("add", "multiply"):
        return None
    initial = fold.initial[0]
    starts_at_zero = initial.op == "constant" and initial.attributes["value"] == 0
    if not starts_at_zero or _before_narrowing(write.value) is not fold.totals[0]:
        return None
    a, b = map(_before_widening, fold.term.operands)
    if not (_is_plain_load(a) and _is_plain_load(b)):
        return None
    if a.dtype != b.dtype or not _supports_dtypes(a.dtype, fold.term.dtype, write.value.dtype):
        return None
    loads = [_IndexedBuffer(load.attributes["buffer"], load.attributes["index"]) for load in (a, b)]
    return [*loads, _IndexedBuffer(write.buffer, write.index)]


def _is_plain_load(node: Node) -> bool:
    return node.op == "load" and not mask_of(node) and not node.operands


def _supports_dtypes(factors: DType, accumulator: DType, result: DType) -> bool:
    if factors in _HALVES and accumulator is not dtypes.f32:
        return False
    return factors in _DTYPES and result in (factors, accumulator)


def _before_widening(factor: Node) -> Node:
    """Look through a conversion from half precision, since cuBLAS itself accumulates that in f32."""
    is_widened = factor.op == "convert" and factor.operands[0].dtype in _HALVES
    return factor.operands[0] if is_widened else factor


def _before_narrowing(result: Node) -> Node:
    """Look through a conversion to half precision, which cuBLAS does when it stores."""
    is_narrowed = result.op == "convert" and result.dtype in _HALVES
    return result.operands[0] if is_narrowed else result


def _gemm_axes(axes: Sequence[Axis], a_index: Size, b_index: Size) -> tuple[Axis, Axis, Axis, Axis | None] | None:
    """The axes m, n, k and batch, if there is exactly one of each but for an optional batch."""

    def role(axis: Axis) -> str:
        if axis.role is Role.REDUCED:
            return "k"
        indexes_a = axis.symbol in leaves(a_index)
        indexes_b = axis.symbol in leaves(b_index)
        if indexes_a == indexes_b:
            return "batch"
        return "m" if indexes_a else "n"

    by_role = {role(axis): axis for axis in axes}
    if len(by_role) < len(axes) or not by_role.keys() >= {"m", "n", "k"}:
        return None
    return by_role["m"], by_role["n"], by_role["k"], by_role.get("batch")


def _operand(
    kernel: Kernel, access: _IndexedBuffer, rows: Axis, columns: Axis, batch: Axis | None
) -> GemmOperand | None:
    """An access as a matrix, if its index is affine with no negative stride, and contiguous along one axis."""
    buffer, index = access
    symbols = [axis.symbol for axis in (rows, columns, batch) if axis]
    start = substitute(index, dict.fromkeys(symbols, 0))
    strides = [sizes.stride(index, symbol) or 0 for symbol in symbols]
    affine = start + sizes.total(stride * symbol.size for stride, symbol in zip(strides, symbols, strict=True))
    are_strides_plain = all(sizes.at_most(0, stride) and leaves(stride).isdisjoint(symbols) for stride in strides)
    row_stride, column_stride = strides[:2]
    if affine != index or not are_strides_plain or 1 not in (row_stride, column_stride):
        return None
    dtype = buffer.type.dtype
    is_transposed = row_stride != 1
    return GemmOperand(
        buffer=kernel.buffers.index(buffer),
        dtype=dtype.name,
        start=start * dtype.bytes,
        is_transposed=is_transposed,
        leading_dimension=row_stride if is_transposed else column_stride,
        batch_stride=strides[2] if batch else 0,
    )
