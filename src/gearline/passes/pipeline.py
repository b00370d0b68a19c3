"""The passes in their order, and the driver that runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gearline.graph.checks import verify
from gearline.graph.core import Graph, Node, Value
from gearline.graph.listeners import IMPORT, passed
from gearline.passes.arithmetic import arithmetic
from gearline.passes.attention import attention
from gearline.passes.batch_norm import batch_norm
from gearline.passes.defer_waits import defer_waits
from gearline.passes.expand_depthwise import expand_depthwise
from gearline.passes.float32_intermediates import keep_in_float32
from gearline.passes.fold_constants import fold_constants
from gearline.passes.gelu import gelu
from gearline.passes.hoist import hoist_invariants
from gearline.passes.kernel_forms import kernel_forms
from gearline.passes.layout import layout
from gearline.passes.lineage import spread
from gearline.passes.loop_appends import loop_appends
from gearline.passes.lower_precision import lower_precision
from gearline.passes.merge_equals import common_subexpressions, equal_constants
from gearline.passes.merge_products import merge_products
from gearline.passes.movements import movements
from gearline.passes.norms import norms
from gearline.passes.quantised_products import quantised_products
from gearline.passes.rewrite import Settings, remove_dead_code
from gearline.passes.winograd import winograd

__all__ = ["AFTER_GRADIENTS", "BEFORE_GRADIENTS", "PASSES", "Settings", "optimise"]

Pass = Callable[[Graph, Settings], None]


def dead_code(graph: Graph, settings: Settings) -> None:
    remove_dead_code(graph)


def float32_intermediates(graph: Graph, settings: Settings) -> None:
    keep_in_float32(graph)


def hoist(graph: Graph, settings: Settings) -> None:
    hoist_invariants(graph)


_PIPELINE: tuple[Pass, ...] = (
    dead_code,
    defer_waits,
    quantised_products,
    float32_intermediates,  # before any folding, which would round
    fold_constants,  # so that the weights that loops read are constants, and move into their bodies to be packed
    hoist,
    fold_constants,
    equal_constants,
    arithmetic,
    movements,
    layout,
    movements,
    fold_constants,  # the layout pass transposes constants
    common_subexpressions,  # patterns compare values by identity
    batch_norm,
    norms,
    gelu,
    attention,
    merge_products,
    fold_constants,  # joins their weights
    lower_precision,
    common_subexpressions,  # layers that read one value share its codes
    winograd,
    kernel_forms,
    expand_depthwise,
    movements,
    fold_constants,  # packs the weights
    common_subexpressions,
    hoist,  # the packing of weights that are not constant
    loop_appends,  # last: other passes take a body's outputs for the next carried values
)

# Training differentiates between these two; `ops/differentiate.py` says why there. Rounding to codes has no gradient.
_CUT = _PIPELINE.index(gelu) + 1
BEFORE_GRADIENTS = tuple(step for step in _PIPELINE[:_CUT] if step is not quantised_products)
AFTER_GRADIENTS = dead_code, equal_constants, arithmetic, movements, common_subexpressions, *_PIPELINE[_CUT:]

_ALWAYS = (lower_precision, kernel_forms)
_RECURSIVE = (float32_intermediates,)  # these visit subgraphs themselves
PASSES = (*dict.fromkeys(step.__name__ for step in _PIPELINE if step not in _ALWAYS), "narrow_weights")


def optimise(
    graph: Graph,
    settings: Settings,
    report: Callable[[str], None] = lambda name: None,
    passes: Sequence[Pass] | None = None,
) -> None:
    """Runs the passes on a graph and its subgraphs, and verifies the result of each. `report` hears each name."""
    sound: set[tuple[Node, tuple[Value, ...]]] = set()
    passed(IMPORT, graph)
    for step in passes or _PIPELINE:
        if step.__name__ not in settings.disabled:
            report(step.__name__)
            for part in [graph] if step in _RECURSIVE else list(graph.walk()):
                step(part, settings)
            passed(step.__name__, graph)  # first, so that a graph which does not verify can be looked at
            verify(graph, step.__name__, sound)
    spread(graph)
