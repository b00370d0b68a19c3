"""The exported functions `open`, `error` and `close`. Each open model has a thread pool of its own."""

from __future__ import annotations

from gearline.codegen.values import Pointer, Val
from gearline.export import cells, checksum
from gearline.export.builder import Common, Runtime, symbol
from gearline.export.interface import MOST_THREADS, Code
from gearline.export.processor import require_processor
from gearline.graph.dims import Dim
from gearline.graph.dtypes import I32, I64
from gearline.program import abi
from gearline.program.abi import ALIGNMENT, WORD, Context, Pool, WorkerSlot, WorkerState

_NO_SLICE = 1 << 60
_SIG_SETMASK, _SIGSET_WORDS = 2, 16


def modules(common: Common, stamp: bytes) -> list[str]:
    return [_open(common, stamp), _error(common), _close(common)]


def _open(common: Common, stamp: bytes) -> str:
    k, program = Runtime(common, "result", "weights", "size", "threads"), common.program
    result, weights, size, threads = k.parameters
    threads, end = threads.to(I32).to(I64), program.weights.nbytes
    k.leave_if(result.eq(0), Code.INVALID_ARGUMENT)
    k.words(result)[0] = 0
    k.leave_if((threads < 1) | (threads > MOST_THREADS), Code.INVALID_ARGUMENT)
    k.leave_if(weights.eq(0) | (weights % ALIGNMENT).ne(0) | size.ne(end + len(stamp)), Code.INVALID_WEIGHTS)
    k.leave_if(k.c("memcmp", weights + end, k.stored(stamp), len(stamp)).to(I32).ne(0), Code.INVALID_WEIGHTS)
    require_processor(k)
    k.leave_if(checksum.computed(k, k.words(weights), end).ne(checksum.of(program.weights)), Code.INVALID_WEIGHTS)

    count = k.index(threads)
    total = k.integer(WORD * (common.slots + Pool.WORKERS + count * (WorkerSlot.WORDS + 2 * WorkerState.WORDS)))
    address = k.c("aligned_alloc", WorkerSlot.WORDS * WORD, total)
    k.leave_if(address.eq(0), Code.OUT_OF_MEMORY)
    k.c("memset", address, 0, total)
    model, image = k.words(address), k.address(k.data)
    model[common.seed] = k.now() ^ address if program.seed is None else program.seed

    context, slots = model + common.context, model + common.slots
    k.c("memcpy", k.address(context), k.stored(program.context), len(program.context))
    context[Context.SLICE], context[Context.PLAN] = _NO_SLICE, k.stored(program.plan)
    context[Context.IMAGE], context[Context.WEIGHTS] = image, weights
    context[Context.THREADS], context[Context.SLOTS] = threads, k.address(slots)
    for number in k.loop(count):
        slot = slots + number * WorkerSlot.WORDS
        slot[WorkerSlot.HELP], slot[WorkerSlot.CONTEXT] = image + program.image.symbols[abi.HELP], k.address(context)
        slot[WorkerSlot.NUMBER] = k.integer(number)
    with k.when(threads > 1):
        pool = _pool(k, model)
        context[Context.POOL], context[Context.INVITE] = k.address(pool), image + program.image.symbols[abi.INVITE]
        _start_threads(k, model, count - 1, image + program.image.symbols[abi.WORKER])
    if program.state.variables:
        k.c(symbol("reset"), address)
    k.words(result)[0] = address
    return k.module("open")


def _pool(k: Runtime, model: Pointer) -> Pointer:
    return model + (k.common.slots + k.index(model[k.common.context + Context.THREADS]) * WorkerSlot.WORDS)


def _worker(k: Runtime, model: Pointer, number: Dim) -> tuple[Pointer, Pointer]:
    """The addresses of a worker's state and of its `pthread_t`. The latter lie after all the states."""
    workers = _pool(k, model) + Pool.WORKERS
    return workers + number * WorkerState.WORDS, workers + (
        k.index(model[k.common.context + Context.THREADS]) * WorkerState.WORDS + number
    )


def _start_threads(k: Runtime, model: Pointer, count: Dim, loop: Val) -> None:
    """Starts as many workers as the system allows, with all signals blocked. A run needs none to finish."""
    pool, (blocked, mask) = _pool(k, model), (k.address(k.local(I64, _SIGSET_WORDS)) for _ in range(2))
    k.c("sigfillset", blocked)
    k.c("pthread_sigmask", _SIG_SETMASK, blocked, mask)
    for _ in k.loop(count):
        worker, thread = _worker(k, model, k.index(pool[Pool.SIZE]))
        k.c("sem_init", k.address(worker + WorkerState.SEMAPHORE), 0, 0)
        with k.when(k.c("pthread_create", k.address(thread), 0, loop, k.address(worker)).to(I32).eq(0)):
            pool[Pool.SIZE] += 1
    k.c("pthread_sigmask", _SIG_SETMASK, mask, 0)


def _error(common: Common) -> str:
    k = Runtime(common, "model")
    (model,) = k.parameters
    k.leave(k.select(model.eq(0), k.string("No model is open."), model + common.message * WORD))
    return k.module("error")


def _close(common: Common) -> str:
    k = Runtime(common, "model")
    (address,) = k.parameters
    k.leave_if(address.eq(0), Code.OK)
    model = k.words(address)
    for number in k.loop(k.index(_pool(k, model)[Pool.SIZE])):
        worker, thread = _worker(k, model, number)
        k.exchange(worker + WorkerState.RESTING, -1)
        k.c("sem_post", k.address(worker + WorkerState.SEMAPHORE))
        k.c("pthread_join", thread[0], 0)
    # Only now, since a thread that is still at work may wake another.
    for number in k.loop(k.index(_pool(k, model)[Pool.SIZE])):
        k.c("sem_destroy", k.address(_worker(k, model, number)[0] + WorkerState.SEMAPHORE))
    for number in k.loop(len(common.capacities)):
        k.c("free", model[common.blocks + 2 * number])
    cells.free_all(k, model)
    k.c("free", address)
    return k.module("close")
