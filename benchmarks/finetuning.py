"""A fine-tuning step against PyTorch's best: eager with its fused AdamW, and the same under torch.compile.

python -m benchmarks.finetuning
python -m benchmarks.finetuning bert-base --precisions bf16 --engines gearline --layers 2 --profile

Every engine builds the same seeded module in a process of its own, and trains it on the same batches without dropout
or padding, so their losses must agree. They take turns, a step at a time. In bf16 PyTorch uses autocast, which also
keeps float32 weights.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness import NONE, figure, parser_for, show, table
from benchmarks.turns import paired
from benchmarks.worker import memory_mb
from gearline.system.cpus import default_threads

BATCHES = {"bert-base": (8, 128), "resnet18": (16, 3, 224, 224), "smollm2-lora": (4, 256)}
CLASSES = {"bert-base": 2, "resnet18": 1000, "smollm2-lora": 49152}
ENGINES = "eager", "compiled", "gearline"
GAPS = {"f32": 1e-3, "bf16": 5e-2}  # between the losses, at most
RATE, RANK, ALPHA, TARGETS = 1e-5, 8, 16, ["q_proj", "v_proj"]
WARM_UP = 2
IDLING = 0.05  # seconds after a step, in which its threads stop spinning


@dataclass(frozen=True)
class Result:
    ms: np.ndarray  # of each step
    megabytes: int
    losses: list[float]


def batches_for(model: str) -> list[dict[str, Any]]:
    rng, shape = np.random.default_rng(0), (2, *BATCHES[model])
    if model == "resnet18":
        data = {"pixel_values": rng.standard_normal(shape, np.float32)}
    else:
        data = {"input_ids": rng.integers(1000, 30000, shape), "attention_mask": np.ones(shape, np.int64)}
    data["labels"] = rng.integers(CLASSES[model], size=shape if model == "smollm2-lora" else shape[:2])
    return [{name: x[i] for name, x in data.items()} for i in range(shape[0])]


def module_for(model: str, layers: int | None) -> Any:
    """The published architecture, with seeded weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    if model == "bert-base":
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        module = transformers.BertForSequenceClassification(
            transformers.BertConfig(num_hidden_layers=layers or 12, **quiet)
        )
    elif model == "resnet18":
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": CLASSES[model]}
        module = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))
    else:
        module = transformers.LlamaForCausalLM(transformers.LlamaConfig(
            vocab_size=CLASSES[model], hidden_size=576, intermediate_size=1536, num_hidden_layers=layers or 30,
            num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, use_cache=False,
        ))  # fmt: skip
    return module.train()


def pytorch(model: str, precision: str, job: argparse.Namespace, *, compiled: bool) -> Callable[[Any], float]:
    import torch

    torch.set_num_threads(job.threads)
    module = module_for(model, job.layers).to(memory_format=torch.channels_last)
    if model == "smollm2-lora":
        import peft

        module = peft.get_peft_model(module, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS))
    optimizer = torch.optim.AdamW([w for w in module.parameters() if w.requires_grad], RATE, fused=True)

    def loss_of(labels: Any, **inputs: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return torch.nn.functional.cross_entropy(module(**inputs).logits.flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def step(batch: dict[str, Any]) -> float:
        tensors = {name: torch.from_numpy(x) for name, x in batch.items()}
        images = {name: x.contiguous(memory_format=torch.channels_last) for name, x in tensors.items() if x.ndim == 4}
        optimizer.zero_grad()
        loss = forward(**tensors | images)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def gearline(model: str, precision: str, job: argparse.Namespace) -> Any:
    import torch

    from gearline.train import AdamW, LoRA, Trainer

    return Trainer(
        module_for(model, job.layers),
        example_inputs={name: torch.from_numpy(x) for name, x in batches_for(model)[0].items() if name != "labels"},
        loss="cross_entropy",
        optimizer=AdamW(RATE),
        lora=LoRA(rank=RANK, alpha=ALPHA, targets=TARGETS) if model == "smollm2-lora" else None,
        precision=precision,
        threads=job.threads,
    )


class Engine:
    """Each process has one."""

    own: "Engine"

    def __init__(self, name: str, model: str, precision: str, job: argparse.Namespace) -> None:
        self.trainer = trainer = gearline(model, precision, job) if name == "gearline" else None
        if trainer:
            self.step = lambda batch: trainer.step(batch)["loss"]
        else:
            self.step = pytorch(model, precision, job, compiled=name == "compiled")
        self.batches, self.losses, self.times = itertools.cycle(batches_for(model)), [], []
        Engine.own = self

    @classmethod
    def turn(cls) -> None:
        batch, start = next(cls.own.batches), time.perf_counter()
        cls.own.losses.append(cls.own.step(batch))
        cls.own.times.append(time.perf_counter() - start)
        time.sleep(IDLING)

    @classmethod
    def result(cls, profiled: bool) -> Result:
        own, peak = cls.own, round(memory_mb())
        if own.trainer and profiled:
            with own.trainer.profile() as profile:
                own.step(next(own.batches))
            print(profile.table(by="kernel", top=60), file=sys.stderr)
        return Result(np.array(own.times[WARM_UP:]) * 1e3, peak, own.losses)


def measure(model: str, precision: str, job: argparse.Namespace) -> dict[str, Result]:
    with contextlib.ExitStack() as stack:
        context, pools = multiprocessing.get_context("spawn"), {}
        for name in job.engines:
            pools[name] = stack.enter_context(ProcessPoolExecutor(1, context, Engine, (name, model, precision, job)))
        for _, pool in itertools.product(range(WARM_UP + job.steps), pools.values()):
            pool.submit(Engine.turn).result()
        return {name: pool.submit(Engine.result, job.profile).result() for name, pool in pools.items()}


def row(model: str, precision: str, job: argparse.Namespace) -> list[str]:
    results = measure(model, precision, job)
    print(model, precision, results, file=sys.stderr, flush=True)
    if (gap := np.ptp([result.losses for result in results.values()], axis=0).max()) > GAPS[precision]:
        raise SystemExit(f"The losses of {model} in {precision} differ by {gap:.1e}.")
    ours, peers = results.get("gearline"), [result for name, result in results.items() if name != "gearline"]
    ms = [figure(np.median(results[name].ms)) if name in results else NONE for name in ENGINES]
    speed = f"**{paired(np.transpose([x.ms for x in (ours, *peers)]))[0]:.2f}**" if ours and peers else NONE
    memory = min((peer.megabytes for peer in peers), default=NONE), ours.megabytes if ours else NONE
    return [f"{model}, {' x '.join(map(str, BATCHES[model]))}", precision, *ms, speed, *map(str, memory)]


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("models", nargs="*", help=f"by default, all of {', '.join(BATCHES)}")
    parser.add_argument("--precisions", nargs="+", choices=GAPS, default=list(GAPS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--layers", type=int, help="of a transformer, in place of its own number")
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--profile", action="store_true", help="also print where Gearline's time goes")
    job = parser.parse_args()
    if unknown := set(job.models).difference(BATCHES):
        parser.error(f"there is no model {unknown.pop()!r}")
    rows = [row(model, precision, job) for model in job.models or BATCHES for precision in job.precisions]
    header = "Model, batch", "Precision", "Eager, ms", "torch.compile, ms", "Gearline, ms", "Speed", "PyTorch, MB"
    show(job, "finetuning", table([*header, "Gearline, MB"], rows, words=2), "training.md")


if __name__ == "__main__":
    main()
