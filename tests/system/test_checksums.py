import random
import threading
import zlib

import pytest

from gearline.system import checksums


def test_checksums_concatenate():
    rng = random.Random(0)
    for _ in range(200):
        a, b = (rng.randbytes(rng.choice([0, 1, 3, 4, rng.randrange(5000)])) for _ in range(2))
        assert checksums.concatenated(zlib.crc32(a), zlib.crc32(b), len(b)) == zlib.crc32(a + b)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("size", [0, 1, 100, 101, 2999])
def test_pieces_give_the_checksum_of_the_whole(monkeypatch, threads, size):
    monkeypatch.setattr(checksums, "PIECE", 100)
    data = random.Random(size).randbytes(size)
    assert checksums.crc32_in_pieces(size, lambda start, stop: data[start:stop], threads) == zlib.crc32(data)


def test_an_error_in_any_piece_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(checksums, "PIECE", 1)
    for bad in range(12):
        with pytest.raises(ZeroDivisionError):
            checksums.crc32_in_pieces(12, lambda start, _, bad=bad: bytes(1 // (start != bad)), 3)


def test_the_caller_finishes_alone_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(checksums, "PIECE", 1)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert checksums.crc32_in_pieces(20, lambda *_: b"a", 4) == zlib.crc32(b"a" * 20)
