"""An instance's work memory, which is kept from run to run."""

from __future__ import annotations

from dataclasses import dataclass

from gearline.errors import OutOfMemory
from gearline.program.record import Region
from gearline.system import memory

# A block is given back once this many runs in a row have used less than a quarter of it.
PATIENCE = 32
_LEAST_WATCHED = 1 << 20


@dataclass
class _Block:
    memory: memoryview
    requests: list[Region]  # all that share its address register
    wasteful_runs: int = 0


class Regions:
    def __init__(self, requests: tuple[Region, ...], words: memoryview) -> None:
        self._requests = requests
        self._words = words
        self._blocks: dict[int, _Block] = {}
        self.worth_trimming = False

    def provide(self, region: Region) -> None:
        """Answers a request for memory."""
        size = self._words[region.size]
        block = self._blocks.get(region.address)
        held = len(block.memory) if block else 0
        if block is None or not 0 <= size <= held:
            old = block.memory if block and region.keep else None
            block = None
            self._drop(region.address)  # first, so that old and new memory need not both fit
            # Room to spare makes steady growth cheap: in copying for `keep`, and otherwise in page faults.
            new = _allocate(size, 2 * held if region.keep else held + held // 4)
            if old:
                new[:held] = old
            block = _Block(new, [request for request in self._requests if request.address == region.address])
            self._blocks[region.address] = block
            self.worth_trimming |= len(new) >= _LEAST_WATCHED
        self._words[region.address] = memory.buffer_address(block.memory)
        self._words[region.capacity] = len(block.memory)

    def trim(self) -> bool:
        """Notes what the run that just ended needed, and says whether any memory was given back."""
        dropped = False
        for address, block in list(self._blocks.items()):
            needed = max(self._words[request.size] for request in block.requests)
            wasteful = len(block.memory) >= max(4 * needed, _LEAST_WATCHED)
            block.wasteful_runs = block.wasteful_runs + 1 if wasteful else 0
            if block.wasteful_runs >= PATIENCE:
                self._drop(address)
                dropped = True
        return dropped

    def _drop(self, address: int) -> None:
        if address in self._blocks:
            for request in self._blocks[address].requests:
                self._words[request.capacity] = 0
            del self._blocks[address]


def _allocate(size: int, preferred: int) -> memoryview:
    if 0 <= size < preferred:
        try:
            return memory.allocate(preferred)
        except OutOfMemory:
            pass
    return memory.allocate(size)
