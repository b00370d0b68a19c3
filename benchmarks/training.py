"""A training step against PyTorch's eager one, and on two MPI ranks.

python -m benchmarks.training digits
python -m benchmarks.training minilm --torch-python OTHER_ENV/bin/python

Both engines start from the same weights and train on the same batches with AdamW and no dropout, so their losses
must agree. PyTorch exports the model that Gearline reads. Each engine has a process of its own, and they take turns.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import figure, parser_for, show, table

SIZES = {"digits": (64, 500), "minilm": (8, 10)}  # the batch, and the steps that are timed
RATES = {"digits": 1e-3, "minilm": 2e-5}
RANKS = "one rank", "two ranks"
BATCHES, WARM_UP = 4, 3


def batches_for(job: argparse.Namespace) -> list[dict[str, Any]]:
    rng, rows = np.random.default_rng(0), (BATCHES, job.batch)
    if job.model == "digits":
        data = {"x": rng.random((*rows, 1, 8, 8), np.float32), "labels": rng.integers(10, size=rows)}
    else:
        ids = rng.integers(1000, 30000, (*rows, job.sequence))
        data = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": rng.integers(2, size=rows)}
    return [{name: x[i] for name, x in data.items()} for i in range(BATCHES)]


def torch_model(name: str) -> Any:
    import torch
    from torch import nn

    torch.manual_seed(0)
    if name == "digits":  # the network of examples/digits.py
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
        )
    from transformers import AutoModel

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "add_pooling_layer": False}
            self.encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **options)
            self.head = nn.Linear(self.encoder.config.hidden_size, 2)

        def forward(self, ids: Any, mask: Any) -> Any:
            return self.head(self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state[:, 0])

    return Classifier()


def export(job: argparse.Namespace) -> None:
    import torch

    feeds = {name: torch.from_numpy(x) for name, x in batches_for(job)[0].items() if name != "labels"}
    axes = {0: "batch"} if job.model == "digits" else {0: "batch", 1: "sequence"}
    torch.onnx.export(
        torch_model(job.model).eval(), tuple(feeds.values()), job.onnx, input_names=list(feeds), dynamo=False,
        dynamic_axes=dict.fromkeys(feeds, axes), do_constant_folding=job.model != "digits",  # keeps the batch norms
    )  # fmt: skip


def timed(step: Callable[[Any], float], batches: list[Any], steps: int) -> dict[str, Any]:
    losses, times = [], []
    for batch in itertools.islice(itertools.cycle(batches), WARM_UP + steps):
        start = time.perf_counter()
        losses.append(step(batch))
        times.append(time.perf_counter() - start)
    return {"ms": statistics.median(times[WARM_UP:]) * 1e3, "losses": losses[:20]}


def pytorch(job: argparse.Namespace) -> dict[str, Any]:
    import torch

    torch.set_num_threads(job.threads)
    model = torch_model(job.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATES[job.model], fused=job.worker == "pytorch-fused" or None)

    def step(batch: list[Any]) -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(*batch[:-1]), batch[-1])
        loss.backward()
        optimizer.step()
        return loss.item()

    return timed(step, [[*map(torch.from_numpy, batch.values())] for batch in batches_for(job)], job.steps)


def gearline(job: argparse.Namespace) -> dict[str, Any] | None:
    from gearline.train import AdamW, Trainer

    comm, batches = None, batches_for(job)
    if job.worker == "ranks":
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        batches = [{name: x[comm.rank :: comm.size] for name, x in batch.items()} for batch in batches]
    trainer = Trainer(job.onnx, loss="cross_entropy", optimizer=AdamW(RATES[job.model]), threads=job.threads, comm=comm)
    figures = timed(lambda batch: trainer.step(batch)["loss"], batches, job.steps)
    if job.profile:
        with trainer.profile() as profile:
            trainer.step(batches[0])
        print(profile.table(by="kernel"), file=sys.stderr)
    return None if trainer.rank else figures | {"bytes_per_step": trainer.bytes_per_step}


def compare(job: argparse.Namespace, folder: str) -> str:
    def run(worker: str, threads: int, *launcher: str) -> Any:
        python = job.torch_python if worker.startswith(("pytorch", "export")) else sys.executable
        own = ["--worker", worker, "--threads", str(threads), "--onnx", str(Path(folder, "model.onnx"))]
        output = subprocess.check_output(
            [*launcher, python, "-m", "benchmarks.training", *sys.argv[1:], *own], text=True
        )
        return json.loads(output.splitlines()[-1]) if worker != "export" else None

    run("export", job.threads)
    contenders = {name: (name, job.threads) for name in ("pytorch", "pytorch-fused", "gearline")}
    if mpiexec := shutil.which("mpiexec", path=sysconfig.get_path("scripts")):
        half = max(job.threads // 2, 1)
        contenders |= {RANKS[0]: ("gearline", half), RANKS[1]: ("ranks", half, mpiexec, "-n", "2")}
    rounds = [{name: run(*command) for name, command in contenders.items()} for _ in range(job.rounds)]
    best = {name: min((each[name] for each in rounds), key=lambda figures: figures["ms"]) for name in contenders}
    losses = {name: np.array(figures.pop("losses")) for name, figures in best.items()}
    if (gap := abs(losses["gearline"] - losses["pytorch"]).max()) > 1e-3:
        raise SystemExit(f"The losses differ from PyTorch's by {gap:.1e}.")
    ms = {name: figures["ms"] for name, figures in best.items()}
    rows = [
        [f"PyTorch, eager, {job.threads} threads", figure(ms["pytorch"]), "1.00"],
        ["The same with its fused AdamW", figure(ms["pytorch-fused"]), figure(ms["pytorch"] / ms["pytorch-fused"])],
        [f"Gearline, {job.threads} threads", figure(ms["gearline"]), f"**{ms['pytorch'] / ms['gearline']:.2f}**"],
    ]
    notes = f"The losses differ from PyTorch's by {gap:.0e} at most."
    if mpiexec:  # the same whole batch, and the same threads for each rank
        rows += [[f"Gearline, {n} of {half} thread", figure(ms[n]), figure(ms["pytorch"] / ms[n])] for n in RANKS]
        notes += (
            f" Two ranks are {ms[RANKS[0]] / ms[RANKS[1]]:.2f} times as fast as one, and each hands "
            f"{best[RANKS[1]]['bytes_per_step']:,} bytes to the all-reduce in a step."
        )
    size = f"{job.batch} x {job.sequence} tokens" if job.model == "minilm" else f"batch {job.batch}"
    return f"{table([f'{job.model}, {size}', 'ms a step', 'Speed'], rows)}\n\n{notes}"


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--sequence", type=int, default=128)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=3, help="each engine's best one counts")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--profile", action="store_true", help="also print where Gearline's time goes")
    for name in ("--worker", "--onnx"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    job = parser.parse_args()
    job.batch, job.steps = job.batch or SIZES[job.model][0], job.steps or SIZES[job.model][1]
    if not job.worker:
        with tempfile.TemporaryDirectory() as folder:
            show(job, job.model, compare(job, folder), "training.md")
    elif job.worker == "export":
        export(job)
    elif figures := (pytorch if job.worker.startswith("pytorch") else gearline)(job):
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
