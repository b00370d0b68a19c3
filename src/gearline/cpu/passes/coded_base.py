"""Stores the frozen matrices of a training step in blocks of 4 or 8 bits, as QLoRA does (arXiv 2305.14314).

The backward pass multiplies by a matrix's transpose, whose sums run across the blocks, and it must see the same rounded
values as the forward pass. So the codes are stored once, and each reader decodes them into memory that the next one
reuses. A step has so many rows that this costs little beside the product.
"""

from __future__ import annotations

from gearline.cpu.kernels.microkernel import Tile
from gearline.cpu.kernels.operands import Operands
from gearline.cpu.ops.decode import Decode
from gearline.cpu.ops.panels import narrowest_blocks, pack_blocks
from gearline.cpu.passes.lower_precision import roundable_weights
from gearline.graph.core import Graph, Node, Value, constant
from gearline.graph.dtypes import F32
from gearline.ops.build import SMALL
from gearline.ops.products import MatMul
from gearline.passes.embeddings import embedding_tables
from gearline.passes.rewrite import Rewriter, Settings, rewrite
from gearline.passes.rounding import rounded


def coded_base(graph: Graph, settings: Settings) -> None:
    """Runs straight after differentiation, while the transposes of constants are not folded yet."""
    if not (bits := settings.precision.weight_bits):
        return
    tied = {table.head for table in embedding_tables(graph, frozenset()).values()}  # tables are not rounded
    coded: dict[Value, tuple[Decode, Value]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, MatMul) or (w := node.inputs[1]) in tied or w in coded:
            continue
        if (matrix := roundable_weights(node)) is not None and matrix.size > SMALL:  # the builder folds smaller ones
            codes, zeros, scales, _ = rounded(matrix, bits)
            tile = Tile(1, 1, matrix.shape[1], Operands(F32, narrowest_blocks(codes, zeros, scales)))
            coded[w] = Decode(tile, len(matrix)), constant(pack_blocks(codes, zeros, scales, tile))

    def rule(b: Rewriter, node: Node) -> None:
        node.inputs = [b.cast(b.emit(*coded[x]), x.dtype) if x in coded else x for x in node.inputs]

    rewrite(graph, rule)
