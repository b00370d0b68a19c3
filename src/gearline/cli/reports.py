"""The options of `gearline inspect` that show what the compiler did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gearline.cli.flags import CompileFlags
from gearline.cli.models import is_compiled
from gearline.cli.output import notice
from gearline.cli.overwriting import refuse_to_overwrite
from gearline.errors import InvalidOption

if TYPE_CHECKING:
    from gearline.api.model import Model
    from gearline.diagnostics.fusions import MissedFusion


@dataclass(frozen=True)
class ReportFlags:
    html: Annotated[Path | None, typer.Option(help="Write a page with the graph, memory plan and streams.")] = None
    profile: Annotated[Path | None, typer.Option(help="Add a trace from `gearline profile -o` to the page.")] = None
    passes: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write the graph after each pass.")] = None
    why: Annotated[bool, typer.Option("--why", help="List the fusions that did not happen, and why.")] = False

    @contextmanager
    def listening(self, source: str, flags: CompileFlags) -> Iterator[list[MissedFusion]]:
        """Watches the compile inside the block, if there is one, and gives the fusions that it missed."""
        from gearline import diagnostics

        dumps = self.passes.glob("[0-9][0-9]*-*.*") if self.passes else ()  # as `pass_dumps` names them
        refuse_to_overwrite([self.html, *dumps], source, [*flags.files(), *filter(None, [self.profile])])
        if self.profile and not self.html:
            raise InvalidOption("--profile adds times to a page, so it needs --html.")
        compiles = not (flags.cache or is_compiled(source))
        if (self.passes or self.why) and not compiles:
            raise InvalidOption("--passes and --why watch a compile, so they need the ONNX model, and no --cache.")
        with ExitStack() as stack:
            if self.passes:
                stack.enter_context(diagnostics.pass_dumps(self.passes))
            yield stack.enter_context(diagnostics.missed_fusions()) if compiles and (self.why or self.html) else []

    def write(self, model: Model, missed: list[MissedFusion]) -> None:
        from gearline import diagnostics

        if self.html:
            diagnostics.save_report(model, self.html, profile=self.profile, missed=missed)
        for path in filter(None, (self.passes, self.html)):
            notice(f"Wrote {path}.")
