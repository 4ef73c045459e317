"""Matrix products and determinants."""

from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import linalg
from tensorglass.tracing.library.maths import scaled
from tensorglass.tracing.tracer import Traced

op("MatMul")(linalg.matmul)
op("Einsum")(lambda *operands, equation: linalg.einsum(equation, operands))
op("Det")(linalg.determinant)


@op("Gemm", since=7)
@rounding_once
def _gemm(a: Traced, b: Traced, c: Traced | None = None, *, alpha: float, beta: float, **transposed: int) -> Traced:
    if not a.rank or b.rank != 2:
        raise Error("it needs matrices")
    a_axis = max(a.rank - 2, 0) if transposed["transA"] else a.rank - 1
    b_axis = 1 if transposed["transB"] else 0
    product = a.primitive("dot", b, lhs_contracting_dims=(a_axis,), rhs_contracting_dims=(b_axis,))
    product = scaled(product, alpha)
    if c is None or not beta:
        return product
    return product + scaled(c, beta).stretch(product.shape)
