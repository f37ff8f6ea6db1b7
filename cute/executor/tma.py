"""The tensor memory accelerator.

A load completes when the cluster has nothing else to do. A store reads shared memory when it is
waited for, and writes global memory only at a wait for its writes, or when its thread exits.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from cute.core.numeric import Int32, Int64, Uint8, select
from cute.dialects.targets.cpu.abi import ABSENT, UNINITIALIZED_BYTE, Use, code
from cute.errors import MemoryAccessError, RaceError
from cute.executor import clocks, global_races, races
from cute.executor.async_completion import AsyncOp, start_async_op
from cute.executor.atomics import reduce_into
from cute.executor.global_memory import check_in_tensor
from cute.executor.heap import allocate, deallocate, enqueue, take_before
from cute.executor.language import (
    Bytes,
    Embedded,
    Field,
    Registers,
    String,
    Struct,
    Word,
    Words,
    clear,
    fill,
    inlined,
    libc,
    native,
)
from cute.executor.reports import fault
from cute.executor.shared_memory import block_of_rank, check_aligned, check_inside, check_running
from cute.executor.state import Clock, Thread
from cute.isa.nvidia.tma import PACKED_BYTES

UNIT = 16
MAP_MAGIC = 0x70616D5F616D74
_MAX_RANK = 5
_SHARED_ALIGNMENT = 128
_MASK_BITS = 16
_REPLACE = code("operation", "exch")
_MAX_STORES_TO_WRITE = 16
"""Past this many for a thread, the oldest is written, so that memory stays bounded."""


def swizzled(offset: Any, row_bytes: Any) -> Any:
    """A swizzle XORs the number of a 128-byte line into that of the 16-byte unit within a row."""
    return offset ^ (offset >> 3 & row_bytes - UNIT)


def swizzled_by_32(offset: Any) -> Any:
    """The 128-byte swizzle that moves 32 bytes at a time, and so repeats after four lines."""
    return offset ^ (offset >> 2 & 0x60)


class TensorMap(Struct):
    """It fits in the 128 bytes of a real one. `strides` are in bytes, from the second mode on.

    `magic` identifies a descriptor. `awaited_release` is 0 unless it is edited and not yet
    acquired. `sizes` has the bytes of a swizzle's row, of its atom, and of the data in each unit.
    """

    magic = Field()
    awaited_release = Field()
    first = Field()
    rank = Field()
    element_bytes = Field()
    sizes = Embedded(Bytes, 3)
    extents = Embedded(Registers, _MAX_RANK)
    box = Embedded(Registers, _MAX_RANK)
    strides = Embedded(Words, _MAX_RANK - 1)

    @property
    def is_im2col(self) -> Any:
        return self.box[2] >> 16 != 0

    def window(self, mode: Any) -> tuple[Any, Any, Any]:
        """For im2col: the lower corner, the stride and the count of positions in a spatial mode."""
        word = Int64(self.box[mode + 1])
        lower, upper, stride = word << 56 >> 56, word << 48 >> 56, word >> 16
        return lower, stride, (self.extents[mode] + upper - lower - 1) // stride + 1

    def set_sizes(self, *sizes: Any) -> None:
        for index, size in enumerate(sizes):
            self.sizes[index] = size

    @property
    def packed_bytes(self) -> Any:
        """What a unit of shared memory takes in global memory."""
        return Int64(self.sizes[2])

    def swizzled(self, offset: Any) -> Any:
        by_units = swizzled(offset, Int64(self.sizes[0]))
        return select(self.sizes[1] == UNIT, by_units, swizzled_by_32(offset))


class Transfer(AsyncOp):
    """One box, to or from one block. A bulk copy is the one box of a tensor of bytes.

    A store has no barrier, and combines its elements with those in memory by `operation`.
    `record` stands for its accesses to global memory, and `clock` is what a store is issued after.
    """

    map = Embedded(TensorMap)
    corner = Embedded(Words, _MAX_RANK)
    tap = Embedded(Words, _MAX_RANK)
    offset = Field()
    bytes = Field()
    buffer = Field()
    operation = Field()
    element = Field()
    record = Field()
    clock = Field(Clock)


class Step(IntEnum):
    LOAD = 0
    CHECK = 1
    READ = 2
    WRITE = 3
    CHECK_SOURCE = 4


@native
def encode_tensor_map(
    map: TensorMap,
    element_bytes: Word,
    row_bytes: Word,
    swizzle_atom: Word,
    packed_bytes: Word,
    rank: Word,
    first: Word,
    extents: Words,
    strides: Words,
    box: Registers,
) -> None:
    map.magic, map.awaited_release = MAP_MAGIC, 0
    map.first, map.rank, map.element_bytes = first, rank, element_bytes
    map.set_sizes(row_bytes, swizzle_atom, packed_bytes)
    map.box[2] = 0
    for mode in range(rank):
        map.extents[mode], map.box[mode] = extents[mode], box[mode]
    for mode in range(rank - 1):
        map.strides[mode] = strides[mode]


@native
def pack_six_bits(unit: Bytes) -> None:
    """Pack the low six bits of each of 16 bytes into the first 12."""
    for group in range(UNIT // 4):
        bits = Int64(0)
        for index in (0, 1, 2, 3):
            bits |= (Int64(unit[4 * group + index]) & 63) << 6 * index
        for index in (0, 1, 2):
            unit[3 * group + index] = Uint8(bits >> 8 * index)


@native
def move_unit(transfer: Transfer, step: Word, position: Word, address: Word, size: Word) -> None:
    """The 16 bytes at `position` in the box. The first `size` are in the tensor, at `address`."""
    thread, site, block = transfer.thread, transfer.site, transfer.block
    offset, packed = transfer.map.swizzled(transfer.offset + position), transfer.map.packed_bytes
    if step == Step.LOAD:
        fill(block.shared + offset, UNINITIALIZED_BYTE, UNIT)
        clear(block.shared + offset, packed)
        if size:
            check_in_tensor(thread, site, address, transfer.map.first, size, Use.READS)
            libc("memcpy", block.shared + offset, address, size)
    elif size and step == Step.CHECK_SOURCE:
        global_races.check_global(thread, thread.clock, transfer.record, address, size, 0)
    elif size and step == Step.CHECK:
        now = races.access_by(thread, site, races.TMA_STORE, transfer.engine, transfer.epoch)
        races.check_bytes(now, thread.clock, block, offset, UNIT)
    elif size and step == Step.READ:
        libc("memcpy", transfer.buffer + position, block.shared + offset, UNIT)
        if packed != UNIT:
            pack_six_bits(transfer.buffer + position)
    elif size:  # The hardware clips a store only at whole units.
        check_in_tensor(thread, site, address, transfer.map.first, packed, Use.WRITES)
        value, replaces = transfer.buffer + position, transfer.operation == _REPLACE
        if transfer.record:
            stored = select(replaces, value, 0)
            global_races.check_global(
                thread, transfer.clock, transfer.record, address, packed, stored
            )
        elif replaces:
            libc("memcpy", address, value, packed)
        if not replaces:
            reduce_into(address, value, UNIT, transfer.element, transfer.operation)


@native
def walk_box(transfer: Transfer, step: Word) -> None:
    map, packed = transfer.map, transfer.map.packed_bytes
    width, end = map.box[0] * map.element_bytes, map.extents[0] * map.element_bytes
    for row in range(transfer.bytes // width):
        start, rest, is_inside = map.first, row, True
        for mode in range(1, map.rank):
            index = transfer.corner[mode] + rest
            if not map.is_im2col:
                index, rest = transfer.corner[mode] + rest % map.box[mode], rest // map.box[mode]
            elif mode < map.rank - 1:  # Pixels run on from the end of one row into the next.
                lower, stride, count = map.window(mode)
                position = (transfer.corner[mode] - lower) // stride + rest
                index, rest = (
                    lower + position % count * stride + transfer.tap[mode],
                    position // count,
                )
            is_inside &= (index >= 0) & (index < map.extents[mode])
            start += index * map.strides[mode - 1]
        for column in range(0, width, UNIT):
            at = transfer.corner[0] * map.element_bytes + column
            size = select(is_inside & (at >= 0), max(min(end - at, UNIT), 0), 0)
            at, size = at * packed >> 4, size * packed >> 4
            move_unit(transfer, step, row * width + column, start + at, size)


@native
def describe_box(
    transfer: Transfer, address: Word, map: TensorMap, corner: Registers, rank: Word, use: Word
) -> None:
    thread, site, size = transfer.thread, transfer.site, map.element_bytes
    if rank != select(map.is_im2col, 2 * map.rank - 2, map.rank):
        text = "gives TMA {} coordinates, but its descriptor has {} dimensions"
        fix = "use a descriptor that was copied from this atom."
        fault(thread, site, MemoryAccessError, text, rank, map.rank, fix=fix)
    if map.first == 0:
        text = "copies with a TMA descriptor whose address is null, which faults on a GPU"
        fault(thread, site, MemoryAccessError, text, fix="skip the copy if the tensor is empty.")
    if map.packed_bytes == PACKED_BYTES["b4x16_p64"] and not use & Use.WRITES:
        text, fix = "stores padded 4-bit elements with TMA", "pack them, and store them as bytes."
        fault(thread, site, MemoryAccessError, text, fix=fix)
    for mode in range(map.rank):
        transfer.corner[mode] = Int32(corner[mode])
        size *= select(map.is_im2col & (mode > 1), 1, map.box[mode])
        if map.is_im2col and 0 < mode < map.rank - 1:
            transfer.tap[mode], (lower, stride, count) = (
                corner[map.rank + mode - 1],
                map.window(mode),
            )
            if not 0 <= transfer.corner[mode] - lower < count * stride:
                text, fix = (
                    "puts a filter at {}, outside its bounding box",
                    "start at an output pixel.",
                )
                fault(thread, site, MemoryAccessError, text, transfer.corner[mode], fix=fix)
        if transfer.corner[mode] < 0 and not use & Use.WRITES:
            text, fix = "starts a TMA store at the coordinate {}", "keep its coordinates from 0 up."
            fault(thread, site, MemoryAccessError, text, transfer.corner[mode], fix=fix)
    # A kernel may edit the descriptor before this copy completes.
    libc("memcpy", transfer.map, map, TensorMap.size)
    transfer.bytes = size
    transfer.offset = check_inside(thread, site, address, size, use)
    check_aligned(thread, site, transfer.offset, _SHARED_ALIGNMENT)
    check_aligned(thread, site, transfer.corner[0] * map.element_bytes, UNIT)


@native
def describe_run(transfer: Transfer, address: Word, first: Word, size: Word, use: Word) -> None:
    thread, site, map = transfer.thread, transfer.site, transfer.map
    map.first, map.rank, map.element_bytes, map.box[2] = first, 1, 1, 0
    map.set_sizes(UNIT, UNIT, UNIT)
    map.extents[0] = map.box[0] = transfer.bytes = size
    transfer.offset = check_inside(thread, site, address, size, use)
    check_aligned(thread, site, transfer.offset | first | size, UNIT)


@native
def complete_load(load: Transfer) -> None:
    walk_box(load, Step.LOAD)
    load.barrier.bytes_due -= load.bytes // UNIT * load.map.packed_bytes
    deallocate(load.thread.cluster, load, Transfer.size)


@inlined
def _start_loads(
    thread: Thread,
    site: String,
    barrier: Any,
    blocks: Any,
    describe: Callable[[Transfer], None],
    signalled_rank: Callable[[Any], Any] = lambda receiver: receiver,
) -> None:
    cluster = thread.cluster
    mask = select(blocks == ABSENT, Int64(1) << thread.block.rank, blocks)
    for receiver in range(_MASK_BITS):
        if mask >> receiver & 1:
            block = block_of_rank(thread, site, receiver)
            check_running(thread, site, block)
            signalled = block_of_rank(thread, site, signalled_rank(receiver))
            check_running(thread, site, signalled)
            load = start_async_op(Transfer, complete_load, thread, site, signalled, barrier)
            load.block = block
            describe(load)
            if cluster.launch.clock_length:
                load.engine = clocks.load_engine(cluster.launch, signalled, load.barrier.offset)
                load.epoch = clocks.next_epoch(cluster, load.engine)
                now = races.access_by(thread, site, races.TMA_LOAD, load.engine, load.epoch)
                races.check_bytes(now, thread.clock, block, load.offset, load.bytes)
                use = global_races.TMA_LOAD
                load.record = global_races.record_of(thread, site, use, load.engine, load.epoch)
                walk_box(load, Step.CHECK_SOURCE)


@native
def tma_load(
    thread: Thread,
    site: String,
    target: Word,
    barrier: Word,
    blocks: Word,
    policy: Word,
    map: TensorMap,
    corner: Registers,
    rank: Word,
    is_im2col: Word,
) -> None:
    _start_loads(
        thread,
        site,
        barrier,
        blocks,
        lambda load: describe_box(load, target, map, corner, rank, Use.WRITES),
    )


@native
def tma_load_pair(
    thread: Thread,
    site: String,
    target: Word,
    barrier: Word,
    barrier_rank: Word,
    blocks: Word,
    policy: Word,
    map: TensorMap,
    corner: Registers,
    rank: Word,
) -> None:
    """Each receiver's bytes are counted by the even block of its pair, or each by the odd one."""
    own = thread.block.rank
    barrier_rank = select(barrier_rank == ABSENT, own, barrier_rank)
    if blocks == ABSENT and barrier_rank >> 1 != own >> 1:
        text, fix = "signals block {}, which is not of its pair", "use its own rank, or its peer's."
        fault(thread, site, MemoryAccessError, text, barrier_rank, fix=fix)
    _start_loads(
        thread,
        site,
        barrier,
        blocks,
        lambda load: describe_box(load, target, map, corner, rank, Use.WRITES),
        lambda receiver: receiver & -2 | barrier_rank & 1,
    )


