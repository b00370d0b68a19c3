"""The two ways to a model: compiling ONNX, and loading what was compiled before."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gearline.api.loading import require_room_for_onnx, runnable_program
from gearline.api.model import Model
from gearline.errors import InvalidOption
from gearline.program.record import Program
from gearline.system import budget
from gearline.system.reading import PathOrBuffer
from gearline.validation import check_flags, optional_count

if TYPE_CHECKING:
    import onnx

    from gearline.images import Image

# The parameters of `compile` that are not fields of the compiler's `Options`.
_HANDLED_HERE = ("source", "threads", "calibration", "tolerance", "keep_source", "tune", "cache")


def compile(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    gears: Sequence[Mapping[str, int]] | None = None,
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    padding: str | None = None,
    precision: str = "f32",
    weights: str | None = None,
    keep_precision: Sequence[str] = (),
    calibration: Iterable[Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
    input_types: Mapping[str, Any] | None = None,
    output_types: Mapping[str, Any] | None = None,
    input_layouts: Mapping[str, str | tuple[str, str]] | None = None,
    output_layouts: Mapping[str, str | tuple[str, str]] | None = None,
    preprocess: Mapping[str, Image] | str | os.PathLike[str] | None = None,
    target: str = "host",
    engines: Sequence[str] = ("native", "host"),
    streams: int | None = None,
    marks: Mapping[str, Mapping[str, str | int]] | None = None,
    weight_pool: int | None = None,
    disable: Sequence[str] = (),
    freeze: bool = False,
    seed: int | None = None,
    keep_source: bool = False,
    tune: bool | Mapping[str, Any] = False,
    cache: str | os.PathLike[str] | None = None,
) -> Model:
    """Compiles an ONNX model to machine code.

    Args:
        source: A path, serialised bytes, an `onnx.ModelProto`, or "hf://[type/]owner/repo[@revision]/path.onnx".
        threads: The most threads that one run uses. By default, one for each core that this process may use.
        shapes: Shapes to use in place of those that inputs declare, such as `{"x": [1, 3, "h", "w"]}`.
        dims: A length, or the least and greatest length, for named dims: `{"batch": 1, "sequence": (1, 512)}`.
        gears: Lengths of dims that get code of their own: `[{"batch": 1}, {"batch": 8}]`. Other lengths are refused,
            unless `dims` gives a range for them.
        outputs: Values at which to cut the graph, in place of its own outputs.
        state: Inputs that become variables, each with the output that is its next value: `{"past.*": "present.*"}`.
        padding: The name of a mask of shape [batch, sequence]. Where it is 0, no work is done and results are zeros.
        precision: "f32" lowers nothing. "bf16", "f16" and "int8" lower the products that have constant weights.
        weights: "int8" or "int4" rounds the weights of matrix products and embedding tables, in blocks. Products
            are in float32, or with precision="int8" in integers, on rows that are rounded by blocks too.
        keep_precision: Names of nodes, or operator types, that are not to be lowered.
        calibration: Sample inputs. They fix the scales of precision="int8", without which each run scales each token
            itself, and `weights` are rounded to suit them.
        tolerance: Keep the most harmful layers in float32, until the outputs' error on the samples is within this.
        input_types: Types to feed in place of the model's own, such as `{"x": "f16"}`.
        output_types: The same for outputs.
        input_layouts: Layouts to feed in place of NCHW, such as `{"x": "NHWC"}`. A pair also names the model's own.
        output_layouts: The same for outputs.
        preprocess: An `Image` for each input that is to be fed as uint8 pixels, or the path of an AIPP file.
        target: "host", a level such as "x86-64-v3" or "aarch64", or one of LLVM's processor names.
        engines: The engines allowed, in order of preference.
        streams: The most streams to use. Within that, the compiler lets branches overlap where it expects a gain.
        marks: A "stream", a "group" or a "stage" for nodes, by name: `{"conv1": {"stream": "side"}}`.
        weight_pool: Bytes of a ring through which the weights pass, so that a loaded file's need not stay resident.
        disable: Passes and fusions to turn off.
        freeze: Treat inputs that have default values as constants.
        seed: Makes random operators give the same sequence of results each time the model is compiled or loaded.
        keep_source: Store the ONNX model too, so that `load` can compile it for a processor that the code does not fit.
        tune: Time variants of the heavy kernels and keep the fastest: on made-up inputs for True, or on these feeds.
        cache: A folder in which to keep compiled models, to be used again for the same contents and options.
    """
    options = {name: value for name, value in locals().copy().items() if name not in _HANDLED_HERE}

    require_room_for_onnx()
    from gearline.images import read_option
    from gearline.onnx_io import hub

    threads = optional_count("threads", threads)
    if not isinstance(tune, bool | Mapping):
        raise InvalidOption(
            f"tune must be True, False, or a dict of sample inputs, not {tune!r}.", option="tune", given=tune
        )
    check_flags(keep_source=keep_source)
    samples = None
    if calibration is not None or tolerance is not None:
        from gearline.measure.calibration import Calibration

        samples = Calibration.of(calibration, tolerance)
    options["preprocess"] = read_option(preprocess)  # so that the cache's key has a file's contents, not its path
    source = hub.pinned(source)  # it may be read more than once, and a branch may move meanwhile

    def compiled() -> Program:
        # Imported here, so that programs which only load and run models never pay for ONNX and LLVM.
        from gearline.compiler import kept_source
        from gearline.compiler.options import Options
        from gearline.compiler.stages import build
        from gearline.measure.tuning import tuned

        checked, kept = Options(**options), kept_source.serialised(source) if keep_source else None

        def trial(variant: Options) -> Model:
            return Model(build(kept or source, variant), threads)

        if samples:
            checked = samples.apply(trial, checked)
        sample = None if isinstance(tune, bool) else tune
        program = tuned(trial, checked, sample, threads) if tune else build(kept or source, checked)
        return kept_source.with_source(program, kept, checked) if kept else program

    if cache is None:
        return Model(compiled(), threads)
    from gearline.compiler.model_cache import cached_program

    key = options | {"tune": bool(tune), "keep_source": bool(keep_source), "calibration": samples and samples.digest()}
    with budget.reported("The compile"):
        return Model(cached_program(cache, source, key, compiled), threads)


def load(source: PathOrBuffer, *, threads: int | None = None, mmap: bool = False, key: bytes | None = None) -> Model:
    """Opens a `.gear` file. It holds machine code, so trust it as you would a shared library.

    Args:
        source: A path, or a buffer with the file's bytes. It is read and verified, and may change afterwards.
        threads: The most threads that one run uses. By default, one for each core that this process may use.
        mmap: Use the weights where they are, unverified, so that processes share them. The file or the buffer must
            then not be overwritten while the model is open.
        key: The 32 bytes that the file was saved with. It is decrypted into memory, and refused if it has been changed
            or is not encrypted. Whatever Gearline then caches of the model is encrypted too.
    """
    threads = optional_count("threads", threads)
    check_flags(mmap=mmap)
    return Model(runnable_program(source, threads, mmap=mmap, key=key), threads)
