"""The exported functions `plan` and `run`: the run loop of docs/file-format.md, as machine code."""

from __future__ import annotations

from array import array

from gearline.codegen.values import Pointer, Val
from gearline.errors import OutOfMemory
from gearline.export.builder import LARGEST, Common, Runtime, encoded, symbol
from gearline.export.interface import NO_ROOM_CODE, Code
from gearline.export.tensors import Tensors
from gearline.graph.dtypes import I64, U64
from gearline.program import abi
from gearline.program.abi import ALIGNMENT, Context, Status
from gearline.program.variables import NO_ROOM
from gearline.system.memory import HUGE_PAGE

_MADV_HUGEPAGE = 14
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's, for a sequence of seeds
_END = -1  # in place of a register, after the last text of a message
_CODES = {OutOfMemory.code: Code.OUT_OF_MEMORY, NO_ROOM: NO_ROOM_CODE}  # of faults; others are INVALID_INPUT


def modules(common: Common) -> list[str]:
    return [_plan(common), _run(common), _drive(common)]


def _plan(common: Common) -> str:
    k = Runtime(common, "model", "inputs", "outputs", "size")
    *arguments, size = k.parameters
    _drive_alone(k, *arguments, 0, 0, k.select(size.eq(0), k.address(k.local(I64, 1)), size))
    return k.module("plan")


def _run(common: Common) -> str:
    k = Runtime(common, "model", "inputs", "outputs", "workspace", "room")
    _drive_alone(k, *k.parameters, 0)
    return k.module("run")


def _drive_alone(k: Runtime, *arguments: Val | int) -> None:
    k.claim_model()
    k.leave(k.c(symbol("step" if k.program.state.variables else "drive"), *arguments))


def _drive(common: Common) -> str:
    """The run loop. With `planned`, it stops before the first task, and stores the workspace's size there."""
    k, program = Runtime(common, "model", "inputs", "outputs", "workspace", "room", "planned"), common.program
    address, inputs, outputs, workspace, room, planned = k.parameters
    model, planning = k.words(address), planned.ne(0)
    context = model + common.context
    model[common.message] = 0
    tensors = Tensors(k, model, inputs, outputs, planning)
    tensors.bind_inputs()
    tensors.forecast_outputs()
    with k.when(~planning):
        model[common.seed] = seed = model[common.seed] * _MULTIPLIER + _INCREMENT
        context[Context.SEED] = (seed.to(U64) >> 1).to(I64)
    misaligned = f"The workspace must start at a multiple of {ALIGNMENT} bytes."
    k.refuse_if((workspace % ALIGNMENT).ne(0), model, Code.INVALID_ARGUMENT, misaligned)

    # Every run asks for its memory anew, so none remembers an earlier workspace.
    for number in k.loop(len(common.capacities)):
        context[k.index(k.table(common.capacities)[number])] = 0
    context[Context.POSITION] = 0
    lent, used = k.variable(planning | workspace.ne(0)), k.variable(k.constant(0, I64))
    with k.forever():
        status = k.ask_address(k.address(k.data) + program.image.symbols[abi.RUN], [context])
        detail = context[Context.DETAIL]
        k.leave_if(status.eq(Status.DONE), Code.OK)
        with k.when(status.eq(Status.FAULT)):
            _report_fault(k, model, detail)
        with k.when(status.eq(Status.NEED_MEMORY)):
            rows = (
                (r.size, r.address, r.capacity, r.keep, common.capacities.index(r.capacity)) for r in program.regions
            )
            row = k.table(number for row in rows for number in row) + 5 * k.index(detail)
            asked, start, capacity = (context + k.index(row[column]) for column in range(3))
            too_much = (asked[0] > LARGEST) | (used.get() > LARGEST)
            k.refuse_if(too_much, model, Code.OUT_OF_MEMORY, "The run needs more memory than can be addressed.")
            size = asked[0] + (ALIGNMENT - 1) & -ALIGNMENT
            with k.when(lent.get()):
                start[0], capacity[0] = workspace + used.get(), size
                used += size
            with k.when(~lent.get()):
                block = model + (common.blocks + 2 * k.index(row[4]))
                _grow(k, model, block, size, keep=row[3].ne(0))
                start[0], capacity[0] = block[0], block[1]
        with k.when(status.eq(Status.NEED_RESULTS)):
            tensors.bind_outputs(detail)
            with k.when(k.table(results.at_entry for results in program.results)[k.index(detail)].ne(0) & lent.get()):
                with k.when(planning):
                    k.words(planned)[0] = used
                    k.leave(Code.OK)
                message = "These inputs need a workspace of ", used.get(), " bytes, but it has ", room, "."
                k.refuse_if(room.to(U64) < used.get().to(U64), model, Code.OUT_OF_MEMORY, *message)
                tensors.claim(common.span_count - 1, "The workspace", workspace, used.get())
                lent.set(False)  # what depends on values is the model's to allocate
    return k.module("drive")


def _grow(k: Runtime, model: Pointer, block: Pointer, size: Val, keep: Val) -> None:
    old, held = block[0], block[1]
    with k.when(size > held):
        with k.when(~keep):  # first, so that old and new memory need not both fit
            k.c("free", old)
            block[0] = block[1] = 0
        wanted = k.larger(size, k.select(keep, held * 2, 0))
        alignment = k.select(wanted < HUGE_PAGE, k.constant(ALIGNMENT, I64), HUGE_PAGE)
        whole = wanted + (alignment - 1) & -alignment
        new = k.c("aligned_alloc", alignment, whole)
        k.refuse_if(new.eq(0), model, Code.OUT_OF_MEMORY, "The system refused ", whole, " bytes of memory.")
        with k.when(alignment.eq(HUGE_PAGE)):
            k.c("madvise", new, whole, _MADV_HUGEPAGE)
        with k.when(keep & old.ne(0)):
            k.c("memcpy", new, old, held)
            k.c("free", old)
        block[0], block[1] = new, whole


def _report_fault(k: Runtime, model: Pointer, number: Val) -> None:
    """Formats a fault's message and returns its code. Its record is the code, then pairs of text and register."""
    common, starts, records = k.common, [], array("q")
    for fault in k.program.faults:
        starts.append(len(records))
        records.append(_CODES.get(fault.code, Code.INVALID_INPUT))
        text = ""
        for part in (*fault.message, _END):
            if isinstance(part, str):
                text += part
            else:
                records.extend([common.store(encoded(text), 1), part])
                text = ""
    record = k.table(records) + k.index(k.table(starts)[k.index(number)])
    position, length = k.variable(k.constant(1, I64)), k.variable(k.constant(0, I64))
    with k.forever():
        pair = record + k.index(position.get())
        words, register = k.address(k.data) + pair[0], pair[1]
        buffer, room = k.address(model + common.message) + length.get(), common.message_bytes - length.get()
        with k.when(register.eq(_END)):
            k.print(buffer, room, "%s", words)
            k.leave(record[0])
        length += k.print(buffer, room, "%s%lld", words, model[common.context + k.index(register)])
        position += 2
