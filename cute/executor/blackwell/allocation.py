"""tcgen05.alloc, dealloc and relinquish_alloc_permit.

An allocation starts poisoned. Under `cta_group::2`, a warp waits for one of its peer, as it may on
a GPU.
"""

from __future__ import annotations

from cute.core.numeric import Int64
from cute.dialects.targets.cpu.abi import ALL_LANES, UNINITIALIZED_BYTE, Use
from cute.errors import MemoryAccessError
from cute.executor.blackwell.tensor_memory import (
    CELL_COLUMNS,
    CELLS_ACROSS,
    Action,
    Engine,
    TensorMemory,
    check_region,
    first_of_group,
    tensor_access,
    tensor_memory_of,
    warp_clock,
)
from cute.executor.fibers import suspend
from cute.executor.language import Registers, String, Word, fill, native
from cute.executor.races import lowest_bit
from cute.executor.reports import fault
from cute.executor.shared_memory import access_shared
from cute.executor.state import Block, Thread, Wait
from cute.executor.warps import converge_full_warp, sync_warp
from cute.isa.nvidia.targets import TMEM_COLUMNS, TMEM_LANES


@native
def mask_of_columns(thread: Thread, site: String, columns: Word) -> Word:
    """A bit for each 32 of `columns`, which must be a valid count."""
    if not CELL_COLUMNS <= columns <= TMEM_COLUMNS or columns & columns - 1:
        text, fix = "allocates or frees {} columns of tensor memory", "use 32, 64, 128, 256 or 512."
        fault(thread, site, MemoryAccessError, text, columns, fix=fix)
    return (Int64(1) << columns // CELL_COLUMNS) - 1


@native
def meet_peer(thread: Thread, site: String, cta_group: Word) -> None:
    cluster, first = thread.cluster, first_of_group(thread, site, cta_group)
    if cta_group == 2:
        own = tensor_memory_of(cluster, thread.block)
        peer = tensor_memory_of(cluster, first.at(~thread.block.rank & 1))
        own.rendezvous = count = own.rendezvous + 1
        while peer.rendezvous < count:
            suspend(thread, site, Wait.PEER, 0, peer.address_of("rendezvous"), peer.rendezvous)


@native
def check_all_freed(block: Block) -> None:
    memory = TensorMemory(block.tensor_memory)
    if memory.allocated:
        left = memory.allocations.at(lowest_bit(memory.allocated))
        text = "allocates {} columns of tensor memory that its block never frees"
        fix = "free them with tcgen05.dealloc before the kernel ends."
        fault(left.thread, left.site, MemoryAccessError, text, left.columns, fix=fix)


@native
def find_free_columns(memory: TensorMemory, mask: Word, columns: Word) -> Word:
    """The lowest free run of `columns` that is aligned to its length, in units of 32; or -1."""
    index = Int64(0)
    while index < CELLS_ACROSS:
        if not memory.allocated & mask << index:
            return index
        index += columns // CELL_COLUMNS
    return -1


@native
def tcgen05_alloc(
    thread: Thread, site: String, target: Word, columns: Word, cta_group: Word
) -> None:
    if converge_full_warp(thread, site):
        memory = tensor_memory_of(thread.cluster, thread.block)
        mask = mask_of_columns(thread, site, columns)
        if memory.relinquished_at.exists:
            text = "allocates tensor memory after its block has given up the right to, at {}"
            fix = "call relinquish_alloc_permit only after the last allocation."
            fault(thread, site, MemoryAccessError, text, memory.relinquished_at, fix=fix)
        if 0 < memory.last_columns < columns:
            text = "allocates {} columns of tensor memory after an allocation of only {}"
            fix = "make a block's largest allocation first."
            fault(thread, site, MemoryAccessError, text, columns, memory.last_columns, fix=fix)
        meet_peer(thread, site, cta_group)
        while (index := find_free_columns(memory, mask, columns)) < 0:
            watch = memory.address_of("allocated")
            suspend(thread, site, Wait.TENSOR_MEMORY, columns, watch, memory.allocated)
        memory.allocated, memory.last_columns = memory.allocated | mask << index, columns
        made, first = memory.allocations.at(index), index * CELL_COLUMNS
        made.columns, made.thread, made.site = columns, thread, site
        thread.block.on_exit = check_all_freed
        for lane in range(TMEM_LANES):
            fill(memory.word_at(lane, first), UNINITIALIZED_BYTE, columns * Registers.size)
        Registers(access_shared(thread, site, target, Registers.size, Use.WRITES))[0] = first
    sync_warp(thread, site, ALL_LANES)


@native
def tcgen05_dealloc(
    thread: Thread, site: String, address: Word, columns: Word, cta_group: Word
) -> None:
    if converge_full_warp(thread, site):
        memory = tensor_memory_of(thread.cluster, thread.block)
        mask, index = mask_of_columns(thread, site, columns), address // CELL_COLUMNS
        is_start = address % CELL_COLUMNS == 0 and address < TMEM_COLUMNS
        if not is_start or memory.allocations.at(index).columns != columns:
            text = "frees {} columns of tensor memory at 0x{:x}, which are not an allocation"
            fix = "free each allocation once, from one warp, with its own address and size."
            fault(thread, site, MemoryAccessError, text, columns, address, fix=fix)
        now = tensor_access(thread, site, Action.FREE, Engine.STORES, 0)
        check_region(now, warp_clock(thread), thread.block, address, TMEM_LANES, columns)
        memory.allocated &= ~(mask << index)
        memory.allocations.at(index).columns = 0
        meet_peer(thread, site, cta_group)
    converge_full_warp(thread, site)


@native
def tcgen05_relinquish(thread: Thread, site: String, cta_group: Word) -> None:
    if converge_full_warp(thread, site):
        tensor_memory_of(thread.cluster, thread.block).relinquished_at = site
