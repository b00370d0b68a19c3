"""`OrtValue` and `IOBinding`, over NumPy arrays: all memory here is the CPU's."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gearline.compat import exceptions
from gearline.runtime import dlpack
from gearline.runtime.arrays import Array


class OrtDevice:
    """The CPU, which is the only device."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        _check_device(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0

    def device_vendor_id(self) -> int:
        return 0


class OrtValue:
    """Shares the memory of the array it is made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(dlpack.from_dlpack(data))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return dlpack.to_dlpack(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        from gearline.onnx_io.boundary import tensor_text

        return tensor_text(self._array.dtype)

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return int(np_dtype_to_tensor_dtype(self._array.dtype))

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def update_inplace(self, values: Array | OrtValue) -> None:
        values = np.asarray(values)
        if (values.shape, values.dtype) != (self._array.shape, self._array.dtype):
            raise exceptions.InvalidArgument(
                f"The value is {self._array.dtype}{self.shape()}, and cannot take {values.dtype}{list(values.shape)}."
            )
        self._array[...] = values


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`."""

    def __init__(self, session: object = None) -> None:
        self._feeds: dict[str, Array] = {}
        self._targets: dict[str, Array | None] = {}  # None where each run makes a new array
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._feeds[name] = ortvalue.numpy()

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._feeds[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"Output {name!r} has a buffer_ptr, so it needs an element_type and a shape too.")
        else:
            self._targets[name] = _array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds = {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """There is no device to wait for."""


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise exceptions.InvalidArgument(f"Gearline runs on the device 'cpu', not {device_type!r}.")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or from ONNX's number for it."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    dtype: np.dtype[Any] = np.dtype(element_type)
    return dtype


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise exceptions.InvalidArgument(f"A tensor of shape {list(shape)} cannot lie at address 0.")
    if not size:
        return np.empty(shape, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)
