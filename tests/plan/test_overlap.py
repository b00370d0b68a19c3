"""Streams, groups, stages and the weight pool, in compiled models."""

import contextlib
import functools
import itertools
import random
import threading

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import gearline
from gearline.compiler import stages
from gearline.graph import dims
from gearline.plan import emitter
from gearline.program.abi import Context, Status
from gearline.runtime import context, executor, instance
from gearline.system.memory import allocate
from tests.plan.checker import check_streams
from tests.support import assert_same, parse

X = np.random.default_rng(0).standard_normal((16, 64), np.float32)
LAYER = 64 * 64 * 4


def model_of(nodes, outputs, inputs=(), **constants):
    """Its nodes are named after their outputs, and its first input is `x`."""
    for node in nodes:
        node.name = node.output[0]
    declared = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 64]), *inputs]
    initializers = [numpy_helper.from_array(data, name) for name, data in constants.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("test.streams", 1)]
    return helper.make_model(helper.make_graph(nodes, "g", declared, results, initializers), opset_imports=imports)


def chains(count, length):
    """Products named a0, a1, ..., b0, ..., whose ends are added up."""
    rng, nodes, weights, letters = np.random.default_rng(1), [], {}, "abcdefgh"[:count]
    for letter, i in itertools.product(letters, range(length)):
        weights[f"w{letter}{i}"] = rng.standard_normal((64, 64), np.float32) / 8
        nodes.append(helper.make_node("MatMul", [f"{letter}{i - 1}" if i else "x", f"w{letter}{i}"], [f"{letter}{i}"]))
    nodes.append(helper.make_node("Sum", [f"{letter}{length - 1}" for letter in letters], ["y"]))
    return model_of(nodes, ["y"], **weights)


def tasks_by_node(model):
    return {node: task for task in model.info.tasks if task.kind != "prefetch" for node in task.nodes}


def same_bits(model, source, feeds):
    want = gearline.compile(source, streams=1, threads=1).run(feeds)
    for _ in range(3):
        assert_same(list(model.run(feeds).values()), list(want.values()), 0, 0)


@pytest.mark.parametrize(("streams", "threads", "used"), [(1, 2, 1), (2, 1, 2), (2, 2, 2), (None, 2, 4)])
def test_chains_of_small_products_overlap(streams, threads, used):
    model = gearline.compile(chains(8, 20), dims={"n": 16}, streams=streams, threads=threads)
    assert (model.info.streams, model.info.events > 0) == (used, used > 1)
    same_bits(model, chains(8, 20), {"x": X})
    with model.profile() as profile:
        model.run({"x": X})
    assert set(profile.runs[0].events[:, 0]) == set(range(len(model.info.tasks)))


def test_a_plan_with_one_stream_has_no_code_for_more():
    model = gearline.compile(chains(1, 40), streams=4)
    assert (model.info.streams, model.info.events) == (1, 0)
    assert "gearline_join" not in model.program.image.symbols


def test_labels_in_metadata_part_what_would_be_fused_and_survive_saving(tmp_path):
    source = parse(
        "g (float[n, 64] x) => (float[] y) { [a] a = Exp(x) [b] b = Abs(x) [c] c = Neg(a) [y] y = Add(b, c) }"
    )
    for node, label in zip(source.graph.node, ["left", "right", "left"], strict=False):
        node.metadata_props.add(key="gearline.stream", value=label)
    gearline.compile(source).save(tmp_path / "m.gear")
    model = gearline.load(tmp_path / "m.gear")
    tasks = tasks_by_node(model)
    assert tasks["a"] is tasks["c"]
    assert (model.info.streams, model.info.events, len({tasks[name].stream for name in "aby"})) == (3, 2, 3)
    assert {model.info.tasks[n] for n in tasks["y"].waits} == {tasks["a"], tasks["b"]}
    same_bits(model, source, {"x": X})
    assert [gearline.compile(source, streams=most).info.streams for most in (1, 2)] == [1, 2]


