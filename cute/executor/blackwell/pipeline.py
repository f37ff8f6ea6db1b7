"""The pipeline of tcgen05's MMAs, copies and shifts; tcgen05.cp, shift, commit and the fences.

A block's operations run in the order of their issue, and only once a commit that follows them must
arrive. A commit is an `AsyncOp`, so that happens when its cluster would otherwise stall.
"""

from __future__ import annotations

from typing import Any, TypeVar

from cute.core.numeric import Int64, select
from cute.dialects.targets.cpu.abi import ABSENT, code
from cute.errors import MemoryAccessError, RaceError
from cute.executor import clocks, races
from cute.executor.async_completion import AsyncOp, complete_op, start_async_op
from cute.executor.blackwell.shared_tiles import (
    SharedTile,
    check_descriptor,
    check_shared_tile,
    gather_shared_tile,
)
from cute.executor.blackwell.tensor_memory import (
    QUADRANTS,
    Action,
    Engine,
    TensorAccess,
    TensorMemory,
    check_region,
    column_of,
    first_of_group,
    lane_of,
    next_epoch_of,
    tensor_access,
    tensor_memory_of,
    warp_state,
)
from cute.executor.heap import allocate, deallocate, enqueue, take_before
from cute.executor.language import (
    Bytes,
    Field,
    Registers,
    String,
    Word,
    Words,
    libc,
    module,
    native,
    pick,
)
from cute.executor.mbarriers import take_arrival
from cute.executor.reports import fault
from cute.executor.shared_memory import block_of_rank
from cute.executor.state import Block, Clock, Cluster, Pending, Queue, Thread
from cute.executor.tma import UNIT
from cute.isa.instructions import CHOICES
from cute.isa.nvidia.targets import TMEM_LANES, WARP_SIZE

_Operation = TypeVar("_Operation", bound="Operation")

SHIFTED_COLUMNS = 8
_MASK_BITS = 16
_COPY_SHAPES = {
    code("copy_shape", name): tuple(map(int, name.removesuffix("b").split("x")))
    for name in CHOICES["copy_shape"]
}


class Operation(Pending):
    """`run` is the function that makes it take effect, in `cta_group` blocks from `first` on."""

    run = Field()
    first = Field(Block)
    cta_group = Field()
    epoch = Field()
    struct_bytes = Field()


class Copy(Operation):
    target = Field()
    source = Field()
    rows = Field()
    columns = Field()
    warps = Field()
    bits = Field()
    """Of an element in shared memory. Each becomes a byte."""


class Commit(AsyncOp):
    """`clock` is its thread's, at the time of the commit."""

    pipeline = Field(Queue)
    groups = Field()
    clock = Field(Clock)


def issue(
    kind: type[_Operation], run: native, thread: Thread, site: String, cta_group: Any
) -> _Operation:
    first = first_of_running_group(thread, site, cta_group)
    made = enqueue(kind, tensor_memory_of(thread.cluster, first).pipeline, thread, site)
    made.run, made.first, made.cta_group, made.struct_bytes = run, first, cta_group, kind.size
    made.epoch = next_epoch_of(thread, Engine.COMPLETED)
    return made


@native
def first_of_running_group(thread: Thread, site: String, cta_group: Word) -> Block:
    first = first_of_group(thread, site, cta_group)
    if not first.at(cta_group - 1).live_warps or not first.live_warps:
        text = "starts a tcgen05 operation for a pair whose other block has exited"
        fault(thread, site, RaceError, text, fix="let both blocks wait for the last commit.")
    return Block(first)


def access_of(op: Operation, action: Any) -> TensorAccess:
    return tensor_access(op.thread, op.site, action, Engine.COMPLETED, op.epoch)  # type: ignore[no-any-return]


@native
def check_operand_tile(op: Operation, tile: SharedTile, name: String) -> None:
    check_descriptor(tile, name)
    if op.thread.cluster.launch.is_checked:
        engine = clocks.tensor_engine(op.thread, Engine.COMPLETED)
        check_shared_tile(
            tile, races.access_by(op.thread, op.site, races.TCGEN05, engine, op.epoch)
        )


