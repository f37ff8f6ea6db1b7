"""A thread's indices in its warp, block, cluster and grid."""

from __future__ import annotations

from math import prod
from typing import Any

from cute.core.facts import Facts
from cute.core.numeric import Int32
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Function, current
from cute.isa.target import Target

Triple = tuple[Int32, Int32, Int32]


def kernel() -> Function:
    current().check_in_kernel("a thread's position")
    return current().scope.function


def _read(register: str, low: int, high: int, *, distinct: bool = False) -> Any:
    """A special register whose value is known to lie from `low` to `high`."""
    kernel()
    if low == high:
        return Int32(low)
    value = current().emit("isa.special_register", "i32", register=register)
    value.lane = "distinct" if distinct else None
    return scalar(value, Int32, Facts(low, high))


def _triple(name: str, low: int, highs: Any) -> Triple:
    x, y, z = (_read(f"{name}.{axis}", low, high) for axis, high in zip("xyz", highs, strict=True))
    return x, y, z


def _block_limits() -> list[int]:
    pairs = zip(kernel().block, target().max_block, strict=True)
    return [extent or most for extent, most in pairs]


def thread_idx() -> Triple:
    """Return the thread's position in its block, as (x, y, z)."""
    width, *others = _block_limits()
    fills_warps = others == [1, 1] or (kernel().block[0] or 1) % target().warp_size == 0
    _, y, z = _triple("tid", 0, (0, *(extent - 1 for extent in others)))
    return _read("tid.x", 0, width - 1, distinct=fills_warps), y, z


def block_dim() -> Triple:
    """Return the extents of the block in threads, as (x, y, z)."""
    x, y, z = (
        _read(f"ntid.{axis}", extent or 1, extent or most)
        for axis, extent, most in zip("xyz", kernel().block, target().max_block, strict=True)
    )
    return x, y, z


def block_idx() -> Triple:
    """Return the block's position in the grid, as (x, y, z)."""
    return _triple("ctaid", 0, (most - 1 for most in target().max_grid))


def grid_dim() -> Triple:
    """Return the extents of the grid in blocks, as (x, y, z)."""
    return _triple("nctaid", 1, target().max_grid)


def linear_thread_idx() -> Any:
    (x, y, z), (width, height, _) = thread_idx(), block_dim()
    return x + width * (y + height * z)


def lane_idx() -> Int32:
    """Return the thread's index in its warp."""
    lane: Int32 = _read("laneid", 0, target().warp_size - 1, distinct=True)
    return lane


def warp_idx() -> Int32:
    """Return the warp's index in its block."""
    warp: Int32 = linear_thread_idx() // target().warp_size
    return warp


def block_in_cluster_dim() -> Triple:
    """Return the extents of the cluster in blocks, as (x, y, z)."""
    x, y, z = map(Int32, kernel().cluster or (1, 1, 1))
    return x, y, z


def block_in_cluster_idx() -> Triple:
    """Return the block's position in its cluster, as (x, y, z)."""
    return _triple("cluster.ctaid", 0, (int(extent) - 1 for extent in block_in_cluster_dim()))


def block_idx_in_cluster() -> Int32:
    """Return the block's rank in its cluster: its position as one index, x fastest."""
    x, y, z = map(int, block_in_cluster_dim())
    rank: Int32 = _read("cluster.ctarank", 0, x * y * z - 1)
    return rank


def cluster_idx() -> Triple:
    """Return the cluster's position in the grid, as (x, y, z)."""
    return (
        _triple("clusterid", 0, (most - 1 for most in target().max_grid))
        if kernel().cluster
        else block_idx()
    )


def cluster_dim() -> Triple:
    """Return the extents of the grid in clusters, as (x, y, z)."""
    return _triple("nclusterid", 1, target().max_grid) if kernel().cluster else grid_dim()


def cluster_size() -> Int32:
    """Return the number of blocks in the cluster."""
    return Int32(prod(kernel().cluster or ()))


def get_dyn_smem_size() -> Int32:
    """Return the number of bytes of shared memory that the launch gave the block."""
    size: Int32 = _read("dynamic_smem_size", 0, target().shared.capacity)
    return size


def target() -> Target:
    """Return the target, with its `name`, `generation` such as 90, and `shared_bytes`."""
    return current().target
