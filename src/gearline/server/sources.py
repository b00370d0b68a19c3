"""Opens what a user asks to have served."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

from gearline.api.model import Model
from gearline.api.session import Session
from gearline.errors import InvalidOption
from gearline.server.generating import GeneratingModel
from gearline.server.models import EmbeddingModel, RerankingModel, Served, TensorModel
from gearline.text import Embedder, Generator, Reranker
from gearline.text.generation_settings import is_decoder
from gearline.text.repository import Repository, hub_name, is_repository
from gearline.text.saved import saved_kind
from gearline.text.settings import is_cross_encoder

Models: TypeAlias = Mapping[str, Any] | Session | Iterable[str | os.PathLike[str]]

_ROUTE_WORDS = ("infer", "ready", "versions")  # which follow a model's name in a path


def named_sources(arguments: Iterable[str | os.PathLike[str]]) -> dict[str, str]:
    """Reads [NAME=]SOURCE. By default a model is named as its file, its folder, or "owner/repo" on the Hub."""
    named: dict[str, str] = {}
    for argument in arguments:
        if not isinstance(argument, str | os.PathLike):
            raise InvalidOption(f"A {type(argument).__name__} has no name. Pass the models as a dict, by their names.")
        name, equals, source = (text := os.fspath(argument)).partition("=")
        if not equals or "://" in name or os.path.exists(text):  # noqa: PTH110
            path, source = Path(os.path.abspath(text)), text  # noqa: PTH100
            name = hub_name(text) or (path.name if is_repository(text) else path.stem)
        if name in named:
            raise InvalidOption(f"Two models are called {name!r}. Name them, as in NAME=SOURCE.")
        named[name] = source
    return named


def text_class(repository: Repository) -> type[Embedder | Generator | Reranker]:
    kind = saved_kind(repository)
    if kind == Generator.__name__ or (kind is None and is_decoder(repository)):
        return Generator
    return Reranker if kind == Reranker.__name__ or (kind is None and is_cross_encoder(repository)) else Embedder


def open_models(models: Models, stack: ExitStack) -> dict[str, Served]:
    """Builds all, so that no request waits for a compile. `stack` closes what is opened here, and nothing else."""
    if not (named := _by_name(models)):
        raise InvalidOption("There is no model to serve.")
    for name in named:
        check_name(name)
    own = stack.enter_context(Session())
    return {name: _served(name, model, own, stack) for name, model in named.items()}


def _by_name(models: Models) -> Mapping[str, Any]:
    if isinstance(models, Session):
        return dict.fromkeys(models.graphs, models)
    if isinstance(models, Mapping):
        return models
    return named_sources([models] if isinstance(models, str | bytes) or not isinstance(models, Iterable) else models)


def check_name(name: object) -> None:
    parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
    if any(part in ("", ".", "..") for part in parts) or any(part in _ROUTE_WORDS for part in parts[1:]):
        raise InvalidOption(f"{name!r} cannot be a model's name, which has to stand in a URL's path.")


def _served(name: str, model: Any, session: Session, stack: ExitStack) -> Served:
    if is_repository(model):
        repository = Repository(model)
        model = stack.enter_context(text_class(repository)(repository))
    if isinstance(model, Generator):
        return GeneratingModel(name, model)
    if isinstance(model, Embedder | Reranker):
        model.encoder.warm_up()
        return EmbeddingModel(name, model) if isinstance(model, Embedder) else RerankingModel(name, model)
    if isinstance(model, Model):
        served = TensorModel(name, model.program, model.run)
    else:
        if isinstance(model, Session):
            session = model
        else:
            session.add(name, model)
        served = TensorModel(name, session.program(name), functools.partial(session.run, name))
    stack.callback(served.batcher.close)
    return served
