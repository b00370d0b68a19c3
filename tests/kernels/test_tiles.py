"""The instructions of the innermost loop, so that a slowdown fails without any timing."""

import re

import pytest

from gearline.codegen.llvm import assembly
from gearline.graph.dtypes import BF16, F32, I16
from gearline.kernels.tiles import UNROLL, Tile, tile_routine
from gearline.target import find_target


@pytest.mark.parametrize(
    ("name", "weights", "instruction"),
    [
        ("x86-64-v2", F32, r"mulps"),
        ("x86-64-v3", F32, r"vfmadd\d+ps.*ymm"),
        ("x86-64-v3", BF16, r"vfmadd\d+ps.*ymm"),
        ("x86-64-v3", I16, r"vpmaddwd.*ymm"),
        ("alderlake", I16, r"vpdpwssd.*ymm"),
        ("x86-64-v4", F32, r"vfmadd\d+ps.*zmm"),
        ("x86-64-v4", I16, r"vpmaddwd.*zmm"),
        ("cascadelake", I16, r"vpdpwssd.*zmm"),
        ("aarch64", F32, r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_tallest_tile_has_its_instruction_and_keeps_its_sums_in_registers(name, weights, instruction):
    target = find_target(name)
    tile = Tile.choose(target, 768, weights)
    blocks = re.split(r"^\.LBB\w+:", assembly(tile_routine(target, tile).text, target), flags=re.MULTILINE)
    busiest = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+|cbn?z)\s", busiest)[0]
    assert len(re.findall(instruction, loop)) == UNROLL * tile.rows * tile.vectors
    assert not re.findall(r".*(?:[xyz]mm.*\(%r[sb]p\)|\(%rsp\).*[xyz]mm|\bq\d+, \[sp).*", loop)
