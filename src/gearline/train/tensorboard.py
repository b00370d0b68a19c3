"""Writes TensorBoard's event files, through tensorboardX."""

from __future__ import annotations

import secrets
import time
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from gearline.graph.dtypes import Array
from gearline.system.writing import made_folder

_BUCKETS = 64


class EventFile:
    """A new file in a folder. It has no thread, unlike `SummaryWriter`, so a failed write raises in the caller."""

    def __init__(self, folder: Path) -> None:
        self._writer = EventsWriter(str(made_folder(folder) / "events"), f".{secrets.token_hex(4)}")
        weakref.finalize(self, self._writer.close)

    def write(self, step: int, values: Mapping[str, float | Array]) -> None:
        """Adds a scalar for each number, and for each array a histogram of its elements, which must be finite."""
        event = Event(wall_time=time.time(), step=step)
        for tag, x in values.items():
            if not isinstance(x, np.ndarray):
                event.summary.value.add(tag=tag, simple_value=x)
            elif x.size:
                # np.histogram's own edges fail where the range is too narrow to be divided.
                edges = np.unique(np.linspace(x.min(), x.max(), _BUCKETS + 1))
                counts = np.histogram(x, edges)[0] if edges.size > 1 else np.array([x.size])
                histogram = event.summary.value.add(tag=tag).histo
                histogram.min, histogram.max, histogram.num = x.min(), x.max(), x.size
                histogram.sum, histogram.sum_squares = x.sum(), np.square(x).sum()
                histogram.bucket_limit.extend(edges[-counts.size :].tolist())  # each bucket's upper end
                histogram.bucket.extend(counts.tolist())
        self._writer.write_event(event)

    def flush(self) -> None:
        self._writer.flush()
