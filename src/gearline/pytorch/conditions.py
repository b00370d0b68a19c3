"""Carries into an export the conditions on lengths under which PyTorch has traced it.

A trace follows one side of `if x.shape[1] % 2 == 0`, and notes the condition. `torch.onnx` then drops the note, so its
model gives a wrong answer for an odd length. Here each condition becomes an integer that must not be negative.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import sympy
import torch
from onnx import helper, numpy_helper
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from gearline.onnx_io.converters.conditions import DOMAIN
from gearline.onnx_io.order import defined_in, unused_name

# By the names of SymPy's classes, and of PyTorch's own variants of them.
_FOLDED = {"Add": "Add", "Mul": "Mul", "Min": "Min", "Max": "Max", "Mod": "Mod", "PythonMod": "Mod"}
_FOLDED |= {"And": "Min", "Or": "Max"}


def add_conditions(model: onnx.ModelProto, program: torch.export.ExportedProgram) -> None:
    """Makes the model's first output depend on a check of each condition."""
    graph = model.graph
    symbols: dict[sympy.Symbol, tuple[onnx.ValueInfoProto, int, ShapeEnv]] = {}
    fed = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in fed]
    for value, x in zip(graph.input, (x for x in examples if isinstance(x, torch.Tensor | torch.SymInt)), strict=True):
        for axis, length in enumerate(x.shape if isinstance(x, torch.Tensor) else ()):
            if isinstance(length, torch.SymInt) and length.node.expr.is_Symbol:
                symbols.setdefault(length.node.expr, (value, axis, length.node.shape_env))
    if not symbols:
        return
    nodes = _Nodes(graph)
    lengths = {s: nodes.add("Shape", x.name, start=axis, end=axis + 1) for s, (x, axis, _) in symbols.items()}
    names = {s: sympy.Symbol(f"{x.name}.shape[{axis}]") for s, (x, axis, _) in symbols.items()}
    last = next(node for node in graph.node if graph.output[0].name in node.output)  # an Identity
    for condition in dict.fromkeys(_conditions(program, next(iter(symbols.values()))[2])):
        if condition.free_symbols and (test := nodes.integer(condition, lengths)):
            with sympy.evaluate(False):
                message = f"PyTorch has traced the module only for inputs with {condition.xreplace(names)}"
            last.input[0] = nodes.add("Require", last.input[0], test, domain=DOMAIN, message=message)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))


def _conditions(program: torch.export.ExportedProgram, shapes: ShapeEnv) -> Iterator[sympy.Basic]:
    """PyTorch traces a length as if it were at least 2, and by convention uses the result for 0 and 1 too."""
    for length, bounds in program.range_constraints.items():
        if bounds.lower > 2:
            yield length >= bounds.lower
        if bounds.upper.is_Integer:
            yield length <= bounds.upper
    for noted in itertools.chain(*shapes.deferred_runtime_asserts.values(), shapes.guards):
        condition = shapes.replace(noted.expr)
        if not (isinstance(condition, sympy.Ne) and condition.lhs.is_Symbol and condition.rhs in (0, 1)):
            yield condition


class _Nodes:
    """Adds arithmetic on lengths to a graph. The importer sorts it, and folds it into symbolic dims."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._taken = graph, defined_in(graph)

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = unused_name(f"condition.{len(self._graph.node)}", self._taken)
        self._graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def integer(self, expr: sympy.Basic, lengths: dict[sympy.Symbol, str]) -> str | None:
        """A condition's integer is not negative where it holds. None if it takes floats or a tensor's values."""
        if expr.is_Symbol:
            return lengths.get(expr)
        if expr.is_Integer:
            return self.add("Constant", value=numpy_helper.from_array(np.array([int(expr)], np.int64)))
        kind, parts = type(expr).__name__, [self.integer(part, lengths) or "" for part in expr.args]
        if not parts or not all(parts):
            return None
        if kind in _FOLDED:
            return functools.reduce(functools.partial(self.add, _FOLDED[kind]), parts)
        if kind in ("FloorDiv", "CleanDiv"):  # ONNX's Div rounds towards 0
            return self.add("Div", self.add("Sub", parts[0], self.add("Mod", *parts)), parts[1])
        if kind == "Pow" and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(functools.partial(self.add, "Mul"), parts[:1] * int(expr.exp))
        if not expr.is_Relational:
            return None
        more, less = self.add("Sub", *parts), self.add("Sub", *reversed(parts))
        if expr.rel_op in ("==", "!="):
            margin = self.add("Min" if expr.rel_op == "==" else "Max", more, less)
        else:
            margin = more if expr.rel_op.startswith(">") else less
        is_strict = expr.rel_op in ("<", ">", "!=")
        return self.add("Sub", margin, self.integer(sympy.Integer(is_strict), lengths) or "")
