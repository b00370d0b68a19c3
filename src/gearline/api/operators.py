"""Single operators: running one, and adding one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.errors import InvalidInput, InvalidOption
from gearline.onnx_io import converters, custom  # noqa: F401  (the first says which operators are built in)
from gearline.onnx_io.boundary import tensor_proto
from gearline.onnx_io.schemas import rules_for
from gearline.validation import optional_count


def op(
    op_type: str,
    /,
    *inputs: Any,
    domain: str = "",
    opset: int | None = None,
    outputs: int | None = None,
    **attributes: Any,
) -> Any:
    """Runs one ONNX operator, such as `op("Conv", x, w, strides=[2, 2])`. Gives its output, or a tuple of several.

    It is compiled once for each combination of attributes, element types and shapes. The last 256 are kept.

    Args:
        op_type: The operator's name.
        inputs: Arrays or what NumPy turns into arrays, and None for an optional input that is left out.
        domain: The operator's domain, if it is not ONNX's own.
        opset: The version of that domain. By default, the newest.
        outputs: How many outputs to compute. By default, those that are not optional.
        attributes: Numbers, strings, arrays and graphs, or lists of them.
    """
    opset = newest_opset(domain) if opset is None else opset
    rules = rules_for(domain, op_type, opset)
    outputs = optional_count("outputs", outputs) or (max(rules.schema.min_output, 1) if rules else 1)
    names = ["" if x is None else f"input {position}" for position, x in enumerate(inputs)]
    node = helper.make_node(
        op_type, names, [f"output {position}" for position in range(outputs)], op_type, domain=domain
    )
    for name, value in sorted(attributes.items()):
        wanted = rules.attribute_types.get(name) if rules else None
        node.attribute.extend([] if value is None else [_attribute(name, value, wanted)])
    results = run_node(node, [x for x in inputs if x is not None], opset)
    return results[0] if outputs == 1 else tuple(results)


def newest_opset(domain: str) -> int:
    versions = [schema.since_version for schema in _schemas() if schema.domain == domain]
    return max(versions, default=1)


_schemas = functools.cache(onnx.defs.get_all_schemas)


def _attribute(name: str, value: Any, wanted: int | None) -> onnx.AttributeProto:
    """Converts a Python value. Where the schema wants it, 2 may stand for 2.0, and a dtype for its number."""
    kinds = onnx.AttributeProto
    try:
        if isinstance(value, np.dtype | type):
            value = helper.np_dtype_to_tensor_dtype(np.dtype(value))
        elif wanted in (kinds.FLOAT, kinds.FLOATS):
            value = np.asarray(value, float).tolist()
        elif isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value) if wanted in (None, kinds.TENSOR) else value.tolist()
        empty = isinstance(value, list | tuple) and not value
        return helper.make_attribute(name, value, attr_type=(wanted or kinds.INTS) if empty else None)
    except (TypeError, ValueError) as error:
        raise InvalidOption(f"The attribute {name!r} cannot be {value!r}: {error}") from None


def run_node(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[Any]:
    """The node's outputs, for a value of each input that has a name."""
    names = [name for name in node.input if name]
    if len(names) != len(inputs):
        raise InvalidInput(f"The node has the inputs {names}, but {len(inputs)} values were given.")
    feeds, declared = {}, {}
    for name, x in zip(names, inputs, strict=True):
        try:
            array = np.asarray(x)
            feeds[name] = array.astype(object) if array.dtype.kind in "US" else array
            declared[name] = helper.make_value_info(
                name, tensor_proto(feeds[name].dtype.newbyteorder("="), array.shape)
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidInput(f"{name!r} of {node.op_type} is not a tensor of a type that ONNX has: {error}") from None
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = {"": newest_opset(""), node.domain: opset}
    model = helper.make_model(
        helper.make_graph([node], node.op_type, list(declared.values()), results),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    return list(_compiled(model.SerializeToString()).run(feeds).values())


@functools.lru_cache(maxsize=256)
def _compiled(model: bytes) -> Model:
    return compile(model)


def register_op(
    op_type: str,
    *,
    domain: str,
    shapes: Callable[..., Any],
    function: Callable[..., Any] | None = None,
    kernel: Callable[..., None] | None = None,
) -> None:
    """Adds an operator to this process, or replaces one that was added before. docs/extending.md has examples.

    Args:
        op_type: The name that nodes give it.
        domain: Its domain, which models must import.
        shapes: `shapes(*inputs, **attributes)` gives `(dtype, shape)`, or a list with such a pair for each output.
            Each input has a `dtype` and a `shape`, whose lengths may be symbolic.
        function: `function(*arrays, **attributes)` computes the output, or a tuple of them, on the host engine.
        kernel: `kernel(k, *inputs, *outputs, **attributes)` writes machine code with the kernel builder `k`.
    """
    if not (isinstance(op_type, str) and op_type and isinstance(domain, str)):
        raise InvalidOption(f"An operator's name and domain are strings, not {op_type!r} and {domain!r}.")
    if function is None and kernel is None:
        raise InvalidOption(f"{op_type} needs a function, a kernel, or both.")
    for name, given in (("shapes", shapes), ("function", function), ("kernel", kernel)):
        if not callable(given) and (given is not None or name == "shapes"):
            raise InvalidOption(f"{name} must be a function, not {given!r}.")
    custom.register(("" if domain == "ai.onnx" else domain, op_type), shapes, function, kernel)
    _compiled.cache_clear()
