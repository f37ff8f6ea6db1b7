"""tcgen05: the asynchronous MMA of sm_100a and its family, and the tensor memory that it fills.

A whole warp calls `cute.gemm`, and one lane issues the instructions. That lane then calls `commit`,
so that an mbarrier tells other threads when they have ended. The accumulator is in tensor memory,
from where `make_tmem_copy` loads it. This is assembled and modelled, but has never run on a card.
"""

from __future__ import annotations

from enum import Enum
from typing import Any

from cute.arch.mbarrier import barrier_address
from cute.atom import mma
from cute.atom.base import expect
from cute.atom.mma import Field
from cute.core import modes, tile_to_shape, tiled_divide, tuples
from cute.core.numeric import (
    DType,
    Float4E2M1FN,
    Float8E8M0FNU,
    Float32,
    Int32,
    TFloat32,
    Uint16,
    check_dtype,
)
from cute.core.swizzle import ComposedLayout
from cute.core.tuples import Tree
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer
from cute.errors import LayoutError
from cute.isa.nvidia.shared_tiles import layout_atom
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.nvgpu.common import CtaGroup, mma_fields
from cute.nvgpu.tmem_copies import (
    Cp2x64x128b0123Op,
    Cp2x64x128b0213Op,
    Cp4x32x128bOp,
    Cp4x256bOp,
    Cp128x128bOp,
    Cp128x256bOp,
    Ld16x32bx2Op,
    Ld16x64bOp,
    Ld16x128bOp,
    Ld16x256bOp,
    Ld32x32bOp,
    LdRed16x32bx2Op,
    LdRed32x32bOp,
    Pack,
    Repetition,
    St16x32bx2Op,
    St16x64bOp,
    St16x128bOp,
    St16x256bOp,
    St32x32bOp,
    TmemLoadRedOp,
    Unpack,
    find_tmem_tensor_col_offset,
    get_s2t_smem_desc_tensor,
    get_tmem_copy_properties,
    is_tmem_load,
    is_tmem_store,
    make_s2t_copy,
    make_tmem_copy,
)
from cute.nvgpu.warpgroup import OperandMajorMode

__all__ = [
    "BlockScaledMmaOp",
    "Cp2x64x128b0123Op",
    "Cp2x64x128b0213Op",
    "Cp4x32x128bOp",
    "Cp4x256bOp",
    "Cp128x128bOp",
    "Cp128x256bOp",
    "CtaGroup",
    "Field",
    "Ld16x32bx2Op",
    "Ld16x64bOp",
    "Ld16x128bOp",
    "Ld16x256bOp",
    "Ld32x32bOp",
    "LdRed16x32bx2Op",
    "LdRed32x32bOp",
    "MmaF8F6F4Op",
    "MmaF16BF16Op",
    "MmaFP8Op",
    "MmaI8Op",
    "MmaMXF4NVF4Op",
    "MmaMXF4Op",
    "MmaMXF8F6F4Op",
    "MmaMXF8Op",
    "MmaOp",
    "MmaTF32Op",
    "OperandMajorMode",
    "OperandSource",
    "Pack",
    "Repetition",
    "SmemLayoutAtomKind",
    "St16x32bx2Op",
    "St16x64bOp",
    "St16x128bOp",
    "St16x256bOp",
    "St32x32bOp",
    "TmemLoadRedOp",
    "Unpack",
    "commit",
    "find_tmem_tensor_col_offset",
    "get_s2t_smem_desc_tensor",
    "get_tmem_copy_properties",
    "is_tmem_load",
    "is_tmem_store",
    "make_s2t_copy",
    "make_smem_layout_atom",
    "make_tmem_copy",
    "tile_to_mma_shape",
]

_K = OperandMajorMode.K
Shape = tuple[int, int, int]


class OperandSource(Enum):
    """Where A is: in shared memory, or in tensor memory."""

    SMEM = "smem"
    TMEM = "tmem"


class SmemLayoutAtomKind(Enum):
    """The contiguous mode, and the bytes in a swizzled row. `INTER` is not swizzled.

    `MN_SW128_32B` swizzles units of 32 bytes. It is the only layout of an MN-major 32-bit operand.
    """

    K_INTER = ("K", 16)
    K_SW32 = ("K", 32)
    K_SW64 = ("K", 64)
    K_SW128 = ("K", 128)
    MN_INTER = ("MN", 16)
    MN_SW32 = ("MN", 32)
    MN_SW64 = ("MN", 64)
    MN_SW128 = ("MN", 128)
    MN_SW128_32B = ("MN", 128, 32)


class _Op(mma.MmaOp):
    def __init__(
        self,
        fields: tuple[DType, DType, DType, int, int, int],
        cta_group: CtaGroup,
        a_src: OperandSource,
        majors: tuple[OperandMajorMode, OperandMajorMode],
        scale: tuple[DType | None, int] = (None, 0),
    ) -> None:
        blocks = expect(cta_group, CtaGroup, "tcgen05.CtaGroup").value
        in_tmem = expect(a_src, OperandSource, "tcgen05.OperandSource") is OperandSource.TMEM
        a, b = (expect(mode, OperandMajorMode, "OperandMajorMode").value for mode in majors)
        super().__init__(Tcgen05Mma(*fields, blocks, in_tmem, a, b, *scale))
        self.cta_group, self.a_src, (self.a_major_mode, self.b_major_mode) = (
            cta_group,
            a_src,
            majors,
        )


