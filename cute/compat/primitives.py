"""Those of `cutlass.experimental.primitives` that are instructions of `cute.arch`."""

from __future__ import annotations

from enum import Enum
from typing import Any

from cute import arch
from cute.compat.nvvm import AtomicOpKind as AtomicOp
from cute.compat.nvvm import atomicrmw, pointer_of
from cute.compat.unsupported import UnsupportedError
from cute.core.numeric import DType, Int16, Int32, Uint16, as_numeric, operate
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.errors import ArgumentError
from cute.isa.nvidia.copy import REDUCED_TYPES
from cute.tensor import check_pointer

__all__ = [
    "AtomicOp",
    "CpReduceOp",
    "CpReduceType",
    "GridDepAction",
    "PermuteMode",
    "ReductionKind",
    "atomicrmw",
    "convert_and_pack_integer",
    "cp_async_bulk_global_shared_cta",
    "cp_reduce_async_bulk_global_shared_cta",
    "griddepcontrol",
    "mov_b32",
    "prmt",
    "redux_sync",
]


class GridDepAction(Enum):
    WAIT = "wait"
    LAUNCH_DEPENDENTS = "launch_dependents"


def griddepcontrol(kind: GridDepAction) -> None:
    getattr(arch, f"griddepcontrol_{GridDepAction(kind).value}")()


class ReductionKind(Enum):
    """Only Blackwell reduces floats."""

    ADD = "add"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"
    XOR = "xor"
    FMIN = "fmin"
    FMAX = "fmax"


def redux_sync(val: Any, kind: ReductionKind, mask_and_clamp: Any) -> Any:
    return arch.warp_redux_sync(val, ReductionKind(kind).value, mask_and_clamp)


class PermuteMode(Enum):
    DEFAULT = "default"


def prmt(lo: Any, selector: Any, mode: PermuteMode, *, hi: Any) -> Any:
    PermuteMode(mode)
    return arch.prmt(lo, hi, selector)


def mov_b32(value: Any, *, target_type: DType) -> Any:
    return as_numeric(value).bitcast(target_type)


def convert_and_pack_integer(src_a: Any, src_b: Any, convert_type: Any, *, is_signed: bool) -> Any:
    """``cvt.pack.sat``: each `Int32` saturates to 16 bits, and `src_a` takes the upper half."""
    if str(convert_type) != "i16":
        raise UnsupportedError.of(f"convert_and_pack_integer to {convert_type}")
    limits = (Int16 if is_signed else Uint16).limits
    upper, lower = (
        operate("min", operate("max", Int32(x), limits.low), limits.high) for x in (src_a, src_b)
    )
    return upper << 16 | lower & 0xFFFF


def _bulk_store(dst: Any, src: Any, size: Any, operation: str, element: str) -> None:
    current().emit(
        "isa.bulk_store",
        dst=check_pointer(pointer_of(dst), "the destination", AddressSpace.gmem).value,
        src=check_pointer(pointer_of(src), "the source", AddressSpace.smem).value,
        bytes=value_of(size, Int32),
        operation=operation,
        element=element,
    )


def cp_async_bulk_global_shared_cta(dst_mem: Any, src_mem: Any, size: Any) -> None:
    _bulk_store(dst_mem, src_mem, size, "exch", "u8")


_ELEMENTS = {
    name: name.replace("s", "i")
    for name in ("f16", "bf16", "f32", "f64", "u32", "s32", "u64", "s64")
}
_ELEMENTS |= {"b32": "u32", "b64": "u64"}
CpReduceOp = Enum("CpReduceOp", {name.upper(): name for name in REDUCED_TYPES})  # type: ignore[misc]
CpReduceType = Enum("CpReduceType", {name.upper(): name for name in _ELEMENTS})  # type: ignore[misc]


def cp_reduce_async_bulk_global_shared_cta(
    dst_mem: Any, src_mem: Any, size: Any, *, op: Any, type: Any, noftz: bool = False
) -> None:
    operation, element = CpReduceOp(op).value, _ELEMENTS[CpReduceType(type).value]
    if element not in REDUCED_TYPES[operation] or noftz != (operation == "add" and "16" in element):
        raise ArgumentError(
            f"TMA cannot reduce {type} by {op} with noftz={noftz}",
            fix=f"use one of {REDUCED_TYPES[operation]}; set `noftz` only for 16-bit adds.",
        )
    _bulk_store(dst_mem, src_mem, size, operation, element)
