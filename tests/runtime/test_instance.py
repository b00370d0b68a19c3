import signal
from dataclasses import replace

import numpy as np
import pytest

from gearline import InternalError, InvalidInput, InvalidOption, OutOfMemory, Timeout
from gearline.program.record import Slot
from gearline.runtime.regions import PATIENCE
from tests.runtime.toy import Mode, Register, feeds, toy_executor, toy_program, vector


def assert_works(executor, n=4):
    np.testing.assert_array_equal(executor.run(feeds(n))["y"], np.arange(1, n + 1, dtype=np.float32), strict=True)


def plans(executor, n):
    return executor.run(feeds(n))["notes"][1]


def test_sizes_may_change_from_run_to_run():
    executor = toy_executor()
    for n in (0, 4, 4, 100_000, 0, 1, 1):
        assert_works(executor, n)


def test_results_are_new_arrays_in_the_graphs_order():
    executor = toy_executor()
    first, second = executor.run(feeds()), executor.run(feeds())
    assert list(first) == list(second) == ["y", "notes"]
    assert not np.shares_memory(first["y"], second["y"])


def test_a_run_with_the_last_runs_shapes_skips_planning():
    executor = toy_executor()
    assert [plans(executor, n) for n in (4, 4, 4, 5, 5, 4)] == [1, 1, 1, 2, 2, 3]


def test_memory_that_stays_far_too_large_is_given_back():
    executor = toy_executor()
    plans(executor, 1 << 20)
    assert [plans(executor, 4) for _ in range(PATIENCE + 2)] == [2] * PATIENCE + [3, 3]
    assert_works(executor)


def test_seeds_are_fresh_and_repeat_only_when_asked_to():
    def seeds(seed):
        executor = toy_executor(seed=seed)
        return [executor.run(feeds())["notes"][0] for _ in range(5)]

    assert len({*seeds(None), *seeds(None), *seeds(0), *seeds(1)}) == 20
    assert seeds(0) == seeds(0)


def test_a_fault_quotes_registers_and_leaves_the_instance_usable():
    executor = toy_executor()
    assert_works(executor, 7)
    with pytest.raises(InvalidInput, match="Node 'add' dislikes 7 elements"):
        executor.run(feeds(7, mode=Mode.FAULT))
    assert_works(executor, 7)


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_timeout_stops_an_endless_run(timeout):
    executor = toy_executor()
    with pytest.raises(Timeout):
        executor.run(feeds(mode=Mode.ENDLESS), timeout=timeout)
    assert_works(executor)


@pytest.mark.parametrize("timeout", [60, float("inf")])
def test_a_generous_timeout_changes_nothing(timeout):
    executor = toy_executor()
    assert [executor.run(feeds(), timeout=timeout)["y"].tolist() for _ in range(2)] == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_senseless_timeout_is_refused(timeout):
    with pytest.raises(InvalidOption, match="timeout"):
        toy_executor().run(feeds(), timeout=timeout)


@pytest.mark.linux
def test_ctrl_c_stops_an_endless_run():
    executor = toy_executor()
    assert_works(executor)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            executor.run(feeds(mode=Mode.ENDLESS))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_works(executor)


def test_a_run_beyond_the_machines_memory_is_refused():
    executor = toy_executor()
    huge = np.broadcast_to(np.float32(1), (1 << 40,))
    with pytest.raises(OutOfMemory):
        executor.run({"a": huge, "b": huge})
    assert_works(executor)


def test_out_is_written_in_place():
    executor, y = toy_executor(), np.zeros(4, np.float32)
    for _ in range(2):
        y[:] = 0
        assert executor.run(feeds(), out={"y": y})["y"] is y
        assert y.tolist() == [1, 2, 3, 4]
    assert executor.run(feeds())["y"] is not y


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": np.zeros(3, np.float32)}, r"must have shape \[4\]"),
        ({"y": np.zeros(4)}, "must have dtype float32"),
        ({"y": np.zeros(8, np.float32)[::2]}, "C-contiguous"),
        ({"y": np.frombuffer(bytes(16), np.float32)}, "writable"),
        ({"y": [0.0] * 4}, "must be a NumPy array"),
        ({"note": np.zeros(3, np.int64)}, "did you mean 'notes'"),
        ([np.zeros(4, np.float32)], "pass a dict"),
    ],
)
@pytest.mark.parametrize("warm", [False, True])
def test_out_must_be_exact(out, message, warm):
    executor = toy_executor()
    if warm:
        assert_works(executor)
    with pytest.raises(InvalidInput, match=message):
        executor.run(feeds(), out=out)
    assert_works(executor)


def test_out_may_not_overlap():
    given, shared = feeds(), np.zeros(3, np.int64)
    with pytest.raises(InvalidInput, match="overlaps input 'b'"):
        toy_executor().run(given, out={"y": given["b"]})
    with pytest.raises(InvalidInput, match=r"overlaps out\['notes'\]"):
        toy_executor().run(given, out={"notes": shared, "y": shared.view(np.float32)[:4]})


def test_a_host_call_gets_copies_and_may_return_any_layout():
    seen = []

    def reverse(values):
        seen.extend(values)
        return [values[0].astype(np.float64)[::-1]]

    assert toy_executor(reverse).run(feeds(mode=Mode.HOST))["y"].tolist() == [4, 3, 2, 1]
    assert seen[0].tolist() == [1, 2, 3, 4]  # though the arena has been overwritten since


@pytest.mark.parametrize(
    ("slot", "results", "error", "message"),
    [
        (vector("r", Register.RESULT, "m", Register.M), [np.zeros((2, 2))], InvalidInput, "odd.*rank is 2"),
        (vector("r", Register.RESULT, 3, Register.THREE), [np.zeros(4)], InvalidInput, "length 4, not 3"),
        (vector("r", Register.RESULT), [np.zeros(9)], InvalidInput, "length 9 .* imply 4"),
        (vector("r", Register.RESULT), [], InternalError, "gave 0 results"),
    ],
)
def test_a_host_calls_results_are_checked(slot, results, error, message):
    call = replace(toy_program().host_calls[0], outputs=(slot,))
    executor = toy_executor(lambda values: results, host_calls=(call,))
    with pytest.raises(error, match=message):
        executor.run(feeds(mode=Mode.HOST))
    assert_works(executor)


def test_opaque_values_pass_through_host_calls_and_to_outputs():
    program = toy_program()
    given, made = (Slot(name, None, None, None, n, "seq(tensor(float))") for n, name in enumerate(["given", "made"]))
    executor = toy_executor(
        lambda values: [values[0] * 2],
        inputs=(*program.inputs, given),
        outputs=(*program.outputs, made, replace(given, name="same")),
        host_calls=(replace(program.host_calls[0], inputs=(given,), outputs=(made,)),),
    )
    for value in (1, 2):
        item = np.float32([value])
        results = executor.run(feeds(mode=Mode.HOST, given=[item]))
        assert (results["made"], results["same"]) == ([item, item], [item])
        assert not np.shares_memory(results["same"][0], item)
