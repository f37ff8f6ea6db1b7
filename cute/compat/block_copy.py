"""Helpers of `cutlass.utils` that leave choices to CuTe DSL's compiler."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import Any

from cute import arch
from cute.algorithm import copy
from cute.atom.copy import CopyAtom
from cute.core.layout import Layout
from cute.core.tensor import Tensor, check_tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.errors import ArgumentError
from cute.isa.nvidia.copy import TmaLoad
from cute.nvgpu.cpasync import create_tma_multicast_mask, tma_partition
from cute.utils import SmemAllocator

__all__ = ["SmemPartition", "block_copy"]


def block_copy(
    atom: CopyAtom, src: Tensor, dst: Tensor, *, tma_multicast: Any = None, **options: Any
) -> None:
    """TMA moves the tile in each tensor's first mode. A whole warp calls this.

    With `tma_multicast`, the blocks of the cluster that have the same coordinate in its
    `multicast_dim` share the tile. The atom's box covers the tile, so the first block loads it all.
    With `use_2cta_mma_inst`, each block of a pair has a tile of its own.
    """
    step = 1 if check_tensor(src, "`src`").in_memory else -1
    tiles = tma_partition(atom, 0, Layout(1), *(src, dst)[::step])
    record = atom.type.record
    if not (tma_multicast and isinstance(record, TmaLoad) and (peers := _peers(tma_multicast))):
        return copy(atom, *tiles[::step], **options)
    is_first, mask = peers
    kind = replace(atom.type, record=replace(record, multicast=True))
    shared = CopyAtom(atom.op, kind, atom.tensor_map, atom.dimensions)
    with only_if(is_first):
        return copy(shared, *tiles[::step], mcast_mask=mask, **options)


def _peers(multicast: dict[str, Any]) -> tuple[Any, Any] | None:
    """Whether this is the first of the blocks that share a tile, and their mask. None if alone."""
    shape, fixed = tuple(multicast.get("cluster_shape", ())), multicast.get("multicast_dim")
    if len(shape) != 2 or fixed not in ("M", "N"):
        raise ArgumentError(
            f"{multicast} describes no multicast",
            fix='give a `cluster_shape` of (M, N), and a `multicast_dim` of "M" or "N".',
        )
    along, cluster = int(fixed == "M"), current().scope.function.cluster or (1, 1, 1)
    blocks = 2 if multicast.get("use_2cta_mma_inst") else 1
    pairs = Layout((blocks, max(cluster[0] // blocks, 1), *cluster[1:]))
    # If the launch has another cluster shape, each block loads its own copy, which is always safe.
    if cluster[:2] != shape or pairs.shape[1 + along] == 1:
        return None
    coord = pairs.get_flat_coord(arch.block_idx_in_cluster())
    return coord[1 + along] == 0, create_tma_multicast_mask(pairs, coord, 1 + along)


class SmemPartition(Enum):
    """Both partitions are allocated from the kernel's single pool of shared memory."""

    USER = "user"
    RESERVED = "reserved"


def _in_any_partition(allocate: Any) -> Any:
    def allocated(*args: Any, partition: Any = SmemPartition.USER, **kwargs: Any) -> Any:
        SmemPartition(partition)
        return allocate(*args, **kwargs)

    return allocated


MEMBERS: dict[type, dict[str, Any]] = {
    SmemAllocator: {
        name: _in_any_partition(getattr(SmemAllocator, name))
        for name in ("allocate", "allocate_array", "allocate_tensor")
    }
}
