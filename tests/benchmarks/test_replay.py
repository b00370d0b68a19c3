import numpy as np
import pytest

import gearline
from benchmarks.replay import Call, Recorder, makespan
from tests.support import parse


@pytest.mark.parametrize(
    ("chunks", "cores", "microseconds"),
    [([], 4, 0), ([9] * 8, 1, 80), ([9] * 8, 64, 10), ([9] * 9, 4, 30), ([29, 9, 9, 1, 1, 1], 2, 30)],
)
def test_cores_share_chunks_and_pay_a_microsecond_for_each(chunks, cores, microseconds):
    assert makespan([time * 1e-6 for time in chunks], cores) == pytest.approx(microseconds * 1e-6)


def test_a_task_pays_five_microseconds_and_waits_for_memory():
    assert Call("loop", [9e-6] * 16, 1000).seconds(16) == pytest.approx(15e-6)
    assert Call("loop", [9e-6] * 16, 10**7).seconds(16) == pytest.approx(105e-6)


def test_a_recording_has_the_chunks_of_so_many_threads():
    text = "g (float[200, 256] x, float[256, 2048] w) => (y) { y = MatMul(x, w) }"
    model, feeds = (
        gearline.compile(parse(text), threads=1),
        {"x": np.ones((200, 256), "f4"), "w": np.ones((256, 2048), "f4")},
    )
    counts = []
    for cores in 1, 64:
        recorder = Recorder(model, cores)
        assert (recorder.record(feeds)["y"] == 256).all()
        (product,) = [call for call in recorder.calls() if call.kind == "matmul"]
        assert product.traffic >= 4 * (200 + 256) * 2048
        counts.append(len(product.chunks))
    assert counts[0] < 64 <= counts[1]
