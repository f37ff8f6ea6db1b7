"""Memory that other threads use at the same time: atomics, fences, and a cluster's shared memory.

Each atomic returns the old value. `sem` is "relaxed" (the default), "acquire", "release" or
"acq_rel". `scope` names the threads that it is atomic for: "cta", "cluster", "gpu" (the default) or
"sys".
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cute.arch.operands import register
from cute.core.numeric import DTYPES, BFloat16, DType, Float, Scalar
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import while_carrying
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.reductions import ReductionOp, combine
from cute.dialects.ir.types import register_text, text_of
from cute.errors import ArgumentError
from cute.isa.instructions import ATOMIC_TYPES, CHOICES, WORD_TYPES
from cute.isa.nvidia.targets import MAX_CLUSTER_BLOCKS
from cute.isa.target import Feature
from cute.tensor import check_pointer, recast_ptr
from cute.typing import Int

_TYPES: dict[str, tuple[str, ...]] = dict.fromkeys(("add", "cas", "max", "min"), ATOMIC_TYPES)
_TYPES |= {"exch": (*WORD_TYPES, "f32", "f64"), "inc": ("u32",), "dec": ("u32",)}


def check_choice(given: str | None, role: str, default: str, options: tuple[str, ...]) -> str:
    if given not in (None, *options):
        raise ArgumentError(f"{role} cannot be {given!r} here", fix=f"use one of {options}.")
    if given == "cluster":
        current().target.check("the scope of a cluster", Feature.CLUSTERS)
    return given or default


def _unswizzled(ptr: Any, space: AddressSpace | None = None) -> Pointer:
    pointer = check_pointer(ptr, "`ptr`", space)
    if pointer.type.swizzle or pointer.memspace is AddressSpace.rmem:
        raise ArgumentError(
            f"other threads cannot be given {pointer}",
            fix="point into global memory, or into shared memory that has no swizzle.",
        )
    return pointer


def _access(
    ptr: Any, sem: str | None, scope: str | None, orders: tuple[str, ...]
) -> dict[str, Any]:
    pointer = _unswizzled(ptr)
    if pointer.dtype.short_name not in ATOMIC_TYPES:
        names = ", ".join(str(DTYPES[name]) for name in ATOMIC_TYPES)
        raise ArgumentError(f"there are no atomics on {pointer.dtype}", fix=f"use one of {names}.")
    return {
        "address": pointer.value,
        "element": pointer.dtype.short_name,
        "order": check_choice(sem, "`sem`", "relaxed", orders),
        "scope": check_choice(scope, "`scope`", "gpu", CHOICES["scope"]),
    }


def check_atomic(operation: str, dtype: DType) -> None:
    if dtype.short_name not in _TYPES.get(operation, WORD_TYPES):
        raise ArgumentError(
            f"there is no atomic_{operation} for {dtype}", fix="loop over atomic_cas."
        )
    if dtype is BFloat16 and operation == "add":
        current().target.check("an atomic add of BFloat16", Feature.BF16_ATOMICS)


def _update(
    operation: str, ptr: Pointer, val: Any, cmp: Any, sem: str | None, scope: str | None
) -> Any:
    access = _access(ptr, sem, scope, CHOICES["order"])
    check_atomic(operation, ptr.dtype)
    if operation in ("max", "min") and issubclass(ptr.dtype, Float):
        return _float_extreme(ReductionOp(operation), ptr, ptr.dtype(val), sem, scope)
    old = current().emit(
        "isa.atomic",
        register_text(ptr.dtype),
        value=value_of(val, ptr.dtype),
        expected=value_of(cmp, ptr.dtype) if operation == "cas" else None,
        operation=operation,
        **access,
    )
    return scalar(old, ptr.dtype)


def _float_extreme(
    op: ReductionOp, ptr: Pointer, val: Any, sem: str | None, scope: str | None
) -> Any:
    """A compare-and-swap loop. NaNs propagate. If relaxed, it writes only a new extreme."""
    bits, first = DTYPES[f"u{ptr.dtype.width}"], load(ptr, ptr.dtype, scope=scope)

    def must_write(old: Any) -> Any:
        changes = combine(op, old, val).bitcast(bits) != old.bitcast(bits)
        return changes | (sem not in (None, "relaxed"))

    state = {"old": first, "is_due": must_write(first)}

    def attempt() -> None:
        seen = state["old"]
        state["old"] = _update("cas", ptr, combine(op, seen, val), seen, sem, scope)
        has_failed = state["old"].bitcast(bits) != seen.bitcast(bits)
        state["is_due"] = has_failed & must_write(state["old"])

    while_carrying(lambda: state["is_due"], attempt, state)
    return state["old"]


_DOCSTRING = """Atomically replace the element at `ptr` with {}.

