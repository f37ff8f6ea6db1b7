"""Operations of one warp: mma.sync, ldmatrix and stmatrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from cute.atom import mma
from cute.atom.copy import CopyOp
from cute.core.numeric import DType
from cute.isa.nvidia.copy import MatrixCopy, MatrixLoad, MatrixStore
from cute.isa.nvidia.mma import WarpMma
from cute.nvgpu.common import mma_fields

__all__ = ["LdMatrix8x8x16bOp", "MmaF16BF16Op", "MmaFP8Op", "MmaOp", "StMatrix8x8x16bOp"]


class MmaOp(mma.MmaOp):
    """mma.sync for f16, bf16, tf32, f64, 8-bit integers or fp8.

    The shape is (16, 8, K) with 128 or 256 bits of K (fp8: 256), or (8, 8, 4) for f64.
    """

    def __init__(
        self, a_dtype: DType, b_dtype: DType, acc_dtype: DType, shape_mnk: tuple[int, int, int]
    ) -> None:
        super().__init__(WarpMma(*mma_fields(a_dtype, b_dtype, acc_dtype, shape_mnk)))


class _SameInputs(MmaOp):
    def __init__(self, ab_dtype: DType, acc_dtype: DType, shape_mnk: tuple[int, int, int]) -> None:
        super().__init__(ab_dtype, ab_dtype, acc_dtype, shape_mnk)


class MmaF16BF16Op(_SameInputs):
    """mma.sync for f16 or bf16, with the shape (16, 8, 8) or (16, 8, 16)."""


class MmaFP8Op(_SameInputs):
    """mma.sync for fp8, with the shape (16, 8, 32). It needs sm_89 or later."""


@dataclass(frozen=True)
class _MatrixOp(CopyOp):
    family: ClassVar[type[MatrixCopy]]
    transpose: bool = False
    num_matrices: int = 1

    def record(self, dtype: DType, bits: int | None) -> MatrixCopy:
        return self.family(self.num_matrices, bool(self.transpose))


class LdMatrix8x8x16bOp(_MatrixOp):
    """ldmatrix: load 1, 2 or 4 matrices of 8x8 16-bit elements from shared memory."""

    family = MatrixLoad


class StMatrix8x8x16bOp(_MatrixOp):
    """stmatrix: store 1, 2 or 4 matrices of 8x8 16-bit elements. It needs sm_90 or later."""

    family = MatrixStore
