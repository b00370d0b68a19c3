"""The passes that hold on any hardware, in their order, and the driver that runs a backend's pipeline."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gearline.graph.checks import verify
from gearline.graph.core import Graph, Node, Value
from gearline.graph.listeners import IMPORT, passed
from gearline.passes.arithmetic import arithmetic
from gearline.passes.batch_norm import batch_norm
from gearline.passes.float32_intermediates import float32_intermediates
from gearline.passes.fold_constants import fold_constants
from gearline.passes.gelu import gelu
from gearline.passes.hoist import hoist
from gearline.passes.layout import layout
from gearline.passes.lineage import spread
from gearline.passes.loop_appends import loop_appends
from gearline.passes.merge_equals import common_subexpressions, equal_constants
from gearline.passes.movements import movements
from gearline.passes.needed_rows import needed_rows
from gearline.passes.norms import norms
from gearline.passes.pack_tokens import pack_tokens
from gearline.passes.rewrite import Pass, Settings
from gearline.passes.shuffled_outputs import shuffled_outputs
from gearline.passes.split_heads import split_heads
from gearline.passes.stored_once import stored_once

# A backend's pipeline has these before it chooses kernels. Training differentiates straight after them.
SIMPLIFY: tuple[Pass, ...] = (
    fold_constants,  # so that the weights that loops read are constants, and move into their bodies to be packed
    hoist,
    fold_constants,
    hoist,  # what was taken out of a body and then folded moves back in
    equal_constants,
    arithmetic,
    movements,
    split_heads,
    layout,
    movements,
    fold_constants,  # the layout pass transposes constants
    common_subexpressions,  # patterns compare values by identity
    batch_norm,
    shuffled_outputs,
    norms,
    gelu,
    needed_rows,
)

# And it ends with these.
FINISH: tuple[Pass, ...] = (
    movements,
    fold_constants,  # packs the weights
    common_subexpressions,
    hoist,  # the packing of weights that are not constant
    loop_appends,  # last: other passes take a body's outputs for the next carried values
)

_OUTERMOST = (float32_intermediates, pack_tokens, stored_once)  # these are not given the subgraphs


def optimise(
    graph: Graph,
    settings: Settings,
    passes: Sequence[Pass],
    report: Callable[[str], None] = lambda name: None,
) -> None:
    """Runs the passes on a graph and its subgraphs, and verifies the result of each. `report` hears each name."""
    sound: dict[Node, list[Value]] = {}
    passed(IMPORT, graph)
    for step in passes:
        if step.__name__ not in settings.disabled:
            report(step.__name__)
            for part in [graph] if step in _OUTERMOST else list(graph.walk()):
                step(part, settings)
            passed(step.__name__, graph)  # first, so that a graph which does not verify can be looked at
            verify(graph, step.__name__, sound)
    spread(graph)
