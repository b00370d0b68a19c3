"""Reads what PyTorch's exporters leave in a file about the module: the names of layers, and what has been lost."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx

from gearline.onnx_io.order import node_name, walk

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL, _SCOPES = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.name_scopes"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_QUANTISED = {"ConvInteger", "DequantizeLinear", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulInteger"}
_QUANTISED |= {"MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul"}
_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
_MOST_SHOWN = 4


def _note(owner: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto, key: str) -> str:
    return next((entry.value for entry in owner.metadata_props if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def layer_name(weight: str, node: onnx.NodeProto) -> str:
    """The name of the layer whose node applies this weight. Exporters rename the weights that they transpose."""
    if weight.endswith(".weight"):
        return weight.removesuffix(".weight")
    scopes = _quoted(_note(node, _SCOPES))[-2:-1] or node.name.split("/")[1:-1]
    return ".".join(scopes) or weight


def untrainable(graph: onnx.GraphProto) -> list[str]:
    """A sentence for each kind of weight that the file shows to be lost to training. The graph is untangled."""
    codes = {x.name for x in graph.initializer if len(x.dims) > 1 and x.data_type not in _FLOATS}
    quantised = [
        name for node in walk(graph.node) if node.op_type in _QUANTISED for name in node.input if name in codes
    ]
    folded = [node for node in graph.node if node.op_type == "Conv" and node.input[-1].startswith("onnx::Conv_")]
    kinds = {
        "It has dropped these parameters, or folded them into others": _missing_parameters(graph),
        "It has folded a batch norm into each of these convolutions": map(node_name, folded),
        "These are quantised": quantised,
    }
    listed = {kind: _listed(names) for kind, names in kinds.items()}
    return [f"{kind}: {names}." for kind, names in listed.items() if names]


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_SHOWN} more" if len(unique) > _MOST_SHOWN else ""
    return ", ".join(map(repr, unique[:_MOST_SHOWN])) + more


def _missing_parameters(graph: onnx.GraphProto) -> Sequence[str]:
    """The parameters in the signature of a `torch.export` for which the graph has no weight, under any name.

    Each node notes the call that it came from. A call that took more parameters than its nodes read has lost its last
    ones, such as a bias of zeros. A folded batch norm may leave no call, but its statistics are in the signature.
    """
    signature = _note(graph, _SIGNATURE)
    parameters = dict(re.findall(r"(\w+): PARAMETER target='(.*?)'", signature))
    norms = set(re.findall(r"BUFFER target='(.*?)running_mean'", signature))
    weights = {x.name for x in graph.initializer if x.dims and x.data_type in _FLOATS}
    norms = {norm for norm in norms if f"{norm}running_mean" not in weights}
    absent = {key: name for key, name in parameters.items() if name not in weights}
    renamed, read = weights.difference(parameters.values()), defaultdict[str, set[str]](set)
    for node in graph.node:
        read[_note(node, _CALL)].update(renamed.intersection(node.input))
    lost = {norm + end for norm in norms for end in ("weight", "bias")}
    for call, names in read.items():
        lost.update([absent[key] for key in re.findall(r"%(\w+)", call) if key in absent][len(names) :])
    lost.difference_update(
        name for x in graph.value_info if x.name in weights for name in _quoted(_note(x, _FOLDED_FROM))
    )
    return [name for name in absent.values() if name in lost]
