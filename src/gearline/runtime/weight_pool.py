"""The runtime's part in the weight pool (see `plan/weight_pool.py`): which pages of weights need not stay resident."""

from __future__ import annotations

from gearline.program.record import Program
from gearline.system import memory


def releasable(program: Program) -> range | None:
    """The shared mapping whose pages the program's weight pool lets go after use, if there are both."""
    return memory.shared_mapping(program.weights) if program.has_weight_pool else None


def resident_bytes(program: Program) -> int:
    """The memory that a program's code, plan and weights keep taking once it has run."""
    weights = max(program.weights.nbytes - (program.pooled_bytes if releasable(program) else 0), 0)
    return weights + len(program.image.code) + len(program.plan)
