"""Matrix products, and determinants."""

from __future__ import annotations

from gearline.graph import dims
from gearline.graph.core import Value
from gearline.graph.dims import Dim
from gearline.graph.dtypes import F64, is_float
from gearline.onnx_io.converters.operands import check_min_rank, check_rank, part, shaped, swap_last, wide_floats
from gearline.onnx_io.registry import Context, converts
from gearline.onnx_io.subgraphs import Round, loop


@converts("MatMul")
def matmul(b: Context, x: Value, y: Value) -> Value:
    return b.matmul(x, y)


@converts("Gemm")
def gemm(
    b: Context,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    if b.opset < 29:
        check_rank("A", x, 2)
    check_rank("B", y, 2)
    result = b.matmul(swap_last(b, x) if transA and x.rank > 1 else x, swap_last(b, y) if transB else y)
    # The factors are floats even where the matrices are integers. Whole ones keep the sums exact.
    whole = all(factor >= 0 and float(factor).is_integer() for factor in (alpha, beta))
    dtype = x.dtype if is_float(x.dtype) or whole else F64

    def scaled(term: Value, factor: float) -> Value:
        return b.cast(term, dtype) if factor == 1 else b.mul(b.cast(term, dtype), factor)

    result = scaled(result, alpha)
    if c is not None and beta != 0:
        result = b.add(result, b.broadcastable(scaled(c, beta), result.shape))
    return b.cast(result, x.dtype)


@converts("GroupedMatMul")
def grouped_matmul(
    b: Context,
    x: Value,
    weights: Value,
    groups: Value,
    bias: Value | None = None,
    *,
    transB: int = 0,  # noqa: N803
) -> Value:
    check_rank("the input", x, 2)
    check_rank("the weights", weights, 3)
    check_rank("group_indices", groups, 2)
    (rows, depth), count, outputs = x.shape, weights.shape[0], weights.shape[1 if transB else 2]
    weights = shaped(b, "the weights", weights, (count, outputs, depth) if transB else (count, depth, outputs))
    groups = shaped(b, "group_indices", groups, (rows, groups.shape[1]))
    # A sum, because a gather fuses into it. A MatMul would first copy a matrix for each row.
    vectors = b.unsqueeze(wide_floats(b, x), 1, 2 if transB else 3)
    y = b.reduce("add", b.mul(wide_floats(b, b.gather(weights, groups, 0)), vectors), [3 if transB else 2], keep=False)
    if bias is not None:
        y = b.add(y, wide_floats(b, b.gather(shaped(b, "the bias", bias, (count, outputs)), groups, 0)))
    return b.cast(y, x.dtype)


@converts("Det")
def determinant(b: Context, x: Value) -> Value:
    """Gaussian elimination with partial pivoting, of all matrices at once, in float64."""
    check_min_rank("the input", x, 2)
    count, size = dims.product(x.shape[:-2]), b.same(x.shape[-2], x.shape[-1], "the rows and the columns")
    matrices = b.reshape(b.cast(wide_floats(b, b.fit(x, (*x.shape[:-2], size, size))), F64), (count, size, size))

    def eliminate(b: Context, step: Dim, carried: list[Value]) -> Round:
        a, product = carried
        row = b.iota(size, 1, 3)
        magnitude = b.where(b.less(row, step), -1, b.map("abs", b.slice(a, 2, step, 1)))
        smaller = b.map("or", b.less(row, step), b.less(magnitude, b.reduce("max", magnitude, [1])))
        chosen = b.reduce("min", b.where(smaller, size - 1, row), [1])
        pivot_row = b.pick(a, b.iota(count, 0, 2), part(b, chosen, 2, 0))
        pivot = b.slice(pivot_row, 2, step, 1)
        # Half a swap is enough, because the pivot's row is not read again.
        a = b.where(b.equal(row, chosen), b.slice(a, 1, step, 1), a)
        multiples = b.div(b.slice(a, 2, step, 1), b.where(b.equal(pivot, 0), 1, pivot))
        signed = b.where(b.equal(chosen, step), pivot, b.map("neg", pivot))
        return Round([b.sub(a, b.mul(multiples, pivot_row)), b.mul(product, signed)])

    (_, product), _ = loop(b, size, [matrices, b.full((count, 1, 1), 1, F64)], eliminate)
    return b.cast(b.reshape(product, x.shape[:-2]), x.dtype)
