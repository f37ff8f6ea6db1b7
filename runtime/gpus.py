"""Questions about a GPU of either vendor. A GPU is a DLPack device type and an index."""

from __future__ import annotations

from cute.isa.nvidia.targets import of_generation
from cute.isa.target import Target, named
from cute.runtime import dlpack, driver, hip


def current() -> tuple[int, int] | None:
    """This thread's GPU, or None if there is none to run kernels."""
    if hip.has_gpu():
        return dlpack.ROCM, hip.current_device()
    return (dlpack.CUDA, driver.current_device()) if driver.has_gpu() else None


def describe(gpu: tuple[int, int]) -> driver.Device:
    return hip.device(gpu[1]) if gpu[0] == dlpack.ROCM else driver.device(gpu[1])


def target_of(gpu: tuple[int, int]) -> Target:
    """The most capable target that it runs."""
    number = describe(gpu).generation
    return named(hip.arch_of(number)) if gpu[0] == dlpack.ROCM else of_generation(number)
