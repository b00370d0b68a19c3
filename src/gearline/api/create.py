"""The two ways to a model: compiling ONNX, and loading what was compiled before."""

from __future__ import annotations

import dataclasses
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from gearline.api.loading import require_room_for_onnx, runnable_program
from gearline.api.model import Model
from gearline.errors import InvalidOption
from gearline.lazy import needs_compiler
from gearline.program.record import Program
from gearline.system import budget, host_system
from gearline.system.reading import PathOrBuffer
from gearline.system.writing import checked_path
from gearline.validation import check_flags, optional_count

if TYPE_CHECKING:
    import torch

    from gearline.compiler.options import Options
    from gearline.compiler.saved_stage import SavedStage
    from gearline.compiler.stages import Given
    from gearline.images import Image

    Compilable: TypeAlias = Given | torch.nn.Module | torch.export.ExportedProgram

# The parameters of `compile` that are not fields of the compiler's `Options`.
_FOR_PYTORCH = ("example_inputs", "dynamic_shapes")
_HANDLED_HERE = ("source", *_FOR_PYTORCH, "threads", "calibration", "tolerance", "keep_source", "tune", "cache")


def compile(
    source: Compilable,
    *,
    example_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    dynamic_shapes: Sequence[Any] | Mapping[str, Any] | None = None,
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
    tune: bool | Mapping[str, Any] | str | os.PathLike[str] = False,
    cache: str | os.PathLike[str] | None = None,
) -> Model:
    """Compiles an ONNX model or a PyTorch module to machine code.

    Args:
        source: A path, serialised bytes, an `onnx.ModelProto`, or "hf://[type/]owner/repo[@revision]/path.onnx".
            Or a PyTorch module or `ExportedProgram`. Or what `save_stage` has written, to go on from there.
        example_inputs: For a module, a tuple of arguments for its `forward`, or a dict of keywords.
        dynamic_shapes: For a module, the axes of those whose lengths vary: `({0: "batch"},)`.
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
        target: "host", a level such as "x86-64-v3" or "aarch64", or one of LLVM's processor names. To compile
            for another system, add "-linux" or "-windows".
        engines: The engines allowed, in order of preference.
        streams: The most streams to use. Within that, the compiler lets branches overlap where it expects a gain.
        marks: A "stream", a "group" or a "stage" for nodes, by name: `{"conv1": {"stream": "side"}}`.
        weight_pool: Bytes of a ring through which the weights pass, so that a loaded file's need not stay resident.
        disable: Passes and fusions to turn off.
        freeze: Treat inputs that have default values as constants.
        seed: Makes random operators give the same sequence of results each time the model is compiled or loaded.
        keep_source: Store the ONNX model too, so that `load` can compile it for a processor that the code does not fit.
        tune: Time variants of the heavy kernels and keep the fastest: on made-up inputs for True, or on these feeds.
            Or the path that `Model.save_tuning` has written, whose choices are used without timing.
        cache: A folder in which to keep compiled models, to be used again for the same contents and options.
    """
    with needs_compiler("Compiling a model"):
        request = _Request(**locals())
        if cache is None:
            return Model(request.program(), request.threads)
        from gearline.compiler.model_cache import cached_program

        with budget.reported("The compile"):
            return Model(cached_program(cache, request.source, request.cache_key(), request.program), request.threads)


def save_stage(
    source: Compilable,
    path: str | os.PathLike[str],
    *,
    after: str = "optimise",
    **options: Any,
) -> None:
    """Compiles a model up to a stage, and saves that. `compile` goes on from the file, in this release only.

    Args:
        source: What `compile` takes, which may be an earlier stage.
        path: The file to write. It holds the weights and the options, so the ONNX model is not needed again.
        after: "import", the name of a pass, or "optimise" for all passes.
        options: Those of `compile`, but for `cache` and `keep_source`.
    """
    defaults = compile.__kwdefaults__ or {}
    for name, value in options.items():
        if name not in defaults or (name in ("cache", "keep_source") and value):
            raise InvalidOption(f"{name!r} is not an option of a compile that stops after a stage.", option=name)
    checked_path(path)
    with needs_compiler("Compiling a model"):
        _Request(source=source, **defaults | options).save_stage(after, path)