def test_groups_get_streams_and_their_members_take_turns():
    marks = {"a0": {"group": "g"}, "b0": {"group": "g"}, "c0": {"group": "h"}, "d0": {"group": "g", "stream": "s"}}
    model = gearline.compile(chains(4, 1), marks=marks)
    a, b, c, d = (tasks_by_node(model)[name] for name in marks)
    assert a.stream == b.stream
    assert len({b.stream, c.stream, d.stream}) == 3
    assert ([model.info.tasks[n] for n in d.waits], c.waits) == ([b], ())
    same_bits(model, chains(4, 1), {"x": X})


@pytest.mark.parametrize("flag", [True, False])
def test_a_member_in_a_branch_that_is_not_taken_is_not_waited_for(flag):
    source = parse("""g (float[n, 64] x, bool flag) => (float[] y) {
        z = If(flag) <then_branch = t () => (float[] u) { [a] a = Exp(x) [b] b = Abs(x) u = Add(a, b) },
                      else_branch = e () => (float[] v) { v = Neg(x) }>
        [c] c = Relu(z) [d] d = Tanh(z) y = Mul(c, d) }""")
    model = gearline.compile(source, marks={name: {"group": group} for name, group in zip("abcd", "ghgh", strict=True)})
    assert model.info.streams == 3
    same_bits(model, source, {"x": X, "flag": np.array(flag)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streams": 0}, "streams must be a positive integer"),
        ({"weight_pool": 1.5}, "weight_pool must be a positive integer"),
        ({"weight_pool": LAYER - 1}, "Node 'a0' needs 16,384 bytes"),
        ({"marks": ["a0"]}, "must be a dict"),
        ({"marks": {"a9": {"stream": "s"}}}, "'a9', which this model does not have"),
        ({"marks": {"a0": {"lane": 1}}}, "some of the keys"),
        ({"marks": {"a0": {"stream": ""}}}, "A label is a name or a number"),
        ({"marks": {"a0": {"stage": -1}}}, "not a whole number"),
        ({"marks": {"a0": {"stage": 1}, "a2": {"stage": 0}}}, "'a2' is in stage 0, but needs the result of 'a0'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(gearline.InvalidOption, match=message):
        gearline.compile(chains(1, 3), **options)


def test_a_bad_stage_in_metadata_is_the_models_fault():
    source = chains(1, 1)
    source.graph.node[0].metadata_props.add(key="gearline.stage", value="first")
    with pytest.raises(gearline.InvalidModel, match="Node 'a0' has the stage 'first'"):
        gearline.compile(source)


def test_tasks_are_sorted_by_stage():
    model = gearline.compile(chains(2, 3), marks={"a1": {"stage": 3}, "b2": {"stage": 7}})
    found = {name: task.stage for name, task in tasks_by_node(model).items()}
    assert found == {"a0": 0, "b0": 0, "b1": 0, "a1": 3, "a2": 3, "b2": 7, "y": 7}
    assert ([task.stage for task in model.info.tasks], model.info.stages) == (
        sorted(t.stage for t in model.info.tasks),
        3,
    )
    same_bits(model, chains(2, 3), {"x": X})


def test_stages_overlap_successive_items_and_hold_one_each():
    count, entered, inside = 6, ([], []), (threading.Lock(), threading.Lock())
    started = [threading.Event() for _ in range(count + 1)]
    started[count].set()

    def visit(x, stage):
        item = int(x[0, 0])
        assert inside[stage].acquire(blocking=False)
        entered[stage].append(item)
        assert started[item + 1].wait(20) if stage else started[item].set() is None
        inside[stage].release()
        return x

    gearline.register_op("Visit", domain="test.streams", shapes=lambda x, stage: (x.dtype, x.shape), function=visit)
    nodes = [
        helper.make_node("Visit", [x], [y], domain="test.streams", stage=n) for n, (x, y) in enumerate(["xa", "ay"])
    ]
    with gearline.compile(model_of(nodes, ["y"]), marks={"a": {"stage": 0}, "y": {"stage": 1}}) as model:
        results = list(model.map({"x": np.full((1, 64), item, np.float32)} for item in range(count)))
    assert [int(result["y"][0, 0]) for result in results] == entered[0] == entered[1] == list(range(count))


@pytest.mark.parametrize(("streams", "threads"), [(None, 1), (None, 2), (1, 1)])
def test_a_pool_gives_the_same_bits_from_memory_a_file_and_a_buffer(tmp_path, streams, threads):
    source, path = chains(2, 10), tmp_path / "m.gear"
    compiled = gearline.compile(source, weight_pool=3 * LAYER + 100, streams=streams, threads=threads)
    compiled.save(path)
    private = allocate(path.stat().st_size)
    private[:] = path.read_bytes()
    copies = [(gearline.load(given), True) for given in (path, private)]
    in_place = (gearline.load(path, mmap=True), True), (gearline.load(private, mmap=True), False)
    for model, lets_go in (compiled, False), *copies, *in_place:
        same_bits(model, source, {"x": X})
        assert bool(model._executor._instances[0].words[Context.RELEASE]) == lets_go
    assert compiled.info.streams == (streams or 2)
    assert 3 * LAYER <= compiled.info.arena_bytes(n=1) < 4 * LAYER


def test_a_pools_events_do_not_grow_with_the_layers_and_tables_stay_outside():
    assert [gearline.compile(chains(1, n), weight_pool=2 * LAYER).info.events for n in (5, 40)] == [2, 2]
    nodes = [helper.make_node("Gather", ["table", "i"], ["row"]), helper.make_node("Softmax", ["row"], ["y"])]
    index = helper.make_tensor_value_info("i", TensorProto.INT64, [2])
    source, feeds = model_of(nodes, ["y"], [index], table=np.tile(X, (64, 1))), {"x": X, "i": np.array([3, 1000])}
    model = gearline.compile(source, weight_pool=64)
    same_bits(model, source, feeds)
    with model.profile() as profile:
        model.run(feeds)
    assert [row.bytes for row in profile.rows] == [2 * 2 * 64 * 4 + 2 * 8]


def test_a_fault_of_the_very_first_task_is_reported_from_its_own_stream():
    source = parse("g (float[4] x, int64[1] i) => (y) { [lookup] a = Gather(x, i) y = Add(a, x) }")
    model = gearline.compile(source, marks={"lookup": {"stream": "side"}}, threads=1)
    with pytest.raises(gearline.InvalidInput, match="Node 'lookup': index 7 is out of range"):
        model.run({"x": np.ones(4, np.float32), "i": [7]})


def test_variables_are_overwritten_after_all_streams_and_without_a_pause(monkeypatch):
    monkeypatch.setattr(stages, "declare_variables", functools.partial(stages.declare_variables, overwrite=True))
    source = parse("""g (float[4] x, int64[1] i, float[4] a, float[4] b) => (y, next_a, next_b) {
        [lookup] y = Gather(x, i) next_a = Add(a, x) next_b = Sub(b, x) }""")
    state, x = {"a": "next_a", "b": "next_b"}, np.ones(4, np.float32)
    model = gearline.compile(source, state=state, marks={"lookup": {"stream": "side"}}, threads=1)
    with pytest.raises(gearline.InvalidInput):
        model.run({"x": x, "i": [4]})
    assert_same([model.variables["a"], model.variables["b"]], [0 * x, 0 * x])

    pauses, answer = [], instance.Instance._answer
    monkeypatch.setattr(instance, "SLICE_NANOSECONDS", 1)
    monkeypatch.setattr(instance.Instance, "_answer", lambda *args: (pauses.append(args[-1]), answer(*args)))
    model.run({"x": x, "i": [3]}, timeout=30)
    assert_same([model.variables["a"], model.variables["b"]], [x, -x])
    assert pauses.count(Status.SLICE_OVER) == 2  # one before the run starts, and one after the lookup


def delay(k, x, rounds, y, *, number):
    """Copies `x` after a wait that comes with the feeds, so that a task that starts early reads stale bytes."""
    for (row,) in k.grid([x.shape[0]], cost=2048):
        spins, zero = rounds.load((number,)), k.variable(x.load((row, 0)) * 0)
        k.check(spins >= 0, spins, "cannot wait for ", None, " rounds")
        for _ in k.loop(k.index(spins)):
            zero.set(zero.get() * zero.get())
        for column in k.vectors(64):
            y.store((row, column), x.load((row, column)) + zero.get())


def random_model(rng):
    """Gives it with its marks."""
    nodes, names, weights, delays = [], ["x"], {}, []
    for n in range(30):
        a, b, y = rng.choice(names[-6:]), rng.choice(names), f"v{n}"
        if (kind := rng.choice(["Delay", "Delay", "MatMul", "Sub", "Concat"])) == "Delay":
            nodes.append(helper.make_node(kind, [a, "rounds"], [y], domain="test.streams", number=len(delays) % 4))
            delays.append(y)
        elif kind == "Sub":
            nodes.append(helper.make_node(kind, [a, b], [y]))
        else:
            if kind == "Concat":
                nodes.append(helper.make_node(kind, [a, b], [a := f"c{n}"], axis=1))
            weights[f"w{n}"] = np.random.default_rng(n).standard_normal((64 << (kind == "Concat"), 64), np.float32) / 8
            nodes.append(helper.make_node("MatMul", [a, f"w{n}"], [y]))
        names.append(y)
    unread = sorted(set(names) - {name for node in nodes for name in node.input})
    nodes.append(helper.make_node("Sum", unread, ["y"]))
    marks = {name: {rng.choice(["stream", "group"]): rng.randrange(4)} for name in names[1:] if rng.random() < 0.8}
    marks["y"] = {"stage": rng.randrange(2)}
    rounds = helper.make_tensor_value_info("rounds", TensorProto.INT64, [4])
    return model_of(nodes, ["y", names[15]], [rounds], **weights), marks


@pytest.mark.parametrize("seed", range(10))
def test_random_plans_under_random_delays_neither_race_nor_hang(seed, monkeypatch):
    gearline.register_op("Delay", domain="test.streams", shapes=lambda x, *_, number: (x.dtype, x.shape), kernel=delay)
    rng, lay_out = random.Random(seed), emitter.lay_out
    source, marks = random_model(rng)

    def checked_layout(uses, buffers, order):
        layout = lay_out(uses, buffers, order)
        starts, _ = layout.offsets(dims.typical, int.__add__, lambda ends: max(ends, default=0))
        check_streams(uses, order, {x: range(at, at + dims.typical(x.size)) for x, at in starts.items()})
        return layout

    monkeypatch.setattr(emitter, "lay_out", checked_layout)
    monkeypatch.setattr(executor, "usable_cpus", lambda: 4)  # threads that lose their CPU are a delay too
    for module in context, instance:  # for odd seeds, the run pauses after every task
        monkeypatch.setattr(module, "SLICE_NANOSECONDS", 1 if seed % 2 else 20_000_000)
    options = {"marks": marks, "weight_pool": 5 * LAYER if seed % 3 == 0 else None}
    model = gearline.compile(source, streams=rng.choice([2, 3, 8]), threads=rng.randint(2, 4), **options)
    alone = gearline.Model(model.program, 1)
    serial = gearline.compile(source, streams=1, threads=1)
    assert model.info.streams > 1

    def outcome(model, feeds, timeout=None):
        try:
            return [y.tobytes() for y in model.run(feeds, timeout=timeout).values()]
        except gearline.InvalidInput as error:
            return str(error)

    for _ in range(25):
        x = np.random.default_rng(rng.getrandbits(32)).standard_normal((rng.choice([0, 1, 3, 24]), 64), np.float32)
        rounds = np.array(
            [rng.choice([0, 0, 500, 5000]) if rng.random() < 0.9 else -rng.randint(1, 9) for _ in range(4)]
        )
        quick = {"x": x, "rounds": np.minimum(rounds, 0)}
        want = outcome(serial, quick)
        if rng.random() < 0.2:
            with contextlib.suppress(gearline.Timeout):
                outcome(model, {"x": x, "rounds": rounds}, 1e-4)
        assert outcome(model, {"x": x, "rounds": rounds}, 30) == outcome(alone, quick) == want
