"""Runs Gearline's tests on Windows' own Python, under Wine. The first use sets that up, in .wine or in WINE_FOLDER.

    python scripts/wine.py                      the quick tests, the conformance tests, the traps and the system's tests
    python scripts/wine.py -m pytest tests/cli  any other arguments go to python.exe

It needs micromamba, and Debian's packages wine, wine64 and binutils-mingw-w64-x86-64 or their equivalents.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
FOLDER = Path(os.environ.get("WINE_FOLDER") or ROOT / ".wine").resolve()
PYTHON = FOLDER / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"
VERSION = "3.11"

LINKER = "x86_64-w64-mingw32-ld"
TOOLS = "micromamba", "wine", "wineserver", LINKER
NOT_NEEDED = {"import-linter", "mpi4py", "mypy", "ruff", "types-PyYAML"}

WHOLE = "tests/test_conformance.py", "tests/passes", "tests/system"


def on_windows(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


ENVIRONMENT = {
    # Linux's Python would pass its own folders on.
    **{name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TMPDIR", "VIRTUAL_ENV")},
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # NumPy needs Microsoft's C library, which comes with Python. Wine is to offer neither .NET nor a browser.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winemenubuilder.exe=",
    "WINEPATH": f"{on_windows(PYTHON)};{on_windows(PYTHON / 'Library' / 'bin')}",
    "LC_ALL": "C.UTF-8",  # the encoding in which Wine gives file names to Linux
}


def requirements() -> Iterator[str]:
    """What the extra `dev` installs on Windows. pip would judge the markers by the system that it runs on."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    waiting = [*project["dependencies"], "gearline[dev]", "colorama"]  # the last is pytest's, by such a marker
    while waiting:
        requirement = Requirement(line := waiting.pop())
        if requirement.name == project["name"]:
            waiting += [line for extra in requirement.extras for line in project["optional-dependencies"][extra]]
        elif requirement.name not in NOT_NEEDED and (
            requirement.marker is None or requirement.marker.evaluate({"sys_platform": "win32"})
        ):
            yield line.partition(";")[0]


def set_up() -> None:
    def run(*command: str | Path) -> None:
        subprocess.run(command, check=True, env=ENVIRONMENT, stdin=subprocess.DEVNULL)

    wanted, done = sorted(set(requirements())), FOLDER / "installed.txt"
    if not (done.exists() and done.read_text().splitlines() == wanted):
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            sys.exit(f"Missing: {', '.join(missing)}. {__doc__.splitlines()[-1]}")
        print(f"Setting up Python for Windows in {FOLDER}", file=sys.stderr)
        done.unlink(missing_ok=True)
        shutil.rmtree(PYTHON, ignore_errors=True)
        run("micromamba", "create", "-qy", "-p", PYTHON, "--platform=win-64", "-c", "conda-forge", f"python={VERSION}")
        shutil.rmtree(PYTHON / "lib", ignore_errors=True)  # pip, in Linux's layout. Wine would take it for Lib
        # Packages that are written in Rust need this function, which Wine 8 has only under its older name.
        (exports := FOLDER / "forward.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        run(LINKER, "-shared", "-e", "0", exports, "-o", PYTHON / "bcryptprimitives.dll")
        with subprocess.Popen(["wine", "winecfg", "-v", "win10"], env=ENVIRONMENT) as booting:
            foreign = "--platform=win_amd64", f"--python-version={VERSION}", "--only-binary=:all:", "--no-compile"
            quiet = "-qq", "--disable-pip-version-check", "--no-warn-conflicts"
            run(sys.executable, "-m", "pip", "install", *quiet, *foreign, "--target", PACKAGES, *wanted)
        if booting.returncode:
            sys.exit("Wine does not start.")
        done.write_text("\n".join(wanted))
    (PACKAGES / "gearline.pth").write_text(on_windows(ROOT / "src"))


def python(*arguments: str) -> int:
    """Runs python.exe, which under Wine can open its standard streams only if they are pipes."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", PYTHON / "python.exe", *arguments], env=ENVIRONMENT, **streams) as process:
        while output := process.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
    return process.returncode


def main(arguments: list[str]) -> int:
    try:
        set_up()
        if arguments:
            return python(*arguments)
        os.chdir(ROOT)
        return python("-m", "pytest", "-n", "2", "-m", "quick") or python("-m", "pytest", "-n", "2", *WHOLE)
    finally:
        if shutil.which("wineserver"):  # ends what runs in this script's own WINEPREFIX, and nothing else
            subprocess.run(["wineserver", "--kill"], env=ENVIRONMENT, check=False, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
