"""Helpers of `cutlass.utils` that leave choices to CuTe DSL's compiler."""

from __future__ import annotations

from enum import Enum
from typing import Any

from cute.algorithm import copy
from cute.atom.copy import CopyAtom
from cute.compat.lacking import LackingError
from cute.core.layout import Layout
from cute.core.tensor import Tensor, check_tensor
from cute.nvgpu.cpasync import tma_partition
from cute.utils import SmemAllocator

__all__ = ["SmemPartition", "block_copy"]


def block_copy(
    atom: CopyAtom, src: Tensor, dst: Tensor, *, tma_multicast: Any = None, **options: Any
) -> None:
    """TMA moves the tile in each tensor's first mode. A whole warp calls this.

    Blocks that would share a multicast each load all of the tile, and so get the same bytes.
    """
    if tma_multicast and tma_multicast.get("use_2cta_mma_inst"):
        raise LackingError.of("block_copy for an MMA of two blocks")
    step = 1 if check_tensor(src, "`src`").in_memory else -1
    tiles = tma_partition(atom, 0, Layout(1), *(src, dst)[::step])
    copy(atom, *tiles[::step], **options)


class SmemPartition(Enum):
    """Both are drawn from the kernel's one pool."""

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
