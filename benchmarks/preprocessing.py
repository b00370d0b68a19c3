"""Races compiled image preprocessing against OpenCV and Pillow, from a 1080p frame to a normalised 224 x 224 input.

    python -m benchmarks.preprocessing [--threads 1] [--rounds 200]

Needs the `bench` extra. Each side gets several frames in turn, so that no frame stays in the nearest caches, and each
peer is tried in several ways, of which the fastest counts.
"""

from collections.abc import Callable

import cv2
import numpy as np
import onnx.parser
import PIL.Image

import gearline
from benchmarks.harness import figure, in_turns, parser_for, show, table

Call = Callable[[np.ndarray], np.ndarray]

HEIGHT, WIDTH, SIDE = 1080, 1920, 224
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
FRAMES = 8


def compiled(threads: int, target: str, **settings: object) -> Call:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[1, 3, {SIDE}, {SIDE}] x) => (y) {{ y = Identity(x) }}'
    )
    image = gearline.Image(size=(HEIGHT, WIDTH), mean=MEAN, std=STD, **settings)
    run = gearline.compile(model, preprocess={"x": image}, threads=threads, target=target).run
    return lambda frame: run({"x": frame[None]})["y"][0]


def normalised(small: np.ndarray) -> np.ndarray:
    planes = np.empty((3, SIDE, SIDE), np.float32)
    for plane, levels, mean, std in zip(planes, cv2.split(small), MEAN.tolist(), STD.tolist(), strict=True):
        cv2.addWeighted(levels, 1 / std, levels, 0, -mean / std, plane, cv2.CV_32F)
    return planes


def opencv_rgb(frame: np.ndarray) -> np.ndarray:
    return normalised(cv2.resize(frame, (SIDE, SIDE)))


def opencv_blob(frame: np.ndarray) -> np.ndarray:
    return cv2.dnn.blobFromImage(frame, 1, (SIDE, SIDE), MEAN.tolist())[0] / STD[:, None, None]


def pillow(frame: np.ndarray) -> np.ndarray:
    return normalised(np.asarray(PIL.Image.fromarray(frame).resize((SIDE, SIDE), PIL.Image.BILINEAR)))


def after_conversion(call: Call) -> Call:
    return lambda frame: call(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12))


def main() -> None:
    parser = parser_for(__doc__, models=False)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--target", default="host")
    args = parser.parse_args()
    cv2.setNumThreads(args.threads)
    rng = np.random.default_rng(0)
    # OpenCV clamps Y to its nominal range first, so the frames keep to that.
    nv12 = rng.integers(16, 236, (FRAMES, HEIGHT * 3 // 2, WIDTH), np.uint8)
    rgb = rng.integers(0, 256, (FRAMES, HEIGHT, WIDTH, 3), np.uint8)
    opencv = f"OpenCV {cv2.__version__}"
    cases = [
        ("NV12, bilinear", {"format": "NV12"}, nv12, opencv, [*map(after_conversion, (opencv_rgb, opencv_blob))]),
        ("RGB, bilinear", {}, rgb, opencv, [opencv_rgb, opencv_blob]),
        ("RGB, antialiased", {"antialias": True}, rgb, f"Pillow {PIL.__version__}", [pillow]),
    ]
    rows = []
    for name, settings, frames, peer, theirs in cases:
        ours = compiled(args.threads, args.target, **settings)
        difference = max(abs((ours(frames[0]) - call(frames[0])) * STD[:, None, None]).max() for call in theirs)
        if difference > 2:  # the peers round to whole levels after each step
            raise SystemExit(f"{name}: the results differ by {difference:.1f} levels.")
        calls = [lambda n, call=call, frames=frames: call(frames[n % FRAMES]) for call in (ours, *theirs)]
        own, *others = in_turns(calls, args.rounds // FRAMES, FRAMES)
        rows.append([name, peer, *map(figure, (own, min(others), min(others) / own))])
    header = ["From 1080p to 224 x 224", "Peer", "Gearline ms", "Peer ms", "Speed"]
    show(args, "preprocessing", table(header, rows, words=2))


if __name__ == "__main__":
    main()
