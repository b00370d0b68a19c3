"""Paired turns: each engine has a process of its own, which is stopped while another is timed."""

import contextlib
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import Feeds


class WorkerFailed(Exception):
    pass


class Worker:
    """An engine in a process that has imported nothing but NumPy, so its start and its memory can be measured too."""

    def __init__(self, engine: str) -> None:
        command = [sys.executable, "-m", "benchmarks.worker", "serve", engine]
        self.engine, self.process = engine, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.start: dict[str, float] = {}  # of the last `open`: `first_s`, to its first result, and `peak_mb`

    def _ask(self, *request: object) -> Any:
        self.process.send_signal(signal.SIGCONT)
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerFailed(f"{self.engine} ended with status {self.process.wait()}") from None
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def open(self, model: Path, feeds: Feeds, threads: int) -> list[np.ndarray] | str:
        """Gives the model's outputs, or why the engine cannot run it."""
        outputs, self.start = self._ask("open", str(model), feeds, threads)
        return outputs

    def turn(self, seconds: float) -> float:
        """The median milliseconds of a call."""
        return self._ask("turn", seconds)

    def outputs(self) -> list[np.ndarray]:
        """Those of one more call."""
        return self._ask("outputs")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in self.process.stdin, self.process.stdout:
            with contextlib.suppress(BrokenPipeError):
                pipe.close()


@contextlib.contextmanager
def workers(*engines: str) -> Iterator[dict[str, Worker]]:
    with contextlib.ExitStack() as stack:
        started = {engine: stack.enter_context(contextlib.closing(Worker(engine))) for engine in engines}
        for worker in started.values():
            worker._ask("outputs")  # so that none is still starting while another is timed
        yield started


def take_turns(racers: Sequence[Worker], rounds: int, seconds: float) -> np.ndarray:
    """Milliseconds, with a row for each round and a column for each worker."""
    return np.array([[worker.turn(seconds) for worker in racers] for _ in range(rounds)])


def paired(times: np.ndarray) -> tuple[float, float]:
    """The faster peer's time over that in column 0, as the median of the rounds, and that peer's milliseconds."""
    peer = times[:, 1 + np.median(times[:, 1:], 0).argmin()]
    return float(np.median(peer / times[:, 0])), float(np.median(peer))


def speed(own: Worker, peers: list[Worker], rounds: int, seconds: float) -> tuple[float, float]:
    return paired(take_turns([own, *peers], rounds, seconds))
