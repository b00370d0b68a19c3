"""Helpers for tests that build small ONNX models and compare what the engines make of them."""

import random

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import gearline
from gearline.fallback.interpreter import interpret
from gearline.fallback.stored import function_for, interpreter
from gearline.onnx_io.importer import ImportOptions, import_model
from gearline.onnx_io.source import read_model
from gearline.passes.float32_intermediates import float32_intermediates

OPSET = 21
_IR_VERSION = 10


def parse(text, opset=OPSET, **domains):
    """A model from a graph, and any functions, in ONNX's text syntax. Write other domains as `com_microsoft=1`."""
    versions = {"": opset} | {name.replace("_", "."): version for name, version in domains.items()}
    imports = ", ".join(f'"{domain}": {version}' for domain, version in versions.items())
    return onnx.parser.parse_model(f"<ir_version: {_IR_VERSION}, opset_import: [{imports}]>\n{text}")


def with_weights(text, **weights):
    """A parsed model with these arrays as its initializers."""
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return model


def one_node(op_type, *inputs, outputs=1, opset=OPSET, domain="", constants=(), symbolic=False, **attributes):
    """A model of one node, named "node", and its feeds.

    Inputs are arrays, or None for one left out. Those at the positions in `constants` become initializers.
    With `symbolic`, each axis of the others gets a dim of its own.
    """
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    fixed = {f"x{i}" for i in constants}
    feeds = {name: x for name, x in arrays.items() if name not in fixed}
    attributes = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], "node", domain=domain, **attributes)
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}_{axis}" for axis in range(x.ndim)] if symbolic else x.shape,
        )
        for name, x in feeds.items()
    ]
    initializers = [numpy_helper.from_array(x, name) for name, x in arrays.items() if name in fixed]
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=y) for y in node.output], initializers)
    imports = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION), feeds


def imported(model, **options):
    """The model's core graph, before any pass."""
    return import_model(read_model(model), ImportOptions(**options)).graph


def run(model, feeds, **options):
    """The outputs of the compiled model, as a list. The host engine is forbidden unless `engines` says otherwise."""
    with gearline.compile(model, **{"engines": ["native"], "threads": 1, **options}) as compiled:
        return list(compiled.run(feeds).values())


def interpreted(model, feeds):
    """The outputs by the NumPy meaning of the core operators, with no optimisation and no machine code."""
    float32_intermediates(graph := imported(model))

    def host(op, inputs):
        return function_for(op.mode, op.model, op.constants, interpreter(random.Random(0)))(inputs)

    return interpret(graph, [feeds[x.name] for x in graph.inputs], host=host)


def onnxruntime_outputs(model, feeds):
    """The outputs of ONNX Runtime, with its optimisations off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(got, want, rtol=1e-5, atol=1e-6):
    """Compares arrays, or lists of them: types and shapes exactly, and floats within the tolerance."""
    if want is None:
        assert got is None
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for item, wanted in zip(got, want, strict=True):
            assert_same(item, wanted, rtol, atol)
    else:
        want = np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "iubO":
            np.testing.assert_array_equal(got, want)
        else:
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def check(model, feeds, expected=None, *, rtol=1e-5, atol=1e-6, **options):
    """Asserts that the interpreter and the compiled model both give `expected`, and returns the compiled outputs.

    `expected` is a list of arrays, or by default what ONNX Runtime gives.
    """
    expected = onnxruntime_outputs(model, feeds) if expected is None else expected
    assert_same(interpreted(model, feeds), expected, rtol, atol)
    outputs = run(model, feeds, **options)
    assert_same(outputs, expected, rtol, atol)
    return outputs
