"""The benchmark's cases, and where their files lie."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DEFAULT_ROOT = Path("build/models")
DEFAULT_RESULTS = Path(__file__).with_name("results.json")

Recipe = Callable[[Path], dict[str, np.ndarray]]  # writes the model to the path, and returns its inputs


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    about: str
    tolerance: float = 1e-4  # of the largest difference from ONNX Runtime over the largest output value
    base: str | None = None  # the zoo model whose ONNX file this case shares
    threads: int | None = None  # in place of the run's own count; such a case shares the base's inputs too

    @property
    def is_int8(self) -> bool:
        return self.name.endswith("-int8")

    def folder(self, root: Path) -> Path:
        """Holds model.onnx and inputs.npz."""
        return root / "zoo" / self.base if self.base and self.threads else root / self.group / self.name


# Each group, and the module that builds it.
BUILDERS = {"zoo": "models", "heldout": "models", "sizes": "models", "wild": "wild", "layers": "fixed_layers"}
GROUPS = tuple(BUILDERS)
PEERS = ("ort", "openvino")
_INT8 = 0.1  # each layer rounds its input to 8 bits, so a difference in the last place can become a whole step
CASES = {
    case.name: case
    for case in (
        Case("bert-base", "zoo", "128 tokens"),
        Case("minilm", "zoo", "32 tokens"),
        Case("minilm-int8", "zoo", "32 tokens", tolerance=_INT8),
        Case("mobilenet-v2", "zoo", "224 px"),
        Case("piper", "zoo", "100 phonemes", tolerance=2e-3),
        Case("resnet50", "zoo", "224 px"),
        Case("smollm2-decode", "zoo", "1 token after 128"),
        Case("vit-base", "zoo", "224 px"),
        Case("whisper-tiny-encoder", "zoo", "30 s of audio"),
        # Nothing in the compiler may be tuned on these: they show whether its gains carry over.
        Case("convnext-tiny", "heldout", "224 px"),
        Case("dinov2-small", "heldout", "224 px"),
        Case("distilgpt2", "heldout", "prefill of 64 tokens"),
        Case("t5-small-encoder", "heldout", "128 tokens"),
        Case("wav2vec2-base", "heldout", "3 s of audio"),
        Case("minilm-batch-8", "sizes", "8 x 32 tokens", base="minilm"),
        Case("minilm-sequence-7", "sizes", "7 tokens", base="minilm"),
        Case("minilm-sequence-384", "sizes", "384 tokens", base="minilm"),
        Case("minilm-one-thread", "sizes", "32 tokens", base="minilm", threads=1),
        Case("resnet50-batch-8", "sizes", "8 x 224 px", base="resnet50"),
        Case("resnet50-one-thread", "sizes", "224 px", base="resnet50", threads=1),
        Case("ocr-detect", "wild", "480 x 960 px", tolerance=1e-3),
        Case("ocr-read", "wild", "6 lines of text"),
        Case("ocr-turn", "wild", "6 lines of text"),
        Case("silero-vad", "wild", "32 ms of audio"),
        Case("whisper-vad", "wild", "30 s of audio"),
        Case("wake-word", "wild", "76 frames"),
        Case("magika", "wild", "2,048 bytes"),
        Case("unet-2d", "wild", "256 px"),
        Case("unet-3d", "wild", "48 x 48 x 48"),
        Case("gru", "wild", "200 steps"),
        Case("bilstm", "wild", "200 steps"),
        Case("bilstm-int8", "wild", "200 steps", tolerance=_INT8),
        Case("mobilenet-qdq-int8", "wild", "224 px", tolerance=_INT8),
        Case("resnet50-qoperator-int8", "wild", "224 px", tolerance=_INT8),
        Case("minilm-fp16", "wild", "32 tokens", tolerance=1e-2),
        Case("table-row", "wild", "1 row of 10 columns"),
        Case("tf-idf", "wild", "16 paragraphs"),
        Case("conv-groups-of-4", "layers", "128 x 56 x 56"),
        Case("conv-to-3-channels", "layers", "64 x 256 x 256"),
        Case("conv-dilated", "layers", "256 x 33 x 33"),
        Case("conv-3d", "layers", "16 x 48 x 48 x 48"),
        Case("depthwise-9x9", "layers", "128 x 56 x 56"),
        Case("depthwise-multiplier", "layers", "64 x 56 x 56"),
        Case("depthwise-transposed", "layers", "64 x 64 x 64"),
        Case("instance-norm", "layers", "64 x 128 x 128"),
        Case("group-norm", "layers", "64 x 128 x 128"),
        Case("max-pool-13x13", "layers", "512 x 20 x 20"),
        Case("resize-linear", "layers", "21 x 128 x 128, times 4"),
        Case("grid-sample", "layers", "8 x 32 x 80 x 80"),
        Case("col2im", "layers", "32 x 64 x 64"),
        Case("transpose", "layers", "96 x 112 x 112"),
        Case("argmax-channels", "layers", "21 x 512 x 512"),
        Case("top-k-channels", "layers", "80 x 64 x 64"),
        Case("sum-of-a-vector", "layers", "4 million"),
        Case("softmax-of-a-vocabulary", "layers", "152,000"),
        Case("non-zero", "layers", "8,400 x 80"),
        Case("nms-many-live", "layers", "8,400 boxes, 20 classes"),
        Case("matmul-fed-weights", "layers", "1 x 768 by 768 x 8,000"),
        Case("matmul-float64", "layers", "256 x 512 by 512 x 512"),
        Case("attention-causal", "layers", "8 heads, 1,024 tokens"),
        Case("attention-one-query", "layers", "3 heads, 8,192 keys"),
        Case("lstm", "layers", "50 steps, 512 wide"),
        Case("lstm-int8", "layers", "50 steps, 512 wide", tolerance=_INT8),
    )
}


def select(words: list[str], groups: Sequence[str] = GROUPS) -> list[Case]:
    """Of the cases in `groups`, those with these names or in these groups; all of them for no words."""
    cases = {name: case for name, case in CASES.items() if case.group in groups}
    if unknown := [word for word in words if word not in cases and word not in groups]:
        raise SystemExit(f"{unknown[0]!r} is not one of: {', '.join([*groups, *cases])}.")
    return [case for case in cases.values() if not words or case.name in words or case.group in words]


def build_all(description: str | None, group: str, recipes: Callable[[Path], dict[str, Recipe]]) -> None:
    """The command that builds a group of models. A folder that is already complete is left as it is."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--root", type=Path, default=DEFAULT_ROOT)
    args = parser.parse_args()
    known = recipes(args.root)
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"{unknown[0]!r} is not one of: {', '.join(known)}.")
    for name in args.names or known:
        folder = args.root / group / name
        if not (folder / "inputs.npz").exists():  # written last
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(folder / "inputs.npz", **known[name](folder / "model.onnx"))
        print(folder, flush=True)
