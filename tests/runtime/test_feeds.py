import pickle

import ml_dtypes
import numpy as np
import pytest

from gearline import InvalidInput
from gearline.program.record import Slot
from gearline.runtime.arrays import address_of
from gearline.runtime.feeds import Inputs
from tests.runtime.toy import feeds, toy_executor, toy_program

VALUES = np.float32([0, 1, 2, 3])


class OnlyDLPack:
    def __dlpack__(self, **options):
        return VALUES.__dlpack__(**options)

    def __dlpack_device__(self):
        return VALUES.__dlpack_device__()


def admitted(dtype, value):
    program = toy_program(inputs=(Slot("x", dtype, (), (), 0),), defaults={})
    return Inputs(program).arrays({"x": value})[0]


def opaque(slot, given):
    return Inputs(toy_program(inputs=(slot,), defaults={})).objects(given)[slot.address]


@pytest.mark.parametrize(
    "value",
    [
        np.repeat(VALUES, 2)[::2],
        np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1),
        np.frombuffer(VALUES.tobytes(), np.float32),
        VALUES.astype(">f4"),
        OnlyDLPack(),
        [0, 1, 2.0, 3],
        range(4),
    ],
    ids=["strided", "unaligned", "read-only", "byte-swapped", "dlpack", "list", "range"],
)
def test_any_layout_is_accepted(value):
    assert toy_executor().run(feeds(a=value))["y"].tolist() == [1, 2, 3, 4]


def test_a_dense_array_is_used_in_place():
    assert address_of(admitted("float32", VALUES)) == VALUES.ctypes.data


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("int64", np.int64(3), 3),
        ("int64", np.array(3, np.longlong), 3),
        ("int32", [], []),
        ("uint64", [2**64 - 1], [2**64 - 1]),
        ("bool", [0, 1], [False, True]),
        ("float16", float("inf"), float("inf")),
        ("bfloat16", [1.5], [1.5]),
        ("bfloat16", np.array([1.5], ml_dtypes.bfloat16), [1.5]),
        ("int4", [-8, 7], [-8, 7]),
    ],
)
def test_conversions_that_keep_values(dtype, value, expected):
    array = admitted(dtype, value)
    assert (array.dtype.name, array.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float32", np.zeros(2), "must have dtype float32, but has float64"),
        ("int64", np.int32(1), "must have dtype int64, but has int32"),
        ("int64", [1.0, 2.5], "cannot hold the float64 values"),
        ("int64", [2**63], f"cannot hold the value {2**63}"),
        ("uint8", [3, -1], "cannot hold the value -1"),
        ("int8", 200, "cannot hold the value 200"),
        ("int4", [8], "cannot hold the value 8"),
        ("bool", [2], "cannot hold the value 2"),
        ("float16", [1e6], "cannot hold the value 1000000"),
        ("float32", ["one"], "cannot hold"),
        ("float32", [1j], "cannot hold"),
        ("float32", [[1], [2, 3]], "does not form an array"),
        ("float32", None, "not None"),
        ("float32", "text", "not str"),
    ],
)
def test_wrong_types_are_refused(dtype, value, message):
    with pytest.raises(InvalidInput, match=f"Input 'x' .*{message}"):
        admitted(dtype, value)


def test_true_reaches_kernels_as_one():
    assert admitted("bool", np.uint8([0, 1, 255]).view(bool)).view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": VALUES}, "Input 'b' is missing"),
        ({"a": VALUES, "b": VALUES, "mod": 0}, "no input 'mod': did you mean 'mode'"),
        ({"a": VALUES, "b": VALUES, "mode": 0, "extra": 0}, "no input 'extra'"),
        ([VALUES, VALUES, 0], "pass a dict, not list"),
        ({"a": VALUES, "b": VALUES[:3]}, "'b' has n = 3 on axis 0, but 'a' has 4"),
        ({"a": VALUES[None], "b": VALUES}, r"must have shape \[n\], but has \[1, 4\]"),
        (feeds(9), "n is 9, and must be at most 8"),
        (feeds(0), "n is 0, and must be at least 1"),
    ],
)
def test_wrong_names_and_shapes_are_refused_and_harm_nothing(given, message):
    executor = toy_executor(ranges={"n": (1, 8)})
    executor.run(feeds())
    with pytest.raises(InvalidInput, match=message):
        executor.run(given)
    assert executor.run(feeds())["y"].tolist() == [1, 2, 3, 4]


def test_strings_become_object_arrays_of_str():
    slot = Slot("x", "object", (2,), None, 0)
    for value in (["é", "b"], np.array(["é", "b"]), ["é".encode(), b"b"]):
        array = opaque(slot, {"x": value})
        assert (array.dtype, array.tolist()) == (object, ["é", "b"])
    for value, message in ([1, 2], "must hold strings"), (["a"], "length 1, not 2"), ([b"\xff", b""], "not UTF-8"):
        with pytest.raises(InvalidInput, match=message):
            opaque(slot, {"x": value})


def test_other_opaque_inputs():
    optional = Slot("x", "float32", None, None, 0, "optional(tensor(float))")
    assert opaque(optional, {}) is None
    assert opaque(optional, {"x": None}) is None
    with pytest.raises(InvalidInput, match="must have dtype float32"):
        opaque(optional, {"x": np.zeros(1)})
    with pytest.raises(InvalidInput, match="pass a list"):
        opaque(Slot("x", None, None, None, 0, "seq(tensor(float))"), {"x": VALUES})


def test_floats_are_never_advised_to_be_cast_to_pixels():
    executor = toy_executor(inputs=(Slot("x", "uint8", (), (), 0),), defaults={})
    with pytest.raises(InvalidInput, match=r"has float32\. Pass whole numbers: pixels as they are, from 0 to 255\.$"):
        executor.run({"x": np.float32(0.5)})


def test_an_unpickled_array_needs_no_closer_look(monkeypatch):
    inputs, given = Inputs(toy_program(inputs=(Slot("x", "float32", (2,), (20,), 21),), defaults={})), np.ones(2, "f")
    monkeypatch.delattr("gearline.runtime.feeds.as_tensor")
    copy = pickle.loads(pickle.dumps(given))
    assert inputs.arrays({"x": copy})[0] is copy
