"""Fine-tunes pretrained models for 50 steps, and compares the losses and the results with PyTorch's and PEFT's.

python -m benchmarks.losses
python -m benchmarks.losses minilm

All runs start from the same weights, and get the same batches, AdamW and no dropout. Where the losses differ by more
than 1e-4, a run of PyTorch in float64 shows how far rounding alone moves them. Nothing is timed.
"""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

from benchmarks.harness import NONE, parser_for, show, table
from gearline.train import AdamW, LoRA, Trainer

STEPS, CLOSE = 50, 1e-4
SENTENCES = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()

Batch = dict[str, torch.Tensor]


class Case(NamedTuple):
    """A module that computes its own loss from a batch."""

    module: Any
    batches: list[Batch]
    rate: float
    lora: LoRA | None = None


def minilm() -> Case:
    """Learns made-up classes of padded sentences, four at a time."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3, **still)
    texts = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    data = {**texts, "labels": torch.arange(len(SENTENCES)) % 3}
    chosen = (torch.randperm(len(SENTENCES))[:4] for _ in range(STEPS))
    return Case(module, [{key: x[rows] for key, x in data.items()} for rows in chosen], 2e-5)


def resnet50() -> Case:
    """Learns from which of four photographs a crop comes, with the statistics of batches of eight."""
    from skimage import data

    module = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=4, ignore_mismatched_sizes=True
    )
    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    images, labels = [torch.from_numpy(x).permute(2, 0, 1) / 64 - 2 for x in photographs], torch.arange(8) % 4

    def crop(image: torch.Tensor) -> torch.Tensor:
        top, left = (int(torch.randint(length - 64, ())) for length in image.shape[1:])
        return image[:, top : top + 64, left : left + 64]

    batches = [{"pixel_values": torch.stack([crop(images[i]) for i in labels]), "labels": labels} for _ in range(STEPS)]
    return Case(module, batches, 3e-4)


def smollm2() -> Case:
    """Learns the sentences, 32 tokens at a time."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES), return_tensors="pt").input_ids
    windows = [ids[:, start : start + 32] for start in torch.randint(ids.shape[1] - 32, (STEPS,))]
    lora = LoRA(rank=8, alpha=16, targets=["q_proj", "v_proj"])
    return Case(module, [{"input_ids": x, "labels": x} for x in windows], 5e-4, lora)


CASES: dict[str, Callable[[], Case]] = {"minilm": minilm, "resnet50": resnet50, "smollm2-lora": smollm2}


def pytorch_losses(module: Any, case: Case, dtype: torch.dtype) -> list[float]:
    optimizer = torch.optim.AdamW([x for x in module.to(dtype).parameters() if x.requires_grad], case.rate, fused=True)
    losses = []
    for batch in case.batches:
        optimizer.zero_grad()
        loss = module(**{key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def gap(x: Any, y: Any) -> float:
    return float(np.abs(np.subtract(x, y)).max())


@torch.no_grad()
def logits(module: Any, batch: Batch) -> Any:
    return module(**batch).logits.numpy()


def compare(name: str, folder: str) -> list[str]:
    torch.manual_seed(0)
    case = CASES[name]()
    module, batch = case.module.train(), case.batches[0]
    options = {"loss": "loss", "optimizer": AdamW(case.rate), "lora": case.lora, "summaries": ["logits"], "seed": 0}
    trainer = Trainer(module, example_inputs=batch, **options)

    def in_pytorch(adapter: str) -> Any:
        twin = copy.deepcopy(module)
        return (
            peft.PeftModel.from_pretrained(twin, Path(folder, adapter), is_trainable=True).train()
            if case.lora
            else twin
        )

    def keep(adapter: str) -> None:
        if case.lora:
            trainer.save_adapter(Path(folder, adapter))

    keep("first")
    losses = trainer.fit(case.batches)["loss"]
    keep("last")
    state = trainer.state_dict()
    trainer.step(batch)  # its forward pass has the weights that were just given back
    own = trainer.summaries["logits"]
    trainer.close()

    single = pytorch_losses(in_pytorch("first"), case, torch.float32)
    apart = gap(losses, single)
    noise = gap(single, pytorch_losses(in_pytorch("first"), case, torch.float64)) if apart > CLOSE else None
    adapted = gap(own, logits(in_pytorch("last"), batch)) if case.lora else None
    module.load_state_dict(state)
    gaps = apart, noise, gap(own, logits(module, batch)), adapted
    return [name, f"{losses[0]:.2f} to {losses[-1]:.2f}", *(NONE if x is None else f"{x:.0e}" for x in gaps)]


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(name, folder) for name in given.models or CASES]
    header = "Model", "Loss", "Loss against PyTorch", "PyTorch against its float64", "Logits of `state_dict`"
    show(given, "losses", table([*header, "Logits of the adapter"], rows, words=2), "training.md")


if __name__ == "__main__":
    main()
