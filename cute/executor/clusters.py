"""Setting up a cluster, and scheduling its threads round-robin."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Int64, select
from cute.dialects.targets.cpu.abi import UNINITIALIZED_BYTE
from cute.executor import async_completion, barriers, clocks, fibers, tma
from cute.executor.heap import out_of_memory
from cute.executor.language import String, Word, clear, fill, libc, module, native, unravel
from cute.executor.registers import REGISTER_BYTES, RegisterState
from cute.executor.shadow import allocate_for_launch
from cute.executor.shared_memory import check_remote_accesses
from cute.executor.signals import check_signals
from cute.executor.state import SCOPES, Block, Cluster, History, Launch, Thread, Wait, Warp, Worker
from cute.executor.warps import first_lanes

_READ_AND_WRITE, _PRIVATE_ANONYMOUS_UNRESERVED, _NO_HUGE_PAGES = 3, 0x4022, 15
_PAGE = 4096
_PASSES_PER_LOAD = 16


def _rounded(size: Any, multiple: int) -> Any:
    return (size + multiple - 1) & -multiple


def _memory_bytes(launch: Launch) -> Any:
    """The size of shared memory, with slack for overruns.

    The mbarrier and access tables follow it.
    """
    return _rounded(launch.shared_bytes + 1, 1024)


@native
def map_cluster(worker: Worker) -> Cluster:
    """Memory for a cluster. Only the pages that get used are ever backed."""
    launch = worker.launch
    warp_size = launch.gpu.warp_size
    actors, stacks = launch.actors, launch.actors * launch.stack_bytes
    sizes = {
        "blocks": launch.cluster_blocks * Block.size,
        "warps": actors // warp_size * Warp.size,
        "threads": actors * Thread.size,
        "memories": launch.cluster_blocks * 3 * _memory_bytes(launch),
        "clocks": actors * (1 + SCOPES) * clocks.clock_bytes(launch),
        "stacks": stacks,
        "register_states": launch.is_checked * stacks // REGISTER_BYTES * RegisterState.size,
    }
    starts, total = {}, Int64(_rounded(Cluster.size, _PAGE))
    for name, size in sizes.items():
        starts[name], total = total, total + _rounded(size, _PAGE)
    cluster = Cluster(libc("mmap", 0, total, _READ_AND_WRITE, _PRIVATE_ANONYMOUS_UNRESERVED, -1, 0))
    if cluster.address == -1:
        out_of_memory(worker, total)
    libc("madvise", cluster, total, _NO_HUGE_PAGES)
    cluster.launch, cluster.worker, cluster.mapped_bytes = launch, worker, total
    for name, start in starts.items():
        setattr(cluster, name, cluster.address + start)
    for actor in range(actors):
        thread, rank = cluster.threads.at(actor), actor // (launch.block_warps * warp_size)
        thread.actor, thread.lane = actor, actor % warp_size
        thread.number = actor - rank * launch.block_warps * warp_size
        unravel(thread.number, launch.block, thread.position)
        thread.cluster, thread.block = cluster, cluster.blocks.at(rank)
        thread.warp = cluster.warps.at(actor // warp_size)
        thread.stack_top = cluster.stacks + (actor + 1) * launch.stack_bytes
        thread.clock = cluster.clocks.address + actor * clocks.clock_bytes(launch)
        thread.fence_clocks = thread.clock.address + actors * clocks.clock_bytes(launch)
    return cluster


@native
def set_up_block(cluster: Cluster, rank: Word) -> None:
    launch, block = cluster.launch, cluster.blocks.at(rank)
    clear(block, Block.size)
    block.rank, block.live_warps = rank, launch.block_warps
    unravel(rank, launch.cluster, block.position_in_cluster)
    for axis in (0, 1, 2):
        first = cluster.position[axis] * launch.cluster[axis]
        block.position[axis] = first + block.position_in_cluster[axis]
    size = _memory_bytes(launch)
    block.shared = cluster.memories + 3 * size * rank
    block.mbarriers, block.accesses = block.shared + size, block.shared + 2 * size
    fill(block.shared, UNINITIALIZED_BYTE, size)
    clear(block.mbarriers, select(launch.clock_length, size * 3 // 2, size))
    block.warps = cluster.warps.at(rank * launch.block_warps)
    clear(block.warps, launch.block_warps * Warp.size)
    warp_size = launch.gpu.warp_size
    for number in range(launch.block_warps):
        warp = block.warps.at(number)
        warp.lanes = cluster.threads.at((rank * launch.block_warps + number) * warp_size)
        warp.lane_count, warp.number, warp.registers = warp_size, number, launch.registers
        count = min(launch.block_threads - number * warp_size, warp_size)
        warp.launched = warp.live = first_lanes(count)


@native
def set_up_cluster(cluster: Cluster, index: Word) -> None:
    launch, fresh = cluster.launch, cluster.address_of("position")
    clear(fresh, cluster.address + Cluster.size - fresh)
    cluster.generation, cluster.index = cluster.generation + (1 << 32), index
    cluster.live = launch.cluster_blocks * launch.block_threads
    unravel(index, launch.clusters_along, cluster.position)
    for rank in range(launch.cluster_blocks):
        set_up_block(cluster, rank)
    for actor in range(launch.actors):
        thread = cluster.threads.at(actor)
        clear(thread, Thread.actor.offset)
        thread.watch = thread.address_of("actor")
        thread.watched = select(thread.number < launch.block_threads, -1, actor)
        if launch.clock_length:
            # Threads that never synchronize leave their clocks unchanged.
            if cluster.has_used_clocks:
                clear(thread.clock, clocks.clock_bytes(launch))
            thread.clock[actor] = 1
    cluster.has_used_clocks = launch.shared_bytes != 0
    if launch.is_checked:
        cluster.history = allocate_for_launch(cluster.worker, History.size)
        cluster.history.index = index


@native
def run_thread(thread: Thread) -> None:
    launch = thread.cluster.launch
    module.get().call_at(launch.kernel, thread.address, launch.parameters)
    exit_thread(thread, 0)


@native
def exit_thread(thread: Thread, site: String) -> None:
    """End the thread. This never returns."""
    cluster, block = thread.cluster, thread.block
    if thread.stores.first.exists:
        tma.finish_stores(thread)
    barriers.leave_barriers(thread)
    if block.on_exit and not block.live_warps:
        module.get().call_at(block.on_exit, block.address)
    if cluster.launch.clock_length:
        if cluster.launch.cluster_blocks > 1:
            clocks.release(thread, block.exits)
        if not block.live_warps:
            async_completion.check_all_completed(cluster, block)
        if not cluster.live:
            for rank in range(cluster.launch.cluster_blocks):
                check_remote_accesses(cluster, cluster.blocks.at(rank))
    cluster.has_advanced = True
    fibers.suspend(thread, 0, Wait.YIELD, 0, thread.address_of("actor"), thread.actor)


@native
def run_pass(cluster: Cluster) -> Word:
    """Resume each runnable thread once. Returns whether anything happened."""
    launch, has_run = cluster.launch, False
    cluster.has_advanced, cluster.passes = False, cluster.passes + 1
    for actor in range(launch.actors):
        thread = cluster.threads.at(actor)
        if thread.watch[0] != thread.watched and not launch.is_stopped:
            has_run = True
            cluster.has_advanced |= not thread.idle_loop
            if thread.stack_pointer:
                fibers.switch(cluster.address_of("stack_pointer"), thread.stack_pointer)
            else:
                fibers.start(
                    cluster.address_of("stack_pointer"), thread.stack_top, run_thread, thread
                )
            if (
                thread.iterations and thread.reason == Wait.YIELD
            ):  # Its time slice may have been long.
                check_signals(cluster.worker)
    # A thread that counts while it polls never looks idle, so loads must also complete
    # periodically.
    if not cluster.has_advanced or cluster.passes % _PASSES_PER_LOAD == 0:
        cluster.has_advanced |= async_completion.complete_one(cluster, True)
    if not cluster.has_advanced:
        cluster.has_advanced = async_completion.complete_one(cluster, False)
    return has_run or cluster.has_advanced != 0
