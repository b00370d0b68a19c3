"""The instructions of the innermost loop, so that a slowdown fails without any timing."""

import re

import pytest

from gearline.codegen.llvm import assembly
from gearline.cpu.kernels.microkernel import UNROLL, Tile, microkernel_routine
from gearline.cpu.kernels.operands import Operands
from gearline.graph.dtypes import BF16, F32, I8, I16, U8
from gearline.target import find_target


@pytest.mark.parametrize(
    ("name", "rows", "weights", "instruction"),
    [
        ("x86-64-v2", F32, F32, r"mulps"),
        ("x86-64-v3", F32, F32, r"vfmadd\d+ps.*ymm"),
        ("x86-64-v3", F32, BF16, r"vfmadd\d+ps.*ymm"),
        ("x86-64-v3", I16, I8, r"vpmaddwd.*ymm"),
        ("alderlake", I16, I8, r"vpdpwssd.*ymm"),
        ("alderlake", U8, I8, r"vpdpbusd.*ymm"),
        ("x86-64-v4", F32, F32, r"vfmadd\d+ps.*zmm"),
        ("x86-64-v4", I16, I8, r"vpmaddwd.*zmm"),
        ("cascadelake", I16, I8, r"vpdpwssd.*zmm"),
        ("cascadelake", U8, I8, r"vpdpbusd.*zmm"),
        ("znver4", BF16, BF16, r"vdpbf16ps.*zmm"),
        ("aarch64", F32, F32, r"fmla\s+v\d+\.4s"),
        ("neoverse-n1", I8, I8, r"sdot\s+v\d+\.4s"),
    ],
)
def test_the_tallest_tile_has_its_instruction_and_keeps_its_sums_in_registers(name, rows, weights, instruction):
    target = find_target(name)
    tile = Tile.choose(target, 768, Operands(rows, weights))
    blocks = re.split(r"^\.LBB\w+:", assembly(microkernel_routine(target, tile).text, target), flags=re.MULTILINE)
    busiest = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+|cbn?z)\s", busiest)[0]
    assert len(re.findall(instruction, loop)) == UNROLL * tile.rows * tile.vectors
    assert not re.findall(r".*(?:[xyz]mm.*\(%r[sb]p\)|\(%rsp\).*[xyz]mm|\bq\d+, \[sp).*", loop)


@pytest.mark.parametrize("columns", [8, 12, 768])
def test_long_steps_take_one_matrix_instruction_for_four_sums(columns):
    target = find_target("neoverse-v2")
    tile = Tile.choose(target, columns, Operands(I8, I8, long_steps=True))
    blocks = re.split(r"^\.LBB\w+:", assembly(microkernel_routine(target, tile).text, target), flags=re.MULTILINE)
    loop = re.split(r"\n\s+(?:b\.\w+|cbn?z)\s", max(blocks, key=lambda block: block.count("smmla")))[0]
    assert loop.count("smmla") == UNROLL * tile.rows * tile.panel // 4
    assert not re.findall(r"\b[qd]\d+, \[sp", loop)


@pytest.mark.parametrize(("rows", "weights", "instruction"), [(U8, I8, "tdpbusd"), (BF16, BF16, "tdpbf16ps")])
def test_the_matrix_tile_sums_four_products_of_four_loads(rows, weights, instruction):
    target = find_target("x86-64-v4-amx")
    text = assembly(microkernel_routine(target, Tile.for_matrices(target, Operands(rows, weights))).text, target)
    (loop,) = [block for block in re.split(r"^\.LBB\w+:", text, flags=re.MULTILINE) if instruction in block]
    products = re.findall(instruction + r"\s+%tmm(\d), %tmm(\d), %tmm(\d)", loop)
    assert ["".join(registers) for registers in products] == ["640", "741", "652", "753"]
    assert sorted(re.findall(r"tileloadd.*%tmm(\d)", loop)) == list("4567")
    assert text.index("ldtilecfg") < text.index("tilezero")
