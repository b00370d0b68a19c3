from dataclasses import replace

import pytest

from gearline import target


@pytest.fixture(params=["host", "x86-64-v2", "znver4", "neoverse-n1"])
def tiles(request, monkeypatch):
    """Vectors and tiles as on another processor, in instructions that this one has."""
    host, other = target.find_target("host"), target.find_target(request.param)
    shaped = replace(host, lanes=other.lanes, tile_rows=other.tile_rows, tile_vectors=other.tile_vectors)
    monkeypatch.setattr(target, "_host_target", lambda: replace(shaped, l2_bytes=other.l2_bytes, dots=other.dots))


@pytest.fixture
def channels_last(monkeypatch):
    """Gives a lone convolution the kernel that it would have inside a network."""
    monkeypatch.setattr("gearline.cpu.passes.planar._suits", lambda *_: False)
    monkeypatch.setattr("gearline.cpu.passes.planar._lies_channels_first", lambda x: False)
