import errno
import os
import pickle
import struct
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import gearline
from gearline import InvalidFile
from gearline.program import file
from gearline.program.abi import PREFETCH
from gearline.program.record import Task
from gearline.runtime.weight_pool import releasable
from gearline.system import memory
from tests.runtime.toy import toy_program


@pytest.fixture
def path(tmp_path):
    file.save(toy_program(weights=memoryview(b"weights!" * 8)), tmp_path / "toy.gear")
    return tmp_path / "toy.gear"


@pytest.mark.parametrize("size", [0, 100, 3 << 20, 9 << 20])
def test_a_program_survives_saving(tmp_path, size):
    program = toy_program(weights=memoryview(os.urandom(size)), seed=5, defaults={})
    file.save(program, tmp_path / "toy.gear")
    loaded = file.load(tmp_path / "toy.gear")
    file.verify(tmp_path / "toy.gear")
    assert replace(loaded, weights=bytes(loaded.weights)) == replace(program, weights=bytes(program.weights))
    assert memory.buffer_address(loaded.weights) % (memory.HUGE_PAGE if size > 8 << 20 else 64) == 0


@pytest.mark.linux
@pytest.mark.parametrize("size", [64, 9 << 20])
def test_mmap_maps_the_weights_for_as_long_as_they_are_used(tmp_path, size):
    def mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    file.save(toy_program(weights=memory.allocate(size)), tmp_path / "toy.gear")
    read = file.load(tmp_path / "toy.gear")
    assert (mapped(), read.weights.nbytes) == (False, size)
    program = file.load(tmp_path / "toy.gear", mmap=True)
    assert mapped()
    del program
    assert not mapped()


@pytest.mark.parametrize(("offset", "mmap", "in_place"), [(0, True, True), (8, True, False), (0, False, False)])
def test_mmap_uses_a_buffers_weights_in_place_when_aligned(path, offset, mmap, in_place):
    data = path.read_bytes()
    buffer = memory.allocate(offset + len(data))[offset:]
    buffer[:] = data
    weights = file.load(buffer, mmap=mmap).weights
    assert (weights.obj is buffer.obj, memory.buffer_address(weights) % 64) == (in_place, 0)
    assert weights == b"weights!" * 8


def test_every_truncation_is_noticed(path):
    data = path.read_bytes()
    for size in range(1, len(data)):
        with pytest.raises(InvalidFile, match="truncated"):
            file.load(data[:size])


def test_damage_to_any_byte_in_use_is_noticed(path):
    data = path.read_bytes()
    for position in [*range(data.rindex(b"}") + 1), *range(len(data) - 64, len(data))]:
        damaged = bytearray(data)
        damaged[position] ^= 1
        for read in file.load, file.verify:
            with pytest.raises(InvalidFile):
                read(damaged)


@pytest.mark.parametrize(("text", "part"), [(b"the plan", "plan"), (b"toy", "description"), (b"an att", "attachment")])
def test_damage_is_named(path, text, part):
    with pytest.raises(InvalidFile, match=f"checksum of its {part}"):
        file.load(path.read_bytes().replace(text, text.upper()))


def pooled(program):
    return replace(program, tasks=(Task(PREFETCH, (), "fetch", 0, 0),))


@pytest.mark.parametrize("kind", [replace, pooled])
@pytest.mark.parametrize("threads", [1, 3])
def test_damage_to_any_piece_of_the_weights_is_noticed(path, kind, threads):
    file.save(kind(toy_program(weights=memoryview(os.urandom((12 << 20) + 64)))), path)
    sound = path.read_bytes()
    for position in range(len(sound) - 1, len(sound) - (12 << 20) - 64, -memory.HUGE_PAGE):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
        with pytest.raises(InvalidFile, match="checksum of its weights"):
            file.load(path, threads=threads)


@pytest.mark.parametrize("kind", [replace, pooled])
@pytest.mark.parametrize("size", [64, 9 << 20])
def test_overwriting_a_loaded_file_in_place_changes_nothing(path, kind, size):
    weights = os.urandom(size)
    file.save(kind(toy_program(weights=memoryview(weights))), path)
    program = file.load(path, threads=2)
    for contents in bytes(path.stat().st_size), b"":
        path.write_bytes(contents)
        assert bytes(program.weights) == weights
    assert bool(releasable(program)) == (kind is pooled)


def test_a_pool_that_has_no_room_on_disk_keeps_its_weights_in_memory(path, monkeypatch):
    file.save(pooled(file.load(path)), path)
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "absent"))
    with pytest.warns(RuntimeWarning, match="saves no memory"):
        assert gearline.load(path).program.weights == b"weights!" * 8


def test_damaged_weights_never_get_a_new_checksum(path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    model = gearline.load(path, mmap=True)
    for store in lambda: model.save(path.with_name("new")), lambda: pickle.dumps(model):
        with pytest.raises(InvalidFile, match="weights are damaged"):
            store()
    with pytest.raises(InvalidFile, match="weights are damaged"):
        file.private_copy(model.program)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.linux
def test_a_file_that_cannot_be_mapped_is_read(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(memory, "map_read_only", refuse)
    assert file.load(path, mmap=True).weights == b"weights!" * 8
    reader, writer = os.pipe()
    os.write(writer, path.read_bytes())
    os.close(writer)
    assert file.load(f"/dev/fd/{reader}").weights == b"weights!" * 8
    os.close(reader)


def test_a_file_that_shrinks_while_it_is_read_is_refused(path, monkeypatch):
    monkeypatch.setattr(file.consistency, "check", lambda *_: os.truncate(path, 100))
    with pytest.raises(InvalidFile, match="truncated while"):
        file.load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"\x08\x07\x12\x07pytorch", "not a .gear file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (file.MAGIC + struct.pack("<I", 3) + bytes(100), "format version 3"),
    ],
)
def test_other_files_are_refused(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(InvalidFile, match=message):
        file.load(path)


def test_what_is_not_a_file_is_refused(tmp_path):
    for source, message in (tmp_path / "absent", "No such file"), (tmp_path, "directory"), (7, "is neither"):
        with pytest.raises(InvalidFile, match=message):
            file.load(source)
    for destination in tmp_path, tmp_path / "absent" / "toy.gear":
        with pytest.raises(InvalidFile, match="cannot be written"):
            file.save(toy_program(), destination)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InvalidFile, match="No space left"):
        file.save(toy_program(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_over_a_loaded_file_leaves_its_weights_alone(path):
    loaded = file.load(path, mmap=True)
    file.save(toy_program(), path)
    assert loaded.weights == b"weights!" * 8
