"""Every pair of features gives the right values, or is refused for a reason that `REFUSED` lists.

One small network has parts that features switch on. Its meaning is written out again in NumPy, so the reference shares
nothing with the importer. Each case also checks that its features took effect, since ignoring one would be right too.
"""

import contextlib
import functools
import itertools
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearline
import gearline.export
from gearline.diagnostics import compare, save_report
from gearline.system.disk_cache import DiskCache
from gearline.train import SGD, Trainer

RNG = np.random.default_rng(0)
PIXELS = {batch: RNG.integers(0, 256, (batch, 6, 6, 3), np.uint8) for batch in (1, 3)}


def near_a_grid(*shape):
    """Close to 16 levels, so that even four bits lose little, and the tolerance can be tight."""
    levels = RNG.integers(-8, 8, shape)
    levels[0::32], levels[1::32] = -8, 7
    return ((levels + RNG.uniform(-0.05, 0.05, shape)) / 64).astype(np.float32)


WEIGHTS = {"filters": near_a_grid(16, 3, 3, 3), "first": near_a_grid(256, 32), "second": near_a_grid(32, 32)}

gearline.register_op("Halve", domain="matrix", shapes=lambda x: (x.dtype, x.shape), function=lambda x: x / 2)


def network(features):
    """`past` is a cache: each run appends a row for each image."""
    loop = """[repeat] looped = Loop(two, "", joined) <body = body (int64 i, bool go, float[n, 32] a) => (on, b) {
        on = Identity(go)
        odd = Cast <to = 9> (i)
        [choose] b = If(odd) <
            then_branch = t () => (p) { [inner] q = MatMul(a, second)  p = Add(q, a) },
            else_branch = e () => (p) { p = Neg(a) }>
    }>"""
    looped = "looped" if "control flow" in features else "joined"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "matrix": 1]>
        net (float[n, 3, 6, 6] x, float[seen, 32] past)
            => (float[n, 32] y, float[n, 16, 4, 4] map, float[all, 32] present)
        <int64 two = {{2}}, int64[1] rows = {{0}}> {{
            [conv] c = Conv(x, filters)
            [relu] map = Relu(c)
            flat = Flatten(map)
            [dense] h = MatMul(flat, first)
            [left] l = MatMul(h, second)
            [right] r = Tanh(h)
            [join] joined = Add(l, r)
            {loop * ("control flow" in features)}
            [halve] half = {"matrix.Halve" if "host node" in features else "Identity"}({looped})
            [append] present = Concat <axis = 0> (past, half)
            [recall] mean = ReduceMean(present, rows)
            [last] y = Add(half, mean)
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
    return model


def meaning(features, weights, pixels, past):
    windows = np.lib.stride_tricks.sliding_window_view(pixels / 256, (3, 3), (1, 2))
    c = np.einsum("nhwcij,ocij->nohw", windows, weights["filters"])
    h = c.clip(0).reshape(len(c), -1) @ weights["first"]
    a = h @ weights["second"] + np.tanh(h)
    a = -(a @ weights["second"] + a) if "control flow" in features else a
    a = a / 2 if "host node" in features else a
    present = np.concatenate([past, a])
    return {"y": a + present.mean(0), "map": c.clip(0), "present": present, "h": h}


# What each feature adds to the options of `compile`, and how a model shows that it has it.
OPTIONS = {
    "gears": ({"gears": [{"n": 3}, {"n": 1}]}, lambda model: len(model.info.gears) == 2),
    "preprocess": ({"preprocess": {"x": gearline.Image(scale=1 / 256)}}, lambda model: model.preprocess),
    "types": (
        {"input_types": {"x": "f16"}, "output_types": {"y": "f64"}},
        lambda model: model.outputs[0].dtype == "f8",
    ),
    "layouts": (
        {"input_layouts": {"x": "NHWC"}, "output_layouts": {"map": "NHWC"}},
        lambda model: model.outputs[1].shape[-1] == 16,
    ),
    "int8": ({"precision": "int8"}, lambda model: model.info.precision == "int8"),
    "calibrated": ({"precision": "int8"}, lambda model: model.info.precision == "int8"),
    "bf16": ({"precision": "bf16"}, lambda model: model.info.precision == "bf16"),
    "int4": ({"weights": "int4"}, lambda model: model.info.weights == "int4"),
    "state": ({"state": {"past": "present"}}, lambda model: "past" in model.variables),
    "streams": ({"marks": {"left": {"stream": "side"}}}, lambda model: model.info.streams > 1),
    "stages": ({"marks": {"join": {"stage": 1}}}, lambda model: model.info.stages == 2),
    "weight_pool": ({"weight_pool": 36 << 10}, lambda model: "prefetch" in {task.kind for task in model.info.tasks}),
    "keep_source": ({"keep_source": True}, lambda model: model.program.source),
    "tune": ({"tune": True}, bool),
    "cache": ({}, bool),
    "control flow": ({}, lambda model: any("inner" in task.nodes for task in model.info.tasks)),
    "host node": ({}, lambda model: model.info.host_nodes == ("halve",)),
}
LOWERED = {"int8", "calibrated", "bf16", "int4"}
HOMES = ["training", "save and load", "pickle", "session"]  # where the model comes from, in the order of use
BLOCKS = ["dump", "detect_overflow", "profile"]  # `with` blocks around the runs
RUNS = ["map", "workspace"]
TOOLS = ["compare", "report", "C export"]
FEATURES = [*OPTIONS, *HOMES, *BLOCKS, *RUNS, *TOOLS]

# Pairs that cannot be asked for: two values of one option, and tools that take a `Model`, which a session hides.
UNSAYABLE = [
    {"int8", "bf16"},
    {"calibrated", "bf16"},
    *({"session", other} for other in (*BLOCKS, *TOOLS, "map", "pickle")),
]

REFUSED = {
    ("dump", "profile"): (gearline.Error, "End that `with` block first"),
    ("detect_overflow", "profile"): (gearline.Error, "End that `with` block first"),
    ("map", "workspace"): (gearline.InvalidOption, "cannot share 'workspace'"),
    ("host node", "C export"): (gearline.Unsupported, "'halve' runs on the host engine"),
    ("host node", "training"): (gearline.Unsupported, "no gradient"),
    **{(name, "training"): (gearline.InvalidOption, "Export the trained model") for name in LOWERED - {"bf16"}},
    **{
        (name, "training"): (gearline.InvalidOption, "Export the trained model")
        for name in ("gears", "state", "streams", "stages", "weight_pool", "keep_source", "tune", "cache")
    },
}


class Case:
    def __init__(self, features):
        self.features, self.weights, self.source = frozenset(features), WEIGHTS, network(features)
        self.options = {"threads": 2 if self.features & {"streams", "stages"} else 1}
        for name in self.features & OPTIONS.keys():
            for option, value in OPTIONS[name][0].items():
                self.options[option] = self.options.get(option, {}) | value if isinstance(value, dict) else value
        if "preprocess" in features:  # which says the input's type and layout itself
            for option in "input_types", "input_layouts":
                self.options.pop(option, None)
        if "calibrated" in features:
            self.options["calibration"] = [feeds for feeds, _ in self.script()]
        if "cache" in features:
            self.options["cache"] = "cache"

    def script(self):
        """The feeds of three runs, and what each must give."""
        past = np.zeros((0, 32), np.float32)
        for batch in 3, 1, 3:
            x = PIXELS[batch]
            want = meaning(self.features, self.weights, x, past)
            if "preprocess" not in self.features:
                x = (x / 256).astype("f2" if "types" in self.features else "f4")
                x = x if "layouts" in self.features else x.transpose(0, 3, 1, 2)
            if "layouts" in self.features:
                want["map"] = want["map"].transpose(0, 2, 3, 1)
            yield {"x": x} if "state" in self.features else {"x": x, "past": past}, want
            past = want["present"].astype(np.float32)

    def check(self, got, want):
        assert {"y", "map"} <= got.keys() or got.keys() == {"h"}
        for name, x in got.items():
            assert x.shape == want[name].shape
            error = abs(x - want[name]).max() / abs(want[name]).max()
            assert error < (0.03 if self.features & LOWERED else 1e-5), name
            assert error > 1e-5 or not self.features & LOWERED or name == "map"

    def model(self):
        model = self.trained() if "training" in self.features else compiled(self.features & OPTIONS.keys())
        script = list(self.script())
        if "save and load" in self.features:
            if "state" in self.features:
                model.run(script[0][0])  # a file has the first values, not the present ones
            model.save("model.gear")
            model = gearline.load("model.gear", threads=self.options["threads"])
        if "pickle" in self.features:
            feeds, want = script.pop(0)
            self.check(model.run(feeds), want)  # a pickle has the present values
            model = pickle.loads(pickle.dumps(model))
        assert all(OPTIONS[name][1](model) for name in self.features & OPTIONS.keys())
        return model, script

    def trained(self):
        """The evaluator, after one step. The step is checked against the slope of the loss in some direction."""
        options = {name: x for name, x in self.options.items() if not name.startswith("output_")}
        self.trainer = trainer = Trainer(self.source, loss="mse", optimizer=SGD(0.01), **options)
        evaluator, (feeds, want) = trainer.evaluator(), next(self.script())
        loss = trainer.step(feeds | {"labels": np.ones((3, 32), np.float32)})["loss"]
        assert loss == pytest.approx(np.mean((want["y"] - 1) ** 2), rel=2**-8 if "bf16" in self.features else 1e-5)
        self.weights = dict(trainer.variables)
        moves = {name: x.astype(float) - WEIGHTS[name] for name, x in self.weights.items()}
        nearby = ({name: WEIGHTS[name] + side * x for name, x in moves.items()} for side in (-1e-4, 1e-4))
        before, after = (np.mean((meaning(self.features, w, PIXELS[3], feeds["past"])["y"] - 1) ** 2) for w in nearby)
        slope = sum(np.sum(x * x) for x in moves.values()) / 0.01
        assert (before - after) / 2e-4 == pytest.approx(slope, rel=2**-7 if "bf16" in self.features else 1e-3)
        trainer.export("trained.onnx")
        self.source = onnx.load("trained.onnx")
        if self.features & {"types", "layouts", "bf16"}:  # an evaluator has the model's own outputs and precision
            return gearline.compile(self.source, **self.options)
        return evaluator


@functools.cache
def compiled_once(features):
    case = Case(features)
    model = gearline.compile(case.source, **case.options)
    if "cache" in features and "host node" not in features:  # a file cannot tell that a Python function has changed
        (entry,) = Path("cache").glob("*.gear")
        written = entry.stat().st_ino
        model = gearline.compile(case.source, **case.options)
        assert [path.stat().st_ino for path in Path("cache").glob("*.gear")] == [written]
    return model


def compiled(features):
    model = compiled_once(frozenset(features))
    model.reset()
    return model


def run(case, model, script, runner):
    options = {}
    if "workspace" in case.features:
        options["workspace"] = np.empty(model.info.arena_bytes(n=3, seen=8) + 4096, np.uint8)
    items = [feeds for feeds, _ in script]
    results = model.map(items, **options) if "map" in case.features else (runner(x, **options) for x in items)
    for got, (_, want) in zip(results, script, strict=True):
        case.check(got, want)


def run_in_a_session(case, model, script):
    if "save and load" in case.features:
        source, options = "model.gear", {"threads": 1}
    else:
        source, options = case.source, case.options
    with gearline.Session(memory_limit=0) as session:  # so that it is unloaded after each run
        session.add("net", source, **options)
        run(case, model, script, functools.partial(session.run, "net"))


@contextlib.contextmanager
def dumped(case, model, script):
    with model.dump("dumps", layers=["dense"]) as dump:
        yield
    for step, (_, want) in enumerate(script):
        (path,) = [file.path for file in dump.files if file.step == step]
        case.check({"h": np.load(path)}, want)


@contextlib.contextmanager
def checked_for_overflow(case, model, script):
    with model.detect_overflow():
        yield
        if not case.features & {"preprocess", "types", "calibrated", "dump"}:  # which cannot feed so much, or clip it
            feeds = script[0][0]
            with pytest.raises(gearline.Overflow, match=r"conv|dense"):
                model.run(feeds | {"x": feeds["x"] * 3e38})


@contextlib.contextmanager
def profiled(case, model, script):
    with model.profile() as case.profile:
        yield
    assert len(case.profile.runs) == len(script)
    assert {"conv", "dense", "left"} <= {node for row in case.profile.rows for node in row.nodes}


def compared(case, model, script):
    feeds = script[-1][0] | {"past": script[-2][1]["present"].astype(np.float32)}
    reuse = case.features & {*HOMES, "tune"}
    result = compare(case.source, feeds, compiled=model if reuse else None, **case.options)
    assert result.first is None, result
    assert {"h", "y"} <= {layer.tensor for layer in result.layers}


def reported(case, model, script):
    save_report(model, "report.html", profile=getattr(case, "profile", None))
    page = Path("report.html").read_text("utf-8")
    assert all(f'"{node}"' in page for node in ("conv", "dense", "left"))


def exported(case, model, script):
    if model.info.system != "linux":
        pytest.skip("needs Linux")
    model.save("model.gear")
    gearline.export.export(gearline.load("model.gear").program, Path(), "model")
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    example = Path(__file__).parents[1] / "examples" / "run_model.c"
    subprocess.run(["cc", "-I.", example, "model.o", "-lm", "-pthread", "-o", "run"], check=True)
    for feeds, want in script[:1] if "state" in case.features else script:  # each process has the first values
        command = ["./run", "model.weights", str(case.options["threads"])]
        for name, x in feeds.items():
            x.tofile(name)
            command += [name, ",".join(map(str, x.shape))]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
        files = zip(model.outputs, map(str.split, lines), strict=True)
        case.check(
            {y.name: np.fromfile(path, y.dtype).reshape([*map(int, shape)]) for y, (path, *shape) in files}, want
        )


def use(features):
    case = Case(features)
    model, script = case.model()
    if "session" in features:
        run_in_a_session(case, model, script)
        return
    with contextlib.ExitStack() as blocks:
        for name, block in zip(BLOCKS, (dumped, checked_for_overflow, profiled), strict=True):
            if name in features:
                blocks.enter_context(block(case, model, script))
        run(case, model, script, model.run)
    for name, tool in zip(TOOLS, (compared, reported, exported), strict=True):
        if name in features:
            tool(case, model, script)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gearline.measure.tuning._SECONDS", 0)  # any variant must be right, so none needs a fair trial
    monkeypatch.setattr("gearline.measure.tuning.tuning_cache", lambda: DiskCache(tmp_path / "tuning", None))


@pytest.mark.parametrize(
    "pair", [pair for pair in itertools.combinations(FEATURES, 2) if set(pair) not in UNSAYABLE], ids=" + ".join
)
def test_a_pair_of_features(pair):
    error, reason = REFUSED.get(pair, (None, None))
    with pytest.raises(error, match=reason) if error else contextlib.nullcontext():
        use(pair)


@pytest.mark.parametrize(
    "features",
    [
        ("gears", "preprocess", "int8", "save and load"),
        ("gears", "preprocess", "calibrated", "C export"),
        ("gears", "state", "control flow", "host node", "streams", "stages", "map", "dump"),
        ("gears", "types", "layouts", "int4", "bf16", "state", "weight_pool", "keep_source", "cache", "pickle"),
        ("streams", "stages", "weight_pool", "control flow", "gears", "C export"),
    ],
    ids=" + ".join,
)
def test_many_features_at_once(features):
    use(features)


@pytest.mark.parametrize("option", [{"input_types": {"x": "f16"}}, {"input_layouts": {"x": "NHWC"}}], ids=str)
def test_an_input_that_is_fed_as_pixels_has_no_other_type_or_layout(option):
    with pytest.raises(gearline.InvalidOption, match="preprocess"):
        gearline.compile(network(()), **OPTIONS["preprocess"][0], **option)
