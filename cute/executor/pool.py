"""Running the blocks of a pure tile kernel, each as one call, on threads that wait between jobs."""

from __future__ import annotations

import platform
from typing import Any

from cute.core.numeric import Int64, Uint64
from cute.dialects.ir.builder import attribute_of, current
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import ANSWER_BYTES
from cute.errors import MemoryAccessError
from cute.executor.cores import count_cores
from cute.executor.global_memory import measure
from cute.executor.language import (
    Field,
    Inside,
    String,
    Struct,
    Word,
    Words,
    clear,
    fetch_and_add,
    libc,
    module,
    native,
)
from cute.executor.signals import INTERRUPTED, SIGNAL_INTERVAL, now
from cute.executor.state import MESSAGE_BYTES, Span, Tensor
from cute.runtime.native import error_kind

_WORTH_SHARING_NANOSECONDS, _WORTH_SHARING_WORK = 40_000, 100_000
_SPIN_NANOSECONDS = 500_000
"""How long a thread looks for the next job before it sleeps."""
_HINTS_PER_LOOK = 8
_MOST_TURNS_UNTIMED = 64
_SHARES_PER_LOT = 8
_LINE_BYTES = 64
_STRAY_FIX = "keep the tensor inside its array. Under cute.testing.checked() this says more."


