"""Tiny seeded language models, as Optimum and onnxruntime-genai write them, with Transformers' own answers.

Each is an archive in this folder, which `make.py` has written. All share one tokenizer.
"""

import json
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gearline.text import Generator
from tests.text.models import write

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in HERE.glob("*.zip"))
SPECIALS = ["<pad>", "<s>", "</s>", "<turn>"]
START, END, TURN = 1, 2, 3
VOCABULARY, CONTEXT, WINDOW = 272, 384, 12  # the vocabulary has more rows than there are tokens, as most have
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def tokenizer():
    """A token for each byte, so most characters take several, and a few longer ones."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "n")]
    names = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    made = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(SPECIALS)
    return made


def tokenizer_files():
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": TEMPLATE}
    return {"tokenizer.json": tokenizer().to_str(), "tokenizer_config.json": settings}


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(len(SPECIALS), 260, length).tolist()


def folder(name, path):
    with zipfile.ZipFile(HERE / f"{name}.zip") as archive:
        archive.extractall(path)
    return write(path, tokenizer_files())


def saved(name, tmp_path_factory):
    """The folder that `Generator.save` writes for an export, which all tests of a process share."""
    if not (path := tmp_path_factory.getbasetemp() / f"saved-{name}").exists():
        with Generator(folder(name, tmp_path_factory.mktemp(name))) as generator:
            generator.save(path)
    return path


@contextmanager
def held(generator):
    """Keeps the generator's steps from running, but for one at each `release()` of what this gives."""
    stepper, permits, is_over = generator.engine.scheduler.stepper, threading.Semaphore(0), threading.Event()
    run = stepper.run

    def wait_and_run(*arguments):
        if not is_over.is_set():
            permits.acquire()
        return run(*arguments)

    stepper.run = wait_and_run
    try:
        yield permits
    finally:
        stepper.run = run
        is_over.set()
        permits.release()


def answers(name):
    """Transformers' greedy answers, past any end token: each has a `prompt`, its `tokens` and their `logprobs`."""
    with zipfile.ZipFile(HERE / f"{name}.zip") as archive:
        return json.loads(archive.read("answers.json"))
