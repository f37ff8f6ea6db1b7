"""What all checks share: the machine under test, its arrays, and comparing results."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import cute
from cute.errors import DriverError, RunTimeCheckError
from cute.isa.cpu import SETTING, cpu_target
from cute.isa.target import Target, named
from cute.runtime import dlpack, driver, gpus


class Check(NamedTuple):
    """`function` takes the `Machine` and `arguments`. It returns what it measured, or raises."""

    name: str
    function: Callable[..., str]
    arguments: tuple[Any, ...] = ()
    is_quick: bool = False


class Machine(NamedTuple):
    """A GPU, or the CPU standing for one. `facts` are for the head of the report."""

    arch: str
    has_gpu: bool
    facts: dict[str, str]

    @property
    def target(self) -> Target:
        return named(self.arch)


def _describe(device: tuple[int, int]) -> Machine:
    import torch

    gpu = torch.cuda.get_device_properties(device[1])
    if device[0] == dlpack.ROCM:
        runtime = f"HIP {torch.version.hip}"
    else:
        driver.call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
        runtime = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    sizes = f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.0f} GiB"
    facts = {"GPU": f"{gpu.name}, {sizes}", "Driver": runtime, "torch": str(torch.__version__)}
    return Machine(gpus.target_of(device).name, True, facts)


def find_machine() -> Machine:
    """The first GPU; with none, the CPU as the one that `CUTE_ARCH` names."""
    # PyTorch loads first, as it may bring the only copy of AMD's runtime library.
    has_torch = find_spec("torch") and import_module("torch").cuda.is_available()
    if (device := gpus.current()) and has_torch:
        return _describe(device)
    if os.environ.get(SETTING, "").strip():
        facts = {"GPU": "none: the checks run on the CPU's models, and say nothing about a card"}
        return Machine(cpu_target().name, False, facts)
    if device:
        raise DriverError(
            "there is a GPU, but no PyTorch that can use it",
            fix="install PyTorch for CUDA or ROCm: it holds the self-test's arrays.",
        )
    raise DriverError(
        "there is no GPU to test",
        fix=f"to run the checks on the CPU instead, set {SETTING} to a target such as sm_90a.",
    )


def random(shape: tuple[int, ...], dtype: type[cute.Numeric], seed: int = 0) -> Any:
    """Normally distributed floats, or integers that fill most of a byte."""
    values = np.random.default_rng(seed).standard_normal(shape)
    scale = 30 if issubclass(dtype, cute.Integer) else 1
    return (values * scale).astype(dlpack.numpy_dtype(dtype))


def to_gpu(array: Any) -> Any:
    """A copy of a contiguous NumPy array, which may have one of ml_dtypes' types."""
    import torch

    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.cuda().view(getattr(torch, array.dtype.name))


def from_gpu(tensor: Any) -> Any:
    import torch

    bits = tensor.contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
    return bits.view(dlpack.numpy_dtype(dlpack.describe(tensor, "a result").dtype))


def compare(found: Any, expected: Any, tolerance: float, what: str) -> str:
    """Check that no element differs by more than `tolerance` times the largest expected one.

    Infinities and NaNs must be in the same places. `what` names the two sides.
    """
    if found.shape != expected.shape:
        raise RunTimeCheckError(f"{what}: the shapes are {found.shape} and {expected.shape}")
    if found.dtype.kind not in "iu":
        found, expected = found.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_same = (found == expected) | ((found != found) & (expected != expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
        errors = np.where(is_same, 0, np.abs(found - expected) / scale)
    if len(wrong := np.argwhere(~(errors <= tolerance))):
        first = tuple(wrong[0].tolist())
        raise RunTimeCheckError(
            f"{what}: {len(wrong)} of {found.size} elements differ, "
            f"first at {first}: {found[first]} instead of {expected[first]}"
        )
    return f"{what}: " + (f"{errors.max():.0e}" if errors.any() else "equal")