def _source_tile(op: Copy, block: Block) -> SharedTile:
    tile = SharedTile.on_stack()
    tile.thread, tile.site, tile.block, tile.descriptor = op.thread, op.site, block, op.source
    tile.rows, tile.depth, tile.bits, tile.per_unit = op.rows, 4 * op.columns, op.bits, UNIT
    return tile


def _rows_of_quadrant(op: Copy, quadrant: Any) -> tuple[Any, Any]:
    """The first row of the source that a quadrant receives, and how many."""
    halves = {"warpx2::02_13": quadrant & 1, "warpx2::01_23": quadrant >> 1, "warpx4": 0}
    part = pick(op.warps, {code("warps", name): each for name, each in halves.items()}, quadrant)
    count = select(op.rows == QUADRANTS, 1, WARP_SIZE)
    return part * count, count


@native
def run_copy(op: Copy) -> None:
    cluster, depth = op.thread.cluster, 4 * op.columns
    elements = Registers(allocate(cluster, op.rows * depth * Registers.size))
    mask, padding = (Int64(1) << op.bits) - 1, select(op.bits == 4, 2, 0)
    for rank in range(op.cta_group):
        memory = tensor_memory_of(cluster, op.first.at(rank))
        gather_shared_tile(_source_tile(op, op.first.at(rank)), elements, depth, 1)
        for quadrant in range(QUADRANTS):
            top, count = _rows_of_quadrant(op, quadrant)
            for row in range(count):
                lane = lane_of(op.target) + quadrant * WARP_SIZE + row
                target = Bytes(memory.word_at(lane, column_of(op.target)))
                for index in range(depth):
                    target[index] = (Int64(elements[(top + row) * depth + index]) & mask) << padding
    deallocate(cluster, elements, op.rows * depth * Registers.size)


