import ast
import os
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gearline
from gearline import InvalidFile
from gearline.system.writing import made_folder, nameless_file, saving, saving_together


@pytest.fixture(params=["usual drafts", pytest.param("named drafts", marks=pytest.mark.linux)])
def path(request, tmp_path, monkeypatch):
    """An existing file. Some file systems, such as NFS, have no nameless files."""
    if request.param == "named drafts":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # so that opening fails, as it does there
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def save(path, data=b"new", **options):
    with saving(path, **options) as file:
        file.write(data)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_old_file_stays_until_the_new_one_is_whole(path):
    with saving(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert contents(path.parent) == {"file": b"new"}


@pytest.mark.parametrize(("error", "raised"), [(OSError(28, "full"), InvalidFile), (KeyboardInterrupt, None)])
def test_a_failure_changes_nothing(path, error, raised):
    with pytest.raises(raised or error), saving(path):
        raise error
    assert contents(path.parent) == {"file": b"old"}


def test_no_file_of_a_set_is_replaced_until_all_are_on_disk(path, monkeypatch):
    synced = []

    def sync_only_one(descriptor):
        synced.append(descriptor)
        if len(synced) > 1:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync_only_one)
    with pytest.raises(InvalidFile, match="No space"), saving_together([path, path.with_name("data")]) as files:
        files[0].write(b"new")
    assert contents(path.parent) == {"file": b"old"}


@pytest.mark.linux
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_kill_leaves_no_draft_beyond_the_next_save(path, step):
    script = f"""import os, pathlib, sys
from gearline.system.writing import saving
os.O_TMPFILE = {os.O_TMPFILE}
setattr(os if "{step}" == "fsync" else pathlib.Path, "{step}", lambda *_: os.kill(os.getpid(), 9))
with saving(sys.argv[1]) as file:
    file.write(b"killed")"""
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    if step == "fsync" and os.O_TMPFILE != os.O_DIRECTORY:
        assert contents(path.parent) == {"file": b"old"}
    save(path)
    assert contents(path.parent) == {"file": b"new"}


def test_saves_of_one_path_may_overlap(path):
    with saving(path) as outer:
        outer.write(b"outer")
        save(path, b"inner")
    assert contents(path.parent) == {"file": b"outer"}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save(path, bytes([n]) * 9999, sync=False), range(200)))
    assert [(len(data), len(set(data))) for data in contents(path.parent).values()] == [(9999, 1)]


@pytest.mark.linux
def test_the_file_is_synced_before_its_rename_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.read_bytes())))
    save(path)
    save(path, b"a cache entry", sync=False)
    assert synced == [(False, b"old"), (True, b"new")]


@pytest.mark.linux
def test_new_folders_are_synced_into_their_parents(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(Path(f"/proc/self/fd/{descriptor}").resolve()))
    made_folder(tmp_path / "a" / "b")
    assert synced == {tmp_path, tmp_path / "a"}


@pytest.mark.linux
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_the_old_mode_holds_from_the_start(path, mode):
    path.chmod(mode)
    with saving(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.linux
def test_a_new_file_has_the_usual_mode_and_may_have_the_longest_name(path):
    save(new := path.with_name("n" * 255))
    assert new.stat().st_mode == path.stat().st_mode


@pytest.mark.linux
def test_a_link_stays_a_link(path):
    (link := path.with_name("link")).symlink_to(path)
    save(link)
    assert (link.is_symlink(), path.read_bytes()) == (True, b"new")


@pytest.mark.linux
def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    save(f"/dev/fd/{writer}")
    assert os.read(reader, 10) == b"new"
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("name", ["", "absent/file", "file/file", "a\0b"])
def test_what_cannot_be_a_file_is_refused(path, name):
    with pytest.raises(InvalidFile, match="cannot be written"):
        save(path.parent / name)
    assert contents(path.parent) == {"file": b"old"}


@pytest.mark.linux
def test_a_nameless_file_is_in_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with nameless_file() as file:
        assert (Path(f"/proc/self/fd/{file.fileno()}").readlink().parent, contents(tmp_path)) == (tmp_path, {})


def test_no_other_module_writes_over_a_file():
    found = []
    for module in Path(gearline.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(call, ast.Call) and module.name != "writing.py":
                name = ast.unparse(call.func).rpartition(".")[2]
                modes = {x.value for x in call.args if isinstance(x, ast.Constant)} & {"w", "wb"}
                is_member = ast.unparse(call.func) == "archive.open"
                if name in ("write_text", "write_bytes", "save_file") or (name == "open" and modes and not is_member):
                    found.append(f"{module.name}:{call.lineno}")
    assert not found