Args:
    ptr: A pointer into global memory, or into shared memory with no swizzle.
    val: A scalar, which is converted to the element type.
    sem: The memory order: "relaxed" (the default), "acquire", "release" or "acq_rel".
    scope: The threads that it is atomic for: "cta", "cluster", "gpu" (the default) or "sys".

Returns:
    The old element.

Raises:
    ArgumentError: If there is no such atomic for the element type.
"""


def _atomic(operation: str, meaning: str) -> Callable[..., Any]:
    def atomic(
        ptr: Pointer, val: Scalar, *, sem: str | None = None, scope: str | None = None
    ) -> Any:
        return _update(operation, ptr, val, None, sem, scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{operation}"
    atomic.__doc__ = _DOCSTRING.format(meaning)
    return atomic


atomic_add = _atomic("add", "its sum with `val`")
atomic_min = _atomic("min", "the lesser of it and `val`")
atomic_max = _atomic("max", "the greater of it and `val`")
atomic_and = _atomic("and", "``it & val``")
atomic_or = _atomic("or", "``it | val``")
atomic_xor = _atomic("xor", "``it ^ val``")
atomic_inc = _atomic("inc", "one more, or 0 if it has reached `val`")
atomic_dec = _atomic("dec", "one less, or `val` if it is 0 or above that")
atomic_exch = _atomic("exch", "`val`")


def atomic_cas(
    ptr: Pointer, *, cmp: Scalar, val: Scalar, sem: str | None = None, scope: str | None = None
) -> Any:
    """Atomically write `val` if the element at `ptr` has the bits of `cmp`.

    Args:
        ptr: A pointer into global memory, or into shared memory with no swizzle.
        cmp: The value to compare with.
        val: The value to write.
        sem: The memory order: "relaxed" (the default), "acquire", "release" or "acq_rel".
        scope: The threads that it is atomic for: "cta", "cluster", "gpu" (the default) or "sys".

    Returns:
        The old element, whether or not it was replaced.
    """
    return _update("cas", ptr, val, cmp, sem, scope)


def load(ptr: Pointer, dtype: DType, *, sem: str | None = None, scope: str | None = None) -> Any:
    """Read an element that another thread may be writing. A loop that polls needs this.

    Args:
        ptr: A pointer into global memory, or into shared memory with no swizzle.
        dtype: The type to read.
        sem: The memory order: "relaxed" (the default) or "acquire".
        scope: The threads that it is atomic for: "cta", "cluster", "gpu" (the default) or "sys".

    Returns:
        The element.
    """
    access = _access(recast_ptr(ptr, dtype=dtype), sem, scope, ("relaxed", "acquire"))
    return scalar(current().emit("isa.atomic_load", register_text(dtype), **access), dtype)


def store(ptr: Pointer, val: Scalar, *, sem: str | None = None, scope: str | None = None) -> None:
    """Write an element that another thread may be reading.

    Args:
        ptr: A pointer into global memory, or into shared memory with no swizzle.
        val: The value to write.
        sem: The memory order: "relaxed" (the default) or "release".
        scope: The threads that it is atomic for: "cta", "cluster", "gpu" (the default) or "sys".
    """
    access = _access(ptr, sem, scope, ("relaxed", "release"))
    current().emit("isa.atomic_store", value=value_of(val, ptr.dtype), **access)


def _fence(scope: str, whom: str) -> Callable[[], None]:
    def fence() -> None:
        current().emit("isa.fence", scope=check_choice(scope, "`scope`", scope, CHOICES["scope"]))

    fence.__name__ = fence.__qualname__ = f"fence_acq_rel_{scope}"
    fence.__doc__ = f"Order this thread's earlier accesses before its later ones, for {whom}."
    return fence


fence_acq_rel_cta = _fence("cta", "its block")
fence_acq_rel_cluster = _fence("cluster", "its cluster")
fence_acq_rel_gpu = _fence("gpu", "the whole GPU")
fence_acq_rel_sys = _fence("sys", "the host and other GPUs too")


def map_dsmem_ptr(smem_ptr: Pointer, cta_rank_in_cluster: Int) -> Pointer:
    """Map a pointer into the shared memory of another block of the cluster.

    Args:
        smem_ptr: A pointer into this block's shared memory, with no swizzle.
        cta_rank_in_cluster: The rank of the other block.

    Returns:
        A generic pointer to the same offset in that block.
    """
    pointer = _unswizzled(smem_ptr, AddressSpace.smem)
    kind = replace(pointer.type, space=AddressSpace.generic)
    block = register(cta_rank_in_cluster, "the block's rank", range(MAX_CLUSTER_BLOCKS))
    return Pointer(
        current().emit("isa.map_shared", text_of(kind), address=pointer.value, block=block), kind
    )
