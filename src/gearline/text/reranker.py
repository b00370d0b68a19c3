"""The class `Reranker`: a cross-encoder's score for each document."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gearline.errors import Unsupported
from gearline.text.base import TextModel, checked_texts
from gearline.text.repository import Repository, TextSource
from gearline.text.settings import Settings, read_settings
from gearline.text.tokenising import Row, check_text


class Reranker(TextModel):
    """Scores documents against a query. Any number of threads may use it, and they share batches.

    Args:
        source: A folder, "hf://owner/repo[@revision]", or a folder that `save` wrote.
        file: One of its ONNX files. By default, model.onnx or the only one.
        truncate: Cut a pair that has too many tokens, the longer text first. It is otherwise refused.
        max_length: The most tokens of the query and one document together, in place of what the model's files say.
        options: Those of `gearline.compile`, or for a saved folder those of `gearline.load`.
    """

    _KIND, _PAIRS = "Reranker", True

    def __init__(
        self,
        source: TextSource,
        *,
        file: str | None = None,
        truncate: bool = False,
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        def prepare(repository: Repository) -> tuple[Any, Settings]:
            from gearline.text.exporting import with_onnx  # a saved model needs no ONNX
            from gearline.text.heads import scoring_model

            return scoring_model(with_onnx(repository, "score").onnx_file(file)), read_settings(repository, repository)

        super().__init__(source, prepare, {"file": file}, truncate, max_length, options)
        shape = self.encoder.model.outputs[0].shape
        if not shape or shape[1:] not in ((), (1,)):
            raise Unsupported(f"A reranker gives one score for each pair, but {self._name} gives the shape {shape}.")
        self._row_shape = (1,) * (len(shape) - 1)

    def score(self, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
        """The raw logit of each document, which is higher for a better match. It does not depend on the others."""
        check_text(query, "The query")
        listed = checked_texts(documents, "Document")
        scores = np.empty((len(listed), *self._row_shape), np.float32)
        return self.encoder.results(self.rows(query, listed), scores).reshape(-1)

    def rows(self, query: str, documents: Sequence[str], truncate: bool | None = None) -> Iterator[Row]:
        """The tokens of checked texts, for Gearline's own server. It is no part of the interface."""
        cut = self._truncate if truncate is None else truncate
        return self._tokeniser.pairs(self._settings.default_prompt + query, documents, truncate=cut)
