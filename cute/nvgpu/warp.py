"""Operations of one warp: mma.sync, ldmatrix and stmatrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from cute.atom import mma
from cute.atom.copy import CopyOp
from cute.atom.mma import Field
from cute.core.numeric import DType, check_dtype
from cute.isa.nvidia.copy import (
    ByteMatrixLoad,
    ByteMatrixStore,
    MatrixCopy,
    MatrixLoad,
    MatrixStore,
)
from cute.isa.nvidia.mma import NarrowWarpMma, WarpMma
from cute.nvgpu.common import mma_fields

__all__ = [
    "Field",
    "LdMatrix8x8x16bOp",
    "LdMatrix8x16x8bOp",
    "LdMatrix16x8x8bOp",
    "LdMatrix16x16x8bOp",
    "MmaF8F6F4Op",
    "MmaF16BF16Op",
    "MmaFP8Op",
    "MmaMXF4NVF4Op",
    "MmaMXF4Op",
    "MmaMXF8F6F4Op",
    "MmaMXF8Op",
    "MmaOp",
    "StMatrix8x8x16bOp",
    "StMatrix16x8x8bOp",
]


class MmaOp(mma.MmaOp):
    """mma.sync for f16, bf16, tf32, f64, 8-bit integers or fp8.

    The shape is (16, 8, K) with 128 or 256 bits of K (fp8: 256), or (8, 8, 4) for f64.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        acc_dtype: The accumulator's type.
        shape_mnk: The instruction's (M, N, K).

    Raises:
        ArgumentError: If there is no such instruction.
    """

    def __init__(
        self, a_dtype: DType, b_dtype: DType, acc_dtype: DType, shape_mnk: tuple[int, int, int]
    ) -> None:
        super().__init__(WarpMma(*mma_fields(a_dtype, b_dtype, acc_dtype, shape_mnk)))


class _SameInputs(MmaOp):
    def __init__(self, ab_dtype: DType, acc_dtype: DType, shape_mnk: tuple[int, int, int]) -> None:
        super().__init__(ab_dtype, ab_dtype, acc_dtype, shape_mnk)


class MmaF16BF16Op(_SameInputs):
    """mma.sync for f16 or bf16, with the shape (16, 8, 8) or (16, 8, 16).

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        shape_mnk: The instruction's (M, N, K).
    """


class MmaFP8Op(_SameInputs):
    """mma.sync for fp8, with the shape (16, 8, 32). It needs sm_89 or later.

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        shape_mnk: The instruction's (M, N, K).
    """


class MmaF8F6F4Op(mma.MmaOp):
    """sm_120a's mma.sync for any two floats of 8, 6 or 4 bits, with the shape (16, 8, 32).

    Each element takes a byte. Shift a 4-bit one left by 2 after `LdMatrix8x16x8bOp` has loaded it.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        acc_dtype: The accumulator's type.
    """

    def __init__(self, a_dtype: DType, b_dtype: DType, acc_dtype: DType) -> None:
        super().__init__(NarrowWarpMma(*mma_fields(a_dtype, b_dtype, acc_dtype, (16, 8, 32))))


class _BlockScaledOp(mma.MmaOp):
    k: ClassVar[int]
    sf_vec_size: ClassVar[int] = 32

    def __init__(self, a_dtype: DType, b_dtype: DType, acc_dtype: DType, sf_type: DType) -> None:
        check_dtype(sf_type)
        fields = mma_fields(a_dtype, b_dtype, acc_dtype, (16, 8, self.k))
        super().__init__(NarrowWarpMma(*fields, sf_type, self.sf_vec_size))
        self.sf_type = sf_type


class MmaMXF8F6F4Op(_BlockScaledOp):
    """`MmaF8F6F4Op` with a `Float8E8M0FNU` scale factor for each 32 elements along K.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        acc_dtype: The accumulator's type.
        sf_type: The type of the scale factors.
    """

    k = 32


class _SameScaledInputs(_BlockScaledOp):
    def __init__(self, ab_dtype: DType, acc_dtype: DType, sf_type: DType) -> None:
        super().__init__(ab_dtype, ab_dtype, acc_dtype, sf_type)


class MmaMXF8Op(_SameScaledInputs):
    """`MmaMXF8F6F4Op` with one type for both A and B.

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        sf_type: The type of the scale factors.
    """

    k = 32


class MmaMXF4Op(_SameScaledInputs):
    """sm_120a's mma.sync for MXFP4: packed, (16, 8, 64), with `Float8E8M0FNU` for blocks of 32.

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        sf_type: The type of the scale factors.
    """

    k = 64


class MmaMXF4NVF4Op(_SameScaledInputs):
    """sm_120a's mma.sync for NVFP4: packed, (16, 8, 64), with `Float8E4M3FN` for blocks of 16.

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        sf_type: The type of the scale factors.
    """

    k, sf_vec_size = 64, 16


@dataclass(frozen=True)
class _MatrixOp(CopyOp):
    family: ClassVar[type[MatrixCopy]]
    transpose: bool = False
    num_matrices: int = 1

    def record(self, dtype: DType, bits: int | None) -> MatrixCopy:
        return self.family(self.num_matrices, bool(self.transpose))


class LdMatrix8x8x16bOp(_MatrixOp):
    """ldmatrix: load 1, 2 or 4 matrices of 8x8 16-bit elements from shared memory.

    Args:
        transpose: Whether each matrix is transposed.
        num_matrices: How many matrices one instruction moves.
    """

    family = MatrixLoad


class StMatrix8x8x16bOp(_MatrixOp):
    """stmatrix: store 1, 2 or 4 matrices of 8x8 16-bit elements. It needs sm_90 or later.

    Args:
        transpose: Whether each matrix is transposed.
        num_matrices: How many matrices one instruction moves.
    """

    family = MatrixStore


@dataclass(frozen=True)
class LdMatrix8x16x8bOp(_MatrixOp):
    """ldmatrix of matrices of 8x16 bytes, which on Blackwell can also unpack.

    Args:
        transpose: Must be false.
        num_matrices: How many matrices one instruction moves.
        unpack_bits: 4 or 6. A row is then 16 elements of that width followed by padding, and each
            is loaded into the low bits of a byte.
    """

    unpack_bits: int | None = None

    def record(self, dtype: DType, bits: int | None) -> MatrixCopy:
        plain = MatrixLoad(self.num_matrices, False)
        plain.check_supported(not self.transpose, "transpose bytes with LdMatrix16x16x8bOp.")
        return ByteMatrixLoad(plain.count, False, self.unpack_bits) if self.unpack_bits else plain


@dataclass(frozen=True)
class LdMatrix16x16x8bOp(_MatrixOp):
    """Blackwell's ldmatrix of 1 or 2 transposed matrices of 16x16 bytes, which can also unpack.

    Args:
        transpose: Must be true.
        num_matrices: How many matrices one instruction moves.
        unpack_bits: 4 or 6, to load each element of that width into the low bits of a byte.
    """

    transpose: bool = True
    unpack_bits: int | None = None

    def record(self, dtype: DType, bits: int | None) -> MatrixCopy:
        load = ByteMatrixLoad(2 * self.num_matrices, True, self.unpack_bits or 0)
        load.check_supported(bool(self.transpose), "load rows with LdMatrix8x16x8bOp.")
        return load


@dataclass(frozen=True)
class LdMatrix16x8x8bOp(LdMatrix16x16x8bOp):
    """The same instruction as 2 or 4 matrices, with the register layout of `StMatrix16x8x8bOp`.

    Args:
        transpose: Must be true.
        num_matrices: How many matrices one instruction moves.
        unpack_bits: 4 or 6, to load each element of that width into the low bits of a byte.
    """

    num_matrices: int = 2

    def record(self, dtype: DType, bits: int | None) -> MatrixCopy:
        load = ByteMatrixLoad(self.num_matrices, True, self.unpack_bits or 0, permuted=True)
        load.check_supported(bool(self.transpose), "load rows with LdMatrix8x16x8bOp.")
        return load


@dataclass(frozen=True)
class StMatrix16x8x8bOp(_MatrixOp):
    """Blackwell's stmatrix of 1, 2 or 4 transposed matrices of 16x8 bytes.

    Args:
        transpose: Must be true.
        num_matrices: How many matrices one instruction moves.
    """

    family = ByteMatrixStore
    transpose: bool = True
