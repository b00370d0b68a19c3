"""gearline-runtime, built from runtime/, in a Python that sees nothing but its wheel and what that depends on."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement

import gearline
from gearline.system.cpus import host_architecture
from gearline.text import Embedder
from tests.support import parse
from tests.text import exports, models

ROOT = Path(__file__).parents[1]
ADVICE = "Install gearline in place of gearline-runtime."

pytestmark = pytest.mark.linux  # the environments are made of symbolic links


def test_the_compilers_packages_are_no_dependencies(unpacked):
    assert needed(importlib.metadata.Distribution.at(next(unpacked.glob("*.dist-info"))), set()) == {
        "ml_dtypes",
        "numpy",
        "platformdirs",
    }


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    for folder in "runtime", "src":
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__", "build", "*-info"))
    shutil.copy(ROOT / "pyproject.toml", clone)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone / "runtime", check=True, capture_output=True)
    with zipfile.ZipFile(next(clone.glob("runtime/dist/*.whl"))) as wheel:
        wheel.extractall(clone / "unpacked")
    return clone / "unpacked"


def needed(distribution, extras):
    """The names of the distributions that installing this one brings."""
    names = set()
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            continue
        if requirement.name != distribution.name:
            names |= {requirement.name, *needed(importlib.metadata.distribution(requirement.name), requirement.extras)}
        elif not requirement.extras <= extras:
            names |= needed(distribution, extras | requirement.extras)
    return names


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    native = parse("g (bfloat16[n] x) => (float[n] y) { wide = Cast<to = 1>(x)  [double] y = Add(wide, wide) }")
    onnx.save(native, folder / "native.onnx")
    gearline.compile(native).save(folder / "native.gear")
    gearline.compile(native, engines=["host"]).save(folder / "host.gear")
    other = "x86-64-v3" if host_architecture() == "aarch64" else "aarch64"
    gearline.compile(native, target=other, keep_source=True).save(folder / "foreign.gear")
    with Embedder(models.embedder_folder(folder / "source")) as embedder:
        embedder.save(folder / "saved")
        np.save(folder / "vectors.npy", embedder.embed(["w1 w2", "w3"]))
    return folder


@pytest.fixture
def install(unpacked, files, tmp_path):
    """Takes extras, and gives a function that runs such an environment's Python among the files."""

    def installed(*extras):
        own = importlib.metadata.Distribution.at(next(unpacked.glob("*.dist-info")))
        for distribution in map(importlib.metadata.distribution, needed(own, set(extras))):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (tmp_path / top).exists():
                    (tmp_path / top).symlink_to(distribution.locate_file(top))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (unpacked, tmp_path)))}

        def python(*arguments, status=0):
            command = [sys.executable, "-S", *map(textwrap.dedent, arguments)]
            done = subprocess.run(command, cwd=files, env=environment, capture_output=True, text=True)
            assert done.returncode == status, done.stderr
            return done.stdout + done.stderr

        return python

    return installed


def test_it_runs_a_file_and_says_what_to_install_for_all_else(install):
    python = install()
    program = """
        import gearline, ml_dtypes, numpy as np
        feeds = {"x": np.array([1, 2], ml_dtypes.bfloat16)}
        with gearline.load("native.gear") as model, model.profile():
            assert model.run(feeds)["y"].tolist() == [2, 4]
        session = gearline.Session()
        session.add("ready", "native.gear")
        session.add("source", "native.onnx")
        assert session.submit("ready", feeds).result()["y"].tolist() == [2, 4]
        for code in (
            "gearline.load('host.gear')", "gearline.load('foreign.gear')", "session.add('host', 'host.gear')",
            "gearline.compile('native.onnx')", "gearline.save_stage('native.onnx', 'x')", "session.build('source')",
            "gearline.check('native.onnx')", "gearline.op('Relu', feeds['x'])", "import gearline.train",
        ):
            try:
                exec(code)
            except gearline.Unsupported as error:
                print(error.stage, error.node, error)
    """
    refusals = python("-c", program).splitlines()
    assert [line.endswith(ADVICE) for line in refusals] == [True] * 9
    assert refusals[0].startswith("load ")
    assert "is not machine code" in refusals[0]
    assert "with the extra 'cli'" in python("-m", "gearline", "--help", status=1)


def test_with_extras_it_has_the_command_and_serves_saved_text_models(install, tmp_path_factory):
    python = install("serve")
    program = """
        import gearline, gearline.server, numpy as np, sys
        from gearline.cli import main
        from gearline.text import Embedder, Generator
        assert (Embedder("saved").embed(["w1 w2", "w3"]) == np.load("vectors.npy")).all()
        assert Generator(sys.argv[1]).chat([{"role": "user", "content": "the"}], max_tokens=2, temperature=0).tokens
        gearline.server.app(["saved", "native.gear", sys.argv[1]])
        for kind in Embedder, Generator:
            try:
                kind("source")
            except gearline.Unsupported as error:
                print(error)
        for status, command in (
            (0, "run native.gear --random"), (0, "inspect native.gear"), (0, "bench native.gear --seconds 0.01"),
            (0, "profile native.gear"), (1, "compile native.onnx -o out.gear"), (1, "check native.onnx"),
            (1, "export native.gear -o out"), (1, "serve source --port 0"),
            (0, "inspect native.gear --html report.html"),
        ):
            try:
                main(command.split())
            except SystemExit as stopped:
                assert stopped.code == status, command
    """
    generator = exports.saved("optimum-llama", tmp_path_factory)
    assert python("-c", program, str(generator)).count(ADVICE) == 6
