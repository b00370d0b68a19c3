"""KServe's Open Inference Protocol (v2) over HTTP, with Triton's extension for binary tensor data."""

from __future__ import annotations

from typing import Any, NamedTuple

from starlette.responses import Response

import gearline
from gearline.server import tensors
from gearline.server.bodies import Fields, json_response, to_json
from gearline.server.errors import Refusal, invalid
from gearline.server.exchange import Endpoint, Exchange
from gearline.server.models import Served, Tensors
from gearline.text.tokenising import check_text

_JSON_LENGTH = "inference-header-content-length"
_VERSION = "1"  # of every model, for the clients that always name one
# Parameters of Triton's other extensions, which would change the answer if they were understood.
_OTHER_EXTENSIONS = ("classification", "sequence_id", "shared_memory_region")


class _Inference(NamedTuple):
    id: str | None
    feeds: Tensors
    outputs: dict[str, bool]  # whether each is wanted as binary data


def error_body(refusal: Refusal) -> dict[str, Any]:
    return {"error": refusal.message}


def objection(model: Served) -> str:
    """Why these routes refuse the model, or nothing."""
    for value in (*model.inputs, *model.outputs):
        is_fed_opaque = value.dtype is None and value in model.inputs and not value.onnx_type.startswith("optional")
        if is_fed_opaque or tensors.datatype(value.dtype) is None:
            return model.objection or f"{value.name!r} is a {value.onnx_type}, for which the protocol has no type"
    return model.objection


async def _server_metadata(_: Exchange) -> Response:
    return json_response({"name": "gearline", "version": gearline.__version__, "extensions": ["binary_tensor_data"]})


async def _live(_: Exchange) -> Response:
    return json_response({"live": True})


async def _ready(exchange: Exchange) -> Response:
    return _readiness(exchange, {"live": True})


async def _model_ready(exchange: Exchange) -> Response:
    return _readiness(exchange, {"name": _model(exchange).name})


def _readiness(exchange: Exchange, body: dict[str, Any]) -> Response:
    is_ready = not exchange.service.is_draining
    return json_response(body | {"ready": is_ready}, 200 if is_ready else 400)  # the protocol says 4xx for false


async def _model_metadata(exchange: Exchange) -> Response:
    model = _model(exchange)
    return json_response(
        {
            "name": model.name,
            "versions": [_VERSION],
            "platform": "gearline_onnx",
            "inputs": [tensors.metadata(value) for value in model.inputs if value.dtype is not None],
            "outputs": [tensors.metadata(value) for value in model.outputs],
        }
    )


async def _infer(exchange: Exchange) -> Response:
    model = _model(exchange)
    exchange.join_queue(model)
    inference = _read(exchange, model)
    return _answer(model, inference, await model.infer(exchange, inference.feeds))


def _model(exchange: Exchange) -> Served:
    path = exchange.request.path_params
    model = exchange.model(path["name"], Served)  # type: ignore[type-abstract]
    if path.get("version", _VERSION) != _VERSION:
        raise Refusal(404, "model_not_found", f"The model {model.name!r} has only the version {_VERSION}.")
    if reason := objection(model):
        raise Refusal(400, "unsupported", f"The model {model.name!r} is not served here: {reason}.")
    return model


def _read(exchange: Exchange, model: Served) -> _Inference:
    body = exchange.body
    length = exchange.request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and int(length[:20]) <= len(body)):
        raise invalid(f"Inference-Header-Content-Length must be a number of bytes, within the body's {len(body)}.")
    request = Fields.parse(body[: int(length[:20])])
    if (request_id := request.optional("id", str)) is not None:
        check_text(request_id, "`id`")
    all_binary = bool(_parameters(request).optional("binary_data_output", bool))
    feeds = _feeds(model, request.required("inputs", list), memoryview(body)[int(length[:20]) :])
    names, outputs = [value.name for value in model.outputs], {}
    for index, entry in enumerate(request.optional("outputs", list) or ()):
        output = Fields(entry, f"outputs[{index}]")
        if (name := output.required("name", str)) not in names:
            raise invalid(f"The model has no output {name!r:.200}. Its outputs are {names}.")
        is_binary = _parameters(output).optional("binary_data", bool)
        outputs[name] = all_binary if is_binary is None else is_binary
    return _Inference(request_id, feeds, outputs or dict.fromkeys(names, all_binary))


def _feeds(model: Served, entries: list[Any], binary: memoryview) -> Tensors:
    dtypes, feeds = {value.name: value.dtype for value in model.inputs if value.dtype is not None}, Tensors()
    for index, entry in enumerate(entries):
        tensor = Fields(entry, f"inputs[{index}]")
        if (name := tensor.required("name", str)) not in dtypes:
            raise invalid(f"The model has no input {name!r:.200}. Its inputs are {list(dtypes)}.")
        if name in feeds:
            raise invalid(f"Input {name!r} is given twice.")
        if (given := tensor.required("datatype", str)) != (wanted := tensors.datatype(dtypes[name])):
            raise invalid(f"Input {name!r} must have the datatype {wanted}, not {given!r:.40}.")
        shape = tensors.checked_shape(name, tensor.required("shape", list))
        if (size := _parameters(tensor).optional("binary_data_size", int)) is None:
            feeds[name] = tensors.from_json(name, dtypes[name], shape, tensor.required("data", list))
        elif tensor.optional("data", object) is not None:
            raise invalid(f"Input {name!r} has both data and a binary_data_size.")
        elif 0 <= size <= len(binary):
            feeds[name], binary = tensors.from_bytes(name, dtypes[name], shape, binary[:size]), binary[size:]
        else:
            raise invalid(
                f"The binary_data_size of input {name!r} must be within the {len(binary)} bytes that are left."
            )
    if binary:
        raise invalid(f"The body ends with {len(binary)} bytes that belong to no input.")
    return feeds


def _parameters(owner: Fields) -> Fields:
    parameters = owner.within("parameters")
    for name in _OTHER_EXTENSIONS:
        if parameters.optional(name, object):
            raise invalid(f"The parameter {name!r} is not supported.")
    return parameters


def _answer(model: Served, inference: _Inference, results: Tensors) -> Response:
    outputs, binary = [], []
    for name, is_binary in inference.outputs.items():
        array = tensors.as_tensor(results[name])
        output: dict[str, Any] = {"name": name, "datatype": tensors.datatype(array.dtype), "shape": array.shape}
        if is_binary:
            binary.append(tensors.to_bytes(array))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = tensors.to_json_data(array)
        outputs.append(output)
    answer = {"model_name": model.name, "model_version": _VERSION, "id": inference.id or "", "outputs": outputs}
    if not binary:
        return json_response(answer)
    head = to_json(answer)
    return Response(b"".join([head, *binary]), 200, {_JSON_LENGTH: str(len(head))}, "application/octet-stream")


# A name may have a slash in it, so the longer patterns come first.
_MODEL_PATHS = ("/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}")
ENDPOINTS = [
    Endpoint("GET", "/v2", _server_metadata),
    Endpoint("GET", "/v2/health/live", _live, is_probe=True),
    Endpoint("GET", "/v2/health/ready", _ready, is_probe=True),
    *(Endpoint("POST", f"{path}/infer", _infer) for path in _MODEL_PATHS),
    *(Endpoint("GET", f"{path}/ready", _model_ready) for path in _MODEL_PATHS),
    *(Endpoint("GET", path, _model_metadata) for path in _MODEL_PATHS),
]
