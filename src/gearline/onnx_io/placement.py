"""The record of where each of the user's nodes runs, and why."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import onnx

from gearline.errors import Unsupported
from gearline.onnx_io.containers import container_converter
from gearline.onnx_io.control import CONTROL_CONVERTERS
from gearline.onnx_io.custom import HOST_OPERATORS
from gearline.onnx_io.host_operators import OPERATORS
from gearline.onnx_io.order import node_name
from gearline.onnx_io.registry import CONVERTERS
from gearline.onnx_io.schemas import Rules

Engine = Literal["native", "host"]
_WORSE = {"native": 0, "host": 1, None: 2}


@dataclass(frozen=True)
class Placement:
    name: str
    op_type: str
    engine: Engine | None  # None for a blocker
    reason: str = ""
    deferred: bool = False  # compiled on first use, so `engine` is a forecast


class Placements:
    """The nodes of a function's body all have the caller's name. The least native of them speaks for it."""

    def __init__(self) -> None:
        self.by_name: dict[str, Placement] = {}
        self.blockers: dict[Placement, None] = {}

    def record(self, node: onnx.NodeProto, engine: Engine | None, reason: str = "", *, deferred: bool = False) -> None:
        new = Placement(node_name(node), node.op_type, engine, reason, deferred)
        old = self.by_name.setdefault(new.name, new)
        if (_WORSE[new.engine], new.deferred) > (_WORSE[old.engine], old.deferred):
            self.by_name[new.name] = new
        if engine is None:
            self.blockers[new] = None


def refusal(blockers: Collection[Placement]) -> Unsupported:
    """Names every blocker, those with one cause together."""
    causes: dict[tuple[str, str], list[str]] = {}
    for blocker in blockers:
        causes.setdefault((blocker.op_type, blocker.reason), []).append(repr(blocker.name))
    lines = [f"\n- {op_type} ({', '.join(names)}): {reason}." for (op_type, reason), names in causes.items()]
    first, nodes = next(iter(blockers)), list(dict.fromkeys(blocker.name for blocker in blockers))
    message = f"No allowed engine can run these nodes:{''.join(lines)}"
    return Unsupported(message, node=first.name, op_type=first.op_type, nodes=nodes)


def lacks_native_form(key: tuple[str, str], rules: Rules | None) -> str:
    """Why no use of an operator can be native, or nothing if some can."""
    domain, op_type = key
    if key in CONVERTERS or container_converter(key) or (domain == "" and op_type in CONTROL_CONVERTERS):
        return ""
    if key in HOST_OPERATORS:
        return "it is registered as a NumPy function"
    if rules is not None and (rules.schema.has_function or rules.schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return ""
    return "the operator has no native form"


def host_refusal(key: tuple[str, str], rules: Rules | None, reason: str, *, allowed: bool) -> str:
    """Why a node that is not native, for this reason, cannot go to the host engine either. Nothing if it can."""
    if rules is None and key not in HOST_OPERATORS and key not in OPERATORS:
        if key in CONVERTERS:
            return f"{reason}, and the host engine does not have the operator"
        advice = "Add it with a plug-in or gearline.register_op"
        return f"no engine has this operator of the domain {key[0] or 'ai.onnx'!r}. {advice}"
    return "" if allowed else f"{reason}, and the option `engines` forbids the host engine"
