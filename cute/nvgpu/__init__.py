"""The copy and MMA operations of NVIDIA GPUs, from which atoms are made."""

from cute.atom.copy import MemoryOrder, MemoryScope
from cute.nvgpu import cpasync, tcgen05, warp, warpgroup
from cute.nvgpu.common import CopyUniversalOp, MmaUniversalOp
from cute.nvgpu.cpasync import LoadCacheMode, make_tiled_tma_atom_A, make_tiled_tma_atom_B
from cute.nvgpu.warpgroup import OperandMajorMode

__all__ = [
    "CopyUniversalOp",
    "LoadCacheMode",
    "MemoryOrder",
    "MemoryScope",
    "MmaUniversalOp",
    "OperandMajorMode",
    "cpasync",
    "make_tiled_tma_atom_A",
    "make_tiled_tma_atom_B",
    "tcgen05",
    "warp",
    "warpgroup",
]
