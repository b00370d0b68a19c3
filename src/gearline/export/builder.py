"""What the functions of an exported runtime share: constant data, and the layout of an open model."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable

from gearline.codegen.values import Operand, Pointer, Val
from gearline.cpu.primitives import System
from gearline.export.interface import Cell, Code, Tensor
from gearline.graph.dtypes import I32, I64, U8
from gearline.program.abi import ALIGNMENT, WORD, WorkerSlot
from gearline.program.record import Program
from gearline.target import find_target

DATA = "data"
LARGEST = 1 << 60  # more memory than any machine has, with room to add to it

_LEAST_MESSAGE = 1024
_DIGITS = 20


def symbol(function: str) -> str:
    """A function's symbol, until linking puts the model's own name in front."""
    return f"model_{function}"


def encoded(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"


class Common:
    """Lays out an open model, which is one allocation. From `busy` to `slots`, attributes are offsets in words.

    A model with variables has three cells for each: its value, a run's draft of that, and a spare buffer for the next
    value. It also has a tensor for each input and output, hidden ones included.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        # It must run anywhere, to be able to say that the model's code cannot.
        self.target = find_target(program.architecture.replace("_", "-") + "-linux")
        self._data = bytearray(program.image.code)
        self._offsets: dict[bytes, int] = {}

        self.capacities = list(dict.fromkeys(region.capacity for region in program.regions))
        self.span_count = len(program.inputs) + len(program.outputs) + 1
        lengths = (sum(len(encoded(str(part))) + _DIGITS for part in fault.message) for fault in program.faults)
        self.message_bytes = max(_LEAST_MESSAGE, *lengths)
        self.busy, self.seed = 0, 1
        cells = len(program.state.variables) * Cell.WORDS
        sizes = (
            2,
            -(-self.message_bytes // WORD),
            2 * self.span_count,  # the start and the end of each piece of the caller's memory in a run
            2 * len(self.capacities),  # the address and the size of each region's own memory
            *[cells] * 3,
            *(len(slots) * Tensor.WORDS if cells else 0 for slots in (program.inputs, program.outputs)),
            len(program.context) // WORD,
        )
        starts = list(itertools.accumulate(size + -size % WorkerSlot.WORDS for size in sizes))
        self.message, self.spans, self.blocks, self.values, self.drafts, self.spares = starts[:6]
        self.inputs, self.outputs, self.context, self.slots = starts[6:]  # the pool and its threads follow

    def store(self, contents: bytes, alignment: int = ALIGNMENT) -> int:
        """Adds bytes to the constant data, which starts with the image, and gives their offset."""
        if contents not in self._offsets or self._offsets[contents] % alignment:
            self._data += bytes(-len(self._data) % alignment)
            self._offsets[contents] = len(self._data)
            self._data += contents
        return self._offsets[contents]

    def data(self) -> bytes:
        return bytes(self._data)


class Runtime(System):
    """The builder for one function, whose parameters are all words."""

    def __init__(self, common: Common, *parameters: str) -> None:
        super().__init__(common.target)
        self.common, self.program = common, common.program
        self.parameters = [Val(self, f"%{name}", I64) for name in parameters]
        self.data = Pointer(self, f"@{DATA}", U8)
        self._claimed: Pointer | None = None

    def claim_model(self) -> Pointer:
        """Gives the model that is the first parameter, and keeps other threads from it until the function returns."""
        self.leave_if(self.parameters[0].eq(0), Code.INVALID_ARGUMENT)
        model = self.words(self.parameters[0])
        self.leave_if(self.exchange(model + self.common.busy, 1).ne(0), Code.BUSY)
        model[self.common.message], self._claimed = 0, model
        return model

    def leave(self, result: Val | int | None = None) -> None:
        if self._claimed:
            self.release(self._claimed + self.common.busy, 0)
        super().leave(result)

    def stored(self, contents: bytes) -> Val:
        return self.address(self.data + self.common.store(contents))

    def string(self, text: str) -> Val:
        return self.address(self.data + self.common.store(encoded(text), 1))

    def table(self, numbers: Iterable[int]) -> Pointer:
        return self.words(self.stored(array("q", numbers).tobytes()))

    def c(self, function: str, *args: Operand) -> Val:
        """Calls a function whose arguments are integers or pointers. An int result is only the word's low half."""
        return self.call(function, I64, *(self.value(arg, I64) for arg in args))

    def print(self, buffer: Val, room: Operand, form: str, *args: Operand) -> Val:
        """`snprintf`, and the length of the text."""
        self.declare("snprintf", "i32", ["i64", "i64", "i64", "..."])
        words = ", ".join(str(self.value(arg, I64)) for arg in (buffer, room, self.string(form), *args))
        return self.emit(f"call i32 (i64, i64, i64, ...) @snprintf({words})", I32).to(I64)

    def refuse_if(self, test: Val, model: Pointer, code: Code, *parts: str | Val) -> None:
        """If `test` holds, returns the code and leaves a message of these texts and numbers."""
        form = "".join(part.replace("%", "%%") if isinstance(part, str) else "%lld" for part in parts)
        with self.when(test):
            numbers = (part for part in parts if isinstance(part, Val))
            self.print(self.address(model + self.common.message), self.common.message_bytes, form, *numbers)
            self.leave(code)

    def leave_if(self, test: Val, code: Code) -> None:
        with self.when(test):
            self.leave(code)

    def pass_on(self, code: Val) -> None:
        """Returns another function's result, if that is an error."""
        with self.when(code.ne(Code.OK)):
            self.leave(code)

    def module(self, function: str) -> str:
        self.leave(Code.OK)
        text = self.text(symbol(function), list(map(str, self.parameters)), returns=True)
        return f"@{DATA} = external dso_local constant i8\n{text}"
