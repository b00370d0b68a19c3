"""What a decoder's own files say about its use: those of Transformers, and of onnxruntime-genai."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from gearline.errors import InvalidFile, InvalidModel, InvalidOption
from gearline.text.repository import Repository
from gearline.text.sampling import Sampling
from gearline.text.settings import MODULES
from gearline.validation import is_count

_CONFIG, _GENERATION, _GENAI, _TOKENIZER = (
    f"{name}config.json" for name in ("", "generation_", "genai_", "tokenizer_")
)
_LENGTHS = "context_length", "max_position_embeddings", "n_positions", "max_sequence_length", "seq_length"
_USUAL_LENGTH = 2048  # if no file gives one
_SPECIAL = "bos_token", "eos_token", "unk_token", "pad_token", "sep_token"
_DECODERS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


@dataclass(frozen=True)
class GenerationSettings:
    """All that is needed at run time, beside the compiled models and the tokenizer. A saved generator stores these."""

    max_length: int
    ends: list[int] = field(default_factory=list)
    start: list[int] = field(default_factory=list)  # before an encoder-decoder's answer, or in place of no prompt
    has_encoder: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)  # defaults of requests
    template: str = ""
    variables: dict[str, str] = field(default_factory=dict)  # of the template

    def within(self, max_length: int | None) -> GenerationSettings:
        return dataclasses.replace(self, max_length=min(max_length or self.max_length, self.max_length))

    @classmethod
    def restored(cls, fields: Mapping[str, Any], subject: str) -> GenerationSettings:
        kinds = {name: type(value) for name, value in dataclasses.asdict(cls(1)).items()}
        if {name: type(value) for name, value in fields.items()} != kinds or not (
            is_count(fields["max_length"], 2) and all(is_count(n, 0) for n in fields["ends"] + fields["start"])
        ):
            raise InvalidFile(f"The settings of {subject} are damaged.")
        return cls(**fields)


def is_decoder(repository: Repository) -> bool:
    """Some embedders are built on one, and say so with sentence-transformers' files."""
    if MODULES in repository.files:
        return False
    architectures = repository.setting(_CONFIG, "architectures", list) or []
    return _GENAI in map(posixpath.basename, repository.files) or any(
        str(name).endswith(_DECODERS) for name in architectures
    )


def with_files_of_variant(repository: Repository, file: str | None) -> Repository:
    """onnxruntime-genai's repositories keep each variant of a model in a folder, with its tokenizer and settings."""
    if not any(name.endswith(f"/{_GENAI}") for name in repository.files):
        return repository
    address = repository.onnx_file(file)
    (folder,) = (posixpath.dirname(name) for name in repository.files if repository.address(name) == address)
    own = (
        name for name in repository.files if posixpath.dirname(name) == folder and name.endswith((".json", ".jinja"))
    )
    return repository.with_files({posixpath.basename(name): repository.path(name) for name in own})


def read_generation_settings(repository: Repository, tokenizer: Tokenizer) -> GenerationSettings:
    config, generation = repository.json(_CONFIG, dict), repository.json(_GENERATION, dict)
    genai, search = (repository.setting(_GENAI, key, dict) or {} for key in ("model", "search"))
    model = (repository.setting(_CONFIG, "text_config", dict) or {}) | config | genai
    stated = {key: value for each in (model, search, generation) for key, value in each.items() if value is not None}

    def tokens(*keys: str) -> list[int]:
        values = (stated.get(key, []) for key in keys)
        found = [n for value in values for n in (value if isinstance(value, list) else [value])]
        if not all(is_count(n, 0) for n in found):
            raise InvalidModel(f"{keys[0]} of {repository.name} must be token ids, not {found!r:.80}.")
        return found

    variables = _special_tokens(repository)
    own_end = tokenizer.token_to_id(variables.get("eos_token", ""))  # tuned models often name theirs only here
    has_encoder = config.get("is_encoder_decoder") is True
    return GenerationSettings(
        max_length=next((model[key] for key in _LENGTHS if is_count(model.get(key), 2)), _USUAL_LENGTH),
        ends=list(dict.fromkeys([*tokens("eos_token_id"), *([] if own_end is None else [own_end])])),
        start=tokens("decoder_start_token_id", "forced_bos_token_id") if has_encoder else tokens("bos_token_id"),
        has_encoder=has_encoder,
        sampling=_sampling(stated, repository.name),
        template=_template(repository),
        variables=variables,
    )


def _sampling(stated: Mapping[str, Any], subject: str) -> dict[str, Any]:
    """As in Transformers, a model that does not say `do_sample` is greedy."""
    names = ("repetition_penalty", *(("temperature", "top_k", "top_p", "min_p") if stated.get("do_sample") else ()))
    sampling = {"temperature": 1} if stated.get("do_sample") else {}
    sampling |= {name: stated[name] for name in names if name in stated}
    sampling |= {"max_tokens": stated["max_new_tokens"]} if "max_new_tokens" in stated else {}
    try:
        Sampling(**sampling)  # type: ignore[arg-type]
    except InvalidOption as error:
        raise InvalidModel(f"In the generation settings of {subject}, {error}") from None
    return sampling


def _special_tokens(repository: Repository) -> dict[str, str]:
    stated = repository.json("special_tokens_map.json", dict) | repository.json(_TOKENIZER, dict)
    texts = {name: x.get("content") if isinstance(x := stated.get(name), dict) else x for name in _SPECIAL}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template(repository: Repository) -> str:
    if (file := "chat_template.jinja") in repository.files:
        return repository.text(file)
    stated = (repository.json(name, dict).get("chat_template") for name in (_TOKENIZER, "chat_template.json"))
    template = next(filter(None, stated), "")
    if isinstance(template, list):  # several, by name
        template = next((x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), "")
    if not isinstance(template, str):
        raise InvalidModel(f"The chat template of {repository.name} must be a string.")
    return template
