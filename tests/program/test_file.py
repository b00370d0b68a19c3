import os
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from gearline import InvalidFile
from gearline.program import file, memory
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


@pytest.mark.parametrize("size", [64, 9 << 20])
def test_weights_are_mapped_for_as_long_as_they_are_used(tmp_path, size):
    def mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    file.save(toy_program(weights=memory.allocate(size)), tmp_path / "toy.gear")
    program = file.load(tmp_path / "toy.gear")
    assert mapped()
    del program
    assert not mapped()


@pytest.mark.parametrize(("offset", "in_place"), [(0, True), (8, False)])
def test_a_buffers_weights_are_used_in_place_when_aligned(path, offset, in_place):
    data = path.read_bytes()
    buffer = memory.allocate(offset + len(data))[offset:]
    buffer[:] = data
    weights = file.load(buffer).weights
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
        with pytest.raises(InvalidFile):
            file.verify(damaged)


@pytest.mark.parametrize(("text", "part"), [(b"the plan", "plan"), (b"toy", "description"), (b"an att", "attachment")])
def test_damage_is_named(path, text, part):
    with pytest.raises(InvalidFile, match=f"checksum of its {part}"):
        file.load(path.read_bytes().replace(text, text.upper()))


def test_only_verify_reads_the_weights(path):
    damaged = path.read_bytes()[:-1] + b"?"
    assert file.load(damaged).weights[-1] == ord("?")
    with pytest.raises(InvalidFile, match="checksum of its weights"):
        file.verify(damaged)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"\x08\x07\x12\x07pytorch", "not a .gear file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (file.MAGIC + struct.pack("<I", 2) + bytes(100), "format version 2"),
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
    loaded = file.load(path)
    file.save(toy_program(), path)
    assert loaded.weights == b"weights!" * 8


def test_a_saved_file_has_the_usual_permissions(path):
    plain = path.with_name("plain")
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
