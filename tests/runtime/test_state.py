import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import gearline
from gearline import InvalidInput, InvalidOption, Timeout
from tests.support import assert_same, parse

COUNTER = "g (int64 step, int64 n) => (int64 before, int64 next) { before = Identity(n) next = Add(n, step) }"
# The lookup comes after the append, so an index out of range fails a run that has written rows already.
CACHE = """
g (float[batch, new, 2] x, int64[1] i, float[batch, past, 2] past, int64 runs) => (y, present, later)
<int64 one = {1}> {
    doubled = Add(x, x)
    present = Concat<axis = 1>(past, doubled)
    y = Gather<axis = 1>(present, i)
    later = Add(runs, one)
}"""
STATE = {"past": "present", "runs": "later"}


def compiled(text, state, **options):
    return gearline.compile(parse(text), state=state, threads=1, **options)


def rows(count, start=0, batch=1):
    return np.arange(start, start + 2 * count * batch, dtype=np.float32).reshape(batch, count, 2)


def feeds(x, i=0):
    return {"x": x, "i": [i]}


@pytest.fixture(scope="module")
def shared_cache():
    return compiled(CACHE, STATE)


@pytest.fixture
def cache(shared_cache):
    shared_cache.reset()
    return shared_cache


def test_a_counter_is_read_written_and_reset():
    model = compiled(COUNTER, {"n": "next"})
    assert ([x.name for x in model.inputs], [y.name for y in model.outputs]) == (["step"], ["before"])
    assert [model.run({"step": step}) for step in (2, 3, 4)] == [{"before": 0}, {"before": 2}, {"before": 5}]
    model.variables["n"] += 10
    assert dict(model.variables) == {"n": 19}
    model.reset()
    assert model.run({"step": 1}) == {"before": 0}


def test_a_next_value_that_is_asked_for_is_returned_and_is_the_callers_own():
    model = compiled(COUNTER, {"n": "next"}, outputs=["next"])
    model.run({"step": 2})["next"][...] = 99
    assert model.run({"step": 1}) == {"next": 3}


def test_an_initializer_is_the_first_value():
    model = compiled("g (int64 step, int64 n) => (next) <int64 n = {7}> { next = Add(n, step) }", {"n": "next"})
    assert model.run({"step": 1}) == {}
    assert (model.variables["n"], model.new_state()["n"]) == (8, 7)


def test_a_cache_starts_empty_and_takes_its_batch_from_the_first_run(cache):
    assert cache.variables["past"].shape == (0, 0, 2)
    assert_same(cache.run(feeds(rows(2, batch=3), -1))["y"], 2 * rows(2, batch=3)[:, 1:])
    with pytest.raises(InvalidInput, match=r"'past' has batch = 3 on axis 0, but input 'x' has 1.*Reset"):
        cache.run(feeds(rows(1)))
    cache.reset()
    assert cache.run(feeds(rows(1)))["y"].shape == (1, 1, 2)


def test_a_growing_cache_moves_only_when_its_buffer_doubles(cache):
    buffers = []
    for n in range(300):
        cache.run(feeds(rows(1, 2 * n)))
        buffers.append(cache.variables._cells["past"].buffer)
    assert_same(cache.variables["past"], 2 * rows(300))
    assert len(set(map(id, buffers))) == 6


@pytest.mark.parametrize("count", [1, 100])
def test_a_failed_or_timed_out_run_changes_nothing(cache, count):
    cache.run(feeds(rows(3)))
    with pytest.raises(InvalidInput, match="index 500 is out of range"):
        cache.run(feeds(rows(count, 50), 500))
    with pytest.raises(Timeout):
        cache.run(feeds(rows(count, 50)), timeout=0)
    assert_same([cache.variables["past"], cache.variables["runs"]], [2 * rows(3), np.int64(1)])
    cache.run(feeds(rows(1, 6)), timeout=60)
    assert_same(cache.variables["past"], 2 * rows(4))


def test_waiting_for_a_state_counts_toward_the_timeout(cache):
    errors = []

    def run():
        with pytest.raises(Timeout) as caught:
            cache.run(feeds(rows(1)), timeout=0.01)
        errors.append(caught.value)

    with cache.variables._lock:
        (thread := threading.Thread(target=run)).start()
        thread.join()
    assert len(errors) == 1


