"""Prometheus metrics. Labels hold only the patterns of routes, the names of served models, and statuses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response

from gearline.server.exchange import Endpoint, Exchange

if TYPE_CHECKING:
    from gearline.server.models import Served

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """Has a registry of its own, so that one process can hold several applications."""

    def __init__(self, models: Mapping[str, Served]) -> None:
        self._models, self.registry = models, CollectorRegistry()
        own, labels = self.registry, ["route", "model"]
        self._requests = Counter("gearline_requests", "Requests that have ended.", [*labels, "status"], registry=own)
        self._seconds = Histogram(
            "gearline_request_seconds",
            "From a request's headers to its answer.",
            labels,
            registry=own,
            buckets=_SECONDS,
        )
        self.tokens = Counter("gearline_tokens", "Tokens of the texts that were answered.", ["model"], registry=own)
        ProcessCollector(registry=own)
        own.register(self)

    def record(self, route: str, model: str, status: int, seconds: float) -> None:
        self._requests.labels(route, model, status).inc()
        self._seconds.labels(route, model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        pending = GaugeMetricFamily("gearline_pending_requests", "Requests that wait or run.", labels=["model"])
        runs = CounterMetricFamily("gearline_runs", "Runs of the model.", labels=["model"])
        items = CounterMetricFamily("gearline_run_items", "Texts, or tensor requests, in those runs.", labels=["model"])
        for name, model in self._models.items():
            pending.add_metric([name], model.pending)
            runs.add_metric([name], model.batcher.runs)
            items.add_metric([name], model.batcher.items)
        yield from (pending, runs, items)


async def _scrape(exchange: Exchange) -> Response:
    encode, media_type = choose_encoder(exchange.request.headers.get("accept", ""))
    return Response(encode(exchange.service.metrics.registry), headers={"content-type": media_type})


ENDPOINTS = [Endpoint("GET", "/metrics", _scrape)]