class _Request:
    """The arguments of `compile`. The compiler is imported only to compile, so a hit in the cache never pays for it."""

    def __init__(self, **given: Any) -> None:
        host_system()
        require_room_for_onnx()
        from gearline.images import read_option
        from gearline.onnx_io import hub

        self.threads = optional_count("threads", given["threads"])
        self._tune, self._picks, self._keep_source = given["tune"], None, given["keep_source"]
        if isinstance(self._tune, str | os.PathLike) and os.path.lexists(self._tune):
            from gearline.program.tuning import read_tuning

            self._tune, self._picks = False, read_tuning(self._tune)
        elif not isinstance(self._tune, bool | Mapping):
            wanted = "True, False, a dict of sample inputs, or the path of saved results that exist"
            raise InvalidOption(f"tune must be {wanted}, not {self._tune!r}.", option="tune", given=self._tune)
        check_flags(keep_source=self._keep_source)
        self._samples = None
        if given["calibration"] is not None or given["tolerance"] is not None:
            from gearline.measure.calibration import Calibration

            self._samples = Calibration.of(given["calibration"], given["tolerance"])
        self._options = {name: value for name, value in given.items() if name not in _HANDLED_HERE}
        self._options["preprocess"] = read_option(given["preprocess"])  # so that the cache's key has a file's contents
        source = _exported(given["source"], *(given[name] for name in _FOR_PYTORCH))
        self.source = hub.pinned(source)  # it may be read more than once, and a branch may move meanwhile

    def cache_key(self) -> dict[str, Any]:
        tune, calibration = self._picks or bool(self._tune), self._samples and self._samples.digest()
        return self._options | {"tune": tune, "keep_source": bool(self._keep_source), "calibration": calibration}

    def program(self) -> Program:
        from gearline.compiler import kept_source
        from gearline.compiler.stages import build

        source, options = self._checked()
        kept = kept_source.serialised(self.source) if self._keep_source else None
        options, tuned = self._measured(kept or source, options)
        program = tuned or build(kept or source, options)
        if self._picks and (unused := self._picks.keys() - options.choices.sites.keys()):
            message = f"{len(unused)} of {len(self._picks)} tuning results are for another model, options or target."
            warnings.warn(f"{message} They are not used.", RuntimeWarning, stacklevel=3)
        return kept_source.with_source(program, kept, options) if kept else program

    def save_stage(self, after: str, path: str | os.PathLike[str]) -> None:
        from gearline.compiler.stages import build_until, stop_points

        source, options = self._checked()
        if after not in (known := list(stop_points(options.backend))):
            message = f"A compile stops after one of {', '.join(known)}, and not after {after!r}."
            raise InvalidOption(message, option="after", given=after, expected=known)
        build_until(after, source, self._measured(source, options)[0], path)

    def _checked(self) -> tuple[Given | SavedStage, Options]:
        from gearline.compiler.options import Options
        from gearline.compiler.saved_stage import SavedStage
        from gearline.onnx_io.source import is_saved_stage
        from gearline.passes.choices import Choices

        options = Options(**self._options, choices=Choices(self._picks or {}))
        if not is_saved_stage(self.source):
            return self.source, options
        stage = SavedStage(self.source)
        if stage.after != "import" and (self._tune or self._samples):
            raise stage.too_late("tune" if self._tune else "calibration")
        return stage, stage.options(options)

    def _measured(self, source: Given | SavedStage, options: Options) -> tuple[Options, Program | None]:
        """The options with what calibration and tuning have found, and the program if tuning has left one."""
        from gearline.compiler.stages import build
        from gearline.passes.choices import Choices

        def trial(variant: Options) -> Model:
            return Model(build(source, variant), self.threads)

        if self._samples:
            options = self._samples.apply(trial, options)
        if not self._tune:
            return options, None
        from gearline.measure.tuning import tuned

        program = tuned(trial, options, None if self._tune is True else self._tune, self.threads)
        return dataclasses.replace(options, choices=Choices(program.options.tuning or {})), program


def _exported(source: Any, example_inputs: object, dynamic_shapes: object) -> Any:
    """ONNX for what comes from PyTorch. Any other source stays as it is."""
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        from gearline.pytorch.inference import for_inference

        return for_inference(source, example_inputs, dynamic_shapes)
    for name, value in zip(_FOR_PYTORCH, (example_inputs, dynamic_shapes), strict=True):
        if value is not None:
            raise InvalidOption(f"{name} is for a PyTorch module. An ONNX model takes shapes and dims.", option=name)
    return source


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
