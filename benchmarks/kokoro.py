"""Checks both files of the Kokoro speech model on the native engine, and times them against ONNX Runtime.

    python -m benchmarks.kokoro [--threads 2] [--tokens 24]

The style vector is made up, and with it the waveform is chaotic: the vocoder takes the sine of a running sum of the
pitch, which magnifies rounding. So the audio need only be finite. For the float file the length, the durations and
the tensors before the vocoder must also agree with ONNX Runtime's.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import gearline

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
REVISION = "1939ad2a8e416c0acfeecc08a694d14ef25f2231"
SAMPLE_RATE = 24000
TOLERANCE = 1e-3  # of the largest difference over the largest value
BEFORE_VOCODER = {
    "durations": "/encoder/Clip_output_0",
    "pitch": "/encoder/F0_proj/Conv_output_0",
    "energy": "/encoder/N_proj/Conv_output_0",
    "features": "/decoder/decoder/decode.3/Div_4_output_0",
}

Feeds = dict[str, np.ndarray]


def made_up_feeds(tokens: int) -> Feeds:
    random = np.random.default_rng(0)
    return {
        "input_ids": np.pad(random.integers(43, 69, (1, tokens)), [(0, 0), (1, 1)]),
        "style": random.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def reference(path: str, threads: int, extra_outputs: Sequence[str] = ()) -> onnxruntime.InferenceSession:
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_outputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def timed(run: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    """The result and the seconds of a second run."""
    run()
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def check_audio(path: str, feeds: Feeds, threads: int, *, same_length: bool) -> bool:
    start = time.perf_counter()
    with gearline.compile(path, engines=["native"], threads=threads) as model:
        print(f"  compiled in {time.perf_counter() - start:.1f} s")
        audio, seconds = timed(lambda: model.run(feeds)["waveform"])
    session = reference(path, threads)
    expected, their_seconds = timed(lambda: session.run(None, feeds)[0])
    for name, samples, taken in (("Gearline", audio, seconds), ("ONNX Runtime", expected, their_seconds)):
        print(
            f"  {name}: {samples.size} samples ({samples.size / SAMPLE_RATE:.2f} s) in {taken:.2f} s,"
            f" root mean square {np.sqrt(np.mean(samples**2)):.4f}"
        )
    return bool(np.isfinite(audio).all() and audio.any()) and (audio.shape == expected.shape or not same_length)


def check_before_vocoder(path: str, feeds: Feeds, threads: int) -> bool:
    names = list(BEFORE_VOCODER.values())
    with gearline.compile(path, engines=["native"], threads=threads, outputs=names) as model:
        results = model.run(feeds).values()
    wanted = reference(path, threads, names).run(names, feeds)
    passed = True
    for label, got, want in zip(BEFORE_VOCODER, results, wanted, strict=True):
        error = abs(got - want).max() / abs(want).max() if got.shape == want.shape else np.inf
        print(f"  {label} {list(got.shape)}: error {error:.1e}")
        passed &= bool(error <= (0 if label == "durations" else TOLERANCE))
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args()
    feeds, passed = made_up_feeds(args.tokens), True
    for file, is_float in (("onnx/model.onnx", True), ("onnx/model_quantized.onnx", False)):
        print(file)
        path = hf_hub_download(REPOSITORY, file, revision=REVISION)
        passed &= check_audio(path, feeds, args.threads, same_length=is_float)
        if is_float:
            passed &= check_before_vocoder(path, feeds, args.threads)
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
