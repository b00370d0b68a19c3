"""Compares `Embedder` and `Reranker` with sentence-transformers and fastembed.

    python -m benchmarks.text agreement    # the exit status is 1 if a difference exceeds 1e-4
    python -m benchmarks.text speed

It needs one environment with Gearline, sentence-transformers, fastembed and optimum-onnx, which exports the models that
have only PyTorch weights.
"""

import functools
import multiprocessing
import pydoc_data.topics
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.harness import parser_for, show, table
from gearline.system.cpus import usable_cpus
from gearline.text import Embedder, Reranker
from gearline.text.repository import Repository
from gearline.text.tokenising import parsed_tokenizer

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "hf://Xenova/all-MiniLM-L6-v2"
EXPORTED = (
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ODD_TEXTS = ["", "  Spaces\tand\nlines  ", "Fünf Äpfel, 五个苹果, пять яблок 🍎", "[SEP] <s> </s> <pad> [PAD]"]
TOLERANCE = 1e-4
Embed = Callable[[list[str]], np.ndarray]


def sentences(count: int) -> list[str]:
    """Sentences of Python's language reference, in a fixed random order."""
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = sorted({text for text in re.split(r"(?<=[.?]) (?=[A-Z])", prose) if 10 <= len(text) <= 400})
    return [found[index] for index in np.random.default_rng(0).permutation(count) % len(found)]


def exported(root: Path, name: str, task: str) -> Path:
    """The model's ONNX export, beside its own sentence-transformers files."""
    folder, repository = root / "text" / name.partition("/")[2], Repository(f"hf://{name}")
    if not (folder / "model.onnx").exists():
        from optimum.exporters.onnx import main_export

        main_export(name, folder, task=task, do_validation=False)
    for file in repository.files:
        if re.fullmatch(r"modules\.json|.*sentence.*\.json|\d_\w+/.*", file):
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository.path(file), folder / file)
    return folder


def agreement(root: Path) -> tuple[str, bool]:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts, rows = [*sentences(32), *ODD_TEXTS, " ".join(sentences(40))], []
    for name in MINILM, *EXPORTED:
        source = MINILM_ONNX if name == MINILM else exported(root, name, "feature-extraction")
        with Embedder(source, truncate=True) as embedder:
            difference = embedder.embed(texts) - SentenceTransformer(name, device="cpu").encode(texts, batch_size=4)
        rows.append((name, "`Embedder`", np.abs(difference).max()))
    query, peer = "What happens when an exception is not handled?", CrossEncoder(RERANKER, device="cpu")
    with Reranker(exported(root, RERANKER, "text-classification"), truncate=True) as reranker:
        expected = peer.predict([(query, text) for text in texts], batch_size=4, activation_fn=torch.nn.Identity())
        rows.append((RERANKER, "`Reranker`", np.abs(reranker.score(query, texts) - expected).max()))
    cells = [(name, kind, f"{difference:.1e}") for name, kind, difference in rows]
    return table(["Model", "Class", "Largest difference"], cells, words=2), all(row[2] <= TOLERANCE for row in rows)


def open_gearline() -> Embed:
    return Embedder(MINILM_ONNX).embed


def open_sentence_transformers() -> Embed:
    """It sorts the texts by length itself."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(usable_cpus())
    return functools.partial(SentenceTransformer(MINILM, device="cpu").encode, batch_size=32)


def open_fastembed() -> Embed:
    """With the texts sorted for it, small batches, and none of the fixed padding that the tokenizer's file asks for."""
    from fastembed import TextEmbedding

    repository = Repository(MINILM_ONNX)
    tokenizer = parsed_tokenizer(repository.text("tokenizer.json"), MINILM_ONNX)
    with tempfile.TemporaryDirectory() as folder:
        for file in "onnx/model.onnx", "config.json", "tokenizer_config.json", "special_tokens_map.json":
            Path(folder, Path(file).name).symlink_to(repository.path(file))
        tokenizer.save(f"{folder}/tokenizer.json")
        model = TextEmbedding(MINILM, specific_model_path=folder, threads=usable_cpus())

    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(encoding) for encoding in tokenizer.encode_batch_fast(texts)])
        return np.array(list(model.embed([texts[index] for index in order], batch_size=16)))[np.argsort(order)]

    return embed


ENGINES = {"Gearline": open_gearline, "sentence-transformers": open_sentence_transformers, "fastembed": open_fastembed}


@functools.cache
def _opened(engine: str) -> Embed:
    return ENGINES[engine]()


def _timed(engine: str, texts: list[str]) -> tuple[float, np.ndarray]:
    embed, start = _opened(engine), time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def speed(count: int, rounds: int) -> tuple[str, bool]:
    """Each engine has a process of its own. They take turns, and each one's best round counts."""
    texts, spawn = sentences(count), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {engine: stack.enter_context(ProcessPoolExecutor(1, spawn)) for engine in ENGINES}
        for warming in [pool.submit(_timed, engine, texts[:32]) for engine, pool in pools.items()]:
            warming.result()
        turns = [
            {name: pool.submit(_timed, name, texts).result() for name, pool in pools.items()} for _ in range(rounds)
        ]
    seconds = {engine: min(turn[engine][0] for turn in turns) for engine in ENGINES}
    agree = all(np.abs(vectors - turns[0]["Gearline"][1]).max() <= TOLERANCE for _, vectors in turns[0].values())
    rows = [(name, f"{count / took:.0f}", f"{took / seconds['Gearline']:.2f}") for name, took in seconds.items()]
    return table([f"MiniLM, {count:,} texts", "Texts a second", "Gearline is times as fast"], rows), agree


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=["agreement", "speed"])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    text, is_right = agreement(given.root) if given.part == "agreement" else speed(given.texts, given.rounds)
    show(given, given.part, text, "text.md")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
