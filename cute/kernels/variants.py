"""Compiling for a kind of array, so that its type, order and alignment matter but not its size.

A variant is a named tuple of the properties that select a binary. Its `repr` is part of the disk
cache's key.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, wraps
from math import gcd
from typing import Any, NamedTuple, TypeVar, cast

import cute
from cute.compiler.ahead_of_time import Compiler
from cute.compiler.options import Options
from cute.executor import is_checking
from cute.isa.cpu import cpu_target
from cute.isa.target import Feature, Target, named
from cute.kernels import recording
from cute.kernels.arrays import VECTOR_BYTES
from cute.runtime import cpus, dlpack
from cute.runtime.cpus import Caches
from cute.runtime.dlpack import Array
from cute.utils.hardware import tracing_for

_Function = TypeVar("_Function", bound=Callable[..., Any])
_clear_callbacks: list[Callable[[], None]] = []


def library_cache(function: _Function) -> _Function:
    """`functools.cache`, which `clear_caches` empties. A recording neither uses nor fills it."""
    cached = cache(function)
    on_clear(cached.cache_clear)

    @wraps(function)
    def lookup(*args: Any, **kwargs: Any) -> Any:
        return (function if recording.active.get() else cached)(*args, **kwargs)

    return lookup  # type: ignore[return-value]


def on_clear(clear: Callable[[], None]) -> None:
    _clear_callbacks.append(clear)


def clear_caches() -> None:
    """Drop every binary and plan, and all that is known of the GPUs."""
    for clear in _clear_callbacks:
        clear()


class Machine(NamedTuple):
    """Where a call runs. While it is checked, the CPU stands for the GPU that `CUTE_ARCH` names."""

    arch: str
    multiprocessors: int
    runs_loops: bool = False
    caches: Caches = Caches()
    """Those of the CPU, which decide its tiles if it `runs_loops`."""

    @property
    def target(self) -> Target:
        return named(self.arch)

    @property
    def has_async_mma(self) -> bool:
        """Whether the tensor cores read their operands from shared memory by themselves."""
        return self.target.has(Feature.WGMMA) or self.target.has(Feature.TCGEN05)


def machine_of(device: tuple[int, int]) -> Machine:
    if recorded := recording.active.get():
        return cast(Machine, recorded.machine)
    if device[0] != dlpack.CPU:
        return _gpu(device)
    target = cpu_target()
    return Machine(target.name, target.multiprocessors, not is_checking(), cpus.caches())


@library_cache
def _gpu(device: tuple[int, int]) -> Machine:
    with tracing_for(device):
        info = cute.utils.HardwareInfo(device[1])
    return Machine(info.get_arch(), info.get_device_multiprocessor_count())


class Access(NamedTuple):
    """How an array can be read: along which mode, and in aligned vectors of how many elements."""

    leading: int | None
    width: int


def access_of(array: Array, *, whole_vectors: bool = False) -> Access:
    """With `whole_vectors`, no vector may cross an edge. Only a TMA load can clip one."""
    leading, bits = dlpack.leading_mode(array), array.dtype.memory_bits
    if leading is None:
        return Access(None, 1)
    modes = enumerate(zip(array.shape, array.strides, strict=True))
    strides = [stride for mode, (extent, stride) in modes if mode != leading and extent > 1]
    extent = array.shape[leading] if whole_vectors else 0
    start = 8 * array.address // bits
    divisors = (x.divisor if isinstance(x, recording.Size) else x for x in (extent, *strides))
    return Access(leading, gcd(8 * VECTOR_BYTES // bits, start, *divisors))


def fake_tensor(dtype: type[cute.Numeric], extents: Sequence[Any], access: Access) -> cute.Tensor:
    """A tensor that stands for every array with this access. Extents are ints or `sym_int`s."""
    leading, width = access
    strides = [1 if mode == leading else cute.sym_int64(width) for mode in range(len(extents))]
    alignment = max(width * dtype.memory_bits // 8, 1)
    return cute.runtime.make_fake_tensor(dtype, extents, strides, assumed_align=alignment)


def compile_for(
    arch: str, variant: Hashable, function: Any, *arguments: Any
) -> cute.CompiledFunction:
    """Compile a jit function of this package, whose `arguments` follow from `variant` alone.

    The trace is then kept on disk too. Pass None for `variant` if a user's code is traced.
    """
    if recorded := recording.active.get():
        return cast(Any, recording.RecordedFunction(recorded, function, arguments))
    key = None if variant is None else f"{function.__module__}.{function.__name__} {variant!r}"
    return Compiler(Options(trace_key=key, is_library_kernel=True))[cute.GPUArch(arch)](
        function, *arguments
    )
