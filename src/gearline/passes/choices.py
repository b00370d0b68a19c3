"""The places where a pass picks one of several kernels that compute the same. Tuning overrides its picks."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gearline.graph.core import Node

Variant = TypeVar("Variant")


@dataclass
class Site:
    """All nodes that have one operator and the same input types, and so make one choice."""

    family: str
    variants: tuple[str, ...]  # by their text, the default first
    nodes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Choices:
    picks: Mapping[str, str] = field(default_factory=dict)  # a variant for some sites, by their keys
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
        named = {str(variant): variant for variant in variants}
        # Sorted, since their order follows a cost model, and the key must be the same on another machine.
        layer = f"{node.op} {' '.join(str(x.type) for x in node.inputs)} {sorted(named)}"
        key = f"{family} {hashlib.sha256(layer.encode()).hexdigest()[:16]}"
        self.sites.setdefault(key, Site(family, tuple(named))).nodes.update(node.origin)
        wanted = named.get(self.picks.get(key, ""), variants[0])
        return agreed if (agreed := self.agreed(family, node, wanted)) in variants else wanted
