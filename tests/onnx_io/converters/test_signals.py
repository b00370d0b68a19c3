import numpy as np
import pytest

import gearline
from tests.onnx_io.converters.neural import agrees, floats, ints, refused
from tests.support import assert_same, one_node


def pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize(
    ("n", "symbolic"),
    [(30, False), (600, False), (1031, False), (45, True)],
    ids=["direct", "factored", "prime", "any"],
)
def test_dft(n, symbolic):
    x = floats(2, n, 2, scale=n**-0.5)
    agrees("DFT", x, opset=17, symbolic=symbolic, expected=[pairs(np.fft.fft(x[..., 0] + 1j * x[..., 1]))])


def test_one_compiled_dft_takes_lengths_with_and_without_short_factors():
    model, _ = one_node("DFT", floats(3, 5, 1), opset=17, symbolic=True)
    with gearline.compile(model, engines=["native"], threads=1) as compiled:
        for n in (1, 2, 251, 257, 400, 2 * 263, 4096, 3 * 5 * 7 * 11 * 13):
            x = floats(3, n, 1, scale=n**-0.5)
            assert_same(compiled.run({"x0": x})["y0"], pairs(np.fft.fft(x[..., 0])), atol=1e-5)


@pytest.mark.parametrize("n", [7, 20])
def test_real_transforms_pad_and_cut(n):
    x, node = floats(2, 9, 2), {"onesided": 1, "constants": [1], "symbolic": False}
    agrees("DFT", x[..., :1], np.int64(n), expected=[pairs(np.fft.rfft(x[..., 0], n))], **node)
    signal = np.fft.irfft(x[..., 0] + 1j * x[..., 1], n)[..., None].astype(np.float32)
    agrees("DFT", x, np.int64(n), inverse=1, expected=[signal], **node)


def test_stft():
    agrees("STFT", floats(2, 50, 1), np.int64(5), floats(20), constants=[1, 2], tolerance=1e-4)


@pytest.mark.parametrize("kind", ["Hann", "Hamming", "Blackman"])
def test_windows(kind):
    agrees(f"{kind}Window", np.int64(9), periodic=0, opset=17)


def test_mel_weights():
    agrees("MelWeightMatrix", *ints(12, 64, 16000), *np.float32([20, 7600]))


def test_bad_transforms():
    refused("1 for real", "DFT", floats(1, 4, 3))
    refused("cannot be transformed", "DFT", floats(1, 4, 2), axis=2, opset=17)
    refused("does not fit", "STFT", floats(1, 4, 1), np.int64(1), floats(8), constants=[1])
