"""`gearline serve`."""

from __future__ import annotations

import functools
import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gearline.cli.flags import CompileFlags, Json, Threads, byte_size, option, with_groups
from gearline.cli.generate import CacheFlags
from gearline.cli.models import is_compiled
from gearline.cli.output import notice, progress, say
from gearline.errors import InvalidOption, Unsupported

if TYPE_CHECKING:
    from gearline.server import Limits

_text, _limit = (functools.partial(option, panel) for panel in ("Text models", "Limits"))


@dataclass(frozen=True)
class TextFlags:
    """The keywords of `Embedder` and `Reranker`, of which `Generator` has some."""

    file: Annotated[str | None, _text("--file", "PATH", "One of a repository's ONNX files.")] = None
    pooling: Annotated[str | None, _text("--pooling", "mean|cls|last", "In place of the model's own.")] = None
    normalize: Annotated[bool | None, _text("--normalize/--no-normalize", None, "Give vectors the length 1.")] = None
    truncate: Annotated[bool | None, _text("--truncate", None, "Cut texts that are too long.")] = None
    max_length: Annotated[int | None, _text("--max-length", "N", "The most tokens of one text.")] = None


@dataclass(frozen=True)
class LimitFlags:
    """The fields of `Limits`."""

    max_body: Annotated[str | None, _limit("--max-body", "16M", "Bytes of a request.")] = None
    max_texts: Annotated[int | None, _limit("--max-texts", "2048", "Texts of a request.")] = None
    max_tokens: Annotated[int | None, _limit("--max-tokens", "300000", "Tokens of a request.")] = None
    max_queue: Annotated[int | None, _limit("--max-queue", "1024", "Requests that one model has.")] = None
    max_pending: Annotated[str | None, _limit("--max-pending", "256M", "Bytes of all open requests.")] = None

    def limits(self) -> Limits:
        from gearline.server import Limits

        given = {
            "body_bytes": None if self.max_body is None else byte_size("--max-body", self.max_body),
            "texts": self.max_texts,
            "tokens": self.max_tokens,
            "queue": self.max_queue,
            "pending_bytes": None if self.max_pending is None else byte_size("--max-pending", self.max_pending),
        }
        return Limits(**{name: value for name, value in given.items() if value is not None})


@with_groups
def serve(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="[NAME=]SOURCE...", help="An ONNX or .gear file, a text model's folder, or hf://..."),
    ],
    text: TextFlags,
    caches: CacheFlags,
    limit_flags: LimitFlags,
    flags: CompileFlags,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a key, or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Answer everybody, without a key.")] = False,
    drain: Annotated[float, typer.Option(min=0, max=3600, help="Seconds to go on accepting after SIGTERM.")] = 1,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Serve models over HTTP: OpenAI's chats and embeddings, rerank, and KServe's v2. GEARLINE_API_KEY sets a key.

    Example: gearline serve minilm=hf://Xenova/all-MiniLM-L6-v2 --port 8000
    """
    try:
        from gearline.server import app, kserve
    except ModuleNotFoundError as error:
        raise Unsupported(str(error)) from None
    from gearline.server.listening import bound_socket, listen, url_of
    from gearline.server.sources import named_sources

    named, limits = named_sources(sources), limit_flags.limits()
    with bound_socket(host, port, no_auth=no_auth) as listener, ExitStack() as stack:
        given = {name: value for name, value in vars(text).items() if value is not None} | caches.options()
        application = app(_opened(named, given, flags, threads, stack), limits=limits, no_auth=no_auth)
        for name, model in application.service.models.items():
            if reason := kserve.objection(model):
                notice(f"note: requests for {name!r} will be refused: {reason}.")

        def announce() -> None:
            url = url_of(listener)
            say(json.dumps({"url": url, "models": list(named)}) if as_json else f"Serving {', '.join(named)} on {url}")
            sys.stdout.flush()

        listen(application, listener, drain, announce)


def _opened(
    named: dict[str, str], given: dict[str, Any], flags: CompileFlags, threads: int | None, stack: ExitStack
) -> dict[str, Any]:
    """Each flag applies to the models that can take it. One that none can take is refused, before any is compiled."""
    from gearline.api.session import Session
    from gearline.diagnostics import compile_times
    from gearline.server.sources import check_name, text_class
    from gearline.text import Embedder, Generator, Reranker
    from gearline.text.repository import Repository, is_repository
    from gearline.text.saved import saved_kind

    session, compiling, loading = stack.enter_context(Session()), flags.options(), {"key": flags.key}
    unused, openers = {*flags.given(), *(f"--{name.replace('_', '-')}" for name in given)}, {}
    for name, source in named.items():
        check_name(name)
        repository = Repository(source) if is_repository(source) else None
        is_ready = bool(saved_kind(repository)) if repository else is_compiled(source)
        options = {"threads": threads} | (loading if is_ready else compiling)
        unused -= set() if is_ready else {*flags.given()}
        if repository is None:
            session.add(name, source, **options)
            continue
        kind = text_class(repository)
        keywords = ["max_length", "cache_bytes" if kind is Generator else "truncate"]
        if not is_ready:
            keywords += ["file", *{Embedder: ["pooling", "normalize"], Generator: ["cache_type"], Reranker: []}[kind]]
        unused -= {f"--{keyword.replace('_', '-')}" for keyword in keywords}
        openers[name] = functools.partial(kind, repository, **{k: given[k] for k in keywords if k in given}, **options)
    if unused:
        raise InvalidOption(f"None of these models takes {', '.join(sorted(unused))}.", given=sorted(unused))
    models: dict[str, Any] = dict.fromkeys(named, session)
    for name in named:
        with flags.encrypting(), progress("Compiling") as watcher, compile_times(watcher):
            if name in openers:
                models[name] = stack.enter_context(openers[name]())
            else:
                session.build(name)
    return models
