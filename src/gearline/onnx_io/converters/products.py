"""Matrix products."""

from __future__ import annotations

from gearline.graph.core import Value
from gearline.onnx_io.registry import Context, converts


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
    transA: int = 0,
    transB: int = 0,
) -> Value:
    result = b.matmul(b.transpose(x, (1, 0) if transA else (0, 1)), b.transpose(y, (1, 0) if transB else (0, 1)))
    result = result if alpha == 1 else b.mul(result, alpha)
    if c is None or beta == 0:
        return result
    return b.add(result, b.broadcastable(c if beta == 1 else b.mul(c, beta), result.shape))
