"""`torch.compile(backend="gearline")` against eager PyTorch and Inductor, frozen and not.

python -m benchmarks.pytorch --check [MODEL...]     # compares both ways in with eager PyTorch
python -m benchmarks.pytorch [MODEL...]             # times

Needs the extra `torch`, and timm. Results are compared at two shapes. The first is timed, with code that each engine
has compiled for that shape alone, which is what Inductor is fastest with. Each model has a process of its own, in
which the engines take turns.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import gearline
from benchmarks.harness import figure, in_new_process, parser_for, show, table

Inputs = dict[str, Any]
SETTINGS = {"not frozen": False, "frozen": True}
TOLERANCE = 1e-4  # of an output's largest value
REST = 0.03  # seconds before a turn, in which the last engine's threads stop spinning


def tokens(batch: int, length: int) -> Inputs:
    ids = torch.randint(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def prompt(batch: int, length: int) -> Inputs:
    return tokens(batch, length) | {"use_cache": False}


def pixels(name: str) -> Callable[[int, int], Inputs]:
    return lambda batch, side: {name: torch.randn(batch, 3, side, side)}


def spectrogram(batch: int, frames: int) -> Inputs:
    return {"input_features": torch.randn(batch, 80, frames)}


def audio(batch: int, samples: int) -> Inputs:
    return {"input_values": torch.randn(batch, samples)}


@dataclass(frozen=True)
class Case:
    repository: str
    inputs: Callable[[int, int], Inputs]
    shapes: tuple[tuple[int, int], ...]  # a batch and a length
    head: str = "AutoModel"
    part: str = ""

    def module(self) -> torch.nn.Module:
        if self.repository.startswith("timm/"):
            import timm

            return timm.create_model(f"hf_hub:{self.repository}", pretrained=True).eval()
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        whole = getattr(transformers, self.head).from_pretrained(self.repository, dtype=torch.float32)
        return whole.get_submodule(self.part).eval()


CASES = {
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", tokens, ((8, 128), (1, 32))),
    "distilbert": Case("distilbert/distilbert-base-uncased", tokens, ((1, 32), (4, 128))),
    "distilgpt2": Case("distilbert/distilgpt2", prompt, ((2, 128), (1, 32)), "AutoModelForCausalLM"),
    "resnet18": Case("timm/resnet18.a1_in1k", pixels("x"), ((8, 224), (1, 224))),
    "resnet50": Case("timm/resnet50.a1_in1k", pixels("x"), ((1, 224), (4, 224))),
    "dinov2-small": Case("facebook/dinov2-small", pixels("pixel_values"), ((1, 224), (2, 224))),
    "whisper-tiny encoder": Case("openai/whisper-tiny", spectrogram, ((1, 3000), (2, 3000)), part="encoder"),
    "wav2vec2-base": Case("facebook/wav2vec2-base-960h", audio, ((1, 48000), (1, 16000)), "AutoModelForCTC"),
}


def require_close(who: str, given: object, expected: object) -> float:
    pairs = zip(*(pytree.tree_leaves(x) for x in (given, expected)), strict=True)
    error = max(float((torch.as_tensor(a) - b).abs().max() / b.abs().max()) for a, b in pairs)
    if not error <= TOLERANCE:
        raise SystemExit(f"{who} differs from eager PyTorch by {error:.1e}.")
    return error


def examples(case: Case) -> list[Inputs]:
    torch.manual_seed(0)
    return [case.inputs(*shape) for shape in case.shapes]


def exported(module: torch.nn.Module, inputs: list[Inputs]) -> list[list[Any]]:
    """The outputs of `gearline.compile`, which compiles once for both shapes."""
    first, second = inputs
    fed = [name for name, x in first.items() if isinstance(x, torch.Tensor)]
    pairs = {name: enumerate(zip(first[name].shape, second[name].shape, strict=True)) for name in fed}
    shapes = {name: {axis: f"axis{axis}" for axis, (a, b) in pairs[name] if a != b} for name in fed}
    with gearline.compile(module, example_inputs=first, dynamic_shapes=shapes) as model:
        return [list(model.run({name: x[name] for name in fed}).values()) for x in inputs]


def engines(module: torch.nn.Module, freeze: bool) -> dict[str, Callable[..., Any]]:
    """Vision models are also offered to PyTorch channels last, which is often faster."""
    torch._inductor.config.freezing = freeze
    found = {
        "gearline": torch.compile(module, backend="gearline", dynamic=False, options={"freeze": freeze}),
        "inductor": torch.compile(module, dynamic=False),
        "eager": module,
    }
    if any(isinstance(part, torch.nn.Conv2d) for part in module.modules()):
        found["eager, channels last"] = copy.deepcopy(module).to(memory_format=torch.channels_last)
    return found


def turn(call: Callable[..., Any], inputs: Inputs, seconds: float) -> float:
    """The median milliseconds of the calls that fit into `seconds`."""
    time.sleep(REST)
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call(**inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


@torch.no_grad()
def check(name: str) -> None:
    """Each way in compiles once for both shapes."""
    warnings.filterwarnings("error", "A graph runs in PyTorch")
    case = CASES[name]
    module, inputs = case.module(), examples(case)
    expected = [module(**x) for x in inputs]
    print(f"{name}: gearline.compile is within {require_close(name, exported(module, inputs), expected):.1e}")
    for setting, freeze in SETTINGS.items():
        fast = torch.compile(module, backend="gearline", dynamic=True, options={"freeze": freeze})
        error = require_close(name, [fast(**x) for x in inputs], expected)
        print(f"{name}: torch.compile, {setting}, is within {error:.1e}", flush=True)


@torch.no_grad()
def measure(name: str, job: argparse.Namespace) -> list[dict[str, Any]]:
    """For each setting, the engines' milliseconds."""
    warnings.filterwarnings("error", "A graph runs in PyTorch")
    case, rows = CASES[name], []
    module, inputs = case.module(), examples(case)[0]
    for setting, freeze in SETTINGS.items():
        torch.compiler.reset()
        racers = engines(module, freeze)
        outputs = {engine: call(**inputs) for engine, call in racers.items()}
        require_close(name, outputs["gearline"], outputs["eager"])
        rounds = [[turn(call, inputs, job.seconds) for call in racers.values()] for _ in range(job.rounds)]
        own, inductor, *eager = map(statistics.median, zip(*rounds, strict=True))
        times = {"gearline": own, "inductor": inductor, "eager": min(eager)}
        rows.append({"model": name, "shape": case.shapes[0], "setting": setting, **times})
    return rows


