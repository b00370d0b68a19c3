import gc
import weakref

import numpy as np
import pytest

import gearline
from gearline.runtime import dlpack
from gearline.runtime.arrays import dtype_named
from tests.support import parse


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return dlpack.to_dlpack(self.array, **options)


class OldProducer(Producer):
    def __dlpack__(self, *, stream=None):
        return dlpack.to_dlpack(self.array)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float32", "bool"])
def test_a_strided_tensor_crosses_without_a_copy(kind, name):
    given = np.arange(6).reshape(2, 3).astype(dtype_named(name)).T
    got = dlpack.from_dlpack(kind(given))
    assert (got.dtype, got.tolist()) == (given.dtype, given.tolist())
    assert np.shares_memory(got, given)


def test_the_structures_describe_the_array():
    array = np.zeros((2, 3), dtype_named("bfloat16"))[:, ::2]
    capsule = dlpack.to_dlpack(array)
    tensor = dlpack.tensor_in(capsule)
    assert (tensor.data + tensor.byte_offset, tensor.device.device_type) == (array.ctypes.data, dlpack.CPU)
    assert (tensor.shape[: tensor.ndim], tensor.strides[: tensor.ndim]) == ([2, 2], [3, 2])
    assert (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes) == (4, 16, 1)


def test_the_memory_lives_just_as_long_as_its_consumer():
    given = np.ones(3, dtype_named("bfloat16"))
    alive, got = weakref.ref(given), dlpack.from_dlpack(Producer(given))
    del given
    assert alive() is not None
    del got
    gc.collect()
    assert alive() is None


def test_a_model_takes_bfloat16_and_refuses_what_is_no_capsule():
    model = gearline.compile(parse("g (bfloat16[n] x) => (y) { y = Cast<to = 1>(x) }"))
    assert model.run({"x": Producer(np.array([1, 2], dtype_named("bfloat16")))})["y"].tolist() == [1, 2]
    with pytest.raises(gearline.InvalidInput, match="DLPack capsule"):
        model.run({"x": type("Broken", (), {"__dlpack__": lambda self, **options: 1})()})
