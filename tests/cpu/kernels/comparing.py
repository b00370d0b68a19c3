"""Compares kernels with the NumPy meaning."""

import numpy as np

import gearline
from tests.support import interpreted

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{want.itemsize}"))


def compare(model, *all_feeds, kinds, bound=2e-6, **options):
    with gearline.compile(model, engines=["native"], **options) as compiled:
        assert kinds <= {task.kind for task in compiled.program.tasks}
        for feeds in all_feeds:
            for got, want in zip(compiled.run(feeds).values(), interpreted(model, feeds), strict=True):
                assert got.shape == want.shape
                np.testing.assert_allclose(got, want, rtol=0, atol=bound * np.abs(np.nan_to_num(want)).max(initial=0))
        return compiled.info.weight_bytes
