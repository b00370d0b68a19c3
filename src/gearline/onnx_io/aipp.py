"""Reads GraphEngine's AIPP files, which are protobuf text, as `Image` settings."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from gearline.errors import InvalidOption
from gearline.graph.core import Opaque, Type
from gearline.images import LIMITS, LONGEST_SIDE, PER_RUN, TO_THE_EDGE, AippFile, Image
from gearline.onnx_io import colours
from gearline.onnx_io.image_input import Wording, model_form
from gearline.validation import suggestion

WORDING = Wording(
    size=("src_image_size_h", "src_image_size_w"),
    crop=("crop (load_start_pos_h + crop_size_h)", "crop (load_start_pos_w + crop_size_w)"),
    crop_length=("crop_size_h", "crop_size_w"),
    resize=("resize_output_h", "resize_output_w"),
    pad=("top_padding_size + bottom_padding_size", "left_padding_size + right_padding_size"),
    max_bytes="max_src_image_size",
)

_FORMATS = {"RGB888_U8": "RGB", "XRGB8888_U8": "XRGB", "YUV400_U8": "GREY", "YUV420SP_U8": "NV12"}
_ENUMS = {"aipp_mode": ("static", "dynamic"), "input_format": tuple(_FORMATS)}
_PADDINGS = [f"{edge}_padding_size" for edge in ("top", "bottom", "left", "right")]
_SIDES = [
    f"{name}_{axis}" for name in ("src_image_size", "load_start_pos", "crop_size", "resize_output") for axis in "hw"
]
_INTEGERS = {
    "related_input_rank": (0, 1 << 31),
    "max_src_image_size": (0, 1 << 48),
    **dict.fromkeys([*_SIDES, *_PADDINGS], (0, LONGEST_SIDE)),
    **{f"matrix_r{row}c{column}": LIMITS["matrix"] for row in range(3) for column in range(3)},
    **{f"{end}_bias_{channel}": LIMITS["bias"] for end in ("input", "output") for channel in range(3)},
    **{f"mean_chn_{channel}": (-(1 << 31), 1 << 31) for channel in range(4)},
}
_REALS = ["padding_value", "cpadding_value", *(f"{name}_chn_{c}" for name in ("min", "var_reci") for c in range(4))]
_SWITCHES = ["crop", "resize", "padding", "csc_switch", "rbuv_swap_switch", "ax_swap_switch"]
_ONLY_OFF = ["single_line_mode", "support_rotation"]  # files often spell out that these are off


def read_aipp(file: AippFile, inputs: Mapping[str, Type | Opaque]) -> dict[str, Image]:
    """The settings for each input that the file names. `inputs` are the model's, in order."""
    images: dict[str, Image] = {}
    try:
        for block in _parse(file.text):
            _check(block)
            if (name := _input_of(block, list(inputs))) in images:
                raise InvalidOption(f"two aipp_op blocks are for the input {name!r}. Set related_input_rank in each.")
            images[name] = _image(block, name, inputs[name])
    except InvalidOption as error:
        raise InvalidOption(f"AIPP file {file.name}: {error}", option="preprocess", path=file.name) from None
    return images


@functools.cache
def _file_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="aipp.proto", package="aipp")
    block = schema.message_type.add(name="aipp_op")
    types = {"related_input_name": field.TYPE_STRING} | dict.fromkeys(_INTEGERS, field.TYPE_INT64)
    types |= dict.fromkeys(_REALS, field.TYPE_DOUBLE) | dict.fromkeys([*_SWITCHES, *_ONLY_OFF], field.TYPE_BOOL)
    for name, type_ in types.items():
        block.field.add(name=name, number=len(block.field) + 1, type=type_)
    for name, values in _ENUMS.items():
        enum = schema.enum_type.add(name=name)
        for number, value in enumerate(values, 1):
            enum.value.add(name=value, number=number)
        block.field.add(name=name, number=len(block.field) + 1, type=field.TYPE_ENUM, type_name=f".aipp.{name}")
    schema.message_type.add(name="file").field.add(
        name="aipp_op", number=1, label=field.LABEL_REPEATED, type=field.TYPE_MESSAGE, type_name=".aipp.aipp_op"
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("aipp.file"))


def _parse(text: str) -> list[Any]:
    parsed = _file_class()()
    try:
        text_format.Parse(text, parsed)
    except (text_format.ParseError, ValueError) as error:
        known = ["aipp_op", *parsed.aipp_op.add().DESCRIPTOR.fields_by_name]
        if misspelt := re.search(r'has no field named "(\w+)"', str(error)):
            raise InvalidOption(f"{str(error).rstrip('.')}{suggestion(misspelt[1], known)}") from None
        choices = [
            f" Choose one of {', '.join(values)}." for name, values in _ENUMS.items() if f".{name}" in str(error)
        ]
        raise InvalidOption(f"{str(error).rstrip('.')}.{''.join(choices)}") from None
    if not parsed.aipp_op:
        raise InvalidOption("it has no aipp_op block.")
    return list(parsed.aipp_op)


