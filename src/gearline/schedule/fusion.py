"""Operator fusion: decides which values exist in memory. All others are computed in the kernel that reads them.

One sweep from the outputs back to the inputs notes, for each value, which kernels read it and how. A value is fused
if that computes no element twice. An anchor joins the loop that consumes its result element for element, which
becomes its epilogue.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gearline.graph import dims
from gearline.graph.core import Graph, Node, Value
from gearline.graph.dims import reshape_groups
from gearline.graph.listeners import decline
from gearline.ops.base import Access, Anchor, Indexed, Movement
from gearline.ops.control import Control
from gearline.ops.elementwise import Map
from gearline.ops.in_place import Write
from gearline.ops.movement import Concat, Pad, Reshape, Transpose
from gearline.ops.symbols import Bind
from gearline.schedule.views import View

_DEEPEST = 32  # operators in a row in one kernel
_LARGEST = 64  # operators in one kernel, where a wide one counts as several: arguments are limited
_WIDEST = 8  # inputs of a concatenation that is read in place of being made
_LONGEST_VIEW = 8  # movements to look back through
_VECTOR = 16


@dataclass(eq=False)
class _Kernel:
    root: Value
    open: bool  # whether it can still take an anchor
    size: int = 0


@dataclass(frozen=True)
class _Reading:
    """One way in which a kernel reads a value. Readings with equal `kernel` and `frame` want the same element."""

    kernel: _Kernel
    frame: tuple[Node, int] | None  # the last edge on the way that changed positions; None if there was none
    wasteful: bool = False
    depth: int = 0


@dataclass
class Fusion:
    stored: set[Value] = field(default_factory=set)
    anchors: dict[Value, Node] = field(default_factory=dict)  # the anchor whose epilogue ends in a stored value
    inside: dict[Value, tuple[Node, int]] = field(default_factory=dict)  # written straight into its reader's result
    assembled: set[Node] = field(default_factory=set)  # those readers, which have no kernel of their own


def keeps_positions(node: Node, position: int) -> bool:
    """Whether the node reads this input at the row-major position of the element that it computes."""
    if isinstance(op := node.op, Reshape):
        return True
    in_step = op.reads_in_step(position) if isinstance(op, Anchor) else isinstance(op, Map)
    return in_step and node.inputs[position].size == node.outputs[0].size


def fuse(graph: Graph, *, enabled: bool, borders: Sequence[Value] = ()) -> Fusion:
    """Decides the fusion of a graph. Values in `borders` are always stored."""
    sweep = _Sweep(graph, enabled)
    for value in borders:
        sweep.demand(value, Access.STRIDED)
    for value in graph.outputs:
        sweep.demand(value, Access.DENSE)
    for node in reversed(graph.nodes):
        sweep.visit(node)
    return sweep.fusion


class _Sweep:
    def __init__(self, graph: Graph, enabled: bool) -> None:
        self.fusion, self._enabled = Fusion(), enabled
        self._readings: defaultdict[Value, set[_Reading]] = defaultdict(set)
        ends = itertools.accumulate(isinstance(node.op, Bind | Control) for node in graph.nodes)
        self._segments = dict(zip(graph.nodes, ends, strict=True))
        self._outputs = set(graph.outputs)

    def demand(self, value: Value, access: Access) -> None:
        """Stores the earliest value of which `value` can be a suitable view."""
        chain = [value]
        while len(chain) < _LONGEST_VIEW and (moved := chain[0].made_by(Movement)):
            chain.insert(0, moved[1][0])
        for start, source in enumerate([] if value.opaque else chain):
            view: View | None = View.dense(source.tensor)
            for later in chain[start + 1 :]:
                moved = later.made_by(Movement)
                view = view.through(moved[0], later.tensor) if view and moved else None
            if view and view.allows(access):
                self.fusion.stored.add(source)
                return

    def visit(self, node: Node) -> None:
        if isinstance(node.op, Indexed):
            self._visit_indexed(node, node.op)
        elif isinstance(node.op, Anchor):
            kernel = self._kernel_for_anchor(node, node.op)
            for position, value in enumerate(node.inputs):
                if (access := node.op.access(position)) in (Access.ONCE, Access.OFTEN):
                    frame = None if keeps_positions(node, position) else (node, position)
                    self._readings[value].add(_Reading(kernel, frame, access == Access.OFTEN))
                else:
                    self.demand(value, access)
        elif isinstance(node.op, Write):
            self._gather_part(node, 1)
        else:
            for value in node.inputs:
                self.demand(value, Access.DENSE)

    def _kernel_for_anchor(self, node: Node, op: Anchor) -> _Kernel:
        result = node.outputs[0]
        places = {(reading.kernel, reading.frame) for reading in self._readings.pop(result, ())}
        kernel, frame = next(iter(places), (None, None))
        if not self._enabled:
            reason = "fusion is switched off"
        elif not op.takes_epilogue:
            reason = "its kernel reads its own results back, so they must be stored as they are"
        elif result in self.fusion.stored or kernel is None or len(places) > 1:
            reason = "its result is an output, or is read by several kernels or in several ways"
        elif frame is not None or _row_length(kernel.root) != _row_length(result):
            reason = "its result is moved, broadcast or reduced in the kernel that reads it"
        elif not kernel.open:
            reason = "the steps after it are the epilogue of another operator already"
        else:
            kernel.open, self.fusion.anchors[kernel.root] = False, node
            return kernel
        decline("epilogue", node, reason)
        self.fusion.stored.update(node.outputs)
        self.fusion.anchors[result] = node
        return _Kernel(result, open=False)

    def _visit_indexed(self, node: Node, op: Indexed) -> None:
        result, readings = node.output, self._readings.pop(node.output, set())
        if result not in self.fusion.stored and not self._fuses(node, readings):
            self.fusion.stored.add(result)
        if result in self.fusion.stored:
            if self._assemble(node):
                return
            readings = {_Reading(_Kernel(result, open=True), None)}
        elif isinstance(op, Reshape) and readings and _breaks_vectors(node):
            self.demand(node.inputs[0], Access.DENSE)
            return
        for reading in readings:
            reading.kernel.size += max(len(node.inputs) // 2, 1)
            for position, value in enumerate(node.inputs):
                frame = reading.frame if keeps_positions(node, position) else (node, position)
                wasteful = reading.wasteful or op.rereads(position, result.tensor, *node.inputs)
                self._readings[value].add(_Reading(reading.kernel, frame, wasteful, reading.depth + 1))
        if len({(reading.kernel, reading.frame) for reading in readings}) > 1:
            self._keep_apart(node)

    def _keep_apart(self, node: Node) -> None:
        """Marks a movement's inputs as read wastefully, since the movement is itself read in several ways."""
        for value in node.inputs:
            self._readings[value] = {
                _Reading(reading.kernel, reading.frame, True, reading.depth) for reading in self._readings[value]
            }

    def _fuses(self, node: Node, readings: set[_Reading]) -> bool:
        if not node.inputs or not readings:
            return True
        if any(reading.depth >= _DEEPEST or reading.kernel.size >= _LARGEST for reading in readings):
            return False
        if isinstance(node.op, Movement) or (isinstance(node.op, Pad) and self._enabled):
            return True
        once = len({(reading.kernel, reading.frame) for reading in readings}) == 1
        return self._enabled and once and len(node.inputs) <= _WIDEST and not any(r.wasteful for r in readings)

    def _assemble(self, node: Node) -> bool:
        """Lets the producers of a stored concatenation or transpose write straight into it, if rows stay whole."""
        op, result = node.op, node.output
        if isinstance(op, Concat):
            rows = [dims.product(value.shape[op.axis :]) for value in node.inputs]
            small = dims.at_most(result.size, 1024) or all(dims.at_most(row, _VECTOR // 2 - 1) for row in rows)
            if small and len(node.inputs) <= _WIDEST:
                return False
        elif not (isinstance(op, Transpose) and op.order[-1] == result.rank - 1 and self._movable(node, 0)):
            return False
        self.fusion.assembled.add(node)
        for position in range(len(node.inputs)):
            self._gather_part(node, position)
        return True

    def _gather_part(self, reader: Node, position: int) -> None:
        """Decides whether an input is computed straight into its reader's result, or copied there."""
        value = reader.inputs[position]
        if self._movable(reader, position):
            self.fusion.inside[value] = reader, position
            self.fusion.stored.add(value)
        else:
            self.demand(value, Access.STRIDED)

    def _movable(self, reader: Node, position: int) -> bool:
        """Whether an input can live inside its reader's result."""
        value = reader.inputs[position]
        producer = value.producer
        if not self._enabled or producer is None or value in self.fusion.stored or value in self._outputs:
            return False
        writes_once = isinstance(producer.op, Indexed) or (
            isinstance(producer.op, Anchor) and producer.op.takes_epilogue
        )
        return writes_once and self._segments[producer] == self._segments[reader]


def _row_length(value: Value) -> dims.Dim:
    return next((length for length in reversed(value.shape) if length != 1), 1)


def _breaks_vectors(reshape: Node) -> bool:
    """Whether neighbours along the result's last axis may lie in different rows of the input."""
    (x,), result = reshape.inputs, reshape.output
    for olds, news in reversed(reshape_groups(x.shape, result.shape)):
        if any(length != 1 for length in result.shape[news]):
            merges = sum(length != 1 for length in x.shape[olds]) > 1
            return merges and not _row_length(x) % _VECTOR == _row_length(result) % _VECTOR == 0
    return False