class MmaOp(_Op):
    """tcgen05.mma for f16, bf16, tf32, 8-bit integers, or floats of 8, 6 or 4 bits.

    Args:
        a_dtype: The type of A. A 6- or 4-bit operand is padded to a byte for each element.
        b_dtype: The type of B.
        acc_dtype: `Float32`; `Float16` for f16 and the narrow floats; `Int32` for integers.
        instruction_shape: M is 64 or 128 for each block, N is up to 256, and K is 32 bytes.
        cta_group: Whether one block or a pair computes the tile.
        a_src: Where A is.
        a_major_mode: The contiguous mode of A.
        b_major_mode: The contiguous mode of B.

    Raises:
        ArgumentError: If there is no such instruction.
    """

    def __init__(
        self,
        a_dtype: DType,
        b_dtype: DType,
        acc_dtype: DType,
        instruction_shape: Shape,
        cta_group: CtaGroup = CtaGroup.ONE,
        a_src: OperandSource = OperandSource.SMEM,
        a_major_mode: OperandMajorMode = _K,
        b_major_mode: OperandMajorMode = _K,
    ) -> None:
        fields = mma_fields(a_dtype, b_dtype, acc_dtype, instruction_shape)
        super().__init__(fields, cta_group, a_src, (a_major_mode, b_major_mode))


class MmaF8F6F4Op(MmaOp):
    """`MmaOp` for two floats of 8, 6 or 4 bits, with K = 32.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        acc_dtype: The accumulator's type.
        instruction_shape: The instruction's (M, N, K).
        cta_group: Whether one block or a pair computes the tile.
        a_src: Where A is.
        a_major_mode: The contiguous mode of A.
        b_major_mode: The contiguous mode of B.
    """