@native
def tcgen05_cp(
    thread: Thread,
    site: String,
    target: Word,
    source: Word,
    cta_group: Word,
    shape: Word,
    warps: Word,
    packing: Word,
) -> None:
    op = issue(Copy, run_copy, thread, site, cta_group)
    op.target, op.source, op.warps = target, source, warps
    op.rows = pick(shape, {key: rows for key, (rows, _) in _COPY_SHAPES.items()})
    op.columns = pick(shape, {key: bits // 32 for key, (_, bits) in _COPY_SHAPES.items()})
    op.bits = pick(packing, {code("packing", "b6x16_p32"): 6, code("packing", "b4x16_p64"): 4}, 8)
    now, (_, lanes) = access_of(op, Action.COPY), _rows_of_quadrant(op, Int64(0))
    for rank in range(cta_group):
        block = op.first.at(rank)
        check_operand_tile(op, _source_tile(op, block), "its source")
        for lane in range(0, TMEM_LANES, WARP_SIZE):
            check_region(now, thread.clock, block, target + (lane << 16), lanes, op.columns)


@native
def shift_quadrant(memory: TensorMemory, lane: Word, column: Word) -> None:
    """Each of the 32 lanes from `lane` on, but the last, gets 32 bytes of the next."""
    for row in range(lane, lane + WARP_SIZE - 1):
        following = memory.word_at(row + 1, column).vector(0, SHIFTED_COLUMNS)
        memory.word_at(row, column)[0] = following


@native
def run_shift(op: Copy) -> None:
    for rank in range(op.cta_group):
        memory = tensor_memory_of(op.thread.cluster, op.first.at(rank))
        shift_quadrant(memory, lane_of(op.target), column_of(op.target))


@native
def tcgen05_shift(thread: Thread, site: String, target: Word, cta_group: Word) -> None:
    if lane_of(target) % WARP_SIZE:
        text, fix = "shifts tensor memory from lane {}", "start at a multiple of 32 lanes."
        fault(thread, site, MemoryAccessError, text, lane_of(target), fix=fix)
    op = issue(Copy, run_shift, thread, site, cta_group)
    op.target, now = target, access_of(op, Action.COPY)
    for rank in range(cta_group):
        check_region(now, thread.clock, op.first.at(rank), target, WARP_SIZE, SHIFTED_COLUMNS)


@native
def complete_private_loads(cluster: Cluster, block: Block) -> None:
    """Complete the loads into `block` that signal its own mbarriers.

    The other block of a pair cannot wait on those, and some programs count on their being no later
    than its own loads. The PTX ISA does not promise that, so the checker still reports them.
    """
    before, load = Pending(), AsyncOp(cluster.async_ops.first)
    while load.exists:
        following, barrier = AsyncOp(load.next), load.barrier
        is_private = block.mbarriers[barrier.offset // Words.size] == barrier.address
        if load.block.address == block.address and is_private:
            complete_op(cluster, before, load)
        else:
            before = Pending(load)
        load = following


@native
def run_operation(op: Operation) -> None:
    if op.cta_group == 2:
        complete_private_loads(op.thread.cluster, op.first.at(~op.thread.block.rank & 1))
    module.get().call_at(op.run, op.address)
    deallocate(op.thread.cluster, op, op.struct_bytes)


@native
def run_leading_copies(thread: Thread) -> None:
    """Run the warp's copies that no other operation precedes.

    A `tcgen05.wait::st` calls this, as some programs wait for a copy in that way. The PTX ISA does
    not allow it, so the checker still reports them.
    """
    pipeline = tensor_memory_of(thread.cluster, thread.block).pipeline
    while (op := Operation(pipeline.first)).exists and (
        op.run == run_copy.address and op.thread.warp.address == thread.warp.address
    ):
        run_operation(take_before(pipeline, op.group + 1))


@native
def complete_commit(commit: Commit) -> None:
    cluster = commit.thread.cluster
    while (op := take_before(commit.pipeline, commit.groups)).exists:
        run_operation(op)
    if commit.clock.exists:
        clocks.join(cluster.launch, clocks.arrivals_of(cluster, commit.barrier.sync), commit.clock)
        deallocate(cluster, commit.clock, clocks.clock_bytes(cluster.launch))
    take_arrival(commit.thread, commit.site, commit.barrier)
    deallocate(cluster, commit, Commit.size)


@native
def complete_fenced(thread: Thread, clock: Clock) -> None:
    """What other warps issued into the thread's pipeline completes before its own operations."""
    cluster = thread.cluster
    for actor in range(0, cluster.launch.actors, WARP_SIZE):
        engine = clocks.tensor_engine(cluster.threads.at(actor), Engine.COMPLETED)
        issued = clock[cluster.launch.clock_length + engine + Engine.ISSUED]
        clock[engine] = max(clock[engine], issued)


@native
def tcgen05_commit(
    thread: Thread, site: String, barrier: Word, blocks: Word, cta_group: Word
) -> None:
    cluster, size = thread.cluster, clocks.clock_bytes(thread.cluster.launch)
    pipeline = tensor_memory_of(cluster, first_of_group(thread, site, cta_group)).pipeline
    pipeline.groups += 1
    mask = select(blocks == ABSENT, Int64(1) << thread.block.rank, blocks)
    for rank in range(_MASK_BITS):
        if mask >> rank & 1:
            block = block_of_rank(thread, site, rank)
            commit = start_async_op(Commit, complete_commit, thread, site, block, barrier)
            # A block may exit before the commit that frees its last stage arrives.
            commit.pipeline, commit.groups, commit.block = pipeline, pipeline.groups, 0
            commit.engine = clocks.tensor_engine(thread, Engine.COMPLETED)
            commit.epoch = warp_state(thread).epochs[Engine.COMPLETED]
            if size:
                commit.clock = allocate(cluster, size)
                libc("memcpy", commit.clock, thread.clock, size)
                complete_fenced(thread, commit.clock)
    if size:
        clocks.tick(thread)


@native
def tcgen05_fence(thread: Thread, site: String, is_after: Word) -> None:
    """The pair of fences extends the pipeline from one warp to another."""
    launch = thread.cluster.launch
    if launch.is_checked and is_after:
        first = clocks.tensor_engine(thread.cluster.threads, 0)
        known, count = thread.clock.at(first), launch.clock_length - first
        clocks.join_entries(known.at(launch.clock_length), known, count)
    elif launch.is_checked:
        issued = warp_state(thread).epochs[Engine.COMPLETED]
        thread.clock[clocks.tensor_engine(thread, Engine.ISSUED)] = issued
        thread.cluster.has_used_clocks = True
