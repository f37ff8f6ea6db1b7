"""The MMA operation of AMD GPUs, from which atoms are made."""

from __future__ import annotations

from cute.atom.mma import MmaOp
from cute.core.numeric import DType
from cute.isa.amd.mma import Mfma
from cute.nvgpu.common import CopyUniversalOp, MmaUniversalOp, mma_fields

__all__ = ["CopyUniversalOp", "MfmaOp", "MmaUniversalOp"]


class MfmaOp(MmaOp):
    """One MFMA instruction, which a wave of 64 threads executes together. It needs gfx942.

    Args:
        a_dtype: `Float16`, `BFloat16`, `TFloat32`, `Float32`, `Float64`, `Int8`, `Float8E4M3FNUZ`
            or `Float8E5M2FNUZ`.
        b_dtype: The same type. Only the two fp8 types can be mixed.
        acc_dtype: `Int32` for `Int8`, `Float64` for `Float64`, and otherwise `Float32`.
        shape_mnk: (16, 16, K) with 256 bits of K, or (32, 32, K) with 128 bits. `Float32` has half
            that K, and `Float64` has only (16, 16, 4).
        transposed: Swap the instruction's operands, so that each thread holds neighbours along N
            instead of M. The result of a 16-bit (16, 16, 16) MMA is then laid out as its A is.

    Raises:
        ArgumentError: If there is no such instruction.

    Example:
        >>> op = cute.amdgpu.MfmaOp(cute.BFloat16, cute.BFloat16, cute.Float32, (16, 16, 16))
        >>> print(cute.make_mma_atom(op).tv_layout_A)
        ((16,4),4):((1,64),16)
    """

    def __init__(
        self,
        a_dtype: DType,
        b_dtype: DType,
        acc_dtype: DType,
        shape_mnk: tuple[int, int, int],
        *,
        transposed: bool = False,
    ) -> None:
        fields = mma_fields(a_dtype, b_dtype, acc_dtype, shape_mnk)
        super().__init__(Mfma(*fields, bool(transposed)))
