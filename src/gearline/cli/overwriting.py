"""Keeps a command from overwriting a file that it reads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gearline.cli.models import is_compiled
from gearline.errors import InvalidModel, InvalidOption


def refuse_to_overwrite(outputs: Iterable[Path | None], source: str, others: Iterable[Path] = ()) -> None:
    """Raises if an output is the model, its external data or one of the `others`, under any name."""
    if not (existing := [output for output in outputs if output and os.path.isfile(output)]):  # noqa: PTH113
        return
    for path in (*others, *_model_files(source)):
        with suppress(OSError, ValueError):
            if any(output.samefile(path) for output in existing):
                raise InvalidOption(
                    f"The result would overwrite {path}, which is an input. Write to another path.", path=path
                )


def _model_files(source: str) -> list[Path]:
    paths = [Path(source)]
    is_stream = os.path.exists(source) and not os.path.isfile(source)  # noqa: PTH110, PTH113
    if not is_stream and not is_compiled(source):  # a pipe can be read only once
        from gearline.onnx_io.source import read_model
        from gearline.onnx_io.stored import external_tensors

        with suppress(InvalidModel):  # for the command itself to report
            parsed = read_model(source)
            paths += parsed.paths(external_tensors(parsed.model))
    return paths
