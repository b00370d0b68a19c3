"""The figures that the tables and the chart both derive from race.py's results."""

from typing import Any

from benchmarks.catalogue import CASES, PEERS

Record = dict[str, Any]

ENGINE_NAMES = {"gearline": "Gearline", "ort": "ONNX Runtime", "openvino": "OpenVINO"}
GROUP_NAMES = {"zoo": "Zoo", "heldout": "Held-out models", "sizes": "Other sizes"}


def cases_in(results: Record, *groups: str) -> dict[str, Record]:
    """In the catalogue's order, whatever order they were measured in."""
    return {name: results["cases"][name] for name in CASES if name in results["cases"] and CASES[name].group in groups}


def cost(case: Record, engine: str, key: str) -> float:
    """The lower of an engine's figures with and without a cache of its own, where both were measured."""
    plain = case["engines"][engine][key]
    return min(plain, case.get("cached", {}).get(engine, {}).get(key, plain))


def best_peer(case: Record, key: str) -> float:
    return min(cost(case, peer, key) for peer in PEERS)


def gain(case: Record, key: str) -> float:
    """Above 1 where Gearline's cost is lower than either peer's."""
    return best_peer(case, key) / case["engines"]["gearline"][key]


def limit_of(results: Record, case: Record) -> float | None:
    """In milliseconds: the multiply-adds at peak rate or the weights at memory speed, whichever takes longer."""
    demand, rates = case["demand"], results["rates"][str(case["threads"])]
    if demand["multiply_adds"] is None:
        return None
    return max(2 * demand["multiply_adds"] / rates["gflops"], demand["read_bytes"] / rates["gb_per_s"]) / 1e6
