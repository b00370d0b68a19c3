import numpy as np

from gearline.plan import weights


def test_the_blob_holds_each_array_in_row_major_order_however_it_is_cut(monkeypatch):
    monkeypatch.setattr(weights, "_BATCH", 256)
    base = np.random.default_rng(0).standard_normal((12, 10, 16)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1).reshape(24, 5, 16)
    arrays = [base, base.transpose(1, 0, 2), base.T, base[::-1, :, :3], unaligned.swapaxes(0, 1), base > 0]
    arrays += [np.broadcast_to(base[0, 0], (40, 16)), np.array(7), np.zeros((0, 4))]
    layout, releases = weights.Weights(), []
    offsets = list(map(layout.add, arrays))
    blob = layout.blob(lambda: releases.append(True))
    assert [bytes(blob[start:][: x.nbytes]) for start, x in zip(offsets, arrays, strict=True)] == [
        x.tobytes() for x in arrays
    ]
    assert releases
