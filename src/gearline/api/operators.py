"""Single operators: running one, compiling one, and adding one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gearline.api.create import compile
from gearline.api.model import Model
from gearline.api.single_ops import Call, compiled_ops, general_model
from gearline.errors import InvalidOption
from gearline.onnx_io import converters, custom  # noqa: F401  (the first says which operators are built in)
from gearline.onnx_io.schemas import rules_for
from gearline.validation import is_count, optional_count


def op(
    op_type: str,
    /,
    *inputs: Any,
    domain: str = "",
    opset: int | None = None,
    outputs: int | None = None,
    constants: Iterable[int] = (),
    **attributes: Any,
) -> Any:
    """Runs one ONNX operator, such as `op("Conv", x, w, strides=[2, 2])`. Gives its output, or a tuple of several.

    It is compiled once for its attributes and its inputs' element types and ranks, and then takes any lengths. What
    decides the form of its work counts too: the shape of a convolution's filters, or the axes of a reduction.

    Args:
        op_type: The operator's name.
        inputs: Arrays or what NumPy turns into arrays, and None for an optional input that is left out.
        domain: The operator's domain, if it is not ONNX's own.
        opset: The version of that domain. By default, the newest.
        outputs: How many outputs to compute. By default, those that are not optional.
        constants: The positions of inputs to compile in, so that weights are packed once. Each call compares them
            with a copy, and other values are compiled anew.
        attributes: Numbers, strings, arrays and graphs, or lists of them.
    """
    call = _call(op_type, inputs, domain, opset, outputs, attributes)
    results = compiled_ops.run(call, _constant_names(call, constants))
    return results[0] if len(results) == 1 else tuple(results)


def compile_op(
    op_type: str,
    /,
    *inputs: Any,
    domain: str = "",
    opset: int | None = None,
    outputs: int | None = None,
    constants: Iterable[int] = (),
    options: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> Model:
    """Compiles one operator to a model, which can be saved or profiled. The arguments are those of `op`.

    Inputs that are not constants only show their types and ranks. They are named by their positions, "x0", "x1" and so
    on, with dims such as "x0[1]". The outputs are "y0" and so on. `options` are those of `compile`.
    """
    known = compile.__kwdefaults__ or {}
    if not isinstance(options, Mapping | None) or not all(name in known for name in options or ()):
        raise InvalidOption(f"options must be a dict with some of the keys {list(known)}.", option="options")
    call = _call(op_type, inputs, domain, opset, outputs, attributes)
    return general_model(call, _constant_names(call, constants), options or {}, fix_values=False)[0]


def _call(
    op_type: str,
    inputs: Sequence[Any],
    domain: str,
    opset: int | None,
    outputs: int | None,
    attributes: Mapping[str, Any],
) -> Call:
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    opset = newest_opset(domain) if opset is None else opset
    node = make_node(op_type, names, domain, opset, optional_count("outputs", outputs), attributes)
    return Call.of(node, [x for x in inputs if x is not None], opset)


def make_node(
    op_type: str, inputs: Sequence[str], domain: str, opset: int, outputs: int | None, attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    """A node with these attributes, as Python's values, and the outputs "y0", "y1" and so on."""
    rules = rules_for(domain, op_type, opset)
    outputs = outputs or (max(rules.schema.min_output, 1) if rules else 1)
    node = helper.make_node(op_type, inputs, [f"y{position}" for position in range(outputs)], op_type, domain=domain)
    for name, value in sorted(attributes.items()):
        wanted = rules.attribute_types.get(name) if rules else None
        node.attribute.extend([] if value is None else [_attribute(name, value, wanted)])
    return node


def _constant_names(call: Call, positions: object) -> list[str]:
    names = call.node.input
    given: list[Any] = list(positions) if isinstance(positions, Iterable) else [None]
    if not all(is_count(position, 0) and position < len(names) and names[position] for position in given):
        message = f"constants must list the positions of inputs that are given, such as [1], not {positions!r}."
        raise InvalidOption(message, option="constants", given=positions)
    return [names[position] for position in given]


@functools.lru_cache(maxsize=64)
def newest_opset(domain: str) -> int:
    return max((schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain), default=1)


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
        raise InvalidOption(f"The attribute {name!r} cannot be {value!r}: {error}", option=name, given=value) from None


def run_node(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[Any]:
    """The node's outputs, for a value of each input that has a name."""
    return compiled_ops.run(Call.of(node, inputs, opset))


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
    compiled_ops.clear()
