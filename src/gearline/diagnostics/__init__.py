"""Finds out where a model goes wrong, what the compiler made of it, and what the machine can do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gearline.lazy import export_lazily

__all__ = [
    "compare",
    "compile_times",
    "measure_peaks",
    "missed_fusions",
    "op_dumps",
    "op_profiles",
    "pass_dumps",
    "save_report",
]

# Imported on first use, since a report on a compiled file needs neither ONNX nor the compiler.
_HOMES = {
    "comparison": "compare",
    "stages": "compile_times",
    "peaks": "measure_peaks",
    "fusions": "missed_fusions",
    "graphs": "pass_dumps",
    "report": "save_report",
    "single_ops": "op_dumps op_profiles",
}

if TYPE_CHECKING:
    from gearline.diagnostics.comparison import compare
    from gearline.diagnostics.fusions import missed_fusions
    from gearline.diagnostics.graphs import pass_dumps
    from gearline.diagnostics.peaks import measure_peaks
    from gearline.diagnostics.report import save_report
    from gearline.diagnostics.single_ops import op_dumps, op_profiles
    from gearline.diagnostics.stages import compile_times
else:
    export_lazily(globals(), _HOMES)
