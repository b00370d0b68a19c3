"""Says where each node of a model would run, without making machine code."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from gearline.compiler.options import Options
from gearline.errors import during
from gearline.onnx_io.annotate import annotated
from gearline.onnx_io.importer import Survey, survey
from gearline.onnx_io.labels import with_numbered_classes
from gearline.onnx_io.order import node_name, walk
from gearline.onnx_io.placement import Placement
from gearline.onnx_io.source import Source, read_model
from gearline.system import budget


@dataclass(frozen=True)
class Report:
    """Lists `nodes`, each with a `name`, an `op_type`, an `engine` (None for a blocker), a `reason`, `deferred`.

    A deferred node is compiled on first use, so its engine is a forecast. Nodes that no output needs are left out.
    """

    nodes: tuple[Placement, ...]
    _source: Source = field(repr=False)
    _survey: Survey = field(repr=False)

    @property
    def blockers(self) -> tuple[Placement, ...]:
        """The nodes that no allowed engine can run. For a call of a function, each cause in its body."""
        return tuple(self._survey.placements.blockers)

    @property
    def ok(self) -> bool:
        return not self.blockers

    def to_dict(self) -> dict[str, Any]:
        """The report as values for JSON."""
        nodes, blockers = ([dataclasses.asdict(node) for node in each] for each in (self.nodes, self.blockers))
        return {"ok": self.ok, "nodes": nodes, "blockers": blockers}

    def with_shapes(self) -> onnx.ModelProto:
        """A copy of the model, weights included, that declares the types and shapes that Gearline inferred."""
        return annotated(self._source, self._survey.values)


def check(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    outputs: Sequence[str] | None = None,
    engines: Sequence[str] = ("native", "host"),
    freeze: bool = False,
) -> Report:
    """Each node's engine, or why it has none. The options are those of `compile`. Raises for a malformed model."""
    options = Options(shapes=shapes, dims=dims, outputs=outputs, engines=engines, freeze=freeze).for_import
    with during("import"), budget.reported("The check"):
        model = read_model(source)
        found = survey(model, options)
    nodes = []
    for node in walk(list(with_numbered_classes(model.model.graph.node))):
        if (placed := found.placements.by_name.get(node_name(node))) is not None:
            engine = "host" if placed.engine and options.engines[0] == "host" else placed.engine
            nodes.append(dataclasses.replace(placed, op_type=node.op_type, engine=engine))
    return Report(tuple(nodes), model, found)
