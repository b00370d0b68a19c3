"""Takes the metadata of gearline-runtime from that of Gearline, so that each version bound is stated once."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from setuptools import find_packages, setup

SETTINGS = tomllib.loads(Path("../pyproject.toml").read_text(encoding="utf-8"))
PROJECT = SETTINGS["project"]
COMPILER = ["codegen", "cpu", "fallback", "onnx_io.converters", "ops", "passes", "plan", "schedule"]


def dependencies(*names: str) -> list[str]:
    return [line for line in PROJECT["dependencies"] if Requirement(line).name in names]


def extra(name: str) -> list[str]:
    return [line.replace("gearline[", "gearline-runtime[") for line in PROJECT["optional-dependencies"][name]]


setup(
    package_dir={"": "../src"},
    packages=find_packages("../src", exclude=[f"gearline.{name}{below}" for name in COMPILER for below in ("", ".*")]),
    package_data=SETTINGS["tool"]["setuptools"]["package-data"],
    python_requires=PROJECT["requires-python"],
    classifiers=PROJECT["classifiers"],
    install_requires=dependencies("ml_dtypes", "numpy", "platformdirs"),
    extras_require={
        "cli": dependencies("rich", "typer"),
        "crypto": extra("crypto"),
        "hub": extra("hub"),
        "text": extra("text"),
        "serve": [*extra("serve"), "gearline-runtime[cli]"],
    },
)
