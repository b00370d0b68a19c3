"""Draws each engine's speed on the zoo and the held-out models."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.figures import ENGINE_NAMES, GROUP_NAMES, Record, best_peer, cases_in, gain, limit_of

# The background is transparent. This grey has a contrast above 4 on both white and GitHub's dark page.
INK = "#767d86"
COLOURS = {"gearline": "#2f81f7", "ort": "#959da6", "openvino": "#d2a24c"}
BAR = 0.25
STYLE = {"font.size": 10, "text.color": INK, "xtick.color": INK, "ytick.color": INK, "svg.hashsalt": "gearline"}


def draw(results: Record, path: Path) -> None:
    groups = {group: cases for group in ("zoo", "heldout") if (cases := cases_in(results, group))}
    if not groups:
        raise SystemExit("The results have no zoo or held-out model to draw.")
    heights = [len(cases) for cases in groups.values()]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 1.5 + 0.44 * sum(heights)), layout="constrained")
        panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (group, cases) in zip(panels, groups.items(), strict=True):
            mean = statistics.geometric_mean(gain(case, "ms") for case in cases.values())
            axes.set_title(f"{GROUP_NAMES[group]}: geometric mean {mean:.2f}", loc="left", fontsize=11, weight="bold")
            _panel(axes, results, cases)
        machine = results["machine"]
        panels[-1].set_xlabel(
            f"Speed, where the faster of ONNX Runtime and OpenVINO is 1\n"
            f"{machine['processor']}, {machine['threads']} threads",
            color=INK,
        )
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(
            handles[1:] + handles[:1], labels[1:] + labels[:1], loc="outside upper center", ncols=4, frameon=False
        )
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panel(axes: Axes, results: Record, cases: dict[str, Record]) -> None:
    rows = range(len(cases))
    for place, (engine, name) in enumerate(ENGINE_NAMES.items(), -1):
        speeds = [best_peer(case, "ms") / case["engines"][engine]["ms"] for case in cases.values()]
        axes.barh([row + place * BAR for row in rows], speeds, BAR * 0.9, color=COLOURS[engine], label=name)
    limits = {}
    for row, case in enumerate(cases.values()):
        if limit := limit_of(results, case):
            limits[row - BAR] = best_peer(case, "ms") / limit
        # In a column of their own, where no mark can run into them.
        beside = axes.get_yaxis_transform()
        axes.text(
            1.01,
            row - BAR,
            f"{gain(case, 'ms'):.2f}",
            transform=beside,
            va="center",
            weight="bold",
            color=COLOURS["gearline"],
        )
    axes.plot(list(limits.values()), list(limits), "D", color=INK, markerfacecolor="white", markersize=5, label="Limit")
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=(0, (3, 3)))
    axes.set_yticks(rows, list(cases))
    axes.set_ylim(len(cases) - 0.5, -0.6)
    axes.tick_params(length=0)
    axes.grid(axis="x", color=INK, alpha=0.18)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
