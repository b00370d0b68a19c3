"""The arithmetic behind the published figures."""

import math

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from benchmarks import checks, fixed_layers, limits, report, turns
from benchmarks.catalogue import select
from benchmarks.figures import gain, limit_of


def test_counts_multiply_adds_and_the_weights_that_are_read(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (int64[1, 4] ids) => (float[?, ?] y) {
            x = Gather(table, ids)
            c = Conv<group = 2>(x, filters)
            t = ConvTranspose<strides = [2]>(c, spread)
            m = MatMul(t, mix)
            f = Flatten(m)
            y = Gemm<transB = 1>(f, head)
        }
    """)
    shapes = {"table": (100, 10), "filters": (6, 2, 3), "spread": (6, 5, 2), "mix": (16, 7), "head": (3, 35)}
    model.graph.initializer.extend(numpy_helper.from_array(np.ones(s, "f"), name) for name, s in shapes.items())
    onnx.save(model, tmp_path / "model.onnx")
    read = 4 * (36 + 60 + 112 + 105)
    assert limits.demand(tmp_path / "model.onnx", {"ids": np.zeros((1, 4), np.int64)}) == {
        "multiply_adds": 6 * 8 * 2 * 3 + 6 * 8 * 5 * 2 + 5 * 16 * 7 + 35 * 3,
        "weight_bytes": read + 4000,
        "read_bytes": read,
    }


def test_a_nan_or_a_wrong_shape_is_an_infinite_error():
    want = [np.array([1.0, -4.0]), np.array([2.0])]
    assert checks.relative_error([np.array([2.0, -4.0]), want[1]], want) == 0.25
    assert checks.relative_error([want[0], np.array([np.nan])], want) == math.inf
    assert checks.relative_error([want[0], want[0]], want) == math.inf


def case(gearline, ort, openvino, multiply_adds):
    times = {"gearline": gearline, "ort": ort, "openvino": openvino}
    return {
        "threads": 2,
        "rounds": 3,
        "speed": min(ort, openvino) / gearline,
        "engines": {name: {"ms": ms, "first_s": 1, "peak_mb": 100, "error": 0} for name, ms in times.items()},
        "demand": {"multiply_adds": multiply_adds, "weight_bytes": 10**8, "read_bytes": 10**8},
        "compile": {"first_s": 2, "peak_mb": 300},
    }


RESULTS = {
    "machine": {"processor": "Some CPU", "threads": 2, "byte_products": True},
    "rates": {"2": {"gflops": 100, "gb_per_s": 20}},
    "versions": {"gearline": "1"},
    "date": "2000-01-01",
    "cases": {"resnet50": case(10, 40, 50, 10**9), "minilm": case(10, 30, 10, 10**6)},
}


def test_the_limit_is_the_longer_of_arithmetic_and_memory():
    assert [limit_of(RESULTS, record) for record in RESULTS["cases"].values()] == pytest.approx([20, 5])


def test_fills_the_page_and_says_when_models_are_missing():
    page = report.fill((report.DOCS / "performance.md").read_text(encoding="utf-8"), RESULTS)
    assert "(only 2 of 9) | 2.00 | 1.00 (minilm) |" in page
    assert "| resnet50 | 224 px | 10.0 | 40.0 | 50.0 | 20.0 | **4.00** |" in page
    assert report.fill(page, RESULTS) == page


def test_a_peer_starts_from_its_cache_where_that_is_better():
    record = case(10, 40, 50, 10**9) | {"cached": {"openvino": {"first_s": 0.5, "peak_mb": 150}}}
    assert [gain(record, key) for key in ("first_s", "peak_mb", "ms")] == [0.5, 1, 4]
    assert report.compile_ratio(record) == 2


def test_int8_files_count_only_where_the_processor_multiplies_bytes():
    results = RESULTS | {"cases": RESULTS["cases"] | {"minilm-int8": case(1, 16, 16, None)}}
    assert "faster peer (only 3 of 9) | 4.00 |" in report.summary(results)
    assert "int8 files" not in report.summary(results)
    without = report.summary(results | {"machine": RESULTS["machine"] | {"byte_products": False}})
    assert "faster peer (only 2 of 8) | 2.00 |" in without
    assert "leave out (only 1 of 5) | 16.00 |" in without


def test_a_peer_that_cannot_run_a_model_has_no_time():
    engines = {"gearline": {"ms": 0.0123, "error": 0}, "ort": {"ms": 0.03}}
    results = RESULTS | {"cases": {"table-row": {"speed": 2.5, "engines": engines}}}
    assert "| 0.0123 | 0.0300 | n/a | **2.50** |" in report.speed(results, "wild")


def test_speed_pairs_each_round_with_the_peer_that_is_faster_over_all():
    times = np.array([[1, 2, 9], [2, 5, 4], [4, 12, 13]])
    assert turns.paired(times) == (2.5, 5)


def test_the_catalogue_lists_the_layers_that_are_built():
    assert [case.name for case in select(["layers"])] == list(fixed_layers.LAYERS)
