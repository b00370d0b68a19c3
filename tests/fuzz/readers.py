"""Feeds damaged files and garbled options to all that parses them. Each must work, or raise a `gearline.Error`.

For a long run: `python -m tests.fuzz.readers files|flags|aipp SEED CASES`. It caps its own time and memory.
"""

import copy
import dataclasses
import random
import re
import resource
import signal
import struct
import sys
import traceback
import zlib
from contextlib import suppress
from pathlib import Path

import gearline
from gearline.cli.atc import AtcFlags
from gearline.cli.flags import CompileFlags
from gearline.compiler import kept_source
from gearline.compiler.options import Options
from gearline.images import AippFile
from gearline.observe import dumps
from gearline.onnx_io.importer import import_model
from gearline.onnx_io.source import read_model
from gearline.program import file
from gearline.program.debug_info import DebugInfo
from tests.program.descriptions import description_of, with_description
from tests.support import parse

SECONDS_A_CASE = 5  # of CPU, so that a busy machine does not matter
MORE_BYTES = 1 << 30

FILES = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("fixtures/*.gear"))]
MODEL = parse("g (float[n, 3, h, w] x, float[n] b) => (y, z) { [relu] y = Relu(x) z = Neg(b) }").SerializeToString()

VALUES = [
    None, True, 0, 1, -1, 7, 1 << 31, 1 << 47, 1 << 63, -(1 << 70), 0.5, float("nan"), "", "x", "\0", "\ud800",
    "object", "V0", "f4,f4", "finfo", "bfloat16", [], [0], [[]], ["n"], [-1, -1], [1 << 40] * 3, [1] * 70, {}, {"x": 1},
]  # fmt: skip
PIECES = [
    *",;:=~-*[]{}\"'#\\ \n\0\ud800²٣x", "", "-1", "0", "1e999", "nan", "null", "9" * 19, "9" * 5000, "[" * 5000,
    "aipp_op {" * 2000, "16777216",
]  # fmt: skip
FLAGS = {
    "dim": "h=1:512", "shape": "x=1,3,h,-1", "outputs": "y", "engines": "native,host", "gear": "n=8,h=4",
    "target": "x86-64-v3", "disable": "gelu,fusion", "state": "b*=z*", "mark": "relu=stream=a,stage=1",
    "weight_pool": "64M", "precision": "int8", "weights": "int4", "keep_precision": "Relu",
    "image": 'x={"format": "NV12", "size": [8, "w"], "crop": [0, 0, 4, 4], "mean": [1, 2, 3], "per_run": ["pad"]}',
    "input_types": "x=f16", "output_types": "y=u8", "input_layouts": "x=NHWC,NCHW", "output_layouts": "y=NC1HWC0",
    "calibration": "no-such.npz",
}  # fmt: skip
ATC_FLAGS = {
    "framework": "5", "input_shape": "x:-1,3,-1,-1;b:-1", "input_shape_range": "x:[1~8,3,-1,4~-1]",
    "dynamic_batch_size": "1,2,4", "dynamic_image_size": "4,4;8,8", "dynamic_dims": "1,4,4,1;2,8,8,2",
    "input_format": "NCHW", "out_nodes": "relu:0;z", "output_type": "relu:0:FP16", "input_fp16_nodes": "x;b",
    "precision_mode": "force_fp16", "enable_single_stream": "true", "keep_dtype": "no-such.txt",
    "insert_op_conf": "no-such.cfg",
}  # fmt: skip
AIPP = """aipp_op { aipp_mode: static input_format: YUV420SP_U8 related_input_name: "x" max_src_image_size: 4096
    src_image_size_w: 16 src_image_size_h: 12 crop: true load_start_pos_w: 2 crop_size_w: 8 crop_size_h: 8  # comment
    resize: true resize_output_w: 6 resize_output_h: 6 padding: true left_padding_size: 1 padding_value: 0.5
    csc_switch: true matrix_r0c0: 256 input_bias_0: 16 mean_chn_0: 104 min_chn_1: 0.5 var_reci_chn_2: 0.25 }"""


