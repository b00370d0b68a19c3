"""DLPack, by which libraries share tensors: its C structures, and exchange with NumPy for the types that NumPy lacks.

NumPy's own DLPack support refuses bfloat16 and float8. So such a tensor crosses it as unsigned integers of that width.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from gearline.runtime.arrays import Array, DType, dtype_named

CPU = 1  # a value of `DLDevice.device_type`
MAJOR_VERSION = 1
# The names of capsules. A consumer that takes over the call of the deleter puts "used_" before the name.
CAPSULE, VERSIONED_CAPSULE = b"dltensor", b"dltensor_versioned"

# For each element type, DLPack's code and its number of bits.
_NUMPY_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bool": (6, 8),
}
_NARROW_TYPES = {
    "bfloat16": (4, 16),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_TYPES = _NUMPY_TYPES | _NARROW_TYPES
_NAMES = {(code, bits, 1): name for name, (code, bits) in _TYPES.items()}


class DLDevice(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(ctypes.Structure):
    """Describes a tensor. Strides count elements, and before DLPack 1.2 may be null for a dense one."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", DLDevice),
        ("ndim", ctypes.c_int32),
        ("dtype", DLDataType),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # it takes the address of the managed tensor


class DLManagedTensor(ctypes.Structure):
    _fields_ = (("dl_tensor", DLTensor), ("manager_ctx", ctypes.c_void_p), ("deleter", Deleter))


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


# Prototypes of our own: setting types on `ctypes.pythonapi`'s functions would change them for other libraries.
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: object) -> DLTensor:
    """The tensor that a result of `__dlpack__` describes. It and its data are valid while the capsule lives."""
    managed: DLManagedTensor | DLManagedTensorVersioned
    if _has_name(capsule, CAPSULE):
        managed = DLManagedTensor.from_address(_contents(capsule, CAPSULE))
    elif _has_name(capsule, VERSIONED_CAPSULE):
        managed = DLManagedTensorVersioned.from_address(_contents(capsule, VERSIONED_CAPSULE))
        if managed.major != MAJOR_VERSION:
            raise BufferError(f"the tensor has DLPack version {managed.major}, and not {MAJOR_VERSION}")
    else:
        raise BufferError("__dlpack__ did not give an unused DLPack capsule")
    tensor: DLTensor = managed.dl_tensor
    return tensor


def dtype_of(data_type: DLDataType) -> DType:
    if (name := _NAMES.get((data_type.code, data_type.bits, data_type.lanes))) is None:
        raise BufferError(f"DLPack's type {data_type.code} of {data_type.lanes} x {data_type.bits} bits is unknown")
    return dtype_named(name)


def data_type_of(dtype: DType) -> DLDataType:
    if dtype.name not in _TYPES:
        raise BufferError(f"{dtype.name} cannot be shared through DLPack")
    return DLDataType(*_TYPES[dtype.name], 1)


def from_dlpack(producer: Any) -> Array:
    """Like `np.from_dlpack`, and also for bfloat16 and float8."""
    unsigned = _AsUnsigned(producer)
    array = np.from_dlpack(unsigned)  # type: ignore[arg-type]
    return array if unsigned.dtype is None else array.view(unsigned.dtype)


def to_dlpack(array: Array, **options: Any) -> object:
    """Like `array.__dlpack__`, and also for bfloat16 and float8."""
    if array.dtype.name not in _NARROW_TYPES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    tensor_in(capsule).dtype = data_type_of(array.dtype)
    return capsule


class _AsUnsigned:
    """Passes a producer's capsule on. If NumPy lacks its type, that is moved to `dtype`."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._producer.__dlpack__(**options)
        data_type = tensor_in(capsule).dtype
        if (data_type.code, data_type.bits) in _NARROW_TYPES.values():
            self.dtype = dtype_of(data_type)
            data_type.code, _ = _NUMPY_TYPES[f"uint{data_type.bits}"]
        return capsule
