"""wgmma: the asynchronous MMA of four warps on sm_90a, and the shared memory that it reads.

Call `fence` before the first `cute.gemm`, `commit_group` after the last, and `wait_group` before
anything else touches the accumulator or overwrites the operands.
"""

from __future__ import annotations

from enum import Enum

from cute.arch.operands import immediate
from cute.atom import mma
from cute.atom.base import expect
from cute.atom.mma import Field
from cute.core.numeric import DType, check_dtype
from cute.core.swizzle import ComposedLayout
from cute.dialects.ir.builder import current
from cute.isa.nvidia.mma import WarpgroupMma
from cute.isa.nvidia.shared_tiles import layout_atom
from cute.nvgpu.common import mma_fields

__all__ = [
    "Field",
    "MmaF16BF16Op",
    "MmaOp",
    "OperandMajorMode",
    "OperandSource",
    "SmemLayoutAtomKind",
    "commit_group",
    "fence",
    "make_smem_layout_atom",
    "wait_group",
]


class OperandMajorMode(Enum):
    """Which mode of an operand is contiguous in shared memory."""

    K = "K"
    MN = "MN"

    @classmethod
    def _missing_(cls, value: object) -> OperandMajorMode | None:
        return cls.__members__.get(str(value).upper())


class OperandSource(Enum):
    """Where A is."""

    SMEM = "smem"
    RMEM = "rmem"


class SmemLayoutAtomKind(Enum):
    """The contiguous mode, and the bytes in a swizzled row. `INTER` is not swizzled."""

    K_INTER = ("K", 16)
    K_SW32 = ("K", 32)
    K_SW64 = ("K", 64)
    K_SW128 = ("K", 128)
    MN_INTER = ("MN", 16)
    MN_SW32 = ("MN", 32)
    MN_SW64 = ("MN", 64)
    MN_SW128 = ("MN", 128)


class MmaOp(mma.MmaOp):
    """wgmma for f16, bf16, tf32, 8-bit integers or fp8. The shape is (64, N, 256 bits of K).

    Args:
        a_dtype: The type of A.
        b_dtype: The type of B.
        acc_dtype: The accumulator's type.
        instruction_shape: The instruction's (M, N, K).
        a_src: Whether A is in shared memory or in registers.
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
        instruction_shape: tuple[int, int, int],
        a_src: OperandSource = OperandSource.SMEM,
        a_major_mode: OperandMajorMode = OperandMajorMode.K,
        b_major_mode: OperandMajorMode = OperandMajorMode.K,
    ) -> None:
        in_registers = expect(a_src, OperandSource, "OperandSource") is OperandSource.RMEM
        a_major, b_major = (
            expect(mode, OperandMajorMode, "OperandMajorMode").value
            for mode in (a_major_mode, b_major_mode)
        )
        fields = mma_fields(a_dtype, b_dtype, acc_dtype, instruction_shape)
        # A in registers has one layout, however it lay in memory.
        a_major = "K" if in_registers else a_major
        super().__init__(WarpgroupMma(*fields, in_registers, a_major, b_major))
        self.a_src, self.a_major_mode, self.b_major_mode = a_src, a_major_mode, b_major_mode


class MmaF16BF16Op(MmaOp):
    """wgmma for f16 or bf16, with the shape (64, N, 16).

    Args:
        ab_dtype: The type of both A and B.
        acc_dtype: The accumulator's type.
        instruction_shape: The instruction's (M, N, K).
        a_src: Whether A is in shared memory or in registers.
        a_major_mode: The contiguous mode of A.
        b_major_mode: The contiguous mode of B.
    """

    def __init__(
        self,
        ab_dtype: DType,
        acc_dtype: DType,
        instruction_shape: tuple[int, int, int],
        a_src: OperandSource = OperandSource.SMEM,
        a_major_mode: OperandMajorMode = OperandMajorMode.K,
        b_major_mode: OperandMajorMode = OperandMajorMode.K,
    ) -> None:
        super().__init__(
            ab_dtype, ab_dtype, acc_dtype, instruction_shape, a_src, a_major_mode, b_major_mode
        )


def make_smem_layout_atom(kind: SmemLayoutAtomKind, element_type: DType) -> ComposedLayout:
    """Make the smallest (M or N, K) tile of shared memory that wgmma and TMA can use.

    Args:
        kind: The contiguous mode and the swizzle.
        element_type: The element type.

    Returns:
        A swizzled layout, to repeat with `cute.tile_to_shape`.

    Example:
        >>> print(make_smem_layout_atom(SmemLayoutAtomKind.K_SW128, cute.Float16))
        S<3,4,3> o smem_ptr[16b] o 0 o (8,64):(64,1)
    """
    check_dtype(element_type)
    major, row_bytes = expect(kind, SmemLayoutAtomKind, "SmemLayoutAtomKind").value
    return layout_atom(major, row_bytes, element_type)


def fence() -> None:
    """Order this warpgroup's earlier register accesses before the wgmmas that follow."""
    current().emit("isa.wgmma_fence")


def commit_group() -> None:
    """Commit the uncommitted wgmmas as one group."""
    current().emit("isa.wgmma_commit")


def wait_group(group: int) -> None:
    """Wait until at most the last `group` groups of wgmmas are unfinished.

    Args:
        group: A compile-time count, from 0 to 7. 0 waits for every committed group.
    """
    current().emit("isa.wgmma_wait", pending=immediate(group, "the group count", range(8)))
