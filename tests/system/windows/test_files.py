import stat
import subprocess
import sys
import threading

import pytest

from gearline import InvalidFile
from gearline.system import memory
from gearline.system.reading import opened
from gearline.system.windows import files
from tests.system.test_writing import contents, save

pytestmark = pytest.mark.windows


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def test_a_mapped_file_is_moved_aside_and_removed_once_it_is_free(path):
    view = opened(path).in_place(0, 3)
    assert memory.shared_mapping(view).start == memory.buffer_address(view)
    assert memory.shared_mapping(memory.allocate(100)) is None
    save(path)
    assert (bytes(view), path.read_bytes()) == (b"old", b"new")
    del view
    save(path, b"newer")
    assert contents(path.parent) == {"file": b"newer"}


def test_a_file_that_another_program_holds_is_waited_for(path, monkeypatch):
    holder = path.open("rb")
    monkeypatch.setattr(files.time, "sleep", lambda seconds: holder.close())
    save(path)
    assert holder.closed
    assert contents(path.parent) == {"file": b"new"}


def test_a_file_that_stays_held_is_left_alone(path, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES", [0])
    with path.open("rb"), pytest.raises(InvalidFile, match="cannot be written"):
        save(path)
    assert contents(path.parent) == {"file": b"old"}


def test_a_read_only_file_is_left_alone(path):
    path.chmod(stat.S_IREAD)
    with pytest.raises(InvalidFile, match="read-only"):
        save(path)
    path.chmod(stat.S_IWRITE | stat.S_IREAD)
    assert contents(path.parent) == {"file": b"old"}


def test_a_kill_leaves_no_draft_beyond_the_next_save(path):
    script = "import os, sys\nfrom gearline.system.writing import saving\nwith saving(sys.argv[1]): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 9
    assert sorted(contents(path.parent).values()) == [b"", b"old"]
    save(path)
    assert contents(path.parent) == {"file": b"new"}


def test_threads_read_one_file_at_their_own_offsets(path):
    path.write_bytes(data := bytes(range(256)) * 16)
    file, target = opened(path), memoryview(bytearray(len(data)))

    def read(first):
        for offset in range(first, len(data), 4):
            file.read_into(target[offset : offset + 1], offset)

    threads = [threading.Thread(target=read, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert target == data
    with pytest.raises(InvalidFile, match="truncated"):
        file.read_into(target, 1)
