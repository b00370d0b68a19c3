"""The Hub is played by folders, laid out as in its client's cache."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import gearline
from gearline.text import Embedder
from gearline.text.repository import Repository
from tests.text import models
from tests.text.models import bare_files, module_files, write

CARD = {"README.md": "---\nlicense: mit\nbase_model:\n- some/base\n---\n# A conversion"}
COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def folder(name):
        return tmp_path / name / "snapshots" / COMMIT

    def listing(name, revision):
        if not folder(name).exists() or publish.is_offline:
            raise ConnectionError("no such repository")
        return [path.relative_to(folder(name)).as_posix() for path in folder(name).rglob("*.*")]

    def cached(name, **_):
        return str(folder(name).resolve(strict=True))

    def publish(name, files):
        write(folder(name), files)

    publish.is_offline = False
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", cached)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, path, **_: str(folder(name) / path))
    return publish


def test_which_onnx_file_is_taken(tmp_path):
    def chosen(file=None):
        return Path(Repository(tmp_path).onnx_file(file)).relative_to(tmp_path).as_posix()

    with pytest.raises(gearline.InvalidModel, match="no ONNX file"):
        chosen()
    write(tmp_path, {"onnx/small.onnx": ""})
    assert chosen() == "onnx/small.onnx"
    write(tmp_path, {"large.onnx": ""})
    for file in None, "../other.onnx", 3:
        with pytest.raises(gearline.InvalidOption, match=r"large\.onnx, onnx/small\.onnx"):
            chosen(file)
    write(tmp_path, {"onnx/model.onnx": ""})
    assert [chosen(), chosen("small.onnx"), chosen("./onnx/small.onnx")] == [
        "onnx/model.onnx",
        *["onnx/small.onnx"] * 2,
    ]


@pytest.mark.parametrize("source", ["owner/repo", "hf://owner", "hf://owner/repo/onnx/model.onnx", "", None])
def test_what_is_no_repository(source):
    with pytest.raises(gearline.InvalidModel, match="a folder or hf://owner/repo"):
        Repository(source)


@pytest.mark.parametrize("is_offline", [False, True])
def test_the_base_models_files_apply(hub, is_offline):
    hub("some/conversion", bare_files() | CARD)
    hub("some/base", module_files("Normalize") | {"config.json": {}})
    hub.is_offline = is_offline
    embedder, texts = Embedder("hf://some/conversion@main"), models.texts(3)
    assert embedder.max_length == models.MAX_LENGTH
    np.testing.assert_allclose(embedder.embed(texts), models.vectors(texts), atol=1e-5)


def test_a_base_model_that_is_out_of_reach_does_not_change_the_vectors_silently(hub):
    hub("some/conversion", bare_files() | CARD)
    with pytest.raises(gearline.InvalidModel, match="Pass `pooling` and `normalize`"):
        Embedder("hf://some/conversion", pooling="mean")
    with pytest.warns(RuntimeWarning, match="maximum length do not apply"):
        assert Embedder("hf://some/conversion", pooling="mean", normalize=True).max_length == models.POSITIONS


@pytest.mark.parametrize("header", ["base_model: [a/b, c/d]", "base_model: /etc/x", "base_model: {", "- 1", "a: b"])
def test_cards_that_name_no_single_base(tmp_path, header):
    assert Repository(write(tmp_path, {"README.md": f"---\n{header}\n---\n"})).base_model() is None