@pytest.mark.parametrize(
    "clone", [gearline.State.copy, copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_copies_go_their_own_ways(cache, clone):
    state = cache.new_state()
    cache.run(feeds(rows(4)), state=state)
    fork = clone(state)
    fork.truncate(2)
    cache.run(feeds(rows(1, 100)), state=fork)
    cache.run(feeds(rows(1, 8)), state=state)
    assert_same(state["past"], 2 * rows(5))
    assert_same(fork["past"], 2 * np.concatenate([rows(2), rows(1, 100)], 1))
    assert (fork["runs"], cache.variables["runs"]) == (2, 0)


def test_values_are_copied_in_and_out(cache):
    cache.variables["past"] = given = rows(3)
    given[...] = cache.variables["past"][...] = -1
    cache.run(feeds(rows(1, 6) / 2))
    assert_same(cache.variables["past"], rows(4))


def test_concurrent_runs_on_one_state_lose_nothing(cache):
    def work(number):
        for _ in range(50):
            cache.run(feeds(np.full((1, 1, 2), number, np.float32)))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert cache.variables["runs"] == 200
    assert np.bincount(cache.variables["past"].astype(int).ravel()).tolist() == [100, 0, 100, 0, 100, 0, 100]


def test_a_saved_model_keeps_its_variables_without_the_compiler(cache, tmp_path):
    cache.run(feeds(rows(5)))
    cache.save(tmp_path / "m.gear")
    script = """
import sys, gearline
model = gearline.load(sys.argv[1], threads=1)
for _ in range(2):
    model.run({"x": [[[1, 2]]], "i": [0]})
print(model.variables["past"].tolist(), {"onnx", "llvmlite", "gearline.compiler"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "m.gear"], capture_output=True, text=True)
    assert done.stdout == "[[[2.0, 4.0], [2.0, 4.0]]] set()\n", done.stderr


def test_models_share_a_state_by_name(cache):
    reader = compiled("g (float[1, n, 2] past) => (y) { y = ReduceSum<keepdims = 0>(past) }", {"past": "past"})
    cache.run(feeds(rows(2)))
    assert reader.run({}, state=cache.variables) == {"y": 12}
    cache.run(feeds(rows(1, 4)))
    assert_same(cache.variables["past"], 2 * rows(3))

    other = compiled("g (float runs) => (y) { y = Neg(runs) }", {"runs": "y"})
    with pytest.raises(InvalidOption, match=r"'runs' is int64\[\] in the state, but float32\[\] in this model"):
        other.run({}, state=cache.variables)


def test_bounds_profiles_and_arena_sizes_work_with_state():
    model = compiled(CACHE, STATE, dims={"past": (0, 2), "batch": 1})
    assert model.info.arena_bytes(new=1) == model.info.arena_bytes(new=1, past=0)
    with model.profile() as profile:
        model.run(feeds(rows(3)))
    assert len(profile.runs) == 1
    with pytest.raises(InvalidInput, match="past is 3, and must be at most 2"):
        model.run(feeds(rows(1)))


def test_a_length_that_no_input_gives_must_be_assigned():
    model = compiled("g (float[n] h) => (y) { y = Neg(h) }", {"h": "y"})
    with pytest.raises(InvalidInput, match="no input gives its dim 'n'"):
        model.run({})
    model.variables["h"] = [1, 2]
    model.run({})
    assert model.variables["h"].tolist() == [-1, -2]


def test_a_next_value_that_does_not_fit_fails_the_run():
    model = compiled("g (float[n] x, float[2] h) => (y, z) { y = Neg(x) z = Neg(h) }", {"h": "y"})
    model.run({"x": [1, 2]})
    with pytest.raises(InvalidInput, match=r"next value of variable 'h' must have shape \[2\], but has \[3\]"):
        model.run({"x": [1, 2, 3]})
    assert model.variables["h"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda m: m.run(feeds(rows(1)) | {"past": rows(1)}), InvalidInput, "'past' is a variable, and is not fed"),
        (lambda m: m.run({"x": rows(1)}), InvalidInput, r"'i' is missing. The model's inputs are \['x', 'i'\]"),
        (lambda m: m.run([]), InvalidInput, "pass a dict"),
        (lambda m: m.run(feeds(np.float32(1))), InvalidInput, "Input 'x' must have shape"),
        (lambda m: m.run(feeds(rows(1)), out={"present": rows(1)}), InvalidInput, r"outputs are \['y'\]"),
        (lambda m: m.run(feeds(rows(1)), state={}), InvalidOption, "new_state"),
        (lambda m: m.run(feeds(rows(1)), timeout=-1), InvalidOption, "timeout must be"),
        (lambda m: m.variables.update({"runs": 9, "pats": rows(1)}), InvalidInput, "did you mean 'past'"),
        (lambda m: m.variables.update({"past": np.zeros((1, 1, 2))}), InvalidInput, "must have dtype float32"),
        (lambda m: m.variables.update({"past": rows(1)[0]}), InvalidInput, "Variable 'past' must have shape"),
        (lambda m: m.variables["pats"], KeyError, "pats"),
        (lambda m: m.variables.truncate(3), InvalidInput, "its length is 2"),
        (lambda m: m.variables.truncate(-1), InvalidInput, "not negative"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(cache, mistake, error, message):
    cache.run(feeds(rows(2)))
    with pytest.raises(error, match=message):
        mistake(cache)
    assert_same([cache.variables["past"], cache.variables["runs"]], [2 * rows(2), np.int64(1)])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (["past"], "must map inputs to outputs"),
        ({"p*": "present"}, "equally many"),
        ({"cache.*": "present.*"}, r"state names 'cache.\*', which this model does not have"),
        ({"past": "presnt"}, "nearest are: .'present'"),
        ({"past": "later"}, r"it is int64\[\], which does not fit float32"),
        ({"past": "present", "pas*": "presen*x"}, "presentx"),
        ({"past": "y", "pas*": "presen*"}, "two next values"),
    ],
)
def test_bad_state_options(state, message):
    with pytest.raises(InvalidOption, match=message):
        compiled(CACHE, state)


def test_a_model_without_variables_refuses_a_state(cache):
    model = compiled(COUNTER, None)
    assert len(model.variables) == 0
    with pytest.raises(InvalidOption, match="has no variables"):
        model.run({"step": 1, "n": 1}, state=cache.new_state())
