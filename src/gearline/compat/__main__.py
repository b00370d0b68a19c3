"""Runs an unedited ONNX Runtime program on Gearline.

usage: python -m gearline.compat [-v] [--skip-padding] [--plugin FILE.py] (-m MODULE | SCRIPT) [ARGUMENT ...]

  -v, --verbose     say on standard error which models Gearline opens and runs
  --skip-padding    do no work where a model's attention_mask is 0, and give zeros there
  --plugin FILE.py  load operators of your own; may be repeated

example: python -m gearline.compat -m piper --model voice.onnx --output-file hello.wav -- Hello.
"""

from __future__ import annotations

import importlib.util
import logging
import runpy
import sys
from pathlib import Path

from gearline import plugins
from gearline.compat import install
from gearline.compat.loading import skip_padding
from gearline.compat.session import log
from gearline.errors import Error


def main(arguments: list[str]) -> None:
    # Read by hand: everything after the program's name is the program's, whatever it looks like.
    match arguments:
        case ["-v" | "--verbose", *rest]:
            _report_to_stderr()
            main(rest)
        case ["--skip-padding", *rest]:
            skip_padding()
            main(rest)
        case ["--plugin", path, *rest]:
            _load_plugin(path)
            main(rest)
        case [flag, *rest] if flag.startswith("--plugin="):
            main([*flag.split("=", 1), *rest])
        case ["-h" | "--help", *_]:
            print(__doc__)
        case ["-m", module, *rest]:
            _run_module(module, rest)
        case [script, *rest] if not script.startswith("-"):
            _run_script(script, rest)
        case _:
            print(__doc__, file=sys.stderr)
            sys.exit(2)


def _report_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False


def _load_plugin(path: str) -> None:
    try:
        plugins.load_path(path)
    except Error as error:
        sys.exit(f"gearline.compat: {error}")


def _run_module(module: str, arguments: list[str]) -> None:
    install()
    package = module.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        sys.exit(f"gearline.compat: there is no module named {module!r}.")
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _run_script(script: str, arguments: list[str]) -> None:
    if not Path(script).exists():
        sys.exit(f"gearline.compat: there is no script {script!r}. For a module, use -m {script}.")
    install()
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:  # Python puts a script's folder where -m has put the current one
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
