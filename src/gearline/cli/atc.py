"""The flags of GraphEngine's `atc` converter, as options of `gearline.compile`."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gearline.cli.flags import option
from gearline.cli.output import notice
from gearline.errors import InvalidOption
from gearline.program.abi import LONGEST_AXIS
from gearline.validation import unknown_in_option

if TYPE_CHECKING:
    import onnx

_TYPES = {"FP32": "f32", "FP16": "f16", "UINT8": "u8"}
_PRECISIONS = {
    "must_keep_origin_dtype": "f32",
    "force_fp32": "f32",
    "force_fp16": "f16",
    "allow_fp32_to_fp16": "f16",
    "allow_mix_precision": "f16",
    "allow_mix_precision_bf16": "bf16",
}
_NUMBER = r"\d{1,18}"  # `int` refuses thousands of digits with an error of its own
_SWITCH = {"true": True, "false": False, "1": True, "0": False}
_FORMATS = {"NCHW": (2, 3), "NCDHW": (3, 4), "ND": None}  # the axes of height and width
_FOR_ASCEND = (
    "soc_version core_type aicore_num virtual_type host_env_os host_env_cpu log debug_dir op_debug_level "
    "op_debug_config op_select_implmode optypelist_for_implmode op_precision_mode auto_tune_mode buffer_optimize "
    "enable_small_channel enable_compress_weight compress_weight_conf sparsity fusion_switch_file "
    "tiling_schedule_optimize op_compiler_cache_mode op_compiler_cache_dir op_bank_path mdl_bank_path"
)

_FOR_A_MODEL = (
    "input_shape", "input_shape_range", "dynamic_batch_size", "dynamic_image_size", "dynamic_dims", "out_nodes",
    "output_type", "input_fp16_nodes", "insert_op_conf", "keep_dtype",
)  # fmt: skip

Axis = tuple[str, int]  # of an input


def _flag(name: str, metavar: str, text: str) -> Any:
    return option("GraphEngine's atc", f"--{name}", metavar, text)


AscendFlags: Any = dataclasses.make_dataclass(
    "AscendFlags",
    [(name, Annotated[str | None, typer.Option(f"--{name}", hidden=True)], None) for name in _FOR_ASCEND.split()],
    frozen=True,
)


@dataclass(frozen=True)
class AtcFlags(AscendFlags):  # type: ignore[misc]
    model: Annotated[str | None, _flag("model", "MODEL", "In place of the argument.")] = None
    framework: Annotated[str | None, _flag("framework", "5", "Only ONNX.")] = None
    singleop: Annotated[str | None, _flag("singleop", "FILE.json", "Compile a list of single operators.")] = None
    input_shape: Annotated[str | None, _flag("input_shape", "a:-1,3;b:4", "Shapes of inputs; -1 varies.")] = None
    input_shape_range: Annotated[str | None, _flag("input_shape_range", "a:[8~20,3,-1]", "Bounds of shapes.")] = None
    dynamic_batch_size: Annotated[str | None, _flag("dynamic_batch_size", "1,2,4", "Gears for axis 0.")] = None
    dynamic_image_size: Annotated[str | None, _flag("dynamic_image_size", "H,W;H,W", "Gears for image size.")] = None
    dynamic_dims: Annotated[str | None, _flag("dynamic_dims", "1,20;2,40", "Gears, with a value for each -1.")] = None
    input_format: Annotated[str | None, _flag("input_format", "NCHW|NCDHW|ND", "The model's own layout.")] = None
    out_nodes: Annotated[str | None, _flag("out_nodes", "NODE:0;VALUE", "Cut the graph here.")] = None
    output_type: Annotated[str | None, _flag("output_type", "FP16|NODE:0:FP16", "FP32, FP16 or UINT8.")] = None
    input_fp16_nodes: Annotated[str | None, _flag("input_fp16_nodes", "a;b", "Inputs to feed as float16.")] = None
    insert_op_conf: Annotated[str | None, _flag("insert_op_conf", "FILE", "An AIPP file.")] = None
    precision_mode: Annotated[str | None, _flag("precision_mode", "MODE", "Such as force_fp16.")] = None
    keep_dtype: Annotated[str | None, _flag("keep_dtype", "FILE", "Nodes, or OpType::Relu, not to lower.")] = None
    enable_single_stream: Annotated[str | None, _flag("enable_single_stream", "true|false", "One stream.")] = None
    disable_reuse_memory: Annotated[str | None, _flag("disable_reuse_memory", "0|1", "Share no work memory.")] = None

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def files(self) -> list[Path]:
        """The files that these flags have a command read."""
        return [Path(name) for name in (self.insert_op_conf, self.keep_dtype, self.singleop) if name]

    def options(self, source: str, outputs: Collection[str] | None) -> dict[str, Any]:
        """The flags that were given, as keywords. `outputs` are those of Gearline's own flag."""
        for name in _FOR_ASCEND.split():
            if getattr(self, name) is not None:
                notice(f"note: --{name} concerns only Ascend hardware and its tools, and is ignored.")
        if self.framework is not None and self.framework.strip() != "5":
            raise InvalidOption(f"--framework must be 5, which is ONNX, not {self.framework!r}. Convert the model.")
        if self.singleop is not None and (flag := next((x for x in _FOR_A_MODEL if vars(self)[x] is not None), None)):
            raise InvalidOption(f"--{flag} is for a model, and --singleop describes its operators itself.")
        names = _Names(source)
        options: dict[str, Any] = self._shapes() | {
            "outputs": [names.value("--out_nodes", item) for item in _items(self.out_nodes)],
            "input_types": dict.fromkeys(_items(self.input_fp16_nodes), "f16"),
            "preprocess": self.insert_op_conf,
            "precision": self._choice("precision_mode", _PRECISIONS),
            "keep_precision": self.keep_dtype and names.listed(Path(self.keep_dtype)),
            "streams": self._choice("enable_single_stream", _SWITCH) and 1,
            "disable": self._choice("disable_reuse_memory", _SWITCH) and ["reuse_memory"],
        }
        types = options["output_types"] = {}
        for item in _items(self.output_type):
            place, _, word = item.rpartition(":")
            chosen = [names.value("--output_type", place)] if place else options["outputs"] or outputs or names.outputs
            types |= dict.fromkeys(chosen, _one_of("output_type", word, _TYPES))
        return {name: value for name, value in options.items() if value}

    def _choice(self, flag: str, meanings: dict[str, Any]) -> Any:
        return None if (word := getattr(self, flag)) is None else _one_of(flag, word, meanings)

    def _shapes(self) -> dict[str, Any]:
        """The options `shapes`, `dims` and `gears`."""
        shapes: dict[str, list[int]] = {}
        ranges: dict[Axis, tuple[int, int]] = {}
        for name, lengths in _entries("--input_shape", self.input_shape, "a:1,3,224,224;b:-1,4"):
            shapes[name] = [length if isinstance(length, int) else -1 for length in lengths]
            ranges |= {(name, axis): span for axis, span in enumerate(lengths) if isinstance(span, tuple)}
        free = [
            (name, axis)
            for name, shape in shapes.items()
            for axis, length in enumerate(shape)
            if length == -1 and (name, axis) not in ranges
        ]
        for name, lengths in _entries("--input_shape_range", self.input_shape_range, "a:[8~20,3,-1]"):
            shape = shapes.setdefault(name, [length if isinstance(length, int) else -1 for length in lengths])
            if len(shape) != len(lengths) or any(own not in (-1, n) for own, n in zip(shape, lengths, strict=True)):
                raise InvalidOption(f"--input_shape and --input_shape_range disagree about {name!r}.")
            for axis, n in enumerate(lengths):
                if shape[axis] == -1:
                    ranges[name, axis] = n if isinstance(n, tuple) else (0, LONGEST_AXIS) if n == -1 else (n, n)

        named, gears = self._gears(free)
        dims: dict[str, tuple[int, int]] = {}
        for (name, axis), span in ranges.items():
            if dims.setdefault(dim := named.setdefault((name, axis), f"{name}[{axis}]"), span) != span:
                raise InvalidOption(f"The inputs share the dim {dim!r}, so they must give it one range.")
        declared = {name: [named.get((name, i), n) for i, n in enumerate(shape)] for name, shape in shapes.items()}
        return {"shapes": declared, "dims": dims, "gears": gears}

    def _gears(self, free: list[Axis]) -> tuple[dict[Axis, str], list[dict[str, int]]]:
        """The names of the dims that gears fix, among the axes that are -1, and the gears."""
        image_axes = self._choice("input_format", _FORMATS)
        flags = [
            flag
            for flag in ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
            if vars(self)[flag] is not None
        ]
        if not flags:
            return {}, []
        if len(flags) > 1:
            raise InvalidOption(f"--{flags[0]} and --{flags[1]} exclude each other. --dynamic_dims can vary any dims.")
        text = vars(self)[flag := flags[0]]
        if flag == "dynamic_batch_size":
            named, where, text = {axis: "batch" for axis in free if axis[1] == 0}, " on axis 0", text.replace(",", ";")
        elif flag == "dynamic_image_size":
            named, where = _image_dims(free, image_axes), " at height and width"
        else:
            named, where = {(name, axis): f"{name}[{axis}]" for name, axis in free}, ""
        if not (dims := list(dict.fromkeys(named.values()))):
            raise InvalidOption(f"--{flag} needs a -1{where} in --input_shape.")
        groups = [_items(group, ",") for group in _items(text)]
        if not groups or any(len(group) != len(dims) or not all(map(_is_number, group)) for group in groups):
            raise InvalidOption(
                f"--{flag} must give each gear a length for each of {dims}, and is {vars(self)[flag]!r}."
            )
        return named, [dict(zip(dims, map(int, group), strict=True)) for group in groups]


