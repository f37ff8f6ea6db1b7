"""Running a kernel: what the host function calls in place of the CUDA driver."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import select
from cute.dialects.targets.cpu.abi import Traits
from cute.errors import DriverError
from cute.executor.checking import FALSE_VALUES
from cute.executor.clocks import ENGINES_PER_BLOCK, count_tensor_engines
from cute.executor.cores import count_cores
from cute.executor.global_memory import compute_span
from cute.executor.language import (
    String,
    Word,
    Words,
    as_word,
    fetch_and_add,
    libc,
    module,
    native,
)
from cute.executor.shadow import free_shadow
from cute.executor.signals import INTERRUPTED, check_signals
from cute.executor.state import Gpu, Launch, SharedArray, Span, Tensor, Worker
from cute.executor.workers import FINISHED, work
from cute.runtime.native import error_kind

_MODEL_STACK_BYTES = 64 * 1024
"""For the models, the C library and signal handlers."""
_STAGGER = 64 * 5
"""It keeps the tops of the stacks out of each other's cache sets."""
_SLEEP_MICROSECONDS = 20
_TOO_LARGE = (
    "the blocks of a cooperative launch would not all fit on the GPU at once (error 720)\n"
    "Fix: launch fewer or smaller blocks."
)
"""With the CUDA driver's code for it."""


def _product(extents: Words) -> Any:
    return extents[0] * extents[1] * extents[2]


@native
def change_checking(step: Word) -> None:
    fetch_and_add(module.get().word("checking"), step)


@native
def is_checking() -> Word:
    setting = String(libc("getenv", "CUTE_CHECK"))
    is_set = setting.exists
    for value in FALSE_VALUES:
        is_set = is_set and libc("strcasecmp", setting, value, result="i32") != 0
    return is_set or Words(module.get().word("checking"))[0] != 0


@native
def set_dimensions(launch: Launch, sizes: Words, min_blocks: Word) -> None:
    gpu = launch.gpu
    launch.grid, launch.block, launch.cluster = sizes, sizes.at(3), sizes.at(6)
    for axis in (0, 1, 2):
        launch.clusters_along[axis] = launch.grid[axis] // launch.cluster[axis]
    launch.clusters, launch.cluster_blocks = (
        _product(launch.clusters_along),
        _product(launch.cluster),
    )
    launch.block_threads = _product(launch.block)
    launch.block_warps = (launch.block_threads + gpu.warp_size - 1) // gpu.warp_size
    launch.actors = launch.cluster_blocks * launch.block_warps * gpu.warp_size
    blocks = min(
        gpu.resident_blocks,
        gpu.resident_warps // launch.block_warps,
        gpu.shared_bytes // max(launch.shared_bytes + gpu.reserved_shared_bytes, 1),
    )
    launch.max_resident = gpu.multiprocessors * blocks // launch.cluster_blocks
    share = gpu.registers_per_lane // (launch.block_warps * max(min_blocks, 1))
    launch.registers = min(share & -8, launch.registers)
    launch.is_checked = is_checking()
    if launch.is_checked:
        launch.clock_length = launch.actors + launch.cluster_blocks * ENGINES_PER_BLOCK
        if launch.traits & Traits.TENSOR_MEMORY:
            launch.clock_length += count_tensor_engines(launch)


@native
def run_workers(launch: Launch) -> None:
    """Run the workers. The calling thread is one of them, and the only one that can see signals."""
    caller = launch.workers
    caller.is_caller, launch.working, launch.epoch = True, launch.worker_count, 1
    for index in range(launch.worker_count):
        launch.workers.at(index).launch = launch
    for index in range(1, launch.worker_count):
        worker = launch.workers.at(index)
        if libc("pthread_create", worker.address_of("handle"), 0, work, worker, result="i32"):
            worker.handle, worker.first_stuck, worker.stuck_at = 0, FINISHED, FINISHED
            fetch_and_add(launch.address_of("working"), -1)
    work(caller)
    while fetch_and_add(launch.address_of("working"), 0):
        check_signals(caller)
        libc("usleep", _SLEEP_MICROSECONDS)
    for index in range(1, launch.worker_count):
        if handle := launch.workers.at(index).handle:
            libc("pthread_join", handle, 0)
    for index in range(launch.worker_count):
        free_shadow(launch.workers.at(index))


@native
def launch_kernel(
    kernel: Word,
    frame_bytes: Word,
    allocated_bytes: Word,
    min_blocks: Word,
    max_registers: Word,
    traits: Word,
    sizes: Words,
    shared_bytes: Word,
    gpu: Gpu,
    parameters: Word,
    arrays: SharedArray,
    array_count: Word,
    tensors: Tensor,
    tensor_count: Word,
) -> Word:
    """`sizes` holds the grid, the block and the cluster. It returns as a TVM-FFI function does."""
    launch = Launch.on_stack()
    launch.kernel, launch.parameters, launch.shared_bytes = kernel, parameters, shared_bytes
    launch.stack_bytes = (frame_bytes + _MODEL_STACK_BYTES & -4096) + _STAGGER
    launch.arrays, launch.array_count = arrays, array_count
    launch.tensors, launch.tensor_count = tensors, tensor_count
    launch.allocated_bytes, launch.registers = allocated_bytes, max_registers
    launch.gpu, launch.traits = gpu, traits
    set_dimensions(launch, sizes, min_blocks)
    if traits & Traits.COOPERATIVE and launch.clusters > launch.max_resident:
        module.get().set_error(as_word(error_kind(DriverError)), as_word(_TOO_LARGE))
        return -1
    launch.worker_count = min(count_cores(), launch.clusters, launch.max_resident)
    if (
        traits & Traits.CANCELS_CLUSTERS
    ):  # Leave some to be cancelled, however many cores there are.
        launch.worker_count = min(launch.worker_count, (launch.clusters + 1) // 2)
    launch.workers = libc("calloc", 1, launch.worker_count * Worker.size + tensor_count * Span.size)
    if not launch.workers.exists:
        module.get().set_error(as_word("MemoryError"), as_word("no memory to run the kernel"))
        return -1
    launch.spans = launch.workers.at(launch.worker_count)
    for index in range(tensor_count):
        compute_span(tensors.at(index), launch.spans.at(index))
    run_workers(launch)
    libc("free", launch.workers, result="void")
    if launch.is_stopped:
        error = select(launch.is_interrupted, as_word(INTERRUPTED), launch.error.address)
        module.get().set_error(error, launch.message.address)
    return -launch.is_stopped
