"""Plug-ins, as the commands and the stand-in meet them. Each process starts with no operators registered."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearline
from gearline import plugins
from tests.support import parse

PLUGIN = """
import gearline
open("imported", "w").close()
gearline.register_op("Triple", domain="acme", shapes=lambda x: (x.dtype, x.shape), function=lambda x: 3 * x)
"""
RUN = "-m", "gearline", "run", "model.gear", "-i", "x.npy", "--json"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def install(folder, **entries):
    """Makes a package's entry points visible to whoever has the folder on the path."""
    (record := folder / "acme-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in entries.items()]
    (record / "entry_points.txt").write_text("\n".join(["[gearline.plugins]", *lines]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *map(os.path.abspath, filter(None, sys.path))]))
    Path("acme_ops.py").write_text(PLUGIN)
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = acme.Triple(x) }", acme=1), "model.onnx")
    np.save("x.npy", np.float32([1, 2]))


def test_a_file_names_its_plugin_and_never_imports_it(tmp_path):
    assert python("-m", "gearline", "compile", "model.onnx", "--plugin", "acme_ops.py").returncode == 0
    Path("imported").unlink()
    assert "acme::Triple (plug-in acme_ops)" in python("-m", "gearline", "inspect", "model.gear").stdout
    error = json.loads(python(*RUN).stdout)["error"]
    assert (error["code"], error["stage"]) == ("unsupported", "load")
    assert error["parameters"] == {"missing": ["acme::Triple"], "plugins": ["acme_ops"]}
    assert not Path("imported").exists()  # though it is on the path, under that very name

    assert json.loads(python(*RUN, "--plugin", "acme_ops.py").stdout)["outputs"][0]["first"] == [3, 6]
    install(tmp_path, other_name="acme_ops")
    assert json.loads(python(*RUN).stdout)["outputs"][0]["first"] == [3, 6]


@pytest.mark.parametrize("installed", [False, True])
def test_the_stand_in_finds_a_plugin(installed, tmp_path):
    Path("app.py").write_text(
        "import numpy, onnxruntime\n"
        "print(onnxruntime.InferenceSession('model.onnx').run(None, {'x': numpy.load('x.npy')})[0])"
    )
    if installed:
        install(tmp_path, acme="acme_ops", broken="no_such_module")
    done = python("-m", "gearline.compat", *([] if installed else ["--plugin", "acme_ops.py"]), "app.py")
    assert done.stdout.strip() == "[3. 6.]"
    assert ("'broken' cannot be loaded" in done.stderr) == installed


def test_an_installed_plugin_adds_operators_and_replaces_none(tmp_path, monkeypatch):
    Path("greedy_ops.py").write_text(
        "import gearline\n"
        "def register():\n"
        "    for name, domain in ('New', 'greedy'), ('Mine', 'greedy'), ('Gelu', 'com.microsoft'):\n"
        "        gearline.register_op(name, domain=domain, shapes=lambda x: (x.dtype, x.shape), function=lambda x: -x)"
    )
    install(tmp_path, greedy="greedy_ops:register")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins._loaded, "installed", False)
    gearline.register_op("Mine", domain="greedy", shapes=lambda x: (x.dtype, x.shape), function=lambda x: x + 1)
    x = np.float32([20])
    assert gearline.op("Relu", x) == 20
    assert "greedy_ops" not in sys.modules
    with pytest.warns(RuntimeWarning, match="com.microsoft::Gelu of the plug-in 'greedy' is ignored"):
        assert gearline.op("New", x, domain="greedy") == -20
    assert (gearline.op("Mine", x, domain="greedy"), gearline.op("Gelu", x, domain="com.microsoft")) == (21, 20)


def test_a_package_is_loaded_once_with_its_own_modules(capsys):
    Path("pack").mkdir()
    Path("pack/__init__.py").write_text("from . import inner")
    Path("pack/inner.py").write_text("print('loaded')")
    plugins.load_path("pack")
    plugins.load_path("./pack/")
    assert capsys.readouterr().out == "loaded\n"


@pytest.mark.parametrize(
    ("path", "words"), [("absent.py", "is not a .py"), ("x.npy", "is not a .py"), ("bad.py", "Zero")]
)
def test_a_plugin_that_cannot_be_loaded_is_an_error(path, words):
    Path("bad.py").write_text("1 / 0")
    with pytest.raises(gearline.InvalidOption, match=words):
        plugins.load_path(path)
