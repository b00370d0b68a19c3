"""Lowers the precision of products with constant weights, and of embedding tables. All else stays as the model has it.

Weights in blocks are packed here. Otherwise it only writes down the rounding, in core operators, and `select_kernels`
finds the narrow types that hold the operands.
"""

from __future__ import annotations

import numpy as np

from gearline.cpu.passes.coded_weights import coded_look_up, coded_product
from gearline.cpu.passes.factors import byte_type
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value, constant
from gearline.graph.dtypes import BF16, BOOL, F16, F32, I16, Array
from gearline.ops.elementwise import Map
from gearline.ops.products import Conv, MatMul
from gearline.ops.quantise import QuantiseRows
from gearline.passes.embeddings import Table, embedding_tables
from gearline.passes.lineage import hand_codes
from gearline.passes.precision import Layer
from gearline.passes.rewrite import Rewriter, Settings, rewrite
from gearline.passes.rounding import Coded, digest, rounded
from gearline.system import budget

_MOST_COPIES = 3  # of one layer's weights in float32, while they are rounded
_SHORTEST_SUM = 16  # a shorter one, as in a depthwise convolution, costs less than its rounding
_LONGEST_SUM = (1 << 31) // (255 * 127)  # that is sure to fit int32


def lower_precision(graph: Graph, settings: Settings) -> None:
    if settings.precision.lowers:
        rewrite(graph, _Lowering(graph, settings).rule)


