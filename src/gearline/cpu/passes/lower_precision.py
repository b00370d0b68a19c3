"""Lowers the precision of products with constant weights. All else stays as the model has it.

It only writes down the rounding, in core operators. `select_kernels` finds the narrow types that hold the operands.
"""

from __future__ import annotations

import numpy as np

from gearline.cpu.ops.packed import unpadded
from gearline.cpu.passes.coded_weights import coded_product, rounded_to_blocks
from gearline.cpu.passes.factors import byte_type
from gearline.graph import dims
from gearline.graph.core import Graph, Node, Type, Value, constant
from gearline.graph.dtypes import BF16, BOOL, F16, F32, I16, Array
from gearline.ops.elementwise import Map
from gearline.ops.products import Conv, MatMul
from gearline.ops.quantise import QuantiseRows
from gearline.passes.lineage import hand_codes
from gearline.passes.precision import Layer
from gearline.passes.rewrite import Rewriter, Settings, rewrite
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

    def rule(self, b: Rewriter, node: Node) -> Value | None:
        probe = self._precision.probe
        if not self._precision.kept.isdisjoint(node.origin):
            return None
        if isinstance(node.op, Map) and not probe:
            # A residual reads the codes too, so that no float32 copy of them need be stored.
            node.inputs = [self._dequantised.get(x, x) for x in node.inputs]
        if not isinstance(node.op, MatMul | Conv) or (w := _weights(node)) is None:
            return None
        x, layer = node.inputs[0], Layer(node.origin, w.shape)
        if probe and probe.graph is not self._graph:
            probe.nested.append(layer)
        elif probe and probe.kind == "ranges":
            ends = [b.reduce(end, b.cast(x, F32), range(x.rank)) for end in ("min", "max")]
            self._graph.outputs.append(b.concat(ends, 0))
            probe.add(layer)
        if (probe and probe.kind == "ranges") or not (lowered := self._lowered(b, node.op, x, w, layer)):
            return None
        y = b.cast(lowered, node.output.dtype)
        if probe and probe.graph is self._graph:
            self._graph.inputs.append(Value(Type(BOOL, ()), probe.add(layer)))
            return b.where(self._graph.inputs[-1], y, b.emit(node.op, *node.inputs))
        return y

    def _lowered(self, b: Rewriter, op: MatMul | Conv, x: Value, w: Array, layer: Layer) -> Value | None:
        precision, x = self._precision, b.cast(x, F32)
        if precision.weight_bits and isinstance(op, MatMul):
            return coded_product(b, x, rounded_to_blocks(w, precision.weight_bits), self._settings)
        if precision.products == "int8":
            return self._in_integers(b, op, x, w, layer) if w[..., 0].size <= _LONGEST_SUM else None
        if precision.products == "f32":
            return None
        dtype = BF16 if precision.products == "bf16" else F16
        with np.errstate(over="ignore"):
            rounded = w.astype(dtype).astype(F32)
        if dtype.name in self._settings.target.dots:
            x = b.cast(b.cast(x, dtype), F32)
        return b.emit(op, x, constant(rounded)) if np.isfinite(rounded).all() else None

    def _in_integers(self, b: Rewriter, op: MatMul | Conv, x: Value, w: Array, layer: Layer) -> Value:
        scales = np.maximum(abs(w).max(tuple(range(w.ndim - 1))) / 127, np.finfo(F32).tiny)
        if layer in self._precision.ranges:
            codes, scale, zero = self._calibrated(b, x, *self._precision.ranges[layer])
            if isinstance(op, Conv):
                self._dequantised[x] = b.mul(b.sub(b.cast(codes, F32), b.cast(zero, F32)), scale)
        elif isinstance(op, MatMul):
            codes, scale, zero = b.emit_all(QuantiseRows(self._code_type), x)
        else:  # each image is one row, and has its own zero, so its padding comes first
            x, op = b.pad(x, (0, *op.before, 0), (0, *op.after, 0)), unpadded(op)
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


def _weights(node: Node) -> Array | None:
    w = node.inputs[1]
    if w.data is None or w.dtype not in (F32, F16, BF16) or (isinstance(node.op, MatMul) and w.rank != 2):
        return None
    depthwise = isinstance(node.op, Conv) and node.op.groups > 1 and w.shape[-2] == 1
    if depthwise or w.data.size == 0 or w.data[..., 0].size < _SHORTEST_SUM or not np.isfinite(w.data).all():
        return None
    budget.expect(_MOST_COPIES * w.data.size * F32.itemsize)
    return w.data.astype(F32, copy=False)
