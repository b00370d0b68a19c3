"""Prints the lowest versions that pyproject.toml allows, as a requirements file.

It covers what users install and the tests use: the dependencies, and the extras that the extra `dev` includes.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement


def pins(project: dict) -> Iterator[str]:
    extras = project["optional-dependencies"]
    waiting = [*project["dependencies"], *(line for line in extras["dev"] if Requirement(line).name == project["name"])]
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.name == project["name"]:
            waiting += [line for extra in requirement.extras for line in extras[extra]]
        elif requirement.marker is None or requirement.marker.evaluate():
            (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
            yield f"{requirement.name}=={lowest}"


if __name__ == "__main__":
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    print(*sorted(set(pins(settings["project"]))), sep="\n")
