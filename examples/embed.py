"""Embeds sentences with MiniLM, and prints how similar they are. Pass your own sentences as arguments.

Needs the extra "examples". The first run downloads the model, 90 MB, from the Hugging Face Hub.
"""

import sys
import time

from gearline.text import Embedder

SOURCE = "hf://Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The compiler turns a graph into machine code.",
    "Source code is translated to native instructions.",
]


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES

    start = time.perf_counter()
    embedder = Embedder(SOURCE, truncate=True)  # its own files say how to pool, and that vectors have the length 1
    print(f"Fetched and compiled {SOURCE} in {time.perf_counter() - start:.1f} s.")

    embedder.embed(sentences)  # the first run also sets up memory and threads
    start = time.perf_counter()
    vectors = embedder.embed(sentences)
    print(f"Embedded {len(sentences)} sentences in {(time.perf_counter() - start) * 1e3:.1f} ms.\n")

    for sentence, similarities in zip(sentences, vectors @ vectors.T, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in similarities), "", sentence)


if __name__ == "__main__":
    main()
