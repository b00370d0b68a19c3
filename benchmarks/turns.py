"""Paired turns: each engine has a process of its own, which is stopped while another is timed."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import ENGINES, Feeds

_SPAWN = multiprocessing.get_context("spawn")


def _serve(engine: str, pipe: Connection) -> None:
    while True:
        request = pipe.recv()
        if isinstance(request, tuple):
            path, feeds, threads = request
            try:
                run = ENGINES[engine](path, threads)
                pipe.send(run(feeds))
            except Exception as error:  # each peer has errors of its own
                pipe.send(str(error))
            continue
        calls: list[float] = []
        while len(calls) < 3 or sum(calls) < request:
            start = time.perf_counter()
            run(feeds)
            calls.append(time.perf_counter() - start)
        pipe.send(statistics.median(calls[1:]) * 1e3)  # the first call wakes threads and refills caches


class Worker:
    def __init__(self, engine: str) -> None:
        self._pipe, other = _SPAWN.Pipe()
        self.process = _SPAWN.Process(target=_serve, args=(engine, other))
        self.process.start()
        other.close()

    def _ask(self, request: object) -> Any:
        os.kill(self.process.pid, signal.SIGCONT)
        self._pipe.send(request)
        answer = self._pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer

    def open(self, model: Path, feeds: Feeds, threads: int) -> list[np.ndarray] | str:
        """Gives the model's outputs, or why the engine cannot run it."""
        return self._ask((str(model), feeds, threads))

    def turn(self, seconds: float) -> float:
        """The median milliseconds of a call."""
        return self._ask(seconds)


@contextlib.contextmanager
def workers(*engines: str) -> Iterator[dict[str, Worker]]:
    started = {engine: Worker(engine) for engine in engines}
    try:
        yield started
    finally:
        for worker in started.values():
            worker.process.kill()


def speed(own: Worker, peers: list[Worker], rounds: int, seconds: float) -> tuple[float, float]:
    """The faster peer's time over our own, as the median of the rounds, and that peer's milliseconds."""
    times = np.array([[worker.turn(seconds) for worker in (own, *peers)] for _ in range(rounds)])
    peer = times[:, 1 + np.median(times[:, 1:], 0).argmin()]
    return float(np.median(peer / times[:, 0])), float(np.median(peer))
