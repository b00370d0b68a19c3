"""Types as ONNX writes them and as the graph has them, and the symbols for the dims of a model's inputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from gearline.errors import InvalidModel
from gearline.graph.core import Opaque, Type, Value, constant
from gearline.graph.dims import LONGEST, Dim, Symbol, typical_length
from gearline.graph.dtypes import Array, DType, is_storable
from gearline.validation import unknown_in_option

_MEANINGLESS = {"", "None", "?", "-1"}  # exporters give these names to axes that have nothing in common


def element_type(type_: onnx.TypeProto) -> DType | None:
    code = type_.tensor_type.elem_type
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) if code in onnx.helper.get_all_tensor_dtypes() else None


def type_text(type_: onnx.TypeProto) -> str:
    """As in ONNX's operator documents, such as "seq(tensor(float))"."""
    kind = type_.WhichOneof("value")
    if kind == "tensor_type" and element_type(type_) is not None:
        return f"tensor({onnx.TensorProto.DataType.Name(type_.tensor_type.elem_type).lower()})"
    if kind == "map_type" and type_.map_type.key_type in onnx.helper.get_all_tensor_dtypes():
        key = onnx.TensorProto.DataType.Name(type_.map_type.key_type).lower()
        return f"map({key},{type_text(type_.map_type.value_type)})"
    if kind in ("sequence_type", "optional_type"):
        return f"{'seq' if kind == 'sequence_type' else 'optional'}({type_text(getattr(type_, kind).elem_type)})"
    return "unknown"


@functools.cache
def tensor_text(dtype: DType) -> str:
    return type_text(tensor_proto(dtype, None))


def declared_shape(type_: onnx.TypeProto) -> list[int | str] | None:
    if not type_.tensor_type.HasField("shape"):
        return None
    axes = type_.tensor_type.shape.dim
    return [axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param for axis in axes]


def fed_inputs(subgraph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Without its initializers, which IR 3 lists among the inputs, and some exporters still do."""
    constants = {tensor.name for tensor in subgraph.initializer}
    return [value for value in subgraph.input if value.name not in constants]


def tensor_proto(dtype: DType, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def opaque(type_: onnx.TypeProto) -> Opaque:
    return Opaque(type_.SerializeToString(), type_text(type_), element_type(type_))


def as_value(data: Array, name: str = "") -> Value:
    """A constant, which is opaque if machine code cannot hold its elements."""
    if is_storable(data.dtype):
        return constant(data, name)
    data = data.astype(object) if data.dtype.kind in "US" else data
    return Value(opaque(tensor_proto(data.dtype, data.shape)), name, data)


def lacks_rank(x: Value) -> bool:
    """Whether it is opaque only for want of knowledge, which a run will bring."""
    if not isinstance(x.type, Opaque):
        return False
    return x.type.text == "unknown" if x.type.dtype is None else is_storable(x.type.dtype)


class OnnxTypes:
    """Writes the types of values for ONNX, so that two lengths have one name just when they are equal."""

    def __init__(self) -> None:
        self._names: dict[Dim, str] = {}
        self._taken: set[str] = set()

    def of(self, x: Value) -> onnx.TypeProto:
        if isinstance(x.type, Type):
            return tensor_proto(x.dtype, [n if isinstance(n, int) else self._name(n) for n in x.shape])
        if x.type.dtype is not None and x.type.shape is not None:
            return tensor_proto(x.type.dtype, [n if isinstance(n, int) else None for n in x.type.shape])
        type_ = onnx.TypeProto()
        type_.ParseFromString(x.type.onnx_type)
        return type_

    def _name(self, dim: Dim) -> str:
        if dim not in self._names:
            self._names[dim] = f"{dim}#{len(self._names)}" if str(dim) in self._taken else str(dim)
            self._taken.add(self._names[dim])
        return self._names[dim]


class InputTypes:
    """Gives inputs their types, under the options `shapes` and `dims`."""

    def __init__(self, shapes: Mapping[str, Sequence[int | str]], ranges: Mapping[str, tuple[int, int]]) -> None:
        self._shapes, self._ranges = shapes, ranges
        self._dims: dict[str, Dim] = {}
        self._inputs: list[str] = []

    def of(self, declared: onnx.ValueInfoProto) -> Type | Opaque:
        self._inputs.append(declared.name)
        dtype, lengths = element_type(declared.type), self._shapes.get(declared.name, declared_shape(declared.type))
        if dtype is None and declared.type.WhichOneof("value") in (None, "tensor_type"):
            raise InvalidModel(f"Input {declared.name!r} has no element type.", input=declared.name)
        first = next(iter(declared.type.tensor_type.shape.dim), None)
        batched = first is None or first.denotation in ("", "DATA_BATCH")
        axes = enumerate(lengths or ())
        shape = None if lengths is None else tuple(self.dim(declared.name, *axis, batched=batched) for axis in axes)
        if dtype is None or shape is None or not is_storable(dtype):
            return Opaque(declared.type.SerializeToString(), type_text(declared.type), dtype, shape)
        return Type(dtype, shape)

    def dim(
        self,
        input_name: str,
        axis: int,
        length: int | str,
        within: tuple[int, int] = (0, LONGEST),
        *,
        batched: bool = True,
    ) -> Dim:
        """`within` is the range of a new dim that the option `dims` does not name. A batch is typically 1 long."""
        if isinstance(length, int) and length >= 0:
            return length
        name = f"{input_name}[{axis}]" if str(length) in _MEANINGLESS else str(length)
        if name not in self._dims:
            low, high = self._ranges.get(name, within)
            typical = typical_length(axis if batched else 1)
            self._dims[name] = low if low == high else Symbol(name, low, high, typical=typical).dim
        return self._dims[name]

    def check_options(self) -> None:
        """After all inputs have been seen."""
        for option, given, known in (("shapes", self._shapes, self._inputs), ("dims", self._ranges, self._dims)):
            for name in given:
                if name not in known:
                    raise unknown_in_option(option, name, known)
