"""Puts `gearline serve` under load, on the loopback address, with MiniLM. Every answer is checked.

    python -m benchmarks.server race        # 64 clients, against the same server on ONNX Runtime without merging
    python -m benchmarks.server soak        # 256 clients for five minutes, with a queue of half that
    python -m benchmarks.server replicas    # two replicas behind HAProxy, of which one is restarted

The exit status is 1 if a request fails or gets a wrong vector. `replicas` needs the program haproxy.
"""

import asyncio
import base64
import itertools
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import parser_for, show, table
from benchmarks.text import MINILM_ONNX, TOLERANCE, sentences
from gearline.server import app
from gearline.server.listening import bound_socket, listen
from gearline.serving.batching import Batcher, Item
from gearline.system.cpus import usable_cpus
from gearline.text import Embedder
from gearline.text.encoder import Encoder
from gearline.text.repository import Repository
from gearline.text.settings import describing, modules_of
from gearline.text.tokenising import Row

HOST = "127.0.0.1"
HAPROXY_CONFIG = Path(__file__).parents[1] / "examples" / "haproxy.cfg"
Case = tuple[bytes, np.ndarray]  # a whole HTTP request, and its right vector


def cases_of(embedder: Embedder, texts: list[str]) -> list[Case]:
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    bodies = [json.dumps({"input": text, "encoding_format": "base64"}).encode() for text in texts]
    return [(head % len(body) + body, vector) for body, vector in zip(bodies, embedder.embed(texts), strict=True)]


@dataclass
class Load:
    """Clients that each keep a connection, and send the next text as soon as they have an answer. None retries."""

    port: int
    cases: list[Case]
    outcomes: Counter[str] = field(default_factory=Counter)
    answers: list[tuple[float, float]] = field(default_factory=list)  # when each right one came, and its latency
    is_over: bool = False

    @property
    def failures(self) -> dict[str, int]:
        return {outcome: count for outcome, count in self.outcomes.items() if outcome not in ("right", "429")}

    def during(self, clients: int, meanwhile: Callable[[], object]) -> "Load":
        async def run() -> None:
            cases = itertools.cycle(self.cases)
            tasks = [asyncio.create_task(self._client(cases)) for _ in range(clients)]
            try:
                await asyncio.to_thread(meanwhile)
            finally:
                self.is_over = True
            await asyncio.gather(*tasks)

        asyncio.run(run())
        return self

    async def _client(self, cases: Iterator[Case]) -> None:
        while not self.is_over:
            try:
                reader, writer = await asyncio.open_connection(HOST, self.port)
                while not self.is_over and await self._ask(reader, writer, *next(cases)):
                    pass
                writer.close()
            except (OSError, EOFError) as error:
                self.outcomes[type(error).__name__] += 1
                await asyncio.sleep(0.1)

    async def _ask(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes, right: np.ndarray
    ) -> bool:
        """Says whether the connection stays open."""
        start = time.perf_counter()
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        outcome, end = head[9:12].decode(), time.perf_counter()
        if outcome == "200":
            vector = np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), np.float32)
            outcome = "right" if np.abs(vector - right).max() <= TOLERANCE else "wrong"
            self.answers.append((end, end - start))
        self.outcomes[outcome] += 1
        if outcome == "429":
            await asyncio.sleep(0.2)
        return b"connection: close" not in head


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def metric(port: int, name: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{HOST}:{port}/metrics") as answer:
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", answer.read().decode(), re.MULTILINE)))


@contextmanager
def running(*command: str, **options: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def gearline_server(folder: str, *flags: str, port: int = 0) -> Iterator[int]:
    command = sys.executable, "-m", "gearline", "serve", f"minilm={folder}", f"--port={port}", "--json", *flags
    with running(*command, stdout=subprocess.PIPE) as process:
        yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])


class Unmerged(Encoder):
    """Runs each text alone on ONNX Runtime, with the same graph, pooling included."""

    def __init__(self, own: Encoder, lanes: int, threads: int) -> None:
        import onnxruntime

        from gearline.onnx_io.stored import embed_data
        from gearline.text.heads import embedding_model

        super().__init__(own.model)
        repository = Repository(MINILM_ONNX)
        source = embedding_model(
            repository.onnx_file(None), modules_of(describing(repository, required=True)), None, None
        )
        embed_data(source, source.model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(source.model.SerializeToString(), options)
        self.model = SimpleNamespace(run=lambda feeds: {"vector": session.run(None, feeds)[0]})
        self.batcher = Batcher(self._run, lanes, "")

    def submit(self, rows: list[Row]) -> Future[list[np.ndarray]]:
        return self.batcher.submit([Item(row, 1) for row in rows])


def _serve_ort(folder: str, lanes: int, threads: int, report: Callable[[int], None]) -> None:
    embedder, listener = Embedder(folder), bound_socket(HOST, 0, no_auth=False)
    embedder.encoder = Unmerged(embedder.encoder, lanes, threads)
    listen(app({"minilm": embedder}), listener, 0, lambda: report(listener.getsockname()[1]))


@contextmanager
def ort_server(folder: str, lanes: int, threads: int) -> Iterator[int]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve_ort, args=(folder, lanes, threads, theirs.send)
    )
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.terminate()
        process.join()


