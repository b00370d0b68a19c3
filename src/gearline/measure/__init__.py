"""Compile-time choices that need trial runs: calibration and tuning."""
