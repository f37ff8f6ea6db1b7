"""Properties of the GPU that a kernel's configuration may depend on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from cute.arch.operands import immediate
from cute.dialects.ir.builder import current, note_machine_query
from cute.dialects.targets.nvidia import ptxas
from cute.isa.cpu import cpu_target
from cute.isa.nvidia.targets import (
    MAX_CLUSTER_BLOCKS,
    of_generation,
    ptx_header,
)
from cute.isa.target import Feature, Target, named
from cute.runtime import dlpack, driver, gpus, occupancy

_CPU = driver.Device("CPU", 0, 0, l2_bytes=50 << 20)
"""Its architecture and its multiprocessors are those of `cpu_target()`."""
_traced_device: ContextVar[tuple[int, int] | None] = ContextVar("traced_device", default=None)


@contextmanager
def tracing_for(device: tuple[int, int] | None) -> Iterator[None]:
    """Say which DLPack device has the arrays of the function that is traced, if that is known."""
    token = _traced_device.set(device)
    try:
        yield
    finally:
        _traced_device.reset(token)


def _gpu_type() -> int | None:
    """A trace for CPU arrays must not ask: that starts CUDA, which breaks it in forked children."""
    device = _traced_device.get() or gpus.current()
    if device and device[0] == dlpack.ROCM:
        return dlpack.ROCM
    return dlpack.CUDA if device and device[0] == dlpack.CUDA and driver.has_gpu() else None


def launch_hardware() -> HardwareInfo:
    """The hardware that the kernels of the function being traced will run on."""
    device = _traced_device.get() or gpus.current()
    return HardwareInfo(device[1] if device and device[0] != dlpack.CPU else 0)


def get_smem_capacity_in_bytes(compute_capability: str | None = None) -> int:
    """Return the most shared memory that a block can have.

    Args:
        compute_capability: A target such as "sm_90". By default, the one that is being compiled
            for.

    Returns:
        The size in bytes.

    Example:
        >>> cute.utils.get_smem_capacity_in_bytes("sm_90") // 1024
        227
    """
    target = current().target if compute_capability is None else named(compute_capability)
    return target.shared.capacity


@cache
def _empty_kernel(target: Target) -> bytes:
    """The driver tells occupancy only for a kernel."""
    ptx = f"{ptx_header(target)}\n.address_size 64\n.visible .entry empty() {{ ret; }}"
    return ptxas.assemble(ptx, target).code


@cache
def _active_clusters(index: int, device: driver.Device, size: int) -> int:
    target = of_generation(device.generation)
    return occupancy.active_clusters(
        index, _empty_kernel(target), "empty", size, target.shared.capacity
    )


class HardwareInfo:
    """Asks the driver about one GPU.

    With no GPU, or in a jit function that is given CPU arrays, it describes the GPU that the CPU
    stands for: one of the architecture that `CUTE_ARCH` names, by default an H100.

    Args:
        device_id: The index of the GPU.
    """

    def __init__(self, device_id: int = 0) -> None:
        note_machine_query()
        self._index = immediate(device_id, "device_id", range(1 << 31))
        self._gpu = (kind := _gpu_type()) or dlpack.CUDA, self._index
        self._device = gpus.describe(self._gpu) if self._index or kind else _CPU

    def get_device_multiprocessor_count(self) -> int:
        """How many multiprocessors the GPU has."""
        return (cpu_target() if self._device is _CPU else self._device).multiprocessors

    def get_l2_cache_size_in_bytes(self) -> int:
        """The size of L2."""
        return self._device.l2_bytes

    def get_arch(self) -> str:
        """The name of the most capable target that the GPU runs, such as "sm_90a"."""
        if self._device is _CPU:
            return cpu_target().name
        return gpus.target_of(self._gpu).name

    def get_max_active_clusters(self, cluster_size: int) -> int:
        """Count the clusters that can run at once, with one block on each multiprocessor.

        A cluster stays within one group of multiprocessors, so on a GPU some may be left over.

        Args:
            cluster_size: The number of blocks in a cluster.

        Returns:
            The number of clusters.
        """
        size = immediate(cluster_size, "cluster_size", range(1, MAX_CLUSTER_BLOCKS + 1))
        if size == 1 or self._device is _CPU:
            return self.get_device_multiprocessor_count() // size
        gpus.target_of(self._gpu).check("a cluster", Feature.CLUSTERS)
        return _active_clusters(self._index, self._device, size)
