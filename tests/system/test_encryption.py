"""Encrypted files: what they refuse, and that nothing of them reaches the disk in the plain."""

import json
import pickle
import platform
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearline
from gearline.cli import main
from gearline.program import file
from gearline.system import encryption
from gearline.system.disk_cache import kernel_cache, model_cache
from gearline.system.reading import opened
from tests.support import parse, with_weights

KEY = bytes(range(32))
HEADER, CHUNK = 68, (1 << 20) + 16
TABLE = np.random.default_rng(0).standard_normal((700, 1000), np.float32)
LOOK_UP = with_weights("g (int64[n] i) => (y) { [confidential] y = Gather(w, i) }", w=TABLE)
FEEDS = {"i": np.int64([3, 699])}


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    gearline.compile(LOOK_UP).save(path := tmp_path_factory.mktemp("encrypted") / "model.gear", key=KEY)
    return path.read_bytes()


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Moves to an empty cache, and gives a function that asserts that it has entries, and only encrypted ones."""

    def move():
        monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path / "cache"))
        return check

    def check():
        paths = {path for path in (tmp_path / "cache").glob("*/*") if path.name != ".gearline-tally"}
        assert paths == {entry.path for cache in (kernel_cache(), model_cache()) for entry in cache.entries()} != set()
        assert all(b"GEARLOCK" in (data := path.read_bytes())[:40] and b"gearline_" not in data for path in paths)
        return paths

    return move


@pytest.mark.parametrize("mmap", [False, True])
def test_only_the_key_reads_the_file(contents, mmap):
    np.testing.assert_array_equal(gearline.load(contents, key=KEY, mmap=mmap).run(FEEDS)["y"], TABLE[[3, 699]])
    assert not any(plain in contents for plain in (b"confidential", TABLE[3, :4].tobytes(), KEY))
    assert gearline.workspace_bytes(contents, dims={"n": 1}, key=KEY) >= 0
    for key, words in (None, "is encrypted"), (bytes(32), "another key"):
        with pytest.raises(gearline.InvalidFile, match=words):
            gearline.load(contents, key=key, mmap=mmap)
    with pytest.raises(gearline.InvalidModel, match="compiled already"):
        gearline.compile(contents)


def test_any_change_is_refused(contents):
    header, first, second, rest = np.split(
        np.frombuffer(contents, np.uint8), [HEADER, HEADER + CHUNK, HEADER + 2 * CHUNK]
    )
    plain = encryption.decrypted(opened(contents), KEY)
    other = b"".join(encryption.encrypted([plain], KEY))
    shortened = contents[:12] + (2 << 20).to_bytes(8, "little") + contents[20 : HEADER + 2 * CHUNK]
    changed = [
        b"".join([header, second, first, rest]),
        b"".join([header, first, other[HEADER + CHUNK : HEADER + 2 * CHUNK], rest]),
        shortened,
        contents + b"\0",
        plain,
        *(contents[:end] for end in (0, 7, 30, HEADER, HEADER + CHUNK, -1)),
    ]
    for place in *range(0, HEADER, 3), 200, HEADER + CHUNK - 1, len(contents) - 17, len(contents) - 1:
        changed.append(contents[:place] + bytes([contents[place] ^ 1]) + contents[place + 1 :])
    for data in changed:
        with pytest.raises(gearline.InvalidFile):
            gearline.load(data, key=KEY)


@pytest.mark.parametrize("size", [0, 1, 1 << 20, (1 << 20) + 1, 2 << 20])
def test_contents_of_any_length_come_back(size):
    data = np.random.default_rng(size).bytes(size)
    assert encryption.decrypted(opened(b"".join(encryption.encrypted([data[:5], b"", data[5:]], KEY))), KEY) == data


def test_the_layout_is_as_documented():
    import hmac

    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    data = b"".join(encryption.encrypted([b"plain"], KEY))
    header, salt = data[:HEADER], data[20:52]
    assert header[:20] == b"GEARLOCK" + (1).to_bytes(4, "little") + (5).to_bytes(8, "little")
    assert header[52:] == hmac.digest(KEY, b"check" + salt, "sha256")[:16]
    assert AESGCM(hmac.digest(KEY, b"contents" + salt, "sha256")).decrypt(bytes(12), data[HEADER:], header) == b"plain"


@pytest.mark.parametrize("key", ["hunter2" * 5, b"hunter2", b"", 7])
def test_a_bad_key_loses_no_file_and_is_not_shown(contents, key, tmp_path):
    (path := tmp_path / "model.gear").write_bytes(contents)
    with pytest.raises(gearline.InvalidOption, match="32 bytes") as caught:
        gearline.load(path, key=KEY).save(path, key=key)
    assert "hunter" not in str(caught.value.to_dict())
    assert path.read_bytes() == contents


def test_the_missing_extra_is_named(contents, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    with pytest.raises(gearline.Unsupported, match=r"gearline\[crypto\]"):
        gearline.load(contents, key=KEY)


def test_a_part_that_is_compiled_on_first_use_is_cached_encrypted(cached, tmp_path):
    source = parse("g (float[a, b] x) => (y) { s = Squeeze(x)  y = Neg(s) }")
    gearline.compile(source).save(tmp_path / "model.gear", key=KEY)
    check, found = cached(), []
    for _ in range(2):
        model = pickle.loads(pickle.dumps(gearline.load(tmp_path / "model.gear", key=KEY)))
        assert model.run({"x": [[1.0, 2.0]]})["y"].tolist() == [-1, -2]
        found.append({path: path.read_bytes() for path in check()})
    assert found[0] == found[1]  # the second load has used the entries, and written none


def test_a_kept_source_is_compiled_once_and_cached_encrypted(cached, tmp_path):
    foreign = "x86-64-v3" if platform.machine() == "aarch64" else "aarch64"
    gearline.compile(LOOK_UP, target=foreign, keep_source=True).save(tmp_path / "model.gear", key=KEY)
    check = cached()
    with pytest.warns(RuntimeWarning, match="Compiling its source"):
        first = gearline.load(tmp_path / "model.gear", key=KEY)
    with warnings.catch_warnings(action="error"):
        second = gearline.load(tmp_path / "model.gear", key=KEY)
    assert any(path.suffix == ".gear" for path in check())
    for model in first, second:
        assert model.program.origin.secret
        np.testing.assert_array_equal(model.run(FEEDS)["y"], TABLE[[3, 699]])


def test_no_temporary_file_is_plain(tmp_path, monkeypatch):
    source = with_weights("g (float[1, 700] x) => (y) { y = MatMul(x, w) }", w=TABLE[:, :64])
    gearline.compile(source, weight_pool=1 << 20).save(tmp_path / "model.gear", key=KEY)
    copies = iter(range(9))
    monkeypatch.setattr(file, "nameless_file", lambda: (tmp_path / f"copy{next(copies)}").open("w+b"))
    with gearline.Session(memory_limit=0) as session:
        session.add("m", tmp_path / "model.gear", key=KEY)
        for _ in range(2):
            np.testing.assert_array_equal(session.run("m", {"x": np.eye(1, 700, dtype="f")})["y"], TABLE[:1, :64])
            assert session.graphs == {"m": 0}
        with pytest.raises(gearline.InvalidFile, match="another key"):
            session.add("n", (tmp_path / "model.gear").read_bytes(), key=bytes(32))
    assert [path.read_bytes()[:8] for path in tmp_path.glob("copy*")] == [b"GEARLOCK"]


def test_commands_take_a_key_file(cached, tmp_path, monkeypatch, capsys):
    def command(line):
        with pytest.raises(SystemExit):
            main([*line.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    onnx.save(LOOK_UP, "model.onnx")
    Path("raw").write_bytes(KEY)
    Path("hex").write_text(f"{KEY.hex()}\n")
    check = cached()
    command("compile model.onnx --key-file raw")
    assert command("run model.gear --random --key-file hex")["outputs"][0]["shape"] == [1, 1000]
    assert command("inspect model.gear --verify --key-file hex")["verified"]
    check()
    assert command("run model.gear --random")["error"]["code"] == "invalid_file"
    for line in "run model.gear --key-file model.onnx", "compile model.onnx -o raw --key-file raw":
        assert command(line)["error"]["code"] == "invalid_option"
