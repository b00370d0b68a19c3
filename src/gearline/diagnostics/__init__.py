"""Measurements of the machine and of the compiler, to read a model's profile against."""

from gearline.diagnostics.peaks import measure_peaks
from gearline.diagnostics.stages import compile_times

__all__ = ["compile_times", "measure_peaks"]
