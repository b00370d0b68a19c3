"""The operators that ONNX Runtime has for CPUs and Gearline leaves out, each with its reason and what to use."""

from __future__ import annotations

COMPARED_WITH = "1.32"  # the release of ONNX Runtime, by scripts/compare_operators.py

_BLOCKED = (
    "ONNX Runtime saved this graph in the blocked layout of one processor. Use the original .onnx file, or one that "
    "was saved with at most ORT_ENABLE_EXTENDED"
)
_SEARCH = (
    "it wraps a whole text generation loop around a model. Use the decoder's own .onnx file, and the encoder's if "
    "there is one, as they were before the search was added"
)

LEFT_OUT: dict[tuple[str, str], str] = {
    **{
        ("com.microsoft.nchwc", op_type): _BLOCKED
        for op_type in (
            "AveragePool",
            "Conv",
            "GlobalAveragePool",
            "GlobalMaxPool",
            "MaxPool",
            "ReorderInput",
            "ReorderOutput",
            "Upsample",
        )
    },
    **{("com.microsoft", name): _SEARCH for name in ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")},
    ("com.microsoft", "MaxpoolWithMask"): (
        "ONNX Runtime marks it as internal, and does not say what it means. Use a file with Where and MaxPool"
    ),
    ("com.microsoft", "SparseToDenseMatMul"): (
        "it reads a sparse tensor, which cannot be fed. Use a file that has a dense input and MatMul"
    ),
}
