"""Reads the marks of a model's nodes, from their metadata and from the option `marks`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from gearline.errors import Error, InvalidModel, InvalidOption
from gearline.graph.marks import UNMARKED, Mark, Marks
from gearline.onnx_io.order import needed_nodes, node_name, reads, walk
from gearline.validation import unknown_in_option

_PREFIX = "gearline."
_KEYS = ("stream", "group", "stage")
_LAST_STAGE = (1 << 31) - 1

Given = Mapping[str, Mapping[str, str | int]]


def read_marks(model: onnx.ModelProto, given: Given | None, *, streams: bool) -> Marks:
    """What is `given` overrides the metadata, key by key. Without `streams`, only stages are of use."""
    marks: dict[str, Mark] = {}
    for node in walk(model.graph.node):
        entries = {e.key.removeprefix(_PREFIX): e.value for e in node.metadata_props if e.key.startswith(_PREFIX)}
        if entries := {key: value for key, value in entries.items() if key in _KEYS}:
            marks[node_name(node)] = _updated(UNMARKED, entries, f"Node {node_name(node)!r}", InvalidModel)
    if not isinstance(given, Mapping | None):
        raise InvalidOption(f"marks must be a dict with the names of nodes as keys, not {given!r}.", option="marks")
    names = {node_name(node) for node in walk(model.graph.node)} if given else set()
    for name, wishes in (given or {}).items():
        if name not in names:
            raise unknown_in_option("marks", str(name), names)
        if not isinstance(wishes, Mapping) or not set(wishes) <= set(_KEYS):
            raise InvalidOption(
                f"marks[{name!r}] must be a dict with some of the keys {list(_KEYS)}, not {wishes!r}.",
                node=name,
                option="marks",
            )
        marks[name] = _updated(marks.get(name, UNMARKED), wishes, f"marks[{name!r}]", InvalidOption)
    if any(mark.stage is not None for mark in marks.values()):
        _spread_stages(_in_order(model.graph), marks, InvalidOption if given else InvalidModel)
    return Marks(marks if streams else {name: Mark(stage=mark.stage) for name, mark in marks.items()})


def _updated(mark: Mark, entries: Mapping[str, object], owner: str, error: type[Error]) -> Mark:
    for key, value in entries.items():
        text = str(value) if isinstance(value, str | numbers.Integral) and not isinstance(value, bool) else ""
        if key == "stage":
            if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _LAST_STAGE):
                raise error(f"{owner} has the stage {value!r}, which is not a whole number from 0 to {_LAST_STAGE}.")
            mark = replace(mark, stage=int(text))
        elif not text:
            raise error(f"{owner} has the {key} {value!r}. A label is a name or a number.")
        else:
            mark = replace(mark, stream=text) if key == "stream" else replace(mark, group=text)
    return mark


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    written = [name for node in graph.node for name in node.output if name]
    return needed_nodes(graph.node, written, {name for node in graph.node for name in reads(node)})


def _spread_stages(nodes: Sequence[onnx.NodeProto], marks: dict[str, Mark], error: type[Error]) -> None:
    """A node without a stage takes the latest of those that it reads from."""
    sources: dict[str, tuple[int, str]] = {}
    stated = dict(marks)
    for node in nodes:
        name = node_name(node)
        mark = stated.get(name, UNMARKED)
        latest = max((sources[value] for value in reads(node) if value in sources), default=None)
        if mark.stage is not None:
            if latest and latest[0] > mark.stage:
                raise error(
                    f"Node {name!r} is in stage {mark.stage}, but needs the result of {latest[1]!r}, which is in stage "
                    f"{latest[0]}. Results may only pass to the same stage or a later one.",
                    node=name,
                )
            latest = mark.stage, name
        if latest:
            marks[name] = replace(mark, stage=latest[0])
            sources.update(dict.fromkeys(filter(None, node.output), latest))