@native
def bulk_load(
    thread: Thread,
    site: String,
    target: Word,
    source: Word,
    origin: Word,
    barrier: Word,
    blocks: Word,
    policy: Word,
    size: Word,
) -> None:
    if not size:
        return
    check_in_tensor(thread, site, source, origin, UNIT, Use.READS)
    _start_loads(
        thread,
        site,
        barrier,
        blocks,
        lambda load: describe_run(load, target, source, size, Use.WRITES),
    )


@native
def start_store(store: Transfer, operation: Word, element: Word) -> None:
    thread = store.thread
    store.block, store.operation, store.element = thread.block, operation, element
    if not thread.unread_stores.exists:
        thread.unread_stores = store
    if thread.cluster.launch.clock_length:
        store.engine = clocks.store_engine(thread)
        store.epoch = clocks.next_epoch(thread.cluster, store.engine)
        walk_box(store, Step.CHECK)
        use = select(operation == _REPLACE, global_races.TMA_STORE, global_races.TMA_REDUCTION)
        engine, size = clocks.writing_engine(thread), clocks.clock_bytes(thread.cluster.launch)
        store.record = global_races.record_of(thread, store.site, use, engine, store.epoch)
        store.clock = allocate(thread.cluster, size)
        libc("memcpy", store.clock, thread.clock, size)
        clocks.tick(thread)