def _image_dims(free: list[Axis], expected: tuple[int, int] | None) -> dict[Axis, str]:
    named: dict[Axis, str] = {}
    for name in dict.fromkeys(name for name, axis in free if axis):
        axes = tuple(axis for other, axis in free if other == name and axis)
        if axes != (expected or (axes[0], axes[0] + 1)):
            raise InvalidOption(
                f"--dynamic_image_size needs a -1 at both height and width, and {name!r} has it on axes {list(axes)}."
            )
        named |= {(name, axes[0]): "height", (name, axes[1]): "width"}
    return named


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(_NUMBER, text))


def _items(text: str | None, separator: str = ";") -> list[str]:
    return [item for part in (text or "").split(separator) if (item := part.strip())]


def _one_of(flag: str, word: str, meanings: dict[str, Any]) -> Any:
    for known, meaning in meanings.items():
        if known.lower() == word.strip().lower():
            return meaning
    raise InvalidOption(
        f"--{flag} takes one of {', '.join(meanings)}, not {word!r}.",
        option=f"--{flag}",
        given=word,
        expected=list(meanings),
    )


def _entries(flag: str, text: str | None, example: str) -> Iterator[tuple[str, list[int | tuple[int, int]]]]:
    """Each input's name, with a length, -1 or a range for each axis."""
    seen = set()
    for item in _items(text):
        name, _, shape = (part.strip() for part in item.rpartition(":"))
        parts = shape.removeprefix("[").removesuffix("]").split(",") if shape.strip("[ ]") else []
        matches = [re.fullmatch(rf"(-1|{_NUMBER})|({_NUMBER})\s*~\s*(-1|{_NUMBER})", part.strip()) for part in parts]
        if not name or not all(matches):
            raise InvalidOption(f"{flag} takes a value such as {example!r}, not {item!r}.", option=flag, given=item)
        if name in seen:
            raise InvalidOption(f"{flag} names {name!r} twice.")
        seen.add(name)
        groups = (match.groups() for match in matches if match)
        yield (
            name,
            [int(n) if n else (int(low), LONGEST_AXIS if high == "-1" else int(high)) for n, low, high in groups],
        )