def race(folder: str, embedder: Embedder, seconds: float, rounds: int) -> tuple[str, list[Load]]:
    """The servers take turns. Of each turn, only what follows the first second counts."""
    texts = sentences(2000)
    texts = [text for text, row in zip(texts, embedder.rows(texts), strict=True) if 28 <= len(row.ids) <= 36][:128]
    cases, cpus, loads = cases_of(embedder, texts), usable_cpus(), []
    figures: dict[str, list[tuple[float, float, float]]] = {}
    with ExitStack() as stack:
        ports = {"Gearline": stack.enter_context(gearline_server(folder, "--drain=0"))}
        for lanes, threads in dict.fromkeys([(cpus, 1), (1, cpus)]):
            name = f"ONNX Runtime, {lanes} at a time with `intra_op_num_threads={threads}`"
            ports[name] = stack.enter_context(ort_server(folder, lanes, threads))
        for _, (name, port) in itertools.product(range(rounds), ports.items()):
            start = time.perf_counter() + 1
            loads.append(load := Load(port, cases).during(64, lambda: time.sleep(1 + seconds)))
            latencies = [latency for end, latency in load.answers if start <= end < start + seconds]
            rate = len(latencies) / seconds
            figures.setdefault(name, []).append((rate, *np.percentile(latencies, [50, 99]) * 1e3))
    medians = {name: np.median(turns, 0) for name, turns in figures.items()}
    rows = [
        (name, *(f"{x:.0f}" for x in row), f"{medians['Gearline'][0] / row[0]:.2f}") for name, row in medians.items()
    ]
    header = ["64 clients", "Answers a second", "Median, ms", "99th percentile, ms", "Gearline is times as fast"]
    return table(header, rows), loads


def short_cases(embedder: Embedder) -> list[Case]:
    """Distinct texts of a few words, so that many requests pass in the time."""
    return cases_of(embedder, [" ".join([str(n), *text.split()[: n % 8]]) for n, text in enumerate(sentences(512))])


def soak(folder: str, embedder: Embedder, seconds: float) -> tuple[str, list[Load]]:
    memory = []

    def watch() -> None:
        for _ in range(5):
            time.sleep(seconds / 5)
            memory.append(metric(port, "process_resident_memory_bytes") / 1e6)

    with gearline_server(folder, "--max-queue=128") as port:
        load = Load(port, short_cases(embedder)).during(256, watch)
    rows = [*outcome_rows(load), ("Resident MB after each fifth", ", ".join(f"{size:.1f}" for size in memory))]
    return table([f"256 clients for {seconds:.0f} s", "Result"], rows), [load]


def replicas(folder: str, embedder: Embedder) -> tuple[str, list[Load]]:
    front, first, second = free_port(), free_port(), free_port()

    def wait_for_traffic(port: int) -> None:
        while metric(port, "gearline_run_items_total") < 300:
            time.sleep(0.2)

    def restart() -> None:
        wait_for_traffic(first)
        restarted.close()  # SIGTERM, and a wait for the exit
        wait_for_traffic(restarted.enter_context(gearline_server(folder, port=first)))

    cases, ports = (
        short_cases(embedder),
        {"FRONT_PORT": str(front), "FIRST_PORT": str(first), "SECOND_PORT": str(second)},
    )
    with ExitStack() as restarted, gearline_server(folder, port=second):
        restarted.enter_context(gearline_server(folder, port=first))
        with running("haproxy", "-db", "-f", str(HAPROXY_CONFIG), env=os.environ | ports) as proxy:
            while proxy.poll() is None:
                with suppress(OSError):
                    metric(front, "gearline_runs_total")
                    break
                time.sleep(0.1)
            else:
                raise SystemExit("HAProxy did not start.")
            load = Load(front, cases).during(32, restart)
    return table(["32 clients, through one restart", "Result"], outcome_rows(load)), [load]


def outcome_rows(load: Load) -> list[tuple[str, str]]:
    return [
        ("Right vectors", f"{load.outcomes['right']:,}"),
        ("Refused with 429", f"{load.outcomes['429']:,}"),
        ("Wrong vectors, other statuses and broken connections", f"{sum(load.failures.values()):,}"),
    ]


def main() -> int:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("part", choices=["race", "soak", "replicas"])
    parser.add_argument("--seconds", type=float, help="of each turn of the race, 5 by default, or of the soak, 300")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    os.environ.pop("GEARLINE_API_KEY", None)
    with tempfile.TemporaryDirectory() as folder, Embedder(MINILM_ONNX) as embedder:
        embedder.save(folder)
        if given.part == "race":
            text, loads = race(folder, embedder, given.seconds or 5, given.rounds)
        elif given.part == "soak":
            text, loads = soak(folder, embedder, given.seconds or 300)
        else:
            text, loads = replicas(folder, embedder)
    show(given, given.part, text, "server.md")
    for load in loads:
        if load.failures:
            print(f"Failed: {load.failures}", file=sys.stderr)
    return int(any(load.failures for load in loads))


if __name__ == "__main__":
    sys.exit(main())
