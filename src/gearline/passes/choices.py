"""The places where a pass picks one of several kernels that compute the same. Tuning overrides its picks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gearline.graph.core import Node

Variant = TypeVar("Variant")


@dataclass
class Site:
    """All nodes that have one operator and the same input types, and so make one choice."""

    family: str
    variants: int
    nodes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Choices:
    picks: Mapping[str, int] = field(default_factory=dict)
    sites: dict[str, Site] = field(default_factory=dict)  # those met so far
    packings: dict[Hashable, Any] | None = None  # with gears: what the first chose for each layer

    def agreed(self, family: str, node: Node, wanted: Variant) -> Variant:
        """Gives `wanted`, unless an earlier gear has chosen for this layer. So all gears pack its weights alike."""
        weights = node.inputs[1]
        return wanted if weights.data is None else self.alike_in_all_gears((family, node.origin, weights.type), wanted)

    def alike_in_all_gears(self, key: Hashable, wanted: Variant) -> Variant:
        """Gives what the first gear wanted under this key."""
        chosen: Variant = wanted if self.packings is None else self.packings.setdefault(key, wanted)
        return chosen

    def pick(self, family: str, node: Node, variants: Sequence[Variant]) -> Variant:
        """Gives the variant that tuning has chosen for this node, or else the first."""
        key = f"{node.op} {' '.join(str(x.type) for x in node.inputs)} {family} {list(variants)}"
        self.sites.setdefault(key, Site(family, len(variants))).nodes.update(node.origin)
        wanted = variants[self.picks.get(key, 0) % len(variants)]
        return agreed if (agreed := self.agreed(family, node, wanted)) in variants else wanted
