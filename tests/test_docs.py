"""The docs' links resolve, their reference is complete, and their examples run on small stand-in models."""

import dataclasses
import importlib
import inspect
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx.parser
import PIL.Image
import pytest

import gearline
from gearline.cli import main
from gearline.diagnostics import peaks
from gearline.system import host_system
from gearline.system.cpus import host_architecture

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}

FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PROGRAMS = ("gearline", "cc", "./run_model")  # the others install, download or measure


def blocks(page, language):
    return [code for found, code in FENCE.findall(PAGES[page]) if found == language]


def commands(page):
    """The words of each command. A line that is indented goes on with the one before."""
    lines = [line for code in blocks(page, "sh") for line in re.sub(r"\\?\n +", " ", code).splitlines()]
    return [words for line in lines if (words := shlex.split(line, comments=True)) and words[0] in PROGRAMS]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Where each link within the repository leads, from its root."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", PAGES[page]))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#[^)]*)?\)", prose):
        whole = (ROOT / page).parent.joinpath(path) if path else ROOT / page
        yield whole.resolve().relative_to(ROOT.resolve()).as_posix() + anchor


def save_model(path, graph, shape):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
    weights = np.random.default_rng(0).standard_normal(shape, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A current folder with the files that the docs take their reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(peaks, "_LARGE_SIDE", 256)
    monkeypatch.setattr(peaks, "_SECONDS", 0)
    shutil.copytree(ROOT / "examples", "examples")
    text = "(float[batch, sequence, 32] x) => (float[batch, sequence, 16] logits) { [lm_head] logits = MatMul(x, w) }"
    save_model("model.onnx", text, (32, 16))
    photos = "(float[batch, 3, 224, 224] pixel_values) => (y) { m = GlobalAveragePool(pixel_values)  y = Mul(m, w) }"
    save_model("resnet50.onnx", photos, (3, 1, 1))
    gearline.compile("model.onnx").save("model.gear")
    np.savez("inputs.npz", x=np.random.default_rng(0).standard_normal((1, 8, 32), np.float32))
    PIL.Image.new("RGB", (640, 480), "teal").save("photo.jpg")
    Path("frame.rgb").write_bytes(PIL.Image.open("photo.jpg").tobytes())
    Path("aipp.cfg").write_text(blocks("docs/images.md", "")[0])


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in set(links(page)):
        path, _, anchor = link.partition("#")
        assert (ROOT / path).exists(), link
        assert not anchor or anchor in anchors(path), link


def test_the_readme_lists_every_page_and_the_docs_every_example():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}
    examples = {f"examples/{path.name}" for path in ROOT.glob("examples/*.*")}
    assert examples <= set(links("docs/examples.md"))


def test_the_reference_names_all_that_is_public():
    page = PAGES["docs/api.md"]
    options = set(inspect.signature(gearline.compile).parameters) - {"source"}
    table = page.split("## The options of")[1].split("\n## ")[0]
    assert set(re.findall(r"`(\w+)=", table)) == options
    records = [
        field.name for record in (gearline.ModelInfo, gearline.ValueInfo) for field in dataclasses.fields(record)
    ]
    methods = set(dir(gearline.Model)) - {"program"}  # which is for Gearline's own reports
    for name in [*gearline.__all__, *methods, *records]:
        assert name.startswith("_") or re.search(rf"`(gearline\.)?{name}\b", page), name
    for error in gearline.Error.__subclasses__():
        assert error.__name__ not in gearline.__all__ or f"| `{error.__name__}` | `{error.code}` |" in page


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page):
    """A page's examples are one program. Those that state a result assert it."""
    if any("import torch" in code for code in blocks(page, "python")):
        pytest.importorskip("torch")
    exec(compile("\n".join(blocks(page, "python")), f"the examples of {page}", "exec"), {})


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_run(page, capsys):
    for program, *arguments in commands(page):
        if arguments[0] == "export" and host_system() != "linux":
            pytest.skip("needs Linux")
        if program == "cc" and not shutil.which("cc"):
            pytest.skip("needs cc")
        if "x86-64-v3" in arguments and host_architecture() != "x86_64":
            pytest.skip("runs x86 code")
        if program != "gearline":
            subprocess.run([program, *arguments], check=True)
            continue
        with pytest.raises(SystemExit) as stopped:
            main([*arguments, *(["--seconds", "0.01"] if arguments[0] == "bench" else [])])
        assert stopped.value.code == 0, (arguments, capsys.readouterr().err)


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_an_example_imports_and_says_what_it_needs(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert re.search('Needs the extras? "examples"', importlib.import_module(name).__doc__)