@native
def tma_store(
    thread: Thread,
    site: String,
    source: Word,
    policy: Word,
    map: TensorMap,
    corner: Registers,
    rank: Word,
    operation: Word,
    element: Word,
) -> None:
    store = enqueue(Transfer, thread.stores, thread, site)
    describe_box(store, source, map, corner, rank, Use.READS)
    start_store(store, operation, element)


@native
def bulk_store(
    thread: Thread,
    site: String,
    target: Word,
    origin: Word,
    source: Word,
    policy: Word,
    size: Word,
    operation: Word,
    element: Word,
) -> None:
    if size:
        check_in_tensor(thread, site, target, origin, UNIT, Use.WRITES)
    store = enqueue(Transfer, thread.stores, thread, site)
    describe_run(store, source, target, size, Use.READS)
    start_store(store, operation, element)


@native
def bulk_commit(thread: Thread, site: String) -> None:
    thread.stores.groups += 1


@native
def bulk_wait(thread: Thread, site: String, pending: Word, only_reads: Word) -> None:
    cluster, groups = thread.cluster, thread.stores.groups - pending
    while thread.unread_stores.exists and thread.unread_stores.group < groups:
        store = Transfer(thread.unread_stores)
        store.buffer = allocate(cluster, store.bytes)
        walk_box(store, Step.READ)
        if cluster.launch.clock_length:
            thread.clock[store.engine] = max(thread.clock[store.engine], store.epoch)
        thread.unread_stores, thread.stores_to_write = store.next, thread.stores_to_write + 1
    limit = select(only_reads, _MAX_STORES_TO_WRITE, 0)
    while thread.stores_to_write > limit and thread.stores.first.group < groups:
        store = Transfer(take_before(thread.stores, groups))
        walk_box(store, Step.WRITE)
        deallocate(cluster, store.buffer, store.bytes)
        if store.clock.exists:
            thread.written_epoch = store.epoch
            deallocate(cluster, store.clock, clocks.clock_bytes(cluster.launch))
        deallocate(cluster, store, Transfer.size)
        thread.stores_to_write -= 1
    if thread.written_epoch and not only_reads:
        engine = clocks.writing_engine(thread)
        thread.clock[engine] = max(thread.clock[engine], thread.written_epoch)


@native
def finish_stores(thread: Thread) -> None:
    unread = thread.unread_stores
    if unread.exists and thread.cluster.launch.is_checked:
        text = "exits while its TMA store may still be reading shared memory"
        fix = "call cp_async_bulk_commit_group() and cp_async_bulk_wait_group(0, read=True)."
        fault(thread, unread.site, RaceError, text, fix=fix)
    bulk_wait(thread, 0, -1, False)
