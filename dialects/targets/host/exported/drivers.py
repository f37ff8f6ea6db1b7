"""What a bundle's own code needs to know of each vendor's driver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cute.dialects.targets.amd import hip
from cute.dialects.targets.amd.code_object import usage_in
from cute.dialects.targets.native import Native
from cute.dialects.targets.nvidia import cuda
from cute.isa.nvidia import targets
from cute.isa.target import Target
from cute.runtime import hip as hip_runtime


class Driver(NamedTuple):
    """The functions that take a `Native` emit calls to the driver.

    Attributes:
        device: The manifest's name for the vendor's GPUs.
        files: The names that its library may have.
        symbols: A pattern that matches the names of its functions.
        own_calls: The parameters of those that the entry points call, besides the variants' own.
        gpu_name: A format for the architecture of a GPU, given its compute capability.
        capabilities: The compute capabilities, without their points, that run a target's code.
        fixed_shared_bytes: From a binary's report: what a launch of a kernel need not ask for.
    """

    device: str
    title: str
    files: tuple[str, ...]
    symbols: str
    own_calls: dict[str, list[str]]
    fix: str
    gpu_name: str
    start: Callable[[Native], None]
    current_device: Callable[[Native], Any]
    capability: Callable[[Native, Any], Any]
    capabilities: Callable[[Target], range]
    fixed_shared_bytes: Callable[[str, str], int]


_CUDA_FIX = "run it on a machine with an NVIDIA GPU and a driver for CUDA 12 or later."
_CUDA_MAJOR, _CUDA_MINOR = 75, 76  # CUdevice_attribute


def _cuda_capability(native: Native, device: Any) -> Any:
    major, minor = (cuda.device_attribute(native, x, device) for x in (_CUDA_MAJOR, _CUDA_MINOR))
    return 10 * major + minor


DRIVERS = {
    "nvidia": Driver(
        device="cuda",
        title="a CUDA driver",
        files=("libcuda.so.1",),
        symbols="cu[A-Z]",
        own_calls={
            "cuInit": ["i32"],
            "cuCtxGetDevice": ["i64"],
            "cuGetErrorString": ["i32", "i64"],
            "cuDeviceGetAttribute": ["i64", "i32", "i32"],
        },
        fix=_CUDA_FIX,
        gpu_name="sm_{}",
        start=lambda native: cuda.call_driver(native, "cuInit", 0, action="start", fix=_CUDA_FIX),
        current_device=cuda.current_device,
        capability=_cuda_capability,
        capabilities=targets.runs_on,
        fixed_shared_bytes=lambda report, kernel: 0,
    ),
    "amd": Driver(
        device="rocm",
        title="HIP",
        files=hip_runtime.LIBRARY_NAMES,
        symbols="hip[A-Z]",
        own_calls={"hipDeviceGetAttribute": ["i64", "i32", "i32"]},
        fix="run it on a machine with an AMD GPU, with ROCm's libraries on LD_LIBRARY_PATH.",
        gpu_name="gfx{}x",
        start=lambda native: None,  # HIP starts at its first call.
        current_device=hip.current_device,
        capability=hip.capability,
        capabilities=lambda target: range(target.generation // 10, target.generation // 10 + 1),
        fixed_shared_bytes=lambda report, kernel: usage_in(report, kernel).group_segment_fixed_size,
    ),
}
"""By `Target.vendor`."""
