"""Embeds sentences with MiniLM, and prints how similar they are. Pass your own sentences as arguments.

Needs the extra "examples". The first run downloads the model, 90 MB, from the Hugging Face Hub.
"""

import sys
import time
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import gearline

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256  # tokens; the model was not trained on more
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The compiler turns a graph into machine code.",
    "Source code is translated to native instructions.",
]


@cache
def tokenizer() -> Tokenizer:
    loaded = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    loaded.enable_padding()
    loaded.enable_truncation(LONGEST)
    return loaded


def tokenise(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    encodings = tokenizer().encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def embed(model: gearline.Model, feeds: dict[str, NDArray[np.int64]]) -> NDArray[np.float64]:
    """A unit vector for each sentence, in the direction of the mean of its tokens' vectors."""
    tokens = model.run(feeds)["last_hidden_state"]
    sums = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES
    feeds = tokenise(sentences)

    start = time.perf_counter()
    model = gearline.compile(f"hf://{REPOSITORY}/onnx/model.onnx")
    print(f"Fetched and compiled {REPOSITORY} for {model.info.target} in {time.perf_counter() - start:.1f} s.")

    embed(model, feeds)  # the first run also sets up memory and threads
    start = time.perf_counter()
    vectors = embed(model, feeds)
    print(f"Embedded {len(sentences)} sentences in {(time.perf_counter() - start) * 1e3:.1f} ms.\n")

    for sentence, similarities in zip(sentences, vectors @ vectors.T, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in similarities), "", sentence)


if __name__ == "__main__":
    main()
