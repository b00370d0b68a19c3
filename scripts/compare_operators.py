"""Lists the operators that ONNX Runtime has for CPUs and Gearline lacks. Fails if one has no reason on record."""

from __future__ import annotations

import sys

import onnxruntime
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from gearline.onnx_io import converters  # noqa: F401  (fills the registry)
from gearline.onnx_io.left_out import LEFT_OUT
from gearline.onnx_io.placement import host_refusal, lacks_native_form
from gearline.onnx_io.schemas import EARLY_OPERATORS, OLDEST_OPSET, rules_for


def their_operators() -> dict[tuple[str, str], int]:
    """The domain and name of each, and the first opset from Gearline's oldest on in which ONNX Runtime runs it."""
    first: dict[tuple[str, str], int] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            key, opset = (kernel.domain, kernel.op_name), kernel.version_range[0]
            opset = opset if kernel.domain else max(opset, OLDEST_OPSET)
            first[key] = min(opset, first.get(key, opset))
    return first


def missing() -> dict[tuple[str, str], str | None]:
    """Those that no engine has, each with its reason."""

    def lacking(key: tuple[str, str], opset: int) -> bool:
        rules = rules_for(*key, opset)
        if rules is None and rules_for(*key, 2**31 - 1) is not None:  # ONNX has it only in later opsets
            return key[1] not in EARLY_OPERATORS
        reason = lacks_native_form(key, rules)
        return bool(reason and host_refusal(key, rules, reason, allowed=True))

    return {key: LEFT_OUT.get(key) for key, opset in sorted(their_operators().items()) if lacking(key, opset)}


if __name__ == "__main__":
    reasons = missing()
    for (domain, op_type), reason in reasons.items():
        print(f"{domain or 'ai.onnx'}::{op_type}: {reason or 'NO REASON ON RECORD'}")
    print(f"Missing: {len(reasons)} of {len(their_operators())} operators of ONNX Runtime {onnxruntime.__version__}")
    sys.exit(None in reasons.values())