class _Lowering:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph, self._settings, self._precision = graph, settings, settings.precision
        self._code_type = I16 if (found := byte_type(settings)) is None else found
        self._dequantised: dict[Value, Value] = {}
        self._tables = embedding_tables(graph, settings.precision.kept) if settings.precision.weight_bits else {}
        self._rounded: dict[Value, Coded] = {}  # a table and its tied head are rounded once, under the head's weights

    def rule(self, b: Rewriter, node: Node) -> Value | None:
        probe = self._precision.probe
        if not self._precision.kept.isdisjoint(node.origin):
            return None
        if isinstance(node.op, Map) and not probe:
            # A residual reads the codes too, so that no float32 copy of them need be stored.
            node.inputs = [self._dequantised.get(x, x) for x in node.inputs]
        table = self._tables.get(node)
        if (w := table.matrix if table else roundable_weights(node)) is None:
            return None
        layer = Layer(node.origin, w.shape)
        matrix = w if self._precision.weight_bits and not isinstance(node.op, Conv) else None
        if probe and probe.graph is not self._graph:
            probe.nested.append(layer)
        elif probe and probe.kind == "inputs":
            self._graph.outputs.append(_observed(b, node, whole=matrix is not None))
            probe.add(layer, matrix)
        if probe and probe.kind == "inputs":
            return None
        if not (lowered := self._looked_up(b, node, table) if table else self._lowered(b, node, w, layer)):
            return None
        y = b.cast(lowered, node.output.dtype)
        if probe and probe.graph is self._graph:
            self._graph.inputs.append(Value(Type(BOOL, ()), probe.add(layer, matrix)))
            return b.where(self._graph.inputs[-1], y, b.emit(node.op, *node.inputs))
        return y

    def _coded(self, weights: Value, matrix: Array, bits: int) -> Coded:
        if weights not in self._rounded:
            calibrated = self._precision.coded.get(digest(matrix)) if self._precision.coded else None
            self._rounded[weights] = calibrated or rounded(matrix, bits)
        return self._rounded[weights]

    def _looked_up(self, b: Rewriter, node: Node, table: Table) -> Value:
        assert self._precision.weight_bits
        coded = self._coded(
            table.head or node.inputs[0], table.matrix, 8 if table.minor else self._precision.weight_bits
        )
        return coded_look_up(b, coded, node.inputs[1], len(table.matrix), self._settings, shared=bool(table.head))

    def _lowered(self, b: Rewriter, node: Node, w: Array, layer: Layer) -> Value | None:
        op, precision, x = node.op, self._precision, b.cast(node.inputs[0], F32)
        assert isinstance(op, MatMul | Conv)
        if precision.weight_bits and isinstance(op, MatMul):
            coded = self._coded(node.inputs[1], w, precision.weight_bits)
            return coded_product(b, x, coded, self._settings, round_rows=precision.rounds_rows)
        if precision.products == "int8":
            return self._in_integers(b, op, x, w, layer) if w[..., 0].size <= _LONGEST_SUM else None
        if precision.products == "f32":
            return None
        dtype = BF16 if precision.products == "bf16" else F16
        with np.errstate(over="ignore"):
            narrow = w.astype(dtype).astype(F32)
        if dtype.name in self._settings.target.dots:
            x = b.cast(b.cast(x, dtype), F32)
        return b.emit(op, x, constant(narrow)) if np.isfinite(narrow).all() else None

    def _in_integers(self, b: Rewriter, op: MatMul | Conv, x: Value, w: Array, layer: Layer) -> Value:
        scales = np.maximum(abs(w).max(tuple(range(w.ndim - 1))) / 127, np.finfo(F32).tiny)
        if layer in self._precision.ranges:
            codes, scale, zero = self._calibrated(b, x, *self._precision.ranges[layer])
            if isinstance(op, Conv):
                self._dequantised[x] = b.mul(b.sub(b.cast(codes, F32), b.cast(zero, F32)), scale)
        elif isinstance(op, MatMul):
            codes, scale, zero = b.emit_all(QuantiseRows(self._code_type), x)
        else:  # each image is one row, and has its own zero, so its padding comes first
            x, op = b.pad(x, (0, *op.before, 0), (0, *op.after, 0)), op.unpadded
            rows = b.reshape(x, (x.shape[0], *[1] * (x.rank - 2), dims.product(x.shape[1:])))
            codes, scale, zero = b.emit_all(QuantiseRows(self._code_type), rows)
            codes = b.reshape(codes, x.shape)
        centred = codes if codes.dtype == I16 else b.sub(b.cast(codes, I16), b.cast(zero, I16))
        sums = b.cast(b.emit(op, centred, constant(np.rint(w / scales).astype(I16))), F32)
        if scale.data is not None:
            return b.mul(sums, constant(scales * scale.data))
        return b.mul(b.mul(sums, scale), constant(scales))

    def _calibrated(self, b: Rewriter, x: Value, low: float, high: float) -> tuple[Value, Value, Value]:
        """Quantises to a measured range: gives codes, scale and zero. Outliers are clipped, and NaN is lost."""
        scale = (max(high, 0) - min(low, 0)) / 255 or 1
        first = round(min(low, 0) / scale)
        zero = 0 if self._code_type == I16 else int(np.iinfo(self._code_type).min) - first
        steps = b.mul(x, 1 / scale)
        steps = b.clip(b.add(steps, zero) if zero else steps, first + zero, first + zero + 255)
        hand_codes(x, codes := b.cast(b.map("round", steps), self._code_type), scale, zero)
        return codes, b.constant(scale, F32), b.constant(zero, self._code_type)


def _observed(b: Rewriter, node: Node, *, whole: bool) -> Value:
    """What calibration needs of a layer's input: all its rows, or its range. A look-up has no rows."""
    if not isinstance(node.op, MatMul | Conv):
        return b.full((0, node.output.shape[-1]), 0, F32)
    x = b.cast(node.inputs[0], F32)
    return x if whole else b.concat([b.reduce(end, x, range(x.rank)) for end in ("min", "max")], 0)


def roundable_weights(node: Node) -> Array | None:
    """The constant weights of a product or a convolution, as float32, if rounding them can pay."""
    if not isinstance(node.op, MatMul | Conv):
        return None
    w = node.inputs[1]
    if w.data is None or w.dtype not in (F32, F16, BF16) or (isinstance(node.op, MatMul) and w.rank != 2):
        return None
    depthwise = isinstance(node.op, Conv) and node.op.groups > 1 and w.shape[-2] == 1
    if depthwise or w.data.size == 0 or w.data[..., 0].size < _SHORTEST_SUM or not np.isfinite(w.data).all():
        return None
    budget.expect(_MOST_COPIES * w.data.size * F32.itemsize)
    return w.data.astype(F32, copy=False)
