"""Draws Gearline's speed on the zoo, the held-out models, the wild models and the layers."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.figures import GROUP_NAMES, Record, cases_in, counted_speeds, mean

# The background is transparent. This grey has a contrast above 4 on both white and GitHub's dark page.
INK = "#767d86"
COUNTED, UNCOUNTED = "#2f81f7", "#959da6"
COLUMNS = ("zoo", "heldout"), ("wild",), ("layers",)
LONGEST = 3  # bars end here, so that one great speed does not flatten the rest
STYLE = {"font.size": 9, "text.color": INK, "xtick.color": INK, "ytick.color": INK, "svg.hashsalt": "gearline"}


def draw(results: Record, path: Path) -> None:
    columns = [groups for column in COLUMNS if (groups := [group for group in column if cases_in(results, group)])]
    if not columns:
        raise SystemExit("The results have no model to draw.")
    heights = [[len(cases_in(results, group)) for group in groups] for groups in columns]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.7 * max(len(columns), 2), 1.6 + 0.2 * max(map(sum, heights))), layout="constrained")
        for groups, ratios, cell in zip(
            columns, heights, figure.add_gridspec(1, len(columns), wspace=0.1), strict=True
        ):
            for group, place in zip(groups, cell.subgridspec(len(groups), 1, height_ratios=ratios), strict=True):
                _panel(figure.add_subplot(place), results, group)
        machine = results["machine"]
        left_out = "" if machine["byte_products"] else ". Grey bars are int8 files, which the means leave out"
        figure.supxlabel(
            f"Gearline's speed, where the faster of ONNX Runtime and OpenVINO is 1{left_out}\n"
            f"{machine['processor']}, {machine['threads']} threads",
            fontsize=9,
        )
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)


def _panel(axes: Axes, results: Record, group: str) -> None:
    cases, counted = cases_in(results, group), counted_speeds(results, group)
    title = f"{GROUP_NAMES[group]}: {mean(counted):.2f}" if counted else GROUP_NAMES[group]
    axes.set_title(title, loc="left", fontsize=10, weight="bold")
    beside = axes.get_yaxis_transform()  # the numbers have a column of their own, where no bar can run into them
    for row, (name, case) in enumerate(cases.items()):
        colour = COUNTED if name in counted else UNCOUNTED
        axes.barh(row, case["speed"], 0.7, color=colour)
        axes.text(1.03, row, f"{case['speed']:.2f}", transform=beside, va="center", weight="bold", color=colour)
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=(0, (3, 3)))
    axes.set_xlim(0, LONGEST)
    axes.set_xticks(range(LONGEST + 1))
    axes.set_yticks(range(len(cases)), list(cases))
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.grid(axis="x", color=INK, alpha=0.18)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