class _Names:
    """The model's nodes and values. It is read only if a flag names one."""

    def __init__(self, source: str) -> None:
        self._source = source

    @functools.cached_property
    def _graph(self) -> onnx.GraphProto:
        from gearline.onnx_io.source import read_model

        return read_model(self._source).model.graph

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self._graph.output]

    def value(self, flag: str, text: str) -> str:
        """The value that NODE:INDEX names, or one with that very name."""
        name, _, index = (part.strip() for part in text.rpartition(":"))
        node = next((node for node in self._graph.node if name and node.name == name and _is_number(index)), None)
        if node and int(index) < len(node.output):
            return str(node.output[int(index)])
        values = [*(x.name for x in self._graph.input), *(y for other in self._graph.node for y in other.output if y)]
        if text.strip() in values:
            return text.strip()
        if node:
            raise InvalidOption(f"{flag} names {text!r}, but that node's last output is {len(node.output) - 1}.")
        raise unknown_in_option(flag, text, [*values, *(f"{other.name}:0" for other in self._graph.node if other.name)])

    def listed(self, path: Path) -> list[str]:
        """The nodes that a file for --keep_dtype names."""
        from gearline.onnx_io.order import node_name, walk

        try:
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidOption(f"--keep_dtype: {path} cannot be read: {getattr(error, 'strerror', error)}.") from None
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
        known: dict[str, list[str]] = {}
        for node in walk(self._graph.node):
            for entry in node_name(node), f"OpType::{node.op_type}":
                known.setdefault(entry, []).append(node_name(node))
        nodes = []
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line not in known:  # a name may hold a # too
                line = re.sub(r"^OpType\s*::\s*", "OpType::", re.sub(r"(^|\s+)#.*", "", line))
            if line and line not in known:
                raise unknown_in_option(f"Line {number} of {path}", line, known)
            nodes += known[line] if line else []
        return list(dict.fromkeys(nodes))
