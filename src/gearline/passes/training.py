"""The passes that run between the loss and its gradients, since they must know what is trained and what is needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gearline.graph.core import Graph, Value
from gearline.passes.attention import attention
from gearline.passes.broadcasts import broadcasts
from gearline.passes.pack_tokens import pack_tokens
from gearline.passes.pipeline import optimise
from gearline.passes.rewrite import Settings


def fused_for_gradients(graph: Graph, settings: Settings, results: Sequence[Value], by: Sequence[Value]) -> list[Value]:
    """Fuses attention, and skips the padding on which none of the results depends. Gives what replaces those."""

    @functools.wraps(attention)
    def outermost_attention(part: Graph, settings: Settings) -> None:
        if part is graph:
            attention(part, settings, by)

    graph.outputs = list(results)
    optimise(graph, settings, (broadcasts, outermost_attention, pack_tokens))
    results, graph.outputs = graph.outputs, []
    return results
