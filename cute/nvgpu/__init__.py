"""The copy and MMA operations of NVIDIA GPUs, from which atoms are made."""

from cute.atom.copy import MemoryOrder, MemoryScope
from cute.nvgpu import cpasync, warp, warpgroup
from cute.nvgpu.common import CopyUniversalOp, MmaUniversalOp
from cute.nvgpu.cpasync import LoadCacheMode
from cute.nvgpu.warpgroup import OperandMajorMode

__all__ = [
    "CopyUniversalOp",
    "LoadCacheMode",
    "MemoryOrder",
    "MemoryScope",
    "MmaUniversalOp",
    "OperandMajorMode",
    "cpasync",
    "warp",
    "warpgroup",
]
