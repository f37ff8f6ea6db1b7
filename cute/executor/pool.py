"""The thread pool that runs a pure tile kernel, with one function call per block."""

from __future__ import annotations

import platform
from typing import Any

from cute.core.numeric import Int64, Uint64
from cute.dialects.ir.builder import attribute_of, current
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu.abi import ANSWER_BYTES
from cute.errors import MemoryAccessError
from cute.executor.cores import count_cores
from cute.executor.global_memory import compute_span
from cute.executor.language import (
    Embedded,
    Field,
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

_PARALLEL_NANOSECONDS, _PARALLEL_WORK = 40_000, 100_000
_SPIN_NANOSECONDS = 500_000
"""How long a thread spins for the next job before it sleeps."""
_PAUSES_PER_POLL = 8
_MAX_ITERATIONS_PER_CHECK = 64
_BATCHES_PER_PARTITION = 8
_LINE_BYTES = 64
_OUT_OF_BOUNDS_FIX = (
    "keep the tensor inside its array. Under cute.testing.checked() this says more."
)


class Partition(Struct):
    """Consecutive blocks that one thread starts with.

    Similar calls give it the same ones, whose data is still in its cache.
    """

    next = Field()
    end = Field()
    padding = Embedded(Words, 2 * _LINE_BYTES // 8)


class Job(Struct):
    """`threads` is 0 until the job is distributed to the pool."""

    kernel = Field()
    workspace_bytes = Field()
    grid = Field(Words)
    parameters = Field()
    spans = Field(Span)
    span_count = Field()
    blocks = Field()
    parts = Field(Partition)
    part_count = Field()
    started = Field()
    threads = Field()
    open_slots = Field()
    has_pool = Field()
    is_stopped = Field()
    error = Field()
    message = Field()


class Core(Struct):
    """One thread's state in a job. `position` has its block's index, and then the grid's size."""

    position = Embedded(Words, 6)
    job = Field(Job)
    is_caller = Field()
    iterations = Field()
    next_check = Field()
    next_signal_check = Field()


class Pool(Struct):
    """`owner` and `user` are process IDs, so that a forked child starts afresh."""

    owner = Field()
    user = Field()
    threads = Field()
    job = Field()
    busy = Field()
    semaphore = Embedded(Words, 8)


def _pool() -> Pool:
    return Pool(module.get().word("pool", Pool.size))


def _read(address: Any) -> Any:
    return fetch_and_add(address, 0)


def _assembly(text: str) -> None:
    attributes = {"asm_string": attribute_of(text), "constraints": '""', "has_side_effects": "unit"}
    current().operation("llvm.inline_asm", attributes=attributes)


def _relax() -> None:
    """A spin-wait hint, which leaves the core to its other hardware thread."""
    _assembly(("pause\n" if platform.machine() == "x86_64" else "yield\n") * _PAUSES_PER_POLL)


def _finish_streaming_stores() -> None:
    if platform.machine() == "x86_64":
        _assembly("sfence")


@native
def stop_job(job: Job, error: Word) -> Word:
    """Whether this is the first to stop it."""
    is_first = c.compare_and_swap(job.address_of("is_stopped"), Int64(0), 1) == 0
    if is_first:
        job.error = error
    return is_first


@native
def fail_block(core: Core, site: String, error: Word, problem: String, fix: String) -> Word:
    if stop_job(core.job, error):
        texts = [c.Text(each.address) for each in (problem, site, fix)]
        shown = texts[0], *[core.position[axis] for axis in (0, 1, 2)], *texts[1:]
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
def is_array_disjoint(core: Core, address: Word, low: Word, high: Word) -> Word:
    """Whether an array holds `address`, and none that does has a byte from `low` up to `high`."""
    is_inside = False
    for index in range(core.job.span_count):
        span = core.job.spans.at(index)
        if span.low <= address < span.high:
            if span.low < high and low < span.high:
                return False
            is_inside = True
    return is_inside


@native
def check_bounds(core: Core, site: String, address: Word, size: Word) -> Word:
    """No access may leave the arrays: it would damage the process."""
    if is_in_arrays(core, address, address + size):
        return True
    text = "out of bounds: the {} bytes at 0x{:x} are in none of the call's arrays"
    problem = module.get().formatted(text, size, address)
    return fail_block(core, site, error_kind(MemoryAccessError), problem, _OUT_OF_BOUNDS_FIX)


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
def worker_main(number: Word) -> None:
    pool = _pool()
    semaphore = pool.semaphore
    while True:
        deadline, is_signalled = now() + _SPIN_NANOSECONDS, False
        while not is_signalled and now() < deadline:
            _relax()
            is_signalled = libc("sem_trywait", semaphore, result="i32") == 0
        if not is_signalled:
            libc("sem_wait", semaphore)
        fetch_and_add(pool.address_of("busy"), 1)
        job = Job(_read(pool.address_of("job")))
        if job.exists and fetch_and_add(job.address_of("open_slots"), -1) > 0:
            run_job(job, number)
        fetch_and_add(pool.address_of("busy"), -1)


@native
def partition_blocks(job: Job) -> None:
    """Split the blocks that the caller has not taken yet into one partition per thread."""
    parts, first = Partition(libc("malloc", job.threads * Partition.size)), job.parts.next
    if parts.exists:
        size = (job.blocks - first + job.threads - 1) // job.threads
        for index in range(job.threads):
            part = parts.at(index)
            part.next, part.end = first + index * size, min(first + (index + 1) * size, job.blocks)
        job.parts, job.part_count = parts, job.threads


@native
def distribute(job: Job) -> None:
    """Distribute the job to the pool.

    If another call is using the pool, the caller runs it alone.
    """
    pool, process = _pool(), Int64(libc("getpid", result="i32"))
    job.threads, user = min(count_cores(), job.blocks), pool.user
    if job.threads == 1 or user == process:
        return
    if c.compare_and_swap(pool.address_of("user"), user, process) != user:
        return
    if pool.owner != process:
        pool.owner, pool.threads, pool.busy = process, 0, 0
        libc("sem_init", pool.semaphore, 0, 0)
    job.has_pool, job.open_slots = True, job.threads - 1
    partition_blocks(job)
    c.memory_fence()
    pool.job = job
    for index in range(job.threads - 1):
        if index == pool.threads:
            error = libc("pthread_create", c.stack(8), 0, worker_main, index + 1, result="i32")
            pool.threads += error == 0
        libc("sem_post", pool.semaphore)


@native
def periodic_check(core: Core) -> None:
    """Distribute a job that has turned out to be long, and let Python handle Ctrl-C."""
    job, time = core.job, now()
    is_long = time - job.started > _PARALLEL_NANOSECONDS
    if is_long and not job.threads and job.parts.next < job.blocks:
        distribute(job)
    if time >= core.next_signal_check and not job.is_stopped:
        core.next_signal_check = time + SIGNAL_INTERVAL
        if libc("TVMFFIEnvCheckSignals", result="i32"):
            stop_job(job, 0)
            job.error = INTERRUPTED


@native
def should_continue(core: Core) -> Word:
    """A kernel calls this after each iteration of its own loops, and returns if the job has
    stopped.
    """
    core.iterations += 1
    if core.is_caller and core.iterations >= core.next_check:
        core.next_check = core.iterations + min(core.iterations, _MAX_ITERATIONS_PER_CHECK)
        periodic_check(core)
    return core.job.is_stopped == 0


@native
def run_batch(core: Core, workspace: Word, first: Word, count: Word) -> None:
    job, position, grid = core.job, core.position, core.job.grid
    row = first // grid[0]
    position[0], position[1], position[2] = first - row * grid[0], row % grid[1], row // grid[1]
    while count and should_continue(core):
        module.get().call_at(job.kernel, core.address, job.parameters, position.address, workspace)
        count, axis = count - 1, Int64(0)
        while axis < 2 and position[axis] + 1 == grid[axis]:
            position[axis] = 0
            axis += 1
        position[axis] += 1


@native
def run_job(job: Job, number: Word) -> None:
    """Run a thread's own partition, then steal from the others.

    Thread 0 is the caller. Batches shrink as a partition nears its end, so that all threads finish
    together.
    """
    core, memory = Core.on_stack(), libc("malloc", job.workspace_bytes + _LINE_BYTES)
    core.job, core.is_caller = job, number == 0
    core.next_signal_check = job.started + SIGNAL_INTERVAL
    for axis in (0, 1, 2):
        core.position[3 + axis] = job.grid[axis]
    workspace, emptied = memory + _LINE_BYTES & -_LINE_BYTES, Int64(0)
    if memory:
        clear(workspace, ANSWER_BYTES)
    elif stop_job(job, "MemoryError"):
        libc("strcpy", job.message, "no memory to run the kernel")
    while not job.is_stopped and emptied < job.part_count:
        part = job.parts.at((number + emptied) % job.part_count)
        if (left := part.end - part.next) > 0:
            first = fetch_and_add(
                part.address_of("next"), count := left // _BATCHES_PER_PARTITION + 1
            )
            run_batch(core, workspace, first, max(min(count, part.end - first), 0))
        else:
            emptied += 1
    _finish_streaming_stores()
    libc("free", memory, result="void")
    if core.is_caller and job.has_pool:
        pool = _pool()
        c.compare_and_swap(pool.address_of("job"), job.address, 0)
        while _read(pool.address_of("busy")):
            periodic_check(core)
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
    job.parts, job.part_count = Partition.on_stack(), 1
    job.parts.end, Words(job.message)[0] = job.blocks, 0
    for index in range(tensor_count):
        compute_span(tensors.at(index), spans.at(index))
    if job.blocks > _PARALLEL_WORK // (work + 1):
        distribute(job)
    run_job(job, 0)
    if job.part_count > 1:
        libc("free", job.parts, result="void")
    if job.has_pool:
        c.compare_and_swap(_pool().address_of("user"), _pool().owner, 0)
    if job.is_stopped:
        module.get().set_error(job.error, job.message)
    return -job.is_stopped
