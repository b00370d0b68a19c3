import ctypes

import numpy as np
import pytest

import gearline
from gearline import OutOfMemory
from gearline.program.record import Region
from gearline.runtime.regions import PATIENCE, Regions
from tests.support import parse

SIZE, ADDRESS, CAPACITY = range(3)


def provider(keep):
    words, region = memoryview(bytearray(24)).cast("q"), Region(SIZE, ADDRESS, CAPACITY, keep)
    regions = Regions((region,), words)

    def provide(size):
        words[SIZE] = size
        regions.provide(region)

    return regions, words, provide


def test_a_kept_region_doubles_and_keeps_its_contents():
    _, words, provide = provider(keep=True)
    provide(5)
    ctypes.memmove(words[ADDRESS], b"hello", 5)
    provide(6)
    assert (words[CAPACITY], words[ADDRESS] % 64, ctypes.string_at(words[ADDRESS], 5)) == (10, 0, b"hello")


@pytest.mark.parametrize("size", [1 << 60, -8])
def test_a_refusal_leaves_no_capacity_that_is_not_backed(size):
    _, words, provide = provider(keep=False)
    provide(100)
    with pytest.raises(OutOfMemory):
        provide(size)
    assert words[CAPACITY] == 0


def test_one_large_run_restarts_the_count_towards_giving_back():
    regions, words, provide = provider(keep=False)
    provide(4 << 20)
    dropped = []
    for size in [10] * (PATIENCE - 1) + [4 << 20] + [10] * PATIENCE:
        words[SIZE] = size
        dropped.append(regions.trim())
    assert (dropped.index(True), words[CAPACITY]) == (2 * PATIENCE - 1, 0)


def test_the_arena_that_an_earlier_segment_needs_is_kept():
    source = parse("""g (float[n, 64] x) => (float[] y) {
        a = Softmax(x) b = Softmax<axis = 0>(a) c = ReduceMax<keepdims = 1>(b) i = NonZero(c)
        f = Cast<to = 1>(i) g = Softmax(f) y = Softmax<axis = 0>(g) }""")
    with gearline.compile(source, threads=1) as model:
        feeds, arenas = {"x": np.ones((4200, 64), np.float32)}, set()
        for _ in range(PATIENCE + 1):
            model.run(feeds)
            arenas.add(max(model._executor._instances[0].words[region.capacity] for region in model.program.regions))
    assert min(arenas) >= feeds["x"].nbytes
