"""`gearline generate`."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gearline.cli.flags import Json, KeyFlags, Repeated, Threads, byte_size, option, with_groups
from gearline.cli.output import notice, plain, progress, show_json
from gearline.errors import InvalidInput, InvalidOption, Unsupported

if TYPE_CHECKING:
    from gearline.text import Generator

_sampling, _model, _caches = (
    functools.partial(option, panel) for panel in ("Sampling", "The model", "A generator's keys and values")
)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class SamplingFlags:
    """The keywords of `Generator.generate`."""

    max_tokens: Annotated[int | None, _sampling("--max-tokens", "N", "The most tokens of an answer.")] = None
    temperature: Annotated[float | None, _sampling("--temperature", "T", "0 takes the likeliest token.")] = None
    top_k: Annotated[int | None, _sampling("--top-k", "N", "Only so many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, _sampling("--top-p", "P", "Only the likeliest, up to this probability.")] = None
    min_p: Annotated[float | None, _sampling("--min-p", "P", "Only those with this share of the likeliest's.")] = None
    repetition_penalty: Annotated[float | None, _sampling("--repetition-penalty", "X", "1 is none.")] = None
    presence_penalty: Annotated[float | None, _sampling("--presence-penalty", "X", "0 is none.")] = None
    frequency_penalty: Annotated[float | None, _sampling("--frequency-penalty", "X", "0 is none.")] = None
    seed: Annotated[int | None, _sampling("--seed", "N", "Make the answer repeatable.")] = None
    stop: Annotated[Repeated, _sampling("--stop", "TEXT", "End the answer before this.")] = None
    json_schema: Annotated[Path | None, _sampling("--json-schema", "FILE", "Answer in JSON of this schema.")] = None

    def keywords(self) -> dict[str, Any]:
        try:
            return vars(self) | {"json_schema": self.json_schema and json.loads(self.json_schema.read_bytes())}
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidOption(f"--json-schema must name a JSON file: {error}.", option="--json-schema") from None


@dataclass(frozen=True)
class ModelFlags:
    """The commonest of `Generator`'s other keywords."""

    file: Annotated[str | None, _model("--file", "PATH", "One of a repository's ONNX files.")] = None
    max_length: Annotated[int | None, _model("--max-length", "N", "The most tokens of a conversation.")] = None
    weights: Annotated[str | None, _model("--weights", "int8|int4", "Round the weights.")] = None
    precision: Annotated[str | None, _model("--precision", "f32|bf16|f16|int8", "Of products.")] = None
    cache: Annotated[Path | None, _model("--cache", "FOLDER", "Keep compiled models here, and reuse them.")] = None


@dataclass(frozen=True)
class CacheFlags:
    """The keywords of `Generator` for its cache of keys and values."""

    cache_type: Annotated[str | None, _caches("--cache-type", "f32|f16|int8", "How they are kept.")] = None
    cache_bytes: Annotated[str | None, _caches("--cache-bytes", "1G", "The most memory for them.")] = None

    def options(self) -> dict[str, Any]:
        size = None if self.cache_bytes is None else byte_size("--cache-bytes", self.cache_bytes)
        return {name: value for name, value in (vars(self) | {"cache_bytes": size}).items() if value is not None}


@with_groups
def generate(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A language model's folder, or hf://owner/repo.")],
    sampling: SamplingFlags,
    model: ModelFlags,
    caches: CacheFlags,
    keys: KeyFlags,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="- reads it. Without one, chat.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The chat's system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    save: Annotated[Path | None, _model("--save", "FOLDER", "Write the compiled model, to be a SOURCE.")] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Stream a language model's answer to a prompt, or hold a chat, of which each line is a message.

    Example: gearline generate hf://HuggingFaceTB/SmolLM2-135M-Instruct "What does a compiler do?"
    """
    try:
        from gearline.text import Generator
    except ModuleNotFoundError as error:
        raise Unsupported(str(error)) from None
    from gearline.compiler.progress import watching
    from gearline.text.repository import Repository
    from gearline.text.sampling import Sampling
    from gearline.text.saved import saved_kind

    Sampling.of(keywords := sampling.keywords(), {})  # fails now, and not after the compile
    if as_json and prompt is None:
        raise InvalidOption("--json needs a prompt.", option="--json")
    options = {name: value for name, value in vars(model).items() if value is not None} | caches.options()
    if saved_kind(repository := Repository(source)):
        options["key"] = keys.key
    with keys.encrypting(), progress("Compiling") as watcher, watching(watcher):
        generator = Generator(repository, threads=threads, **options)
    with generator:
        if save:
            generator.save(save, key=keys.key)
        chats = bool(generator.engine.settings.template) and not raw
        if system is not None and not chats:
            raise InvalidOption("--system needs the model's chat template, and no --raw.", option="--system")
        messages = [] if system is None else [{"role": "system", "content": system}]
        if prompt is not None:
            text = sys.stdin.read() if prompt == "-" else prompt
            asked: Any = [*messages, {"role": "user", "content": text}] if chats else text
            if as_json:
                show_json(dataclasses.asdict((generator.chat if chats else generator.generate)(asked, **keywords)))
            else:
                _show(generator, asked, keywords)
        elif not save:
            _converse(generator, messages if chats else None, keywords)


def _converse(generator: Generator, messages: list[dict[str, str]] | None, keywords: dict[str, Any]) -> None:
    """Without `messages`, each line is a prompt of its own."""
    if is_terminal := sys.stdin.isatty():
        notice("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            if not (line := input("> " if is_terminal else "")).strip():
                continue
            turn = {"role": "user", "content": line}
            try:
                answer = _show(generator, line if messages is None else [*messages, turn], keywords, is_terminal)
            except InvalidInput as error:
                if not is_terminal:
                    raise
                notice(f"error: {error}")
                continue
            if messages is not None:
                messages += [turn, {"role": "assistant", "content": answer}]


def _show(generator: Generator, prompt: Any, keywords: dict[str, Any], interruptible: bool = False) -> str:
    """Prints an answer as it comes, and gives it. A terminal gets no control characters but new lines and tabs."""
    pieces, is_terminal = [], sys.stdout.isatty()
    with suppress(*[KeyboardInterrupt] * interruptible), generator.stream(prompt, **keywords) as stream:
        for piece in stream:
            pieces.append(piece)
            print(_CONTROLS.sub(lambda found: plain(found[0]), piece) if is_terminal else piece, end="", flush=True)
    print(flush=True)
    return "".join(pieces)
