"""The compiled record: all that `compile` produces, `save` stores and the runtime executes.

A run's whole state is its *context*, an array of 64-bit words. A *register* is an index into it.
`abi.py` names the words that the runtime itself reads and writes.

These records are the file format: `description.py` reads them by their annotations, which is why those are not
postponed here. So a field keeps its name and its type for ever, and a new one needs a default that fits older files.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from gearline.program.abi import PREFETCH
from gearline.program.gears import Gears
from gearline.program.variables import StatePlan


@dataclass(frozen=True)
class Image:
    """Machine code, linked into one block that runs at any page-aligned address."""

    code: bytes
    symbols: dict[str, int]  # where each exported function starts
    imports: dict[str, int]  # where the loader writes the address of each C library function


@dataclass(frozen=True)
class Slot:
    """Says in which registers a value crosses between Python and machine code.

    A dense, row-major tensor has its address in the register `address`, and the length of each axis in the
    registers `extents`. An *opaque* value (a sequence, a map, an optional, strings, a tensor of unknown rank) has
    `extents` None: it stays a Python object, which the runtime files under the number `address`.
    """

    name: str
    dtype: str | None  # NumPy's or ml_dtypes' name; "object" for strings; None for what is not a tensor
    shape: tuple[int | str, ...] | None  # lengths and dim names, as users see them
    extents: tuple[int, ...] | None
    address: int
    onnx_type: str = ""  # as ONNX writes it, such as "seq(tensor(float))"


@dataclass(frozen=True)
class Default:
    """The value of an input that a run may leave out."""

    shape: tuple[int, ...]
    offset: int  # into the weights


@dataclass(frozen=True)
class Region:
    """A request for work memory: at least as many bytes as the register `size` says, aligned to 64.

    The runtime answers in the registers `address` and `capacity`. Memory belongs to the `address` register, and may
    be kept for the next run. With `keep`, the old contents move to the new memory.
    """

    size: int
    address: int
    capacity: int
    keep: bool = False


@dataclass(frozen=True)
class Results:
    """A request for the arrays of some outputs, whose extents are now known.

    With `at_entry`, nothing but the inputs' shapes has been looked at so far, and all work memory asked for so far
    follows from them. A later run with equal shapes may answer at once and resume from here.

    With `early_calls` the same holds, but that the shapes of those host calls' results have been looked at too. They
    read only opaque values and come before all tasks, so the runtime may make them and bind their results beforehand.
    With `last_call`, that host call is the last thing that a run does, and gives only opaque values.
    """

    outputs: tuple[int, ...]
    at_entry: bool
    early_calls: tuple[int, ...] = ()  # indices into `Program.host_calls`
    last_call: int | None = None


@dataclass(frozen=True)
class HostCall:
    """A request to run an ONNX model in Python, and to put its results into `outputs`.

    `mode` says how: "reference" runs it with `onnx.reference`, "interpret" with the NumPy meaning of the core
    operators, and "specialise" compiles it for the ranks at hand and for the values of the inputs in `constants`.
    """

    mode: Literal["reference", "interpret", "specialise", "collective", "summary"]  # the last two only in training
    model: int  # index into `Program.attachments`
    nodes: tuple[str, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    constants: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fault:
    """An error that a run may stop with. In `message`, a number stands for the value of that register."""

    code: str  # the `code` of the error to raise
    message: tuple[str | int, ...]
    node: str | None = None
    dims: dict[str, int] = field(default_factory=dict)  # the register of each dim of the inputs that has led to it


@dataclass(frozen=True)
class Task:
    """One kernel call, for reports."""

    kind: str  # such as "matmul" or "loop"
    nodes: tuple[str, ...]  # the ONNX nodes it came from
    kernel: str  # its symbol in the image
    flops: int  # the registers that hold, after a profiled run, its arithmetic and the bytes it touches
    traffic: int
    stream: int = 0  # the tasks of a stream run in the order of `Program.tasks`
    waits: tuple[int, ...] = ()  # the tasks of other streams whose events it waits for
    signals: bool = False  # whether a task waits for this one
    stage: int = 0


@dataclass(frozen=True)
class CompiledWith:
    """The options that reports show, and that parts compiled on first use follow."""

    engines: tuple[str, ...] = ("native", "host")
    disable: tuple[str, ...] = ()
    precision: str = "f32"
    weights: str | None = None
    kept: tuple[str, ...] = ()  # the nodes that are exempt from both
    calibrated: bool = False
    padding: str | None = None  # the mask whose zeros are skipped, and are zeros in the outputs
    tuning: dict[str, str] | None = None  # the kernel that was chosen for each kind of layer; None if it was not tuned


@dataclass(frozen=True)
class KeptSource:
    """The ONNX model that `keep_source` stores. In a file, it follows the weights, whose size is `offset`."""

    offset: int
    crc32: int
    recipe: dict[str, Any]  # the options to compile it with


@dataclass(frozen=True)
class Origin:
    """Where a loaded program's weights and kept source came from. It is not saved."""

    crc32: int | None = None  # of both, in the file that it was loaded from
    source_size: int = 0
    read_source: Callable[[], bytes] = bytes
    secret: bytes | None = field(default=None, repr=False)  # if set, all that goes to disk unasked is encrypted with it


@dataclass(frozen=True)
class Program:
    """A compiled model."""

    target: str
    architecture: str  # as `platform.machine()` gives it on Linux
    features: tuple[str, ...]  # what the processor must have, by Linux's names
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    ranges: dict[str, tuple[int, int]]  # least and greatest length of each dim of the inputs
    defaults: dict[str, Default]
    metadata: dict[str, str]  # the ONNX file's metadata_props
    about: dict[str, str]  # its producer_name, graph_name, domain, description, graph_description and version
    seed: int | None
    regions: tuple[Region, ...]
    results: tuple[Results, ...]
    host_calls: tuple[HostCall, ...]
    faults: tuple[Fault, ...]
    tasks: tuple[Task, ...]
    image: Image
    context: bytes  # a new context's words
    plan: bytes  # read only by the image's own task loop
    attachments: tuple[bytes, ...]
    weights: memoryview  # aligned to 64 bytes
    state: StatePlan = field(default_factory=StatePlan)
    contents: bytes = b""  # the debug info: see `debug_info.py`
    declared_shapes: dict[str, tuple[int | str, ...]] = field(default_factory=dict)  # as the ONNX file has them
    stages: int = 1  # how many items a pipeline can work on at once
    options: CompiledWith = field(default_factory=CompiledWith)
    gears: Gears = field(default_factory=Gears)
    preprocess: dict[str, dict[str, Any]] = field(default_factory=dict)  # the fields of a `gearline.Image`, by input
    registered: tuple[str, ...] = ()  # as "domain::name", the operators that must be registered before loading
    plugins: dict[str, str] = field(default_factory=dict)  # for those that came from one, its name; only for messages
    input_layouts: dict[str, str] = field(default_factory=dict)  # those that options have named, for reports
    output_layouts: dict[str, str] = field(default_factory=dict)
    source: KeptSource | None = None
    pooled_bytes: int = 0  # of the weights, those that runs read only through a weight pool
    independent_rows: bool = False  # proved: the batch is every input's and output's first axis, and rows never meet
    system: str = "linux"  # or "windows": whose calling convention and libraries the code uses
    origin: Origin = field(default_factory=Origin, compare=False)

    @property
    def has_weight_pool(self) -> bool:
        return any(task.kind == PREFETCH for task in self.tasks)
