"""The operators on strings, maps and sequences that run in Python, with ONNX Runtime's meaning."""

from gearline.onnx_io.host_operators import casts, maps, movements, ngrams, sequences, strings, tokenizer  # noqa: F401
from gearline.onnx_io.host_operators.table import OPERATORS, Prepared

__all__ = ["OPERATORS", "Prepared"]
