"""What a `Generator` and the server share: it checks requests, and has the scheduler that runs them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from gearline.errors import InvalidInput, InvalidOption
from gearline.program.steps import PAGE
from gearline.system import budget
from gearline.text.answers import Answer
from gearline.text.detokenising import Detokeniser, Spellings
from gearline.text.generation_settings import GenerationSettings
from gearline.text.pages import pages_for
from gearline.text.prompts import Prompts
from gearline.text.sampling import Sampling
from gearline.text.scheduling import MOST_RUNNING, Scheduler
from gearline.text.stepping import Stepper

if TYPE_CHECKING:
    from gearline.text.grammars import Grammars

_USUAL_CACHE = 1 << 30


class Engine:
    """Any number of threads may use it. `Generator` says what the arguments mean."""

    def __init__(
        self,
        stepper: Stepper,
        tokenizer: Tokenizer,
        settings: GenerationSettings,
        cache_bytes: int | None,
        max_waiting: int,
    ) -> None:
        self.settings, self._tokenizer, self._vocabulary = settings, tokenizer, stepper.vocabulary
        max_length = settings.max_length
        pages = _pool_pages(cache_bytes, stepper.page_bytes, pages_for(max_length) * (1 + settings.has_encoder))
        self.max_length = min(max_length, pages * PAGE)
        self._advice = " A larger cache_bytes would allow more." if self.max_length < max_length else ""
        self.scheduler, self.spellings = Scheduler(stepper, pages, max_waiting), Spellings(tokenizer)
        self.prompts = Prompts(tokenizer, stepper.vocabulary, settings.template, settings.variables)
        self._ends = [token for token in settings.ends if token < stepper.vocabulary]

    def answer(self, prompt: object, keywords: Mapping[str, Any], *, chat: bool) -> Answer:
        """A checked request, which has not started."""
        keywords, settings = dict(keywords), self.settings
        variables = keywords.pop("template", None) if chat else None
        sampling = Sampling.of(keywords, settings.sampling)
        if not isinstance(variables, Mapping | None):
            raise InvalidOption("template must be a dict of variables for the chat template.", option="template")
        if (token := max(sampling.logit_bias, default=0)) >= self._vocabulary:
            raise InvalidOption(
                f"logit_bias has the token {token}, but the model knows only {self._vocabulary}.", option="logit_bias"
            )
        if chat:
            given = self.prompts.of_chat(prompt, variables or {}, self.max_length)
        else:
            given = self.prompts.of_text(prompt, self.max_length)
        tokens, source = (list(settings.start), given) if settings.has_encoder else (given or list(settings.start), [])
        if not (source if settings.has_encoder else tokens):
            raise InvalidInput("The prompt has no tokens.")
        room = min(self.max_length, (self.scheduler.pages.count - pages_for(len(source))) * PAGE) - len(tokens)
        if room < 1 or len(source) > self.max_length:
            raise InvalidInput(
                f"The prompt has {len(given)} tokens, which leaves no room for an answer in the context of "
                f"{self.max_length}.{self._advice}",
                max_length=self.max_length,
                given=len(given),
            )
        text = Detokeniser(self._tokenizer, () if chat or source else tokens, sampling.stop)
        constraint = None if sampling.json_schema is None else self._grammars.constraint(sampling.json_schema)
        ends = () if sampling.ignore_eos and not constraint else self._ends
        return Answer(tokens, source, min(sampling.max_tokens or room, room), sampling, ends, text, constraint)

    @cached_property
    def _grammars(self) -> Grammars:
        from gearline.text.grammars import Grammars  # most programs never need it

        return Grammars(self._tokenizer.to_str(), self._vocabulary, self._ends)


def _pool_pages(cache_bytes: int | None, page_bytes: int, context_pages: int) -> int:
    if cache_bytes is None:
        cache_bytes = max(min(max(_USUAL_CACHE, context_pages * page_bytes), budget.available() // 4), 2 * page_bytes)
    if cache_bytes < 2 * page_bytes:
        raise InvalidOption(
            f"cache_bytes must be at least {2 * page_bytes} for this model, which holds {2 * PAGE} tokens.",
            option="cache_bytes",
            given=cache_bytes,
        )
    return min(cache_bytes // page_bytes, MOST_RUNNING * (context_pages + 1))
