"""The base of the operators that only the CPU's passes make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gearline.codegen.builder import Builder
from gearline.ops.base import Anchor


@dataclass(frozen=True)
class KernelForm(Anchor):
    """An anchor that stands for one CPU kernel, and so can write that itself."""

    def lower(self, k: Builder, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        raise NotImplementedError