class Lot(Struct):
    """Neighbouring blocks that one thread starts on. Like calls give it the same ones, whose data
    its cache still has."""

    next = Field()
    end = Field()
    padding = Inside(Words, 2 * _LINE_BYTES // 8)


class Job(Struct):
    """`threads` is 0 until the job is shared."""

    kernel = Field()
    workspace_bytes = Field()
    grid = Field(Words)
    parameters = Field()
    spans = Field(Span)
    span_count = Field()
    blocks = Field()
    lots = Field(Lot)
    lot_count = Field()
    started = Field()
    threads = Field()
    seats = Field()
    has_pool = Field()
    is_stopped = Field()
    error = Field()
    message = Field()


class Core(Struct):
    """One thread's part in a job. `place` has its block's position, and then the grid."""

    place = Inside(Words, 6)
    job = Field(Job)
    is_caller = Field()
    turns = Field()
    next_look = Field()
    next_signal_check = Field()


class Pool(Struct):
    """`owner` and `user` are process IDs, so that a forked child starts afresh."""

    owner = Field()
    user = Field()
    threads = Field()
    job = Field()
    busy = Field()
    semaphore = Inside(Words, 8)


def _pool() -> Pool:
    return Pool(module.get().word("pool", Pool.size))


def _read(address: Any) -> Any:
    return fetch_and_add(address, 0)


def _relax() -> None:
    """While a thread waits, another on the same core is to have all of it."""
    hint = "pause" if platform.machine() == "x86_64" else "yield"
    text = {"asm_string": attribute_of(f"{hint}\n" * _HINTS_PER_LOOK), "constraints": '""'}
    current().operation("llvm.inline_asm", attributes={**text, "has_side_effects": "unit"})


@native
def stop_job(job: Job, error: Word) -> Word:
    """Whether this is the first to stop it."""
    is_first = c.compare_and_swap(job.place_of("is_stopped"), Int64(0), 1) == 0
    if is_first:
        job.error = error
    return is_first


@native
def fail_block(core: Core, site: String, error: Word, problem: String, fix: String) -> Word:
    if stop_job(core.job, error):
        texts = [c.Text(each.address) for each in (problem, site, fix)]
        shown = texts[0], *[core.place[axis] for axis in (0, 1, 2)], *texts[1:]
        text = "{}\nin block ({},{},{})\nat {}\nFix: {}"
        module.get().format(core.job.message, MESSAGE_BYTES, text, *shown)
    return False


@native
def is_in_arrays(core: Core, low: Word, high: Word) -> Word:
    for index in range(core.job.span_count):
        span = core.job.spans.at(index)
        if span.low <= low <= high <= span.high:
            return True
    return False


@native
def is_array_apart(core: Core, address: Word, low: Word, high: Word) -> Word:
    """Whether an array holds `address`, and none that does has a byte from `low` up to `high`."""
    is_held = False
    for index in range(core.job.span_count):
        span = core.job.spans.at(index)
        if span.low <= address < span.high:
            if span.low < high and low < span.high:
                return False
            is_held = True
    return is_held


@native
def reach(core: Core, site: String, address: Word, size: Word) -> Word:
    """No access may leave the arrays: it would damage the process."""
    if is_in_arrays(core, address, address + size):
        return True
    text = "out of bounds: the {} bytes at 0x{:x} are in none of the call's arrays"
    problem = module.get().formatted(text, size, address)
    return fail_block(core, site, error_kind(MemoryAccessError), problem, _STRAY_FIX)


@native
def move_lanes(core: Core, source: Word, target: Word, item: Word, wanted: Word) -> None:
    """Copy the lanes that have a bit in `wanted`: each run at once."""
    lane, bits = Int64(0), Uint64(wanted)
    while bits:
        first = lane
        while bits & 1:
            lane, bits = lane + 1, bits >> 1
        if lane > first:
            libc("memcpy", target + first * item, source + first * item, (lane - first) * item)
        lane, bits = lane + 1, bits >> 1


@native
def help_out(number: Word) -> None:
    pool = _pool()
    semaphore = pool.semaphore
    while True:
        patience, is_called = now() + _SPIN_NANOSECONDS, False
        while not is_called and now() < patience:
            _relax()
            is_called = libc("sem_trywait", semaphore, result="i32") == 0
        if not is_called:
            libc("sem_wait", semaphore)
        fetch_and_add(pool.place_of("busy"), 1)
        job = Job(_read(pool.place_of("job")))
        if job.exists and fetch_and_add(job.place_of("seats"), -1) > 0:
            take_part(job, number)
        fetch_and_add(pool.place_of("busy"), -1)


@native
def deal_lots(job: Job) -> None:
    """Of the blocks that the caller has not taken yet."""
    lots, first = Lot(libc("malloc", job.threads * Lot.size)), job.lots.next
    if lots.exists:
        size = (job.blocks - first + job.threads - 1) // job.threads
        for index in range(job.threads):
            lot = lots.at(index)
            lot.next, lot.end = first + index * size, min(first + (index + 1) * size, job.blocks)
        job.lots, job.lot_count = lots, job.threads


@native
def share(job: Job) -> None:
    """While another call has the pool, this one runs by itself."""
    pool, process = _pool(), Int64(libc("getpid", result="i32"))
    job.threads, user = min(count_cores(), job.blocks), pool.user
    if job.threads == 1 or user == process:
        return
    if c.compare_and_swap(pool.place_of("user"), user, process) != user:
        return
    if pool.owner != process:
        pool.owner, pool.threads, pool.busy = process, 0, 0
        libc("sem_init", pool.semaphore, 0, 0)
    job.has_pool, job.seats = True, job.threads - 1
    deal_lots(job)
    c.memory_fence()
    pool.job = job
    for index in range(job.threads - 1):
        if index == pool.threads:
            error = libc("pthread_create", c.stack(8), 0, help_out, index + 1, result="i32")
            pool.threads += error == 0
        libc("sem_post", pool.semaphore)


@native
def look_around(core: Core) -> None:
    """Share a job that has turned out to be long, and let Python handle Ctrl-C."""
    job, time = core.job, now()
    is_long = time - job.started > _WORTH_SHARING_NANOSECONDS
    if is_long and not job.threads and job.lots.next < job.blocks:
        share(job)
    if time >= core.next_signal_check and not job.is_stopped:
        core.next_signal_check = time + SIGNAL_INTERVAL
        if libc("TVMFFIEnvCheckSignals", result="i32"):
            stop_job(job, 0)
            job.error = INTERRUPTED


@native
def go_on(core: Core) -> Word:
    """A kernel asks this at the end of each turn of its own loops."""
    core.turns += 1
    if core.is_caller and core.turns >= core.next_look:
        core.next_look = core.turns + min(core.turns, _MOST_TURNS_UNTIMED)
        look_around(core)
    return core.job.is_stopped == 0


@native
def run_share(core: Core, workspace: Word, first: Word, count: Word) -> None:
    job, place, grid = core.job, core.place, core.job.grid
    row = first // grid[0]
    place[0], place[1], place[2] = first - row * grid[0], row % grid[1], row // grid[1]
    while count and go_on(core):
        module.get().call_at(job.kernel, core.address, job.parameters, place.address, workspace)
        count, axis = count - 1, Int64(0)
        while axis < 2 and place[axis] + 1 == grid[axis]:
            place[axis] = 0
            axis += 1
        place[axis] += 1


@native
def take_part(job: Job, number: Word) -> None:
    """Thread 0 is the caller. Each goes on from its own lot to the others', in shares that shrink
    as a lot nears its end, so that all finish together."""
    core, memory = Core.on_stack(), libc("malloc", job.workspace_bytes + _LINE_BYTES)
    core.job, core.is_caller = job, number == 0
    core.next_signal_check = job.started + SIGNAL_INTERVAL
    for axis in (0, 1, 2):
        core.place[3 + axis] = job.grid[axis]
    workspace, emptied = memory + _LINE_BYTES & -_LINE_BYTES, Int64(0)
    if memory:
        clear(workspace, ANSWER_BYTES)
    elif stop_job(job, "MemoryError"):
        libc("strcpy", job.message, "no memory to run the kernel")
    while not job.is_stopped and emptied < job.lot_count:
        lot = job.lots.at((number + emptied) % job.lot_count)
        if (left := lot.end - lot.next) > 0:
            first = fetch_and_add(lot.place_of("next"), count := left // _SHARES_PER_LOT + 1)
            run_share(core, workspace, first, max(min(count, lot.end - first), 0))
        else:
            emptied += 1
    libc("free", memory, result="void")
    if core.is_caller and job.has_pool:
        pool = _pool()
        c.compare_and_swap(pool.place_of("job"), job.address, 0)
        while _read(pool.place_of("busy")):
            look_around(core)
            libc("sched_yield")


@native
def run_blocks(
    kernel: Word,
    workspace_bytes: Word,
    work: Word,
    grid: Words,
    parameters: Word,
    tensors: Tensor,
    tensor_count: Word,
) -> Word:
    """It returns as a TVM-FFI function does."""
    job, spans = Job.on_stack(), Span(c.stack(tensor_count * Span.size))
    job.kernel, job.workspace_bytes, job.parameters = kernel, workspace_bytes, parameters
    job.grid, job.blocks, job.started = grid, grid[0] * grid[1] * grid[2], now()
    job.spans, job.span_count, job.message = spans, tensor_count, c.stack(MESSAGE_BYTES)
    job.lots, job.lot_count = Lot.on_stack(), 1
    job.lots.end, Words(job.message)[0] = job.blocks, 0
    for index in range(tensor_count):
        measure(tensors.at(index), spans.at(index))
    if job.blocks > _WORTH_SHARING_WORK // (work + 1):
        share(job)
    take_part(job, 0)
    if job.lot_count > 1:
        libc("free", job.lots, result="void")
    if job.has_pool:
        c.compare_and_swap(_pool().place_of("user"), _pool().owner, 0)
    if job.is_stopped:
        module.get().set_error(job.error, job.message)
    return -job.is_stopped
