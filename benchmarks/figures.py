"""The figures that the tables and the chart both derive from race.py's results."""

import statistics
from typing import Any

from benchmarks.catalogue import CASES, PEERS

Record = dict[str, Any]

ENGINE_NAMES = {"gearline": "Gearline", "ort": "ONNX Runtime", "openvino": "OpenVINO"}
GROUP_NAMES = {
    "zoo": "Zoo",
    "heldout": "Held-out models",
    "sizes": "Other sizes",
    "wild": "Wild models",
    "layers": "Layers",
}


def cases_in(results: Record, *groups: str) -> dict[str, Record]:
    """In the catalogue's order, whatever order they were measured in."""
    return {name: results["cases"][name] for name in CASES if name in results["cases"] and CASES[name].group in groups}


def is_counted(results: Record, name: str) -> bool:
    """Without products of bytes, int8 files stay out of the means, since a peer may then let its sums saturate."""
    return results["machine"]["byte_products"] or not CASES[name].is_int8


def counted_speeds(results: Record, group: str) -> dict[str, float]:
    return {name: case["speed"] for name, case in cases_in(results, group).items() if is_counted(results, name)}


def mean(ratios: dict[str, float]) -> float:
    return statistics.geometric_mean(ratios.values())


def cost(case: Record, engine: str, key: str) -> float:
    """The lower of an engine's figures with and without a cache of its own, where both were measured."""
    plain = case["engines"][engine][key]
    return min(plain, case.get("cached", {}).get(engine, {}).get(key, plain))


def best_peer(case: Record, key: str) -> float:
    return min(cost(case, peer, key) for peer in PEERS if peer in case["engines"])


def gain(case: Record, key: str) -> float:
    """Above 1 where Gearline's cost is lower than either peer's."""
    return best_peer(case, key) / cost(case, "gearline", key)


def limit_of(results: Record, case: Record) -> float | None:
    """In milliseconds: the multiply-adds at peak rate or the weights at memory speed, whichever takes longer."""
    demand, rates = case["demand"], results["rates"][str(case["threads"])]
    if demand["multiply_adds"] is None:
        return None
    return max(2 * demand["multiply_adds"] / rates["gflops"], demand["read_bytes"] / rates["gb_per_s"]) / 1e6
