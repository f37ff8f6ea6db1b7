"""A block's tensor memory, and the checks of each access to it.

It is kept row-major: a lane is a row of 512 words. For the checker it is cut into cells of 16 lanes
by 32 columns, each with a list of the accesses that a later one could still race with.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from cute.core.numeric import Int64, select
from cute.errors import MemoryAccessError, RaceError
from cute.executor import clocks
from cute.executor.heap import allocate, deallocate
from cute.executor.language import (
    Embedded,
    Field,
    Registers,
    String,
    Struct,
    Word,
    Words,
    as_word,
    native,
    pick,
)
from cute.executor.races import lowest_bit
from cute.executor.reports import fault, log, stop
from cute.executor.state import Block, Clock, Cluster, Queue, Thread
from cute.isa.nvidia.targets import (
    MAX_BLOCK_THREADS,
    TMEM_ALLOCATION_COLUMNS,
    TMEM_COLUMNS,
    TMEM_LANES,
    WARP_SIZE,
)

CELL_LANES, CELL_COLUMNS = 16, TMEM_ALLOCATION_COLUMNS
CELLS_ACROSS = TMEM_COLUMNS // CELL_COLUMNS
QUADRANTS = TMEM_LANES // WARP_SIZE
"""A warp can load and store one quadrant of the lanes."""
_MAX_WARPS = MAX_BLOCK_THREADS // WARP_SIZE


class Engine(IntEnum):
    """A warp's actors in the vector clocks. Its MMAs, copies and shifts form one pipeline."""

    COMPLETED = 0
    ISSUED = 1
    """How much of the pipeline precedes a `tcgen05.fence::before_thread_sync`."""
    LOADS = 2
    STORES = 3


class Action(IntEnum):
    """Those from `STORE` on write."""

    LOAD = 0
    OPERAND = 1
    STORE = 2
    ACCUMULATE = 3
    OVERWRITE = 4
    COPY = 5
    FREE = 6


_VERBS = {
    Action.LOAD: "reads it with tcgen05.ld",
    Action.OPERAND: "reads it with tcgen05.mma",
    Action.STORE: "writes it with tcgen05.st",
    Action.ACCUMULATE: "accumulates into it with tcgen05.mma",
    Action.OVERWRITE: "writes it with tcgen05.mma",
    Action.COPY: "writes it with tcgen05.cp or a shift",
    Action.FREE: "frees it",
}
_ORDERINGS = {
    Action.LOAD: "follow the load with tcgen05.wait::ld; then, for other warps, use a barrier.",
    Action.STORE: "follow the store with tcgen05.wait::st; then, for other warps, use a barrier.",
}
_COMMIT_FIX = "follow it with tcgen05.commit, and wait on that mbarrier."
_FENCE_FIX = (
    "put tcgen05.fence::before_thread_sync, a barrier and tcgen05.fence::after_thread_sync between "
    "them; or commit the first, and wait on that mbarrier."
)


class WarpState(Struct):
    """`epochs` has the last epoch of each `Engine`."""

    stores = Embedded(Queue)
    epochs = Embedded(Words, len(Engine))


class Allocation(Struct):
    columns = Field()
    thread = Field(Thread)
    site = Field(String)


