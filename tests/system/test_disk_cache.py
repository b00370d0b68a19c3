import os
from dataclasses import replace

import pytest

from gearline.program import file
from gearline.system import disk_cache
from gearline.system.disk_cache import DiskCache, ModelCache

BLOCK = 4096


def key(number):
    return f"{number:064x}"


def add(cache, number, size=100):
    """Its number is also the time of its use."""
    if isinstance(cache, ModelCache):
        written = cache.write_file(key(number), [file.MAGIC, bytes(size)])
    else:
        written = cache.write(key(number), bytes(size))
    os.utime(cache.path(key(number)), (number, number))
    cache.trim(written)


def held(cache):
    return sorted(int(entry.path.stem, 16) for entry in cache.entries())


@pytest.fixture(params=[DiskCache, ModelCache])
def cache(request, tmp_path):
    return request.param(tmp_path / "cache", limit=3 * BLOCK)


def test_the_least_recently_used_entries_leave(cache):
    for number in range(6):
        add(cache, number)
        cache.mark_used(key(0))
    assert held(cache) == [0, 4, 5]


def test_the_newest_entry_stays_even_beyond_the_limit(cache):
    add(cache, 1)
    add(cache, 2, 5 * BLOCK)
    assert held(cache) == [2]


def test_other_files_are_neither_counted_nor_removed(cache, tmp_path):
    add(replace(cache, folder=tmp_path), 1)
    cache.folder.mkdir()
    cache.path(key(1)).symlink_to(replace(cache, folder=tmp_path).path(key(1)))
    cache.path(key(2)).mkdir()
    for path, data in (cache.path(key(3)), bytes(9 * BLOCK)), (cache.folder / "mine.gear", file.MAGIC):
        path.write_bytes(data)
        os.utime(path, (0, 0))
    others = set(cache.folder.iterdir())
    for number in range(10, 15):
        add(cache, number)
    assert held(cache) == [12, 13, 14]
    assert len(cache.clear()) == 3
    assert set(cache.folder.iterdir()) == others


def test_slack_keeps_the_limit_with_few_listings(tmp_path, monkeypatch):
    cache, listings, listed = DiskCache(tmp_path, 32 * BLOCK, 8 * BLOCK), [], DiskCache._named_as_entries
    monkeypatch.setattr(DiskCache, "_named_as_entries", lambda self: listings.append(1) or listed(self))
    for number in range(90):
        add(cache, number)
        assert len(listed(cache)) <= 32
    assert len(listings) == 10


def test_only_the_default_folder_of_models_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARLINE_CACHE_DIR", str(tmp_path))
    assert disk_cache.model_cache(tmp_path / "x" / ".." / "models").limit == disk_cache.model_cache().limit > 0
    assert disk_cache.model_cache(tmp_path / "mine").limit is None


def test_an_entry_under_another_name_is_no_hit(tmp_path):
    cache = DiskCache(tmp_path, None)
    cache.write(key(1), b"one")
    assert cache.read(key(1)) == b"one"
    cache.path(key(1)).rename(cache.path(key(2)))
    assert cache.read(key(2)) is None
