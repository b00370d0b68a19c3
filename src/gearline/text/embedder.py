"""The class `Embedder`: a vector for each text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gearline.errors import InvalidInput, InvalidOption, Unsupported
from gearline.text.base import TextModel, checked_texts
from gearline.text.encoder import POOLED
from gearline.text.repository import Repository, TextSource
from gearline.text.settings import POOLINGS, Settings, describing, modules_of, read_settings
from gearline.text.tokenising import Row, check_text
from gearline.validation import check_flags

ONNX_FILES = ("model.onnx", "encoder_model.onnx")


class Embedder(TextModel):
    """Embeds texts as sentence-transformers does. Any number of threads may use it, and they share batches.

    Args:
        source: A folder, "hf://owner/repo[@revision]", or a folder that `save` wrote.
        file: One of its ONNX files. By default, model.onnx or the only one.
        pooling: "mean", "cls" or "last", in place of what the model's files say. Required if they say nothing.
        normalize: Whether vectors get the length 1, in place of what the files say.
        truncate: Cut a text that has too many tokens, which is otherwise refused.
        max_length: The most tokens of a text, in place of what the files say.
        options: Those of `gearline.compile`, or for a saved folder those of `gearline.load`.

    Attributes:
        dimensions: The length of a vector.
        prompts: The model's prompts, by name.
    """

    _KIND, _PAIRS = "Embedder", False

    def __init__(
        self,
        source: TextSource,
        *,
        file: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        if pooling not in (None, *POOLINGS):
            raise InvalidOption(f"pooling must be one of {POOLINGS}, not {pooling!r}.", option="pooling", given=pooling)
        if normalize is not None:
            check_flags(normalize=normalize)

        def prepare(repository: Repository) -> tuple[Any, Settings]:
            from gearline.text.exporting import with_onnx  # a saved model needs no ONNX
            from gearline.text.heads import embedding_model

            address = with_onnx(repository, "embed").onnx_file(file, ONNX_FILES)
            described = describing(repository, required=pooling is None or normalize is None)
            model = embedding_model(address, modules_of(described), pooling, normalize)
            return model, read_settings(repository, described)

        choices = {"file": file, "pooling": pooling, "normalize": normalize}
        super().__init__(source, prepare, choices, truncate, max_length, options)
        shape = self.encoder.model.outputs[0].shape
        if shape is None or len(shape) != 2 or not isinstance(shape[1], int):
            raise Unsupported(f"{self._name} must give vectors of one length, but gives the shape {shape}.")
        self.dimensions, self.prompts = shape[1], dict(self._settings.prompts)
        self._pools_prompt = all(value.name != POOLED for value in self.encoder.model.inputs)

    def embed(
        self, texts: Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """The vectors, as [texts, dimensions]. A text's vector does not depend on the other texts.

        Args:
            texts: Any number of strings.
            prompt: What to put before each text, such as "query: ". By default, the model's default prompt.
            prompt_name: The same, by its name in `prompts`.
        """
        listed = checked_texts(texts, "Text")
        vectors = np.empty((len(listed), self.dimensions), np.float32)
        return self.encoder.results(self.rows(listed, prompt, prompt_name), vectors)

    def rows(
        self, texts: Sequence[str], prompt: str | None = None, name: str | None = None, truncate: bool | None = None
    ) -> Iterator[Row]:
        """The tokens of checked texts, for Gearline's own server. It is no part of the interface."""
        cut, pool_prompt = self._truncate if truncate is None else truncate, self._pools_prompt
        return self._tokeniser.texts(texts, self._prompt(prompt, name), truncate=cut, pool_prompt=pool_prompt)

    def rows_of_ids(self, arrays: Sequence[Sequence[int]], truncate: bool | None = None) -> Iterator[Row]:
        """As `rows`, for token ids that the caller has made."""
        return self._tokeniser.arrays(arrays, truncate=self._truncate if truncate is None else truncate)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and name is not None:
            raise InvalidInput("Pass `prompt` or `prompt_name`, not both.")
        if prompt is not None:
            check_text(prompt, "The prompt")
            return prompt
        if name is not None and not (isinstance(name, str) and name in self.prompts):
            raise InvalidInput(f"The model has no prompt {name!r:.80}. Its prompts are {list(self.prompts)}.")
        return self._settings.default_prompt if name is None else self.prompts[name]
