"""The benchmark's cases, and where their files lie."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_ROOT = Path("build/models")
DEFAULT_RESULTS = Path(__file__).with_name("results.json")


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    about: str
    tolerance: float = 1e-4  # of the largest difference from ONNX Runtime over the largest output value
    base: str | None = None  # the zoo model whose ONNX file this case shares
    threads: int | None = None  # in place of the run's own count; such a case shares the base's inputs too

    def folder(self, root: Path) -> Path:
        """Holds model.onnx and inputs.npz."""
        return root / "zoo" / self.base if self.base and self.threads else root / self.group / self.name


GROUPS = ("zoo", "heldout", "sizes")
PEERS = ("ort", "openvino")
CASES = {
    case.name: case
    for case in (
        Case("bert-base", "zoo", "128 tokens"),
        Case("minilm", "zoo", "32 tokens"),
        # Each layer rounds its input to 8 bits, so a difference in the last place can become a whole step.
        Case("minilm-int8", "zoo", "32 tokens", tolerance=0.1),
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
    )
}


def select(words: list[str]) -> list[Case]:
    """The cases with these names or in these groups; all of them for no words."""
    if unknown := [word for word in words if word not in CASES and word not in GROUPS]:
        raise SystemExit(f"{unknown[0]!r} is not one of: {', '.join([*GROUPS, *CASES])}.")
    return [case for case in CASES.values() if not words or case.name in words or case.group in words]