class TensorMemory(Struct):
    """`allocated` has a bit, and `allocations` an entry, for each 32 columns.

    `pipeline` has the MMAs, copies and shifts that are yet to run; a pair's are in its even block.
    """

    words = Field(Registers)
    allocated = Field()
    allocations = Embedded(Allocation, CELLS_ACROSS)
    last_columns = Field()
    relinquished_at = Field(String)
    rendezvous = Field()
    """How many times it has met its peer, to allocate or free."""
    pipeline = Embedded(Queue)
    warps = Embedded(WarpState, _MAX_WARPS)
    accesses = Embedded(Words, TMEM_LANES // CELL_LANES * CELLS_ACROSS)

    def word_at(self, lane: Any, column: Any) -> Any:
        return self.words.at(lane * TMEM_COLUMNS + column)


class TensorAccess(Struct):
    """`columns` is a mask of its cell's."""

    next = Field("TensorAccess")
    action = Field()
    columns = Field()
    engine = Field()
    epoch = Field()
    thread = Field(Thread)
    site = Field(String)


def lane_of(address: Any) -> Any:
    return address >> 16


def column_of(address: Any) -> Any:
    return address & 0xFFFF


@native
def tensor_memory_of(cluster: Cluster, block: Block) -> TensorMemory:
    if not block.tensor_memory:
        block.tensor_memory = allocate(cluster, TensorMemory.size)
        words = allocate(cluster, TMEM_LANES * TMEM_COLUMNS * Registers.size)
        TensorMemory(block.tensor_memory).words = words
    return TensorMemory(block.tensor_memory)


def warp_state(thread: Thread) -> Any:
    return tensor_memory_of(thread.cluster, thread.block).warps.at(thread.warp.number)


@native
def next_epoch_of(thread: Thread, engine: Word) -> Word:
    epochs = warp_state(thread).epochs
    epochs[engine] += 1
    return epochs[engine]


@native
def first_of_group(thread: Thread, site: String, cta_group: Word) -> Block:
    """The thread's block, or for `cta_group::2` the even one of its pair."""
    cluster = thread.cluster
    if cluster.launch.cluster_blocks % cta_group:
        text = "uses cta_group::2 in a cluster of {} blocks"
        fix = "launch with a `cluster` of an even size."
        fault(thread, site, MemoryAccessError, text, cluster.launch.cluster_blocks, fix=fix)
    return Block(cluster.blocks.at(thread.block.rank & -cta_group))


def tensor_access(thread: Thread, site: String, action: Any, engine: Any, epoch: Any) -> Any:
    made = TensorAccess.on_stack()
    made.thread, made.site, made.action, made.epoch = thread, site, action, epoch
    made.engine = clocks.tensor_engine(thread, engine)
    return made


def _is_pipelined(action: Any) -> Any:
    return (action != Action.LOAD) & (action != Action.STORE) & (action != Action.FREE)


@native
def log_tensor_access(access: TensorAccess) -> None:
    thread, verb = access.thread, String(pick(access.action, _VERBS))
    log(thread.cluster.worker, "\n{} {}\nat {}", thread, verb, access.site)


@native
def log_place(now: TensorAccess, cell: Word, columns: Word) -> None:
    lane, column = cell // CELLS_ACROSS * CELL_LANES, cell % CELLS_ACROSS * CELL_COLUMNS
    text = "lane {}, column {} of tensor memory"
    log(now.thread.cluster.worker, text, lane, column + lowest_bit(columns))


@native
def check_tensor_order(now: TensorAccess, clock: Clock, earlier: TensorAccess, cell: Word) -> None:
    cluster, fenced = now.thread.cluster, clock.at(now.thread.cluster.launch.clock_length)
    is_pipeline = _is_pipelined(now.action) & _is_pipelined(earlier.action)
    if clock[earlier.engine] >= earlier.epoch:
        return
    if is_pipeline and (
        earlier.engine == now.engine or fenced[earlier.engine + Engine.ISSUED] >= earlier.epoch
    ):
        return
    log(cluster.worker, "a tcgen05 operation is not waited for: it may still be using ")
    log_place(now, cell, now.columns & earlier.columns)
    log_tensor_access(now)
    log(cluster.worker, "\nand is not ordered after this:")
    log_tensor_access(earlier)
    waiting = pick(earlier.action, _ORDERINGS, _COMMIT_FIX)
    stop(cluster.worker, RaceError, select(is_pipeline, as_word(_FENCE_FIX), waiting))


@native
def check_tensor_cell(now: TensorAccess, clock: Clock, memory: TensorMemory, cell: Word) -> None:
    cluster, writes = now.thread.cluster, now.action >= Action.STORE
    link, unwritten = Words(memory.accesses.at(cell)), now.columns
    while (earlier := TensorAccess(link[0])).exists:
        if earlier.columns & now.columns:
            if writes or earlier.action >= Action.STORE:
                check_tensor_order(now, clock, earlier, cell)
            if earlier.action >= Action.STORE:
                unwritten &= ~earlier.columns
            if writes or (earlier.engine == now.engine and earlier.action == now.action):
                earlier.columns &= ~now.columns
        if earlier.columns:
            link = Words(earlier.address_of("next"))
        else:
            link[0] = earlier.next
            deallocate(cluster, earlier, TensorAccess.size)
    if unwritten and now.action == Action.ACCUMULATE:
        log_place(now, cell, unwritten)
        log(cluster.worker, " is read, but nothing has written it")
        log_tensor_access(now)
        stop(cluster.worker, MemoryAccessError, "let the first MMA not accumulate.")
    if now.action != Action.FREE:
        link[0] = recorded = Words(allocate(cluster, TensorAccess.size))
        recorded[0] = Words(now).vector(0, TensorAccess.size // Words.size)


@native
def check_region(
    now: TensorAccess, clock: Clock, block: Block, address: Word, lanes: Word, columns: Word
) -> None:
    """Check and record an access to the `lanes` by `columns` whose corner is at `address`."""
    thread, lane, first = now.thread, lane_of(address), column_of(address)
    memory, end = tensor_memory_of(thread.cluster, block), first + columns
    if lane + lanes > TMEM_LANES or end > TMEM_COLUMNS:
        text = "reaches lane {} and column {} of tensor memory, which has {} lanes and {} columns"
        sizes = lane + lanes - 1, end - 1, TMEM_LANES, TMEM_COLUMNS
        fix = "use the address that the allocation gave, plus (lane << 16) + column."
        fault(thread, now.site, MemoryAccessError, text, *sizes, fix=fix)
    if not thread.cluster.launch.is_checked:
        return
    for across in range(first // CELL_COLUMNS, (end + CELL_COLUMNS - 1) // CELL_COLUMNS):
        left = across * CELL_COLUMNS
        if not memory.allocated >> across & 1:
            text = "uses column {} of tensor memory, which is not allocated"
            fix = "allocate enough columns, and free them only after their last use."
            fault(thread, now.site, MemoryAccessError, text, max(left, first), fix=fix)
        below_end = (Int64(1) << min(end - left, CELL_COLUMNS)) - 1
        now.columns = below_end & -(Int64(1) << max(first - left, 0))
        for down in range(lane // CELL_LANES, (lane + lanes + CELL_LANES - 1) // CELL_LANES):
            check_tensor_cell(now, clock, memory, down * CELLS_ACROSS + across)


@native
def warp_clock(thread: Thread) -> Clock:
    """What precedes an instruction that the whole warp has reached: all that any lane knows."""
    cluster = thread.cluster
    if not cluster.launch.is_checked:
        return Clock()
    joint, first = clocks.clock_in(cluster, cluster.address_of("scratch_clock")), thread.warp.lanes
    start = clocks.tensor_engine(cluster.threads, 0)
    count = cluster.launch.clock_length - start
    for index in range(start, start + count):
        joint[index] = 0
    for lane in range(WARP_SIZE):
        clocks.join_entries(joint.at(start), first.at(lane).clock.at(start), count)
    return Clock(joint)
