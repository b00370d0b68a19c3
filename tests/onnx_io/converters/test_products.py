import numpy as np
import pytest

from gearline.ops.products import MatMul
from tests.onnx_io.converters.neural import agrees, floats, ints, refused
from tests.support import imported, one_node


@pytest.mark.parametrize(("x", "y"), [((3,), (2, 3, 4)), ((2, 1, 2, 3), (3, 3, 1)), ((2, 0), (0, 3))])
def test_matmul(x, y):
    agrees("MatMul", floats(*x), floats(*y), expected=[floats(*x) @ floats(*y)])


def test_gemm():
    agrees("Gemm", floats(3, 2), floats(4, 3), floats(2, 1), alpha=0.5, beta=2.0, transA=1, transB=1, opset=7)


def test_gemm_of_integers_is_exact_with_whole_factors():
    x = ints([2**60 + 1])
    agrees("Gemm", x, ints([1]), x, alpha=2.0, expected=[3 * x])
    agrees("Gemm", ints([6]), ints([1]), alpha=0.5, expected=[ints([3])])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 1, 3, 4), (2, 3, 5, 4)]),
        ("...ii,jB", [(2, 3, 3), (2, 4)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("ij,j->", [(2, 1), (0,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [floats(*shape) for shape in shapes]
    agrees("Einsum", *inputs, equation=equation, expected=[np.einsum(equation, *inputs)])


def test_einsum_contracts_by_matrix_products():
    model, _ = one_node("Einsum", floats(2, 3), floats(4, 5), floats(3, 4), equation="ab,cd,bc->ad")
    assert [node.output.shape for node in imported(model).nodes if isinstance(node.op, MatMul)] == [(2, 4), (2, 5)]


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i1", "ij->k", "ij->ii", "......"])
def test_bad_equations(equation):
    refused("equation|result", "Einsum", floats(2, 2), equation=equation)


@pytest.mark.parametrize("x", [floats(2, 3, 5, 5), np.float32([[0, 1], [1, 0]]), np.zeros((3, 3)), np.zeros((2, 0, 0))])
def test_determinant(x):
    agrees("Det", x, expected=[np.linalg.det(x)])


def test_grouped_matmul():
    x, w, groups, bias = floats(3, 4), floats(2, 5, 4), ints([0, 1], [1, 1], [1, 0]), floats(2, 5)
    expected = np.einsum("mk,msnk->msn", x, w[groups]) + bias[groups]
    agrees("GroupedMatMul", x, w, groups, bias, transB=1, opset=29, expected=[expected])
