"""The class `Generator`: a language model that continues texts and answers chats."""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, TypeAlias, TypeVar

from tokenizers import Tokenizer

from gearline.api.create import compile, load
from gearline.api.model import Model
from gearline.errors import Error, InvalidInput, InvalidModel, InvalidOption, Unsupported
from gearline.lazy import needs_compiler
from gearline.program.steps import CACHE_TYPES
from gearline.serving.queueing import QUEUE_LIMIT
from gearline.system.writing import made_folder
from gearline.text import saved
from gearline.text.answers import Answer, Completion, Score, Stream
from gearline.text.base import checked_texts
from gearline.text.engine import Engine
from gearline.text.generation_settings import GenerationSettings, read_generation_settings, with_files_of_variant
from gearline.text.prompts import is_chat
from gearline.text.repository import Repository, TextSource
from gearline.text.scheduling import CLOSED, fail
from gearline.text.stepping import Stepper
from gearline.text.tokenising import parsed_tokenizer
from gearline.validation import checked_count, optional_count, suggestion

Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
T = TypeVar("T")

_KIND = "Generator"
_ENCODER_PARTS = "encoder", "projector"
# The options of `compile` that are about a model's inputs and outputs, which are the generator's own affair.
_OWN_OPTIONS = (
    "source", "shapes", "dims", "gears", "outputs", "state", "padding", "calibration", "tolerance", "tune",
    "input_types", "output_types", "input_layouts", "output_layouts", "preprocess", "example_inputs", "dynamic_shapes",
)  # fmt: skip


class Generator:
    """A decoder, or an encoder-decoder, with its tokenizer. The requests of all threads share its steps.

    Args:
        source: A folder or "hf://owner/repo[@revision]" with ONNX files, or a folder that `save` has written.
        file: One of its ONNX files, in place of the usual one.
        max_length: The most tokens of a prompt and its answer together, if that is to be less than the model's own.
        cache_type: How keys and values are kept: "f32", "f16" or "int8". The default is "f32", or "f16" with 4-bit
            weights.
        cache_bytes: The most memory for them, over all conversations. It is taken as it is needed. By default, 1 GiB
            or what one full context needs, but at most a quarter of the memory that is free.
        calibration: For `weights="int4"`: texts on which to calibrate, or False for none. By default the float model
            writes its own. That takes minutes, so the result is cached.
        max_waiting: How many requests may wait for room in a step or in the cache. One more gets `Busy`.
        options: Those of `gearline.compile`, such as `weights` and `threads`.

    Attributes:
        max_length: The most tokens of a prompt and its answer together, which the cache's size may limit too.
        engine: For Gearline's own server. It is no part of the interface.
    """

    def __init__(
        self,
        source: TextSource,
        *,
        file: str | None = None,
        max_length: int | None = None,
        cache_type: str | None = None,
        cache_bytes: int | None = None,
        calibration: Iterable[str] | Literal[False] | None = None,
        max_waiting: int = QUEUE_LIMIT,
        **options: Any,
    ) -> None:
        max_length = optional_count("max_length", max_length, 2)
        limits = optional_count("cache_bytes", cache_bytes), checked_count("max_waiting", max_waiting)
        repository = with_files_of_variant(Repository.of(source), file)
        self._name, self._tokenizer_json = repository.name, repository.text(saved.TOKENIZER)
        tokenizer = parsed_tokenizer(self._tokenizer_json, repository.name)
        if saved.saved_kind(repository):
            chosen = {"file": file, "cache_type": cache_type, "calibration": calibration}
            given = {name: value for name, value in chosen.items() if value is not None}
            models, settings = _opened(repository, given | options)
        else:
            settings = read_generation_settings(repository, tokenizer).within(max_length)
            texts = _calibration_texts(calibration, tokenizer, options.get("weights"), settings)
            models = _compiled(repository, file, settings.max_length, cache_type, texts, options)
        if settings.has_encoder != ("encoder" in models) or (settings.has_encoder and not settings.start):
            raise InvalidModel(f"The config.json of {self._name} does not fit its ONNX files.")
        self.engine = Engine(Stepper(models), tokenizer, settings.within(max_length), *limits)
        self.max_length = self.engine.max_length
        self._lock, self._streamed = threading.Lock(), weakref.WeakSet[Future[Any]]()

    def generate(self, prompt: Prompt, **sampling: Any) -> Completion:
        """Continues a text, or token ids.

        Args:
            prompt: For an encoder-decoder, what its encoder reads.
            sampling: `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `presence_penalty`,
                `frequency_penalty`, `logit_bias`, `seed`, `stop`, `ignore_eos`, `logprobs` and `json_schema`.
                Those that are absent come from the model's own generation settings.
        """
        return _awaited(self._submitted(self.engine.answer(prompt, sampling, chat=False)))

    def chat(self, messages: Messages, **sampling: Any) -> Completion:
        """The assistant's next message. Besides the keywords of `generate`, `template` is a dict of its variables."""
        return _awaited(self._submitted(self.engine.answer(messages, sampling, chat=True)))

    def submit(self, prompt: Prompt | Messages, **sampling: Any) -> Future[Completion]:
        """Starts `generate` or `chat`, and does not wait. Cancelling the future stops the answer at any time."""
        return self._submitted(self.engine.answer(prompt, sampling, chat=is_chat(prompt)))

    def stream(self, prompt: Prompt | Messages, **sampling: Any) -> Stream:
        """Starts `generate` or `chat`, and gives an iterator over the pieces of the text."""
        stream = Stream(answer := self.engine.answer(prompt, sampling, chat=is_chat(prompt)))
        with self._lock:
            self._streamed.add(self._submitted(answer))
        return stream

    def perplexity(self, text: str | Iterable[str]) -> float:
        """The perplexity over all tokens of a text, or of several, but the first of each.

        A text that is longer than `max_length` is cut into parts, each of which starts with the last one's end token.
        """
        if self.engine.settings.has_encoder:
            raise Unsupported("An encoder-decoder has no perplexity of a text alone.")
        texts = checked_texts([text] if isinstance(text, str) else text, "Text")
        total, count = 0.0, 0
        for tokens in (self.engine.prompts.of_text(each, math.inf) for each in texts):
            for start in range(0, len(tokens) - 1, self.max_length - 1):
                self.engine.scheduler.submit(score := Score(tokens[start : start + self.max_length]))
                total, count = total + _awaited(score.future), count + len(score.tokens)
        if not count:
            raise InvalidInput("Perplexity needs a text of at least two tokens.")
        return math.exp(min(-total / count, 709))

    def _submitted(self, answer: Answer) -> Future[Completion]:
        self.engine.scheduler.submit(answer)
        return answer.future

    def save(self, folder: str | os.PathLike[str], *, key: bytes | None = None) -> None:
        """Writes a folder that this class opens with neither the compiler nor the network. `key` encrypts its model."""
        models, settings = self.engine.scheduler.stepper.models, dataclasses.asdict(self.engine.settings)
        for part in _ENCODER_PARTS if self.engine.settings.has_encoder else ():
            models[part].save(made_folder(folder) / f"{part}.gear", key=key)
        saved.save(folder, _KIND, models["model"], self._tokenizer_json, settings, key)

    def close(self) -> None:
        """Ends the streams that are open, waits for all other requests, and then releases the memory."""
        with self._lock:
            streamed = list(self._streamed)
        for future in streamed:
            fail(future, Error(CLOSED))
        self.engine.scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gearline.text.{_KIND} of {self._name}>"


