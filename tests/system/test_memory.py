import mmap

import pytest

from gearline import OutOfMemory
from gearline.system import memory


@pytest.mark.parametrize(
    ("size", "alignment"),
    [(0, mmap.PAGESIZE), (10, mmap.PAGESIZE), pytest.param((5 << 20) + 1, 2 << 20, marks=pytest.mark.linux)],
)
def test_memory_is_zeroed_writable_and_aligned(size, alignment):
    block = memory.allocate(size)
    address = memory.buffer_address(block)
    assert (bytes(block), block.readonly, address % alignment) == (bytes(size), False, 0)
    assert address != 0


@pytest.mark.parametrize("size", [1 << 46, 1 << 70, -1])
def test_more_than_the_machine_has_is_refused(size):
    with pytest.raises(OutOfMemory):
        memory.allocate(size)
