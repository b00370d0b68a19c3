"""Text generators behind one interface, each for a process of its own, and the steps that make the peers' files.

    python generators.py build MODEL FOLDER LLAMA_CPP     # in the peers' environment, once for each model
    python generators.py run ENGINE PATH THREADS          # answers each line of JSON that it reads with another

benchmarks/generate.py and benchmarks/precision.py start it. It imports nothing else of the benchmarks, since the peers'
environment has no Gearline.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = {  # the shape of SmolLM2-360M
    "hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15,
    "num_key_value_heads": 5,
}  # fmt: skip
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
CONTEXT = 2304


def loss(logits: np.ndarray, tokens: list[int]) -> float:
    """The mean cross-entropy of all tokens but the first."""
    logits = logits[: len(tokens) - 1] - logits[: len(tokens) - 1].max(1, keepdims=True)
    return float(np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]], dtype=float))


class Gearline:
    def __init__(self, path: str, threads: int) -> None:
        from gearline.text import Generator

        self._generator = Generator(path, threads=threads)

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        yield from self._generator.stream(prompt, max_tokens=count, ignore_eos=True, seed=0, **SAMPLING)
        yield None  # a single token may have no text

    def loss(self, text: str, tokens: list[int]) -> float:
        return float(np.log(self._generator.perplexity(text)))


class Genai:
    def __init__(self, path: str, threads: int) -> None:
        import onnxruntime_genai

        config = onnxruntime_genai.Config(path)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._genai, self._model = onnxruntime_genai, onnxruntime_genai.Model(config)

    def _started(self, length: int) -> Any:
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=length, min_length=length, do_sample=True, random_seed=0, **SAMPLING)
        return self._genai.Generator(self._model, parameters)

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        generator = self._started(len(prompt) + count)
        generator.append_tokens(prompt)
        for _ in range(count):
            yield generator.generate_next_token()

    def loss(self, text: str, tokens: list[int]) -> float:
        generator = self._started(len(tokens) + 1)
        generator.append_tokens(tokens)
        return loss(generator.get_output("logits")[0], tokens)


class LlamaCpp:
    """Through its C interface, so that the Python package adds no time."""

    def __init__(self, path: str, threads: int) -> None:
        import llama_cpp as c

        c.llama_backend_init()
        self._c, model = c, c.llama_model_load_from_file(path.encode(), c.llama_model_default_params())
        self._vocabulary = c.llama_vocab_n_tokens(c.llama_model_get_vocab(model))
        settings = c.llama_context_default_params()
        settings.n_ctx = settings.n_batch = CONTEXT
        settings.n_threads = settings.n_threads_batch = threads
        self._context = c.llama_init_from_model(model, settings)
        self._sampler = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        c.llama_sampler_chain_add(self._sampler, c.llama_sampler_init_top_k(SAMPLING["top_k"]))
        c.llama_sampler_chain_add(self._sampler, c.llama_sampler_init_top_p(SAMPLING["top_p"], 1))
        c.llama_sampler_chain_add(self._sampler, c.llama_sampler_init_temp(SAMPLING["temperature"]))
        c.llama_sampler_chain_add(self._sampler, c.llama_sampler_init_dist(0))

    def _decode(self, tokens: list[int], *, first: bool, all_logits: bool = False) -> None:
        c, ids = self._c, (ctypes.c_int32 * len(tokens))(*tokens)
        if first:
            c.llama_memory_clear(c.llama_get_memory(self._context), False)
        batch = c.llama_batch_get_one(ids, len(tokens))
        if all_logits:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if c.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        new = prompt
        for number in range(count):
            self._decode(new, first=not number)
            yield (new := [self._c.llama_sampler_sample(self._sampler, self._context, -1)])

    def loss(self, text: str, tokens: list[int]) -> float:
        self._decode(tokens, first=True, all_logits=True)
        logits = self._c.llama_get_logits(self._context)
        return loss(np.ctypeslib.as_array(logits, (len(tokens), self._vocabulary)), tokens)


ENGINES = {"gearline": Gearline, "genai": Genai, "llama.cpp": LlamaCpp}


def run(engine: str, path: str, threads: str) -> None:
    """A request has a text and its tokens, for their loss, or a prompt and a count, for the first and the last time."""
    answers, generator = os.fdopen(os.dup(1), "w", buffering=1), ENGINES[engine](path, int(threads))
    os.dup2(2, 1)
    for request in map(json.loads, sys.stdin):
        if "text" in request:
            answer = generator.loss(**request)
        else:
            start = time.perf_counter()
            times = [time.perf_counter() - start for _ in generator.tokens(**request)]
            answer = times[0], time.perf_counter() - start
        print(json.dumps(answer), file=answers)


def seeded(original: Path, folder: Path) -> None:
    """A larger model of the same family, with the same tokenizer."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (config := AutoConfig.from_pretrained(original, **LARGER)).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in AutoModelForCausalLM.from_config(config).named_parameters()}
    torch.manual_seed(0)
    weights = {name: (torch.randn(n) / 50 if n[1:] else torch.ones(n)).bfloat16() for name, n in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def build(model: str, folder: str, llama_cpp: str) -> None:
    """Makes what is missing of "f32", which Gearline compiles, and of the peers' "genai" and "q4_0.gguf"."""
    from huggingface_hub import snapshot_download

    root = Path(folder)
    weights = Path(snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    if model == "larger":
        if not (root / "seeded" / "model.safetensors").exists():
            seeded(weights, root / "seeded")
        weights = root / "seeded"
    for name, precision in (("f32", "fp32"), ("genai", "int4")):
        if not (root / name / "genai_config.json").exists():
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", weights, "-e", "cpu"]
            places = ["-o", root / name, "-c", root / "cache"]
            subprocess.run([*builder, *places, "-p", precision, "--extra_options", "hf_token=false"], check=True)
    if not (result := root / "q4_0.gguf").exists():
        converter, exact = Path(llama_cpp, "convert_hf_to_gguf.py"), root / "bf16.gguf"
        subprocess.run([sys.executable, converter, weights, "--outtype", "bf16", "--outfile", exact], check=True)
        import llama_cpp as c

        settings = c.llama_model_quantize_default_params()
        settings.ftype = c.LLAMA_FTYPE_MOSTLY_Q4_0
        if c.llama_model_quantize(bytes(exact), bytes(result), settings):
            raise RuntimeError("llama_model_quantize failed")
        exact.unlink()


if __name__ == "__main__":
    {"build": build, "run": run}[sys.argv[1]](*sys.argv[2:])