class _SameInputs(MmaOp):
    def __init__(
        self, ab_dtype: DType, acc_dtype: DType, instruction_shape: Shape, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(ab_dtype, ab_dtype, acc_dtype, instruction_shape, *args, **kwargs)


class MmaF16BF16Op(_SameInputs):
    """`MmaOp` for f16 or bf16, with K = 16.

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """


class MmaFP8Op(_SameInputs):
    """`MmaOp` for fp8, with K = 32.

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """


class MmaTF32Op(MmaOp):
    """`MmaOp` for tf32, with K = 8.

    Args:
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """

    def __init__(self, instruction_shape: Shape, *args: Any, **kwargs: Any) -> None:
        super().__init__(TFloat32, TFloat32, Float32, instruction_shape, *args, **kwargs)


class MmaI8Op(MmaOp):
    """`MmaOp` for 8-bit integers, with K = 32 and an `Int32` accumulator.

    Args:
        ab_dtype: The type of both A and B.
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """

    def __init__(
        self, ab_dtype: DType, instruction_shape: Shape, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(ab_dtype, ab_dtype, Int32, instruction_shape, *args, **kwargs)


class BlockScaledMmaOp(_Op):
    """tcgen05.mma in which each `sf_vec_size` elements along K share a scale factor.

    `cute.gemm` finds the factors in tensor memory.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        acc_dtype: `Float32`.
        sf_dtype: `Float8E8M0FNU`; or `Float8E4M3FN` for NVFP4.
        sf_vec_size: 32; or 16 for packed 4-bit operands.
        instruction_shape: M is 128 or, for a pair, also 256. K is 32, or 64 for packed 4-bit
            operands.
        cta_group: Whether one block or a pair computes the tile.
        a_src: Where A is.
        a_major_mode: The contiguous mode of A.
        b_major_mode: The contiguous mode of B.

    Raises:
        ArgumentError: If there is no such instruction.
    """

    def __init__(
        self,
        a_dtype: DType,
        b_dtype: DType,
        acc_dtype: DType,
        sf_dtype: DType,
        sf_vec_size: int,
        instruction_shape: Shape,
        cta_group: CtaGroup = CtaGroup.ONE,
        a_src: OperandSource = OperandSource.SMEM,
        a_major_mode: OperandMajorMode = _K,
        b_major_mode: OperandMajorMode = _K,
    ) -> None:
        check_dtype(sf_dtype)
        fields = mma_fields(a_dtype, b_dtype, acc_dtype, instruction_shape)
        scale = (sf_dtype, tuples.as_count(sf_vec_size, "sf_vec_size"))
        super().__init__(fields, cta_group, a_src, (a_major_mode, b_major_mode), scale)
        self.sf_dtype, self.sf_vec_size = scale


class MmaMXF8F6F4Op(BlockScaledMmaOp):
    """MXFP8, MXFP6 or padded MXFP4: blocks of 32 with `Float8E8M0FNU` factors, and K = 32.

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """

    def __init__(
        self, a_dtype: DType, b_dtype: DType, instruction_shape: Shape, *args: Any, **kwargs: Any
    ) -> None:
        types = (a_dtype, b_dtype, Float32, Float8E8M0FNU)
        super().__init__(*types, 32, instruction_shape, *args, **kwargs)


class MmaMXF8Op(MmaMXF8F6F4Op):
    """`MmaMXF8F6F4Op` with one type for both A and B.

    Args:
        ab_dtype: The type of both A and B.
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """

    def __init__(
        self, ab_dtype: DType, instruction_shape: Shape, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(ab_dtype, ab_dtype, instruction_shape, *args, **kwargs)


class MmaMXF4Op(BlockScaledMmaOp):
    """MXFP4: packed 4-bit floats, in blocks of 32 with `Float8E8M0FNU` factors, and K = 64.

    Args:
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """

    def __init__(self, instruction_shape: Shape, *args: Any, **kwargs: Any) -> None:
        types = (Float4E2M1FN, Float4E2M1FN, Float32, Float8E8M0FNU)
        super().__init__(*types, 32, instruction_shape, *args, **kwargs)


class MmaMXF4NVF4Op(BlockScaledMmaOp):
    """NVFP4: packed 4-bit floats, in blocks of 16 with factors of `sf_dtype`, and K = 64.

    Args:
        sf_dtype: The type of the scale factors: `Float8E4M3FN` or `Float8E8M0FNU`.
        instruction_shape: The instruction's (M, N, K).
        *args: The arguments of `MmaOp` from `cta_group` on.
        **kwargs: The same, as keywords.
    """

    def __init__(
        self, sf_dtype: DType, instruction_shape: Shape, *args: Any, **kwargs: Any
    ) -> None:
        types = (Float4E2M1FN, Float4E2M1FN, Float32, sf_dtype)
        super().__init__(*types, 16, instruction_shape, *args, **kwargs)


def make_smem_layout_atom(kind: SmemLayoutAtomKind, element_type: DType) -> ComposedLayout:
    """The smallest (M or N, K) tile that tcgen05 and TMA can use.

    Args:
        kind: The contiguous mode and the swizzle.
        element_type: The type in shared memory.

    Returns:
        A swizzled layout, to repeat with `tile_to_mma_shape` or `cute.tile_to_shape`.

    Example:
        >>> print(make_smem_layout_atom(SmemLayoutAtomKind.MN_SW128_32B, cute.TFloat32))
        S<2,5,2> o smem_ptr[32b] o 0 o (32,4):(1,32)
    """
    check_dtype(element_type)
    major, row_bytes, *unit = expect(kind, SmemLayoutAtomKind, "tcgen05.SmemLayoutAtomKind").value
    return layout_atom(major, row_bytes, element_type, wide_units=bool(unit))


def tile_to_mma_shape(atom: Any, mma_tile_shape: Tree, order: Tree | None = None) -> Any:
    """Repeat a layout atom over a partition's shape, so that each MMA's tile is the first mode.

    Args:
        atom: A layout of (M or N, K), such as one from `make_smem_layout_atom`.
        mma_tile_shape: ((rows, K) of one MMA, MMAs along the rows, MMAs along K, ...).
        order: The order of (rows, K, ...) in which the atom is repeated. Rows are first by default.

    Returns:
        A layout of that shape, with the atom's swizzle.

    Raises:
        LayoutError: If the shape is not of that form, or the atom does not divide it.
    """
    if modes.rank(mma_tile_shape) < 3 or modes.rank(mma_tile_shape[0]) != 2:
        raise LayoutError(
            f"{tuples.pretty_str(mma_tile_shape)} is not the shape of an MMA's partition",
            fix="pass ((rows, K), MMAs along the rows, MMAs along K), with any stages appended.",
        )
    one, *repeats = mma_tile_shape
    extents = tuples.product_each(one)
    whole = (*(n * tuples.product(r) for n, r in zip(extents, repeats, strict=False)), *repeats[2:])
    return tiled_divide(tile_to_shape(atom, whole, order), extents)


def commit(mbar_ptr: Pointer, mask: Any = None, cta_group: CtaGroup = CtaGroup.ONE) -> None:
    """Arrive at an mbarrier once this thread's earlier MMAs and tcgen05.cp copies have ended.

    Call it under `cute.arch.elect_one`, in the warp that issued them. It does not wait.

    Args:
        mbar_ptr: The barrier, in shared memory.
        mask: A bit for each block of the cluster whose barrier gets an arrival. By default only
            this block's does.
        cta_group: That of the MMAs.
    """
    current().emit(
        "isa.tcgen05_commit",
        barrier=barrier_address(mbar_ptr),
        blocks=None if mask is None else value_of(mask, Uint16),
        cta_group=expect(cta_group, CtaGroup, "tcgen05.CtaGroup").value,
    )