def _check(block: Any) -> None:
    for name, values in _ENUMS.items():
        if not block.HasField(name):
            raise InvalidOption(f"{name} is missing. Choose one of {', '.join(values)}.")
    for name, (low, high) in _INTEGERS.items():
        if not low <= getattr(block, name) <= high:
            raise InvalidOption(f"{name} must be from {low} to {high}, but is {getattr(block, name)}.")
    for name in _REALS:
        if not math.isfinite(getattr(block, name)):
            raise InvalidOption(f"{name} must be finite, but is {getattr(block, name)}.")
    for name in _ONLY_OFF:
        if getattr(block, name):
            raise InvalidOption(f"{name} is not supported, and must be false.")


def _input_of(block: Any, names: list[str]) -> str:
    name, rank = block.related_input_name, block.related_input_rank
    if rank >= len(names):
        raise InvalidOption(f"related_input_rank is {rank}, but the model's inputs are {names}.")
    if name and name not in names:
        raise InvalidOption(f"related_input_name is {name!r}, but the model's inputs are {names}.")
    if name and block.HasField("related_input_rank") and names[rank] != name:
        raise InvalidOption(f"related_input_name is {name!r}, but related_input_rank stands for {names[rank]!r}.")
    return str(name or names[rank])


def _image(block: Any, name: str, type_: Type | Opaque) -> Image:
    def field(key: str, default: Any) -> Any:
        return getattr(block, key) if block.HasField(key) else default

    format_, dynamic = list(_FORMATS.values())[block.input_format - 1], block.aipp_mode == 2
    yuv, (_, channels, size) = format_ in ("NV12", "GREY"), model_form(name, type_, None)
    if dynamic and not block.max_src_image_size:
        raise InvalidOption("max_src_image_size is missing, which aipp_mode: dynamic needs.")
    settings: dict[str, Any] = {"format": format_, "swap": block.rbuv_swap_switch, "alpha_first": block.ax_swap_switch}
    pad = [getattr(block, key) if block.padding else 0 for key in _PADDINGS]
    inner = [n - pad[2 * axis] - pad[2 * axis + 1] if isinstance(n, int) else 0 for axis, n in enumerate(size)]

    def lengths(prefix: str, defaults: list[Any], otherwise: int) -> list[int]:
        """A length of 0 is one that is not set."""
        given = getattr(block, f"{prefix}_h"), getattr(block, f"{prefix}_w")
        return [n or (d if isinstance(d, int) and d > 0 else otherwise) for n, d in zip(given, defaults, strict=True)]

    if dynamic:
        unused = set() if format_ == "XRGB" else {"alpha_first"}
        if format_ == "GREY":
            unused |= {"swap"} if block.csc_switch else {"swap", "matrix", "bias"}
        settings |= {"size": (-1, -1), "per_run": set(PER_RUN) - unused, "max_bytes": block.max_src_image_size}
    elif block.src_image_size_h or block.src_image_size_w:
        settings["size"] = lengths("src_image_size", list(size), -1)
    if block.crop:
        settings["crop"] = block.load_start_pos_h, block.load_start_pos_w, *lengths("crop_size", inner, TO_THE_EDGE)
    resized = lengths("resize_output", inner, 0)
    if block.resize and any(resized) and not all(resized):
        raise InvalidOption("resize_output_h and resize_output_w must both be set, unless the model fixes them.")
    settings["resize"] = resized if block.resize and all(resized) else block.resize or dynamic
    if block.csc_switch:
        matrix = colours.TO_RGB["bt601"][::-1] if yuv else colours.TO_YUV["bt601"]
        settings["matrix"] = [[field(f"matrix_r{i}c{j}", matrix[i][j]) for j in range(3)] for i in range(3)]
        end = "input" if yuv else "output"
        settings["bias"] = [field(f"{end}_bias_{c}", bias) for c, bias in enumerate(colours.bias_of("bt601"))]
    else:
        settings["to"] = "YUV" if yuv else "RGB"
    each = range(channels or (1 if format_ == "GREY" else 3))
    gains = [field(f"var_reci_chn_{c}", 1.0) for c in each]
    return Image(
        **settings,
        mean=[getattr(block, f"mean_chn_{c}") + getattr(block, f"min_chn_{c}") for c in each],
        std=[1 / gain if gain else math.inf for gain in gains],
        pad=(pad[0], pad[1], pad[2], pad[3]),
        pad_value=block.padding_value,
    )
