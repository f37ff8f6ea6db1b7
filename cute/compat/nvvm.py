"""NVVM ops that upstream MLIR lacks or names differently. These also run on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from cute import arch
from cute.compat import numbers
from cute.compat.numbers import (
    add_packed_f32x2,
    fma_packed_f32x2,
    mul_packed_f32x2,
    sub_packed_f32x2,
)
from cute.core.numeric import (
    Boolean,
    Int32,
    Int64,
    Uint16,
    Uint32,
    Uint64,
    as_numeric,
    without_weak_type,
)
from cute.core.tensor import AddressSpace
from cute.dialects.ir import raw
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.raw import Raw
from cute.errors import ArgumentError
from cute.isa.nvidia.tma import MAX_RANK
from cute.nvgpu.tensor_maps import map_at
from cute.tensor import check_pointer, recast_ptr

__all__ = [
    "AtomicOpKind",
    "CpAsyncBulkTensorGlobalToSharedClusterOp",
    "add_packed_f32x2",
    "atomicrmw",
    "cp_async_bulk_tensor_shared_cluster_global",
    "elect_sync",
    "fma_packed_f32x2",
    "fmax",
    "fmin",
    "mbarrier_try_wait_parity_timelimit",
    "mul_packed_f32x2",
    "sub_packed_f32x2",
]


def pointer_of(x: Raw | Pointer) -> Pointer:
    if (pointer := x.pointer if isinstance(x, Raw) else x) is None:
        raise ArgumentError(
            "this op cannot tell what memory the LLVM pointer is in",
            fix="pass a cute.Pointer's `.llvm_ptr` as it is.",
        )
    return pointer


def _with_third_operand(of_two: Callable[..., Any]) -> Callable[..., Any]:
    """Before Blackwell, a third operand takes a second instruction."""

    def min_or_max(a: Any, b: Any, *, c: Any = None, nan: bool = False) -> Any:
        result = of_two(a, b, nan=nan)
        return result if c is None else of_two(result, c, nan=nan)

    return min_or_max


fmax, fmin = _with_third_operand(numbers.fmax), _with_third_operand(numbers.fmin)


class AtomicOpKind(Enum):
    ADD = FADD = "add"
    MIN = "min"
    MAX = "max"
    UMIN = "umin"
    UMAX = "umax"
    AND = "and"
    OR = "or"
    XOR = "xor"
    INC = "inc"
    DEC = "dec"
    EXCH = "exch"


_UNSIGNED = ("umin", "umax", "inc", "dec")


def atomicrmw(op: AtomicOpKind, ptr: Any, a: Any) -> Any:
    """Relaxed, for the whole GPU. `INC` and `DEC` wrap at `a`."""
    value, name = without_weak_type(as_numeric(a)), AtomicOpKind(op).value
    dtype: Any = type(value)
    if name in (*_UNSIGNED, "min", "max"):  # The operation gives the sign, not the operand.
        pairs = (
            {Int32: Uint32, Int64: Uint64} if name in _UNSIGNED else {Uint32: Int32, Uint64: Int64}
        )
        dtype = pairs.get(dtype, dtype)
    update = getattr(arch, f"atomic_{name.removeprefix('u')}")
    return type(value)(update(recast_ptr(pointer_of(ptr), dtype=dtype), dtype(value)))


def elect_sync() -> Any:
    return arch.elect_one().condition


def mbarrier_try_wait_parity_timelimit(addr: Raw, phase: Any, time_limit: Any) -> Boolean:
    """`time_limit` is only a hint, and is ignored in favour of the GPU's default."""
    return arch.mbarrier_try_wait(pointer_of(addr), phase)


def cp_async_bulk_tensor_shared_cluster_global(
    dstMem: Raw,
    tmaDescriptor: Raw,
    coordinates: Sequence[Any],
    mbar: Raw,
    im2colOffsets: Sequence[Any] = (),
    *,
    multicastMask: Any = None,
    l2CacheHint: Any = None,
    mode: Any = None,
    predicate: Any = None,
) -> None:
    """Upstream's op takes only pointers into a cluster's shared memory."""
    is_tiled = mode in (None, raw.upstream("dialects.nvvm").TMALoadMode.TILE)
    if im2colOffsets or not is_tiled or not 1 <= len(coordinates) <= MAX_RANK:
        raise ArgumentError(
            f"TMA cannot load in the mode {mode} at {len(coordinates)} coordinates",
            fix=f"load a tile, at 1 to {MAX_RANK} coordinates and with no im2col offsets.",
        )
    dst, barrier = (check_pointer(pointer_of(x), "this", AddressSpace.smem) for x in (dstMem, mbar))
    with only_if(True if predicate is None else predicate):
        current().emit(
            "isa.tma_load",
            dst=dst.value,
            barrier=barrier.value,
            map=map_at(pointer_of(tmaDescriptor), "!llvm.ptr"),
            blocks=None if multicastMask is None else value_of(multicastMask, Uint16),
            policy=None if l2CacheHint is None else value_of(l2CacheHint, Int64),
            coord=[value_of(each, Int32) for each in coordinates],
        )


CpAsyncBulkTensorGlobalToSharedClusterOp = cp_async_bulk_tensor_shared_cluster_global
