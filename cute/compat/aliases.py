"""CuTe DSL's alternative names for things that this package has."""

from __future__ import annotations

from dataclasses import dataclass

from cute.arch import get_dyn_smem_size as dynamic_smem_size
from cute.arch import shuffle_sync as shuffle_sync_op
from cute.atom.copy import CopyOp
from cute.compat.unsupported import UnsupportedError
from cute.core.divisors import FastDivmodDivisor as FastDivmodDivisorV2
from cute.errors import CuteError as OpError
from cute.nvgpu.cpasync import ReductionOp
from cute.nvgpu.warp import LdMatrix8x8x16bOp
from cute.nvgpu.warpgroup import MmaOp

FULL_MASK = 0xFFFFFFFF
MmaF8Op = MmaI8Op = MmaOp
ReductionKind = ReductionOp

__all__ = [
    "FULL_MASK",
    "CopyOp",
    "FastDivmodDivisorV2",
    "LdMatrix8x16x8bOp",
    "MmaF8Op",
    "MmaI8Op",
    "OpError",
    "ReductionKind",
    "ReductionOp",
    "dynamic_smem_size",
    "shuffle_sync_op",
]


@dataclass(frozen=True)
class LdMatrix8x16x8bOp(LdMatrix8x8x16bOp):
    """Untransposed and unpacked, a row of 16 bytes is loaded as one of eight 16-bit elements."""

    unpack_bits: int | None = None

    def __post_init__(self) -> None:
        if self.transpose or self.unpack_bits is not None:
            raise UnsupportedError.of("LdMatrix8x16x8bOp(transpose=True or unpack_bits=...)")
