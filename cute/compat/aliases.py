"""CuTe DSL's alternative names for things that this package has."""

from __future__ import annotations

from cute.arch import get_dyn_smem_size as dynamic_smem_size
from cute.arch import shuffle_sync as shuffle_sync_op
from cute.atom.copy import CacheEvictionPriority, CopyOp
from cute.core.divisors import FastDivmodDivisor as FastDivmodDivisorV2
from cute.errors import CuteError as OpError
from cute.nvgpu.cpasync import ReductionOp
from cute.nvgpu.warpgroup import MmaOp

FULL_MASK = 0xFFFFFFFF
MmaF8Op = MmaI8Op = MmaOp
ReductionKind = ReductionOp

__all__ = [
    "FULL_MASK",
    "CacheEvictionPriority",
    "CopyOp",
    "FastDivmodDivisorV2",
    "MmaF8Op",
    "MmaI8Op",
    "OpError",
    "ReductionKind",
    "ReductionOp",
    "dynamic_smem_size",
    "shuffle_sync_op",
]
