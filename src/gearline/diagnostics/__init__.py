"""Finds out where a model goes wrong, what the compiler made of it, and what the machine can do."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["compare", "compile_times", "measure_peaks", "missed_fusions", "pass_dumps", "save_report"]

# Imported on first use, since a report on a compiled file needs neither ONNX nor the compiler.
_HOMES = {
    "compare": "comparison",
    "compile_times": "stages",
    "measure_peaks": "peaks",
    "missed_fusions": "fusions",
    "pass_dumps": "graphs",
    "save_report": "report",
}

if TYPE_CHECKING:
    from gearline.diagnostics.comparison import compare
    from gearline.diagnostics.fusions import missed_fusions
    from gearline.diagnostics.graphs import pass_dumps
    from gearline.diagnostics.peaks import measure_peaks
    from gearline.diagnostics.report import save_report
    from gearline.diagnostics.stages import compile_times
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
