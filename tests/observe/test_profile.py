import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gearline
from gearline.observe import trace
from gearline.observe.profile import Peaks, Profile
from gearline.observe.trace import RunTrace
from tests.api.models import assert_computes_dense, counting, dense, rows, trips, with_host_node


@pytest.fixture(scope="module")
def model():
    return gearline.compile(dense(), threads=1)


def test_rows_name_nodes_and_count_work(model):
    model.run(rows(10))  # the next run takes the shortcut for equal shapes
    with model.profile() as profile:
        assert_computes_dense(model, 10)
    model.run(rows(10))
    (row,) = profile.rows
    assert (row.kind, set(row.nodes), row.calls, len(profile.runs)) == ("matmul", {"product", "activation"}, 1, 1)
    assert row.flops == 2 * 10 * 32 * 16
    assert row.bytes >= 4 * (10 * 32 + 32 * 16 + 10 * 16)
    assert 0 < row.seconds <= profile.seconds


def test_figures_are_medians_of_spans_over_all_threads(model):
    profile = Profile(model.program)
    for length in (1000, 90_000, 2000):
        events = np.array([[0, 0, 100, 600], [0, 1, 200, 100 + length]])
        profile.runs.append(RunTrace(0, length + 500, events, np.array([[8000, 2000]]), 0))
    assert (profile.seconds, profile.rows[0].seconds, profile.rows[0].calls) == (2.5e-6, 2e-6, 1)
    heading, line, _ = profile.table(Peaks(8e9, 4e9)).splitlines()
    assert heading.split()[:5] == ["ms", "share", "calls", "GFLOP/s", "GB/s"]
    assert line.split()[:8] == ["0.002", "100.0%", "1", "4.0", "1.0", "50%", "25%", "matmul"]


def test_a_loops_trips_are_counted_and_a_full_trace_is_reported(monkeypatch):
    looping = gearline.compile(counting())
    with looping.profile() as profile:
        looping.run(trips(50))
    assert [row.calls for row in profile.rows if "step" in row.nodes] == [50]
    monkeypatch.setattr(trace, "MOST_EVENTS", 10)
    with looping.profile() as cut:
        assert looping.run(trips(50))["y"][0] == 50
    assert cut.dropped_events == len(profile.runs[0].events) - 10
    assert "did not fit" in str(cut)


def test_host_calls_have_rows():
    mixed = gearline.compile(with_host_node())
    with mixed.profile() as profile:
        mixed.run({"a": ["b"], "x": [1]})
    assert {row.kind: row.nodes for row in profile.grouped()} == {"host": ("join",), "loop": ("negate",)}


def test_a_trace_nests_tasks_in_runs_that_never_overlap_on_a_row(tmp_path):
    threaded = gearline.compile(dense())
    with threaded.profile() as profile, ThreadPoolExecutor(3) as pool:
        list(pool.map(threaded.run, [rows(5000)] * 12))
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    runs = sorted((e["pid"], e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") == "run")
    assert len(runs) == 12
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(runs))
    tasks = [event for event in events if event.get("cat") == "matmul"]
    assert len(tasks) >= 12
    for task in tasks:
        assert any(pid == task["pid"] and start <= task["ts"] <= end for pid, start, end in runs)
    assert {(e["pid"], e["tid"]) for e in events if e["ph"] == "M"} == {(e["pid"], e["tid"]) for e in events}


def test_failures_leave_no_trace(model, tmp_path):
    with model.profile() as profile:
        with pytest.raises(gearline.InvalidInput):
            model.run({})
        with pytest.raises(gearline.Error, match="already"), model.profile():
            pass
    assert_computes_dense(model)
    assert (profile.rows, str(profile)) == ([], "No run was recorded.")
    with pytest.raises(gearline.InvalidFile, match="cannot be written"):
        profile.save(tmp_path / "missing" / "trace.json")
