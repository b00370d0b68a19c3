"""A program as JSON, with its binary parts stored elsewhere. Keys are the names of the records' fields."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from gearline.program.record import Default, Fault, HostCall, Image, Program, Region, Results, Slot, Task
from gearline.program.variables import StatePlan

Reference = dict[str, int]  # where the container keeps a binary part


def describe(program: Program, store: Callable[[bytes], Reference]) -> bytes:
    """Everything but the weights."""
    fields = {name: value for name, value in vars(program).items() if name != "weights"}
    text = json.dumps(
        fields, separators=(",", ":"), default=lambda value: store(value) if isinstance(value, bytes) else vars(value)
    )
    return text.encode()


def rebuild(description: bytes, fetch: Callable[[str, Reference], bytes], weights: memoryview) -> Program:
    """The reverse of `describe`. `fetch` is told the name of the part, for its errors."""
    fields = json.loads(description)
    image = fields["image"]
    return Program(
        target=fields["target"],
        architecture=fields["architecture"],
        features=tuple(fields["features"]),
        inputs=_slots(fields["inputs"]),
        outputs=_slots(fields["outputs"]),
        ranges={name: (least, greatest) for name, (least, greatest) in fields["ranges"].items()},
        defaults={name: Default(tuple(item["shape"]), item["offset"]) for name, item in fields["defaults"].items()},
        metadata=fields["metadata"],
        about=fields["about"],
        options={name: tuple(values) for name, values in fields["options"].items()},
        seed=fields["seed"],
        regions=tuple(
            Region(item["size"], item["address"], item["capacity"], item["keep"]) for item in fields["regions"]
        ),
        results=tuple(Results(tuple(item["outputs"]), item["at_entry"]) for item in fields["results"]),
        host_calls=tuple(map(_host_call, fields["host_calls"])),
        faults=tuple(Fault(item["code"], tuple(item["message"])) for item in fields["faults"]),
        tasks=tuple(
            Task(**item | {"nodes": tuple(item["nodes"]), "waits": tuple(item["waits"])}) for item in fields["tasks"]
        ),
        state=StatePlan.from_json(fields["state"]),
        stages=fields["stages"],
        image=Image(fetch("code", image["code"]), image["symbols"], image["imports"]),
        context=fetch("context", fields["context"]),
        plan=fetch("plan", fields["plan"]),
        contents=fetch("contents", fields["contents"]),
        attachments=tuple(fetch("attachment", item) for item in fields["attachments"]),
        weights=weights,
    )


def _slots(items: list[dict[str, Any]]) -> tuple[Slot, ...]:
    return tuple(
        Slot(
            name=item["name"],
            dtype=item["dtype"],
            shape=None if item["shape"] is None else tuple(item["shape"]),
            extents=None if item["extents"] is None else tuple(item["extents"]),
            address=item["address"],
            onnx_type=item["onnx_type"],
        )
        for item in items
    )


def _host_call(item: dict[str, Any]) -> HostCall:
    return HostCall(
        mode=item["mode"],
        model=item["model"],
        nodes=tuple(item["nodes"]),
        inputs=_slots(item["inputs"]),
        outputs=_slots(item["outputs"]),
        constants=tuple(item["constants"]),
    )
