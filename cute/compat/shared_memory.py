"""CuTe DSL's lower-level functions for shared memory, its barriers and its fences."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from cute import arch
from cute.core.numeric import Boolean, DType
from cute.core.tuples import round_up
from cute.dialects.ir import raw
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.handles import Pointer
from cute.errors import TraceError
from cute.frontend.control.branches import choose
from cute.utils import SmemAllocator
from cute.utils.sizes import as_alignment
from cute.utils.smem import start_of_pool

__all__ = [
    "ProxyKind",
    "SharedSpace",
    "alloc_smem",
    "fence_proxy",
    "get_dyn_smem",
    "mbarrier_conditional_try_wait",
]

_NVVM = raw.upstream("dialects.nvvm")
ProxyKind, SharedSpace = _NVVM.ProxyKind, _NVVM.SharedSpace

_DYNAMIC_ALIGNMENT = 1024
"""Static shared memory is rounded up to this, so that the dynamic part after it is aligned."""
_STATIC: WeakKeyDictionary[Function, int | None] = WeakKeyDictionary()
"""The bytes that a kernel has from `alloc_smem`, or None if it has called `get_dyn_smem`."""


def _overlap() -> TraceError:
    return TraceError(
        "a kernel cannot use both alloc_smem and get_dyn_smem: their memory would overlap",
        fix="take the dynamic part from a SmemAllocator.",
    )


def alloc_smem(element_type: DType, size_in_elems: int, alignment: int | None = None) -> Pointer:
    """Static memory: it is part of the kernel's pool, but a launch's `smem` does not count it."""
    allocator, function = SmemAllocator(), current().scope.function
    if (static := _STATIC.get(function, 0)) is None:
        raise _overlap()
    before = function.shared_bytes
    pointer = allocator.allocate_array(element_type, size_in_elems, alignment or 1)
    static = _STATIC[function] = static + function.shared_bytes - before
    function.static_bytes = round_up(static, _DYNAMIC_ALIGNMENT)
    return pointer


def get_dyn_smem(element_type: DType, alignment: int | None = None) -> Pointer:
    start = start_of_pool(element_type)
    if _STATIC.setdefault(current().scope.function, None) is not None:
        raise _overlap()
    return start.align(as_alignment(alignment or 1))


def fence_proxy(kind: Any, *, space: Any = None) -> None:
    """Either may also be a member of NVVM's enumeration, whose text is the name that we take."""
    arch.fence_proxy(str(kind), space=None if space is None else str(space))


def mbarrier_conditional_try_wait(cond: Any, mbar_ptr: Pointer, phase: Any) -> Any:
    """`mbarrier_try_wait` if `cond` holds; otherwise True, without reading the barrier."""
    (is_ready,) = choose(
        cond, lambda: [arch.mbarrier_try_wait(mbar_ptr, phase)], lambda: [Boolean(True)]
    )
    return is_ready
