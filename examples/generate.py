"""Answers a question with SmolLM2, whose key/value cache is a set of variables.

    python -m benchmarks.models smollm2-decode     # once: exports the model to ONNX
    python examples/generate.py "What does a compiler do?"

Needs the extra "examples", and "bench-models" for the export. The tokenizer comes from the Hugging Face Hub.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gearline

EXPORTED = Path(__file__).parents[1] / "build/models/zoo/smollm2-decode/model.onnx"
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


def generate(model: gearline.Model, prompt: list[int], end: int) -> Iterator[int]:
    """The likeliest token at each step. A run sees only the new tokens: the rest are in the state."""
    state, new, total = model.new_state(), prompt, 0
    while True:
        total += len(new)
        feeds = {"input_ids": [new], "attention_mask": np.ones((1, total), np.int64)}
        token = int(model.run(feeds, state=state)["logits"][0, -1].argmax())
        if token == end:
            return
        yield token
        new = [token]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="What does a compiler do?")
    parser.add_argument("--model", type=Path, default=EXPORTED)
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"{arguments.model} is not there. Export it with: python -m benchmarks.models smollm2-decode")

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    prompt = tokenizer.encode(TEMPLATE.format(arguments.question)).ids
    model = gearline.compile(arguments.model, state={"past.*": "present.*"})

    start, tokens, shown = time.perf_counter(), [], 0
    for token in islice(generate(model, prompt, tokenizer.token_to_id(END)), max(arguments.tokens, 0)):
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may take several tokens
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(f"\n\n{len(tokens)} tokens in {time.perf_counter() - start:.2f} s.")


if __name__ == "__main__":
    main()
