"""The primitives for TMA, cp.async and stmatrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute import arch
from cute.compat.experimental.operands import choice, cta_group, shared_pointer
from cute.compat.experimental.tensor_maps import TensorMap
from cute.compat.vectors import Vector
from cute.core.numeric import Int32, Uint16
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.errors import ArgumentError
from cute.tensor import check_pointer

__all__ = [
    "cp_async_bulk_commit_group",
    "cp_async_bulk_tensor_global_shared_cta",
    "cp_async_bulk_tensor_shared_cluster_global",
    "cp_async_bulk_tensor_shared_cta_global",
    "cp_async_bulk_wait_group",
    "cp_async_commit_group",
    "cp_async_mbarrier_arrive",
    "cp_async_shared_global",
    "cp_async_wait_group",
    "prefetch_tensormap",
    "stmatrix",
]

cp_async_bulk_commit_group = arch.cp_async_bulk_commit_group
cp_async_bulk_wait_group = arch.cp_async_bulk_wait_group
cp_async_commit_group = arch.cp_async_commit_group
cp_async_wait_group = arch.cp_async_wait_group


def prefetch_tensormap(descriptor: TensorMap) -> None:
    current().emit("isa.tma_prefetch_map", map=descriptor.handle.value)


def cp_async_bulk_tensor_shared_cluster_global(
    dst: Any,
    descriptor: TensorMap,
    coordinates: Sequence[Any],
    mbar: Any,
    im2col_offsets: Sequence[Any] = (),
    *,
    multicast_mask: Any = None,
    group: Any = None,
) -> None:
    """For a CTA group of two, the bytes are counted by the mbarrier of each pair's even block."""
    if im2col_offsets:
        raise ArgumentError("TMA has no im2col mode here", fix="load a tile, with no offsets.")
    given = {"dst": shared_pointer(dst).value, "barrier": shared_pointer(mbar).value}
    given |= descriptor.box_at(coordinates)
    if multicast_mask is not None:
        given["blocks"] = value_of(multicast_mask, Uint16)
    if cta_group(group) == 1:
        current().emit("isa.tma_load", **given)
    else:
        leader = value_of(arch.block_idx_in_cluster() & -2, Int32)
        current().emit("isa.tma_load_pair", block=leader, **given)


def cp_async_bulk_tensor_shared_cta_global(
    dst: Any, descriptor: TensorMap, coordinates: Sequence[Any], mbar: Any
) -> None:
    cp_async_bulk_tensor_shared_cluster_global(dst, descriptor, coordinates, mbar)


def cp_async_bulk_tensor_global_shared_cta(
    descriptor: TensorMap, src: Any, coordinates: Sequence[Any]
) -> None:
    given = {"src": shared_pointer(src).value, **descriptor.box_at(coordinates)}
    current().emit("isa.tma_store", operation="exch", element="u8", **given)


def cp_async_shared_global(dst: Any, src: Any, size: int, modifier: Any) -> None:
    uses_l1 = choice(modifier, ("ca", "cg"), "cache operator") == "ca"
    if size not in (sizes := (4, 8, 16) if uses_l1 else (16,)):
        raise ArgumentError(f"this cp.async cannot copy {size} bytes", fix=f"copy one of {sizes}.")
    source = check_pointer(src, "the source", AddressSpace.gmem).value
    current().emit(
        "isa.cp_async", dst=shared_pointer(dst).value, src=source, bytes=size, l1=uses_l1
    )


def cp_async_mbarrier_arrive(barrier: Any, *, noinc: bool = False) -> None:
    if not noinc:
        raise ArgumentError(
            "cp.async can arrive on an mbarrier only with noinc=True",
            fix="pass that, and count this arrival in mbarrier_init.",
        )
    arch.cp_async_mbarrier_arrive_noinc(shared_pointer(barrier))


def stmatrix(ptr: Any, sources: Sequence[Any], layout: Any, *, shape: Any = None) -> None:
    is_transposed = choice(layout, ("row", "col"), "layout") == "col"
    is_of_bytes = choice(shape or "m8n8", ("m8n8", "m16n8"), "shape") == "m16n8"
    if len(sources) not in (1, 2, 4) or (is_of_bytes and not is_transposed):
        raise ArgumentError(
            f"stmatrix cannot store {len(sources)} registers in the layout {layout}",
            fix="store 1, 2 or 4; and transpose the shape M16N8.",
        )
    given = {"dst": shared_pointer(ptr).value, "transpose": is_transposed}
    words = Vector.from_elements([each.bitcast(Int32) for each in sources], Int32).values.value
    current().emit("isa.stmatrix_bytes" if is_of_bytes else "isa.stmatrix", words=words, **given)