def speed(row: dict[str, Any]) -> float:
    return min(row["inductor"], row["eager"]) / row["gearline"]


def report(rows: list[dict[str, Any]]) -> str:
    plain, frozen = ([row for row in rows if row["setting"] == setting] for setting in SETTINGS)
    lines = [
        [a["model"], "{} x {}".format(*a["shape"]), figure(min(a["eager"], b["eager"]))]
        + [text for row in (a, b) for text in (figure(row["inductor"]), figure(row["gearline"]), f"{speed(row):.2f}")]
        for a, b in zip(plain, frozen, strict=True)
    ]
    means = [f"**{statistics.geometric_mean(map(speed, part)):.2f}**" for part in (plain, frozen)]
    header = "Model", "Shape", "Eager", "Inductor", "Gearline", "Speed", "Inductor, frozen", "Gearline, frozen", "Speed"
    return table(header, [*lines, ["Geometric mean", "", "", "", "", means[0], "", "", means[1]]], words=2)


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of: {', '.join(CASES)}")
    parser.add_argument("--check", action="store_true", help="compare the results, and time nothing")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one engine's turn")
    job = parser.parse_args()
    if job.check:
        for name in job.models or CASES:
            in_new_process(check, name)
    else:
        rows = [row for name in job.models or CASES for row in in_new_process(measure, name, job)]
        show(job, "torch.compile", report(rows), "pytorch.md")


if __name__ == "__main__":
    main()
