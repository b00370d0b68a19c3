"""Turns race.py's results into the tables of docs/performance.md and the chart docs/speed.svg.

python -m benchmarks.report [--json benchmarks/results.json] [--page docs/performance.md] [--chart docs/speed.svg]
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.catalogue import CASES, DEFAULT_RESULTS, GROUPS, PEERS
from benchmarks.figures import (
    ENGINE_NAMES,
    GROUP_NAMES,
    Record,
    cases_in,
    cost,
    counted_speeds,
    gain,
    is_counted,
    limit_of,
    mean,
)
from benchmarks.harness import DOCS, figure, table, with_section


def machine(results: Record) -> str:
    threads = results["machine"]["threads"]
    rates = results["rates"][str(threads)]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    rounds = " or ".join(map(str, sorted({case["rounds"] for case in results["cases"].values()})))
    return (
        f"{results['machine']['processor']}, {threads} threads, which peak at {rates['gflops']:.0f} GFLOP/s and read "
        f"memory at {rates['gb_per_s']:.0f} GB/s.\nMeasured on {results['date']} in {rounds} rounds, with {versions}."
    )


def compile_ratio(case: Record) -> float:
    return case["compile"]["first_s"] / case["engines"]["openvino"]["first_s"]


def compile_allowance_mb(case: Record) -> float:
    return 2 * case["demand"]["weight_bytes"] / 2**20 + 400


def summary(results: Record) -> str:
    rows = []

    def add(label: str, ratios: dict[str, float], total: int, worst: Any = min) -> None:
        if ratios:
            label += "" if len(ratios) == total else f" (only {len(ratios)} of {total})"
            name = worst(ratios, key=ratios.get)
            rows.append((label, f"{mean(ratios):.2f}", f"{ratios[name]:.2f} ({name})"))

    for group in GROUPS:
        total = sum(case.group == group and is_counted(results, name) for name, case in CASES.items())
        add(f"{GROUP_NAMES[group]}: times as fast as the faster peer", counted_speeds(results, group), total)
    apart = {name: case["speed"] for name, case in cases_in(results, *GROUPS).items() if not is_counted(results, name)}
    total = sum(case.is_int8 for case in CASES.values())
    add("int8 files, which without VNNI the means above leave out", apart, total)
    zoo, total = cases_in(results, "zoo"), sum(case.group == "zoo" for case in CASES.values())
    for label, key in (("first result, times as soon", "first_s"), ("peak memory, times as low", "peak_mb")):
        add(f"Zoo: {label} as the better peer's", {name: gain(case, key) for name, case in zoo.items()}, total)
    times = {name: compile_ratio(case) for name, case in zoo.items()}
    add("Zoo: cold compile over OpenVINO's uncached time to its first result (lower is better)", times, total, max)
    peaks = {name: case["compile"]["peak_mb"] / compile_allowance_mb(case) for name, case in zoo.items()}
    add("Zoo: compile's peak memory over twice the weights plus 400 MB (lower is better)", peaks, total, max)
    return table(("Ratio", "Geometric mean", "Worst"), rows)


def speed(results: Record, group: str) -> str:
    cases = cases_in(results, group)
    has_limits = all("demand" in case for case in cases.values())
    rows = [
        (
            name,
            CASES[name].about,
            *(milliseconds(case["engines"].get(engine)) for engine in ENGINE_NAMES),
            *([figure(limit_of(results, case))] if has_limits else []),
            f"**{case['speed']:.2f}**",
            f"{case['engines']['gearline']['error']:.0e}",
        )
        for name, case in cases.items()
    ]
    times = (f"{name} ms" for name in (*ENGINE_NAMES.values(), *["Limit"] * has_limits))
    return table(("Layer" if group == "layers" else "Model", "Input", *times, "Speed", "Error"), rows, words=2)


def milliseconds(engine: Record | None) -> str:
    """With three digits, also for a run of microseconds."""
    return f"{engine['ms']:#.3g}" if engine and engine["ms"] < 1 else figure(engine and engine["ms"])


def start(results: Record) -> str:
    rows = [
        (
            name,
            *(figure(cost(case, engine, "first_s")) for engine in ENGINE_NAMES),
            *(f"{cost(case, engine, 'peak_mb'):.0f}" for engine in ENGINE_NAMES),
        )
        for name, case in cases_in(results, "zoo").items()
    ]
    text = table(("Model", *(f"{name} {unit}" for unit in ("s", "MB") for name in ENGINE_NAMES.values())), rows)
    for peer in PEERS:
        lacking = [name for name, *_ in rows if peer not in results["cases"][name].get("cached", {})]
        if lacking:
            which = "any model" if len(lacking) == len(rows) else ", ".join(lacking)
            text += f"\n\nThis run has no start of {ENGINE_NAMES[peer]} from its cache for {which}."
    return text


def compiling(results: Record) -> str:
    rows = [
        (
            name,
            figure(case["compile"]["first_s"]),
            f"{compile_ratio(case):.2f}",
            f"{case['compile']['peak_mb']:.0f}",
            f"{case['demand']['weight_bytes'] / 2**20:.0f}",
        )
        for name, case in cases_in(results, "zoo", "heldout").items()
    ]
    return table(("Model", "To first result, s", "Over OpenVINO's", "Peak MB", "Weights MB"), rows)


def checks(results: Record) -> str:
    lines = []
    if add := results.get("add"):
        ours = add["engines"]["gearline"]["ms"] * 1e3
        lines.append(f"One run of a 16-element Add takes {ours:.1f} µs, {1 / add['speed']:.2f} times ONNX Runtime's.")
    if compared := {name: case["thread_check"] for name, case in results["cases"].items() if "thread_check" in case}:
        counts = ", ".join(map(str, sorted(set.intersection(*(set(check["counts"]) for check in compared.values())))))
        differing = [name for name, check in compared.items() if not check["identical"]]
        lines.append(
            f"Outputs are bit-identical for {counts} threads in {len(compared) - len(differing)} of {len(compared)} "
            f"cases.{' They differ for ' + ', '.join(differing) + '.' if differing else ''}"
        )
    if shapes := results.get("shapes"):
        lines.append(
            f"One compile of minilm runs {', '.join(shapes['errors'])} tokens, with padded masks, to an error of at "
            f"most {max(shapes['errors'].values()):.0e}. 513 tokens, one more than it has positions for, "
            f"{'raise' if shapes['refuses_too_long'] else 'do not raise'} `InvalidInput`."
        )
    return "\n".join(f"- {line}" for line in lines)


def fill(page: str, results: Record) -> str:
    sections = {f"{group} speed": speed(results, group) for group in GROUPS}
    sections |= {section.__name__: section(results) for section in (machine, summary, start, compiling, checks)}
    for name, text in sections.items():
        page = with_section(page, name, text)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, default=DEFAULT_RESULTS)
    parser.add_argument("--page", type=Path, default=DOCS / "performance.md")
    parser.add_argument("--chart", type=Path, default=DOCS / "speed.svg", help="its suffix decides the format")
    args = parser.parse_args()
    if not args.json.exists():
        parser.error(f"{args.json} does not exist: run python -m benchmarks.race first")
    from benchmarks.chart import draw  # only the chart needs Matplotlib

    results = json.loads(args.json.read_text())
    args.page.write_text(fill(args.page.read_text(encoding="utf-8"), results), encoding="utf-8")
    draw(results, args.chart)
    print(summary(results))


if __name__ == "__main__":
    main()
