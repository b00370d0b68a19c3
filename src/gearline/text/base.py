"""What `Embedder` and `Reranker` share: opening a source, saving and closing."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.errors import InvalidFile, InvalidInput, InvalidOption
from gearline.lazy import needs_compiler
from gearline.text import saved
from gearline.text.encoder import Encoder, compile_encoder
from gearline.text.repository import Repository, TextSource
from gearline.text.settings import Settings
from gearline.text.tokenising import Tokeniser, check_text, parsed_tokenizer
from gearline.validation import check_flags, optional_count, suggestion

# Those of `compile` that a text model's user cannot set.
_OWN_OPTIONS = ("source", "example_inputs", "dynamic_shapes", "outputs", "state")


class TextModel:
    """An encoder with its tokenizer.

    Attributes:
        max_length: The most tokens of one row, with its prompt and its special tokens.
        encoder: For Gearline's own server. It is no part of the interface.
    """

    _KIND: str
    _PAIRS: bool

    def __init__(
        self,
        source: TextSource,
        prepare: Callable[[Repository], tuple[Any, Settings]],
        choices: Mapping[str, Any],
        truncate: bool,
        max_length: int | None,
        options: Mapping[str, Any],
    ) -> None:
        """`prepare` gives what to compile. `choices` are the user's keywords that it follows, None where not given."""
        check_flags(truncate=truncate)
        max_length = optional_count("max_length", max_length)
        repository = Repository.of(source)
        self._name, self._truncate = repository.name, truncate
        if saved.saved_kind(repository):
            given = {name: value for name, value in choices.items() if value is not None}
            model, settings = self._open_saved(repository, given | dict(options))
        else:
            self._check_options(options)
            with needs_compiler(f"{repository.name} is not a folder that `save` wrote, so it"):
                onnx_model, settings = prepare(repository)
            repository.address(saved.TOKENIZER)  # fails now, and not after the compile
            model = compile_encoder(onnx_model, options)
        self.encoder, self._tokenizer_json = Encoder(model), repository.text(saved.TOKENIZER)
        self.max_length = min(max_length or settings.max_length, self.encoder.longest)
        self._settings = dataclasses.replace(settings, max_length=self.max_length)
        self._tokeniser = Tokeniser(
            parsed_tokenizer(self._tokenizer_json, repository.name),
            self.max_length,
            pairs=self._PAIRS,
            lower_case=settings.lower_case,
            keep_end=settings.keep_end,
        )

    def _open_saved(self, repository: Repository, options: Mapping[str, Any]) -> tuple[Model, Settings]:
        model, fields = saved.open_saved(repository, self._KIND, options)
        kinds = {name: type(value) for name, value in vars(Settings(1)).items()}
        if "max_length" not in fields or any(type(value) is not kinds.get(name) for name, value in fields.items()):
            raise InvalidFile(f"The settings in {saved.MANIFEST} of {repository.name} are damaged.")
        return model, Settings(**fields)

    def _check_options(self, options: Mapping[str, Any]) -> None:
        known = inspect.signature(compile).parameters.keys() - _OWN_OPTIONS
        for name in options.keys() - known:
            raise InvalidOption(f"{self._KIND} has no option {name!r}{suggestion(name, known)}", option=name)

    def save(self, folder: str | os.PathLike[str], *, key: bytes | None = None) -> None:
        """Writes a folder that this class opens with neither the compiler nor the network. `key` encrypts its model."""
        saved.save(
            folder, self._KIND, self.encoder.model, self._tokenizer_json, dataclasses.asdict(self._settings), key
        )

    def close(self) -> None:
        """Waits for the texts that are queued, then releases the memory."""
        self.encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gearline.text.{self._KIND} of {self._name}>"


def checked_texts(texts: Iterable[str], noun: str) -> list[str]:
    """All are checked before any runs. Errors call each by `noun` and its index."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise InvalidInput(f"Pass a list of {noun.lower()}s, even for one, and not a {type(texts).__name__}.")
    listed = list(texts)
    for index, text in enumerate(listed):
        check_text(text, f"{noun} {index}")
    return listed