def _awaited(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _opened(repository: Repository, options: Mapping[str, Any]) -> tuple[dict[str, Model], GenerationSettings]:
    model, fields = saved.open_saved(repository, _KIND, options)
    settings = GenerationSettings.restored(fields, repository.name)
    parts = {part: load(repository.path(f"{part}.gear"), **options) for part in _ENCODER_PARTS if settings.has_encoder}
    return {"model": model, **parts}, settings


def _calibration_texts(
    given: object, tokenizer: Tokenizer, weights: object, settings: GenerationSettings
) -> list[list[int]] | None:
    """The tokens on which to calibrate: an empty list for the model's own, and None for no calibration."""
    calibrates = weights == "int4" and not settings.has_encoder
    if given is None or given is False:
        return [] if calibrates and given is None else None
    if not calibrates:
        raise InvalidOption('calibration is for a decoder-only model with weights="int4".', option="calibration")
    with_texts = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    texts = checked_texts(given, "Calibration text") if with_texts else []  # type: ignore[arg-type]
    if not (tokens := [ids for text in texts if (ids := tokenizer.encode(text).ids)]):
        raise InvalidOption(f"calibration must be a list of texts, or False, not {given!r:.80}.", option="calibration")
    return tokens


def _compiled(
    repository: Repository,
    file: str | None,
    context: int,
    cache_type: str | None,
    texts: list[list[int]] | None,
    options: Mapping[str, Any],
) -> dict[str, Model]:
    known = inspect.signature(compile).parameters.keys() - _OWN_OPTIONS
    for name in options.keys() - known:
        raise InvalidOption(f"{_KIND} has no option {name!r}{suggestion(name, known)}", option=name)
    if cache_type not in (None, *CACHE_TYPES):
        raise InvalidOption(
            f"cache_type must be one of {', '.join(CACHE_TYPES)}, not {cache_type!r}.",
            option="cache_type",
            given=cache_type,
        )
    with needs_compiler(f"{repository.name} is not a folder that `save` wrote, so it"):
        from gearline.text.decoders import compiled_step

    if options.get("weights") == "int4":
        options, cache_type = {"precision": "int8", **options}, cache_type or "f16"
    return compiled_step(repository, file, context, cache_type or CACHE_TYPES[0], options, texts)
