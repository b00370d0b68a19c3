"""What passes share: their settings, helpers for matching, and `rewrite`, which applies a rule to each node."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gearline.graph.core import Graph, Node, Op, Value
from gearline.graph.marks import Marks
from gearline.ops.build import GraphBuilder
from gearline.ops.elementwise import Map
from gearline.passes.choices import Choices
from gearline.passes.lineage import hand_back, hand_over
from gearline.passes.precision import Precision
from gearline.system import budget
from gearline.target import Target

_MOST_TEMPORARIES = 48 << 20


@dataclass(frozen=True)
class Settings:
    target: Target
    disabled: frozenset[str] = frozenset()
    choices: Choices = field(default_factory=Choices)
    precision: Precision = field(default_factory=Precision)
    marks: Marks = field(default_factory=Marks)
    padding: str | None = None  # the input that says at which positions results are needed


Pass = Callable[[Graph, Settings], None]
Rule = Callable[["Rewriter", Node], "Value | Sequence[Value] | None"]


class Rewriter(GraphBuilder):
    """A builder for a node's replacement. That goes where the node stood, and so after its guards."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.uses: Counter[Value] = graph.uses()

    def emit_all(self, op: Op, *inputs: Value) -> list[Value]:
        self.uses.update(inputs)
        return super().emit_all(op, *inputs)

    def absorb(self, *values: Value) -> None:
        """Credits the replacement with the nodes that made these values, for messages and profiles."""
        names = [name for value in values if value.producer for name in value.producer.origin]
        self.origin = tuple(dict.fromkeys([*names, *self.origin]))

    def release(self, node: Node) -> None:
        """Takes a dead node's reads off the counts, and those of the nodes that die with it."""
        pending = [node]
        while pending:
            for value in pending.pop().inputs:
                self.uses[value] -= 1
                source = value.producer
                if source and not source.op.effects and not any(self.uses[y] for y in source.outputs):
                    pending.append(source)


def rewrite(graph: Graph, rule: Rule) -> None:
    """Offers each node to a rule, and replaces it if the rule gives values, which must have its outputs' types."""
    b, nodes, graph.nodes = Rewriter(graph), graph.nodes, []
    replacements: dict[Value, Value] = {}
    for node in nodes:
        if not replacements.keys().isdisjoint(node.inputs):
            node.inputs = [replacements.get(value, value) for value in node.inputs]
        b.origin = node.origin
        _expect_memory(node)
        if (result := rule(b, node)) is None:
            graph.nodes.append(node)
            continue
        for old, new in zip(node.outputs, [result] if isinstance(result, Value) else result, strict=True):
            assert old.type == new.type, f"{node.op} of {node.origin} is {old.type}, and its replacement {new.type}"
            replacements[old] = new
            hand_over(old, new)
            b.uses[new] += b.uses.pop(old, 0)
        b.release(node)
    graph.outputs = [replacements.get(value, value) for value in graph.outputs]
    if replacements:
        dead_code(graph)


def rule_pass(rule: Rule) -> Pass:
    """Makes a pass of a rule that needs no settings. The pass has the rule's name."""
    return functools.wraps(rule)(lambda graph, settings: rewrite(graph, rule))


def _expect_memory(node: Node) -> None:
    """Asks the memory budget for a rule's copies of a node's constants, and a few temporaries of their size."""
    size = 0
    for value in node.inputs:  # every pass comes here for every node, and a generator would take thrice as long
        if value.data is not None:
            size += value.data.nbytes
    if 4 * size >= budget.LEAST_COUNTED:
        budget.expect(size + min(3 * size, _MOST_TEMPORARIES))


def dead_code(graph: Graph, settings: Settings | None = None) -> None:
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.op.effects or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.inputs)
        else:
            hand_back(node)
    graph.nodes = kept[::-1]


def operands(value: Value, function: str) -> list[Value]:
    """The inputs of the `Map` with this function that made the value, or none."""
    made = value.made_by(Map)
    return made[1] if made and made[0].function == function else []


def either_way(value: Value, function: str) -> list[tuple[Value, Value]]:
    """The operands of a commutative function, in both orders."""
    pair = operands(value, function)
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def number(value: Value) -> float | None:
    """The value of a constant that has just one element, or None."""
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None
