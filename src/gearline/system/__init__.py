"""Everything that asks the operating system: memory, CPUs, files and deadlines.

What differs between systems is in `linux` and `windows`, whose modules have the same names and functions. Only the
modules of this package import them.
"""

from __future__ import annotations

import sys

from gearline.errors import Unsupported

SYSTEMS = {"linux": "Linux", "windows": "Windows"}  # as targets and files name them, and as people do


def host_system() -> str:
    """This process's key in `SYSTEMS`. On any other system, it raises `Unsupported`."""
    name: str = sys.platform  # which a type checker must not take for a constant
    if name not in ("linux", "win32"):
        name = "macOS" if name == "darwin" else name
        raise Unsupported(f"Gearline runs on Linux and on Windows, and this system is {name}.", system=name)
    return "linux" if name == "linux" else "windows"
