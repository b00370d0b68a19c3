"""What a model's own files say about its use: those of sentence-transformers, and Transformers' configurations."""

from __future__ import annotations

import posixpath
import warnings
from dataclasses import dataclass, field
from typing import Any

from gearline.errors import InvalidModel, Unsupported
from gearline.text.repository import Repository

MODULES, _PROMPTS = "modules.json", "config_sentence_transformers.json"

# By sentence-transformers' older names, in the order in which it joins their results.
_OLD_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "last",
}
POOLINGS = tuple(_OLD_FLAGS.values())
_USUAL_LENGTH = 512  # if no file gives one
_NO_LENGTH = 1 << 24  # Transformers writes 1e30 for a length that it does not know
_OFFSET_POSITIONS = ("camembert", "mpnet", "roberta", "xlm-roberta")  # their first two positions are never used


@dataclass(frozen=True)
class Settings:
    """All that is needed at run time, beside the compiled model and the tokenizer. A saved model stores these."""

    max_length: int
    lower_case: bool = False
    keep_end: bool = False  # whether truncation drops the start of a text
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""


@dataclass(frozen=True)
class Module:
    """A step of a sentence-transformers model."""

    kind: str  # such as "Pooling"
    repository: Repository
    folder: str

    def file(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    @property
    def config(self) -> dict[str, Any]:
        return self.repository.json(self.file("config.json"), dict)


def describing(repository: Repository, *, required: bool) -> Repository:
    """The repository whose sentence-transformers files apply: the model's own, or else its base model."""
    if MODULES in repository.files or (address := repository.base_model()) is None:
        return repository
    try:
        base = Repository(address)
    except InvalidModel as error:
        reason = f"The card of {repository.name} names the base model {address}, whose settings cannot be read"
        if required:
            raise InvalidModel(f"{reason}. Pass `pooling` and `normalize` to do without them. {error}") from error
        warnings.warn(f"{reason}, so its prompts and its maximum length do not apply.", RuntimeWarning, stacklevel=5)
        return repository
    return base if MODULES in base.files else repository


def modules_of(repository: Repository) -> list[Module]:
    modules = []
    for entry in repository.json(MODULES, list):
        if not (isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))):
            raise InvalidModel(f"Each entry of {MODULES} of {repository.name} must have a type and a path.")
        modules.append(Module(entry["type"].rpartition(".")[2], repository, entry["path"]))
    return modules


def poolings_of(module: Module) -> list[str]:
    """The poolings whose results a `Pooling` module joins. There is usually one."""
    config = module.config
    named = config.get("pooling_mode") or [
        mode for flag, mode in _OLD_FLAGS.items() if config.get(f"pooling_mode_{flag}")
    ]
    modes = ["last" if mode == "lasttoken" else mode for mode in (named if isinstance(named, list) else [named])]
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise Unsupported(f"{module.repository.name} has the unknown pooling {unknown[0]!r:.80}.")
    return modes


def read_settings(own: Repository, described: Repository) -> Settings:
    encoder = next(iter(modules_of(described)), Module("Transformer", described, ""))
    config = encoder.file("sentence_bert_config.json")
    if "message" in (described.setting(config, "modality_config", dict) or {}):
        raise Unsupported(f"{described.name} puts its texts into a chat template, which Gearline's encoders do not.")
    positions = own.setting("config.json", "max_position_embeddings", int)
    if positions and own.setting("config.json", "model_type", str) in _OFFSET_POSITIONS:
        positions -= 2
    stated = described.setting(config, "max_seq_length", int) or _tokenizer_length(described) or _tokenizer_length(own)
    prompts = {name: text or "" for name, text in (described.setting(_PROMPTS, "prompts", dict) or {}).items()}
    default = described.setting(_PROMPTS, "default_prompt_name", str)
    if not all(isinstance(text, str) for text in prompts.values()) or (default and default not in prompts):
        raise InvalidModel(f"The prompts in {_PROMPTS} of {described.name} must be strings, and have the default one.")
    return Settings(
        max_length=min((n for n in (stated, positions) if n and n > 0), default=_USUAL_LENGTH),
        lower_case=bool(described.setting(config, "do_lower_case", bool)),
        keep_end=own.setting("tokenizer_config.json", "truncation_side", str) == "left",
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
    )


def kept_dimensions(repository: Repository) -> int | None:
    """The length to which a model cuts its finished vectors, if it does."""
    return repository.setting(_PROMPTS, "truncate_dim", int)


def is_cross_encoder(repository: Repository) -> bool:
    architectures = repository.setting("config.json", "architectures", list) or []
    return any(str(name).endswith("ForSequenceClassification") for name in architectures)


def _tokenizer_length(repository: Repository) -> int | None:
    length = repository.json("tokenizer_config.json", dict).get("model_max_length")
    return int(length) if isinstance(length, int | float) and 0 < length < _NO_LENGTH else None