def garbled(rng, text):
    tokens = re.findall(r"[\w.]+|\W", text)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
        numbers = [i for i, token in enumerate(tokens) if token[:1].isdigit()]
        place = rng.choice(numbers) if numbers and rng.random() < 0.5 else rng.randrange(len(tokens) + 1)
        tokens[place : place + rng.choice([0, 1, 1])] = [rng.choice(rng.choice([PIECES, tokens]))]
    return "".join(tokens)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def damaged(rng):
    data, way = rng.choice(FILES), rng.randrange(10)
    if way == 0:
        return data[: rng.randrange(len(data))]
    if way in (1, 2):  # anywhere, or in a header whose checksum is then put right
        changed = bytearray(data)
        changed[rng.randrange(len(data) if way == 1 else 52)] ^= rng.randrange(1, 256)
        struct.pack_into("<I", changed, 52, zlib.crc32(changed[:52]))
        return bytes(changed)
    if way == 3:
        return with_description(data, rng.choice(PIECES).encode(errors="surrogatepass"))
    description = description_of(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        everywhere = list(places(description))
        (owner, key), (other, other_key) = rng.choices(everywhere, k=2)
        if rng.random() < 0.2:
            del owner[key]
        else:
            alike = [value for value in VALUES if type(value) is type(owner[key])]
            owner[key] = copy.deepcopy(rng.choice(rng.choice([VALUES, alike or VALUES, [other[other_key]]])))
    return with_description(data, description)


def read_file(data):
    """All that comes before a run. Machine code is not started: no check can make a forged file safe to run."""
    program = file.load(data)
    if program.source:
        with suppress(gearline.Error):
            kept_source._options(program.source.recipe, b"")
    with gearline.Model(program, threads=1) as model:
        _ = repr(model), str(program.gears), model.preprocess, dict(model.new_state()), model._executor.held_bytes
        model._executor._new_instance()
        DebugInfo.unpack(program.contents)
    file.verify(data)


def garbled_flags(rng):
    atc = {name: garbled(rng, ATC_FLAGS[name]) for name in rng.sample(list(ATC_FLAGS), rng.randrange(3))}
    own = {name: garbled(rng, FLAGS[name]) for name in rng.sample(list(FLAGS), 0 if atc else rng.randrange(1, 3))}
    return own, {"input_shape": ATC_FLAGS["input_shape"]} | atc if atc else {}, garbled(rng, "0|3-5|10")


def read_flags(case):
    own, atc, steps = case
    with suppress(gearline.Error):
        dumps.step_filter(steps)
    repeated = {field.name for field in dataclasses.fields(CompileFlags) if "Repeated" in field.type}
    flags = CompileFlags(**{name: [text] if name in repeated else text for name, text in own.items()})
    import_with(flags.options() | AtcFlags(**atc).options(MODEL, None))


def garbled_aipp(rng):
    words = AIPP.replace("static", rng.choice(["static", "dynamic"]))
    return garbled(rng, words.replace("YUV420SP", rng.choice(["YUV420SP", "RGB888", "XRGB8888", "YUV400"])))


def read_aipp(text):
    import_with({"preprocess": AippFile("fuzzed.cfg", text)})


def import_with(options):
    import_model(read_model(MODEL), Options(**options).for_import)


KINDS = {"files": (damaged, read_file), "flags": (garbled_flags, read_flags), "aipp": (garbled_aipp, read_aipp)}


def _too_slow(*_):
    raise TimeoutError(f"The case took over {SECONDS_A_CASE} s.")


def main(kind, seed, cases):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MORE_BYTES,) * 2)
    signal.signal(signal.SIGVTALRM, _too_slow)
    (make, read), refused, escapes = KINDS[kind], 0, {}
    for number in range(cases):
        case = make(random.Random(f"{seed} {number}"))
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_A_CASE)
        try:
            read(case)
        except Exception as error:
            if isinstance(error, gearline.Error) and not isinstance(error, gearline.InternalError):
                refused += 1
            else:
                frames = [f"{x.filename}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)]
                place = next(frame for frame in reversed(frames) if "/gearline/" in frame or "/tests/" in frame)
                escapes.setdefault((place, type(error)), f"case {number}, {place}: {error!r:.200}")
    print(f"{refused} refused of {cases}")
    sys.exit("\n".join(escapes.values()) or None)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
