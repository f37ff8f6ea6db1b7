"""Which mode of a matrix is contiguous."""

from __future__ import annotations

from enum import Enum

from cute.core import leaves, modes
from cute.core.layout import Layout
from cute.core.tensor import Tensor, check_tensor
from cute.errors import LayoutError
from cute.nvgpu.warpgroup import OperandMajorMode


def _has_run(mode: Layout, least: int) -> bool:
    """Whether some leaf has the stride 1, and may be `least` long."""
    return any(
        leaves.same(stride, 1) and (type(extent) is not int or extent >= least)
        for extent, stride in mode.leaves()
    )


class LayoutEnum(Enum):
    """`ROW_MAJOR` if the second mode is contiguous, for A as (M, K), B as (N, K) or C as (M, N)."""

    ROW_MAJOR = "row_major"
    COL_MAJOR = "col_major"

    @staticmethod
    def from_tensor(tensor: Tensor) -> LayoutEnum:
        """Find which of a tensor's first two modes is contiguous.

        Args:
            tensor: A matrix, which any batch modes follow.

        Returns:
            `ROW_MAJOR` for the second mode, or `COL_MAJOR` for the first.

        Raises:
            LayoutError: If neither has the compile-time stride 1.
        """
        layout = check_tensor(tensor, "`tensor`").domain
        if modes.rank(layout) >= 2:
            for least in (2, 0):  # An extent of 1 counts only if the other mode is not contiguous.
                for order, mode in ((LayoutEnum.ROW_MAJOR, 1), (LayoutEnum.COL_MAJOR, 0)):
                    if _has_run(layout[mode], least):
                        return order
        raise LayoutError(
            f"the layout {layout} is neither a row-major nor a column-major matrix",
            fix="put the matrix in the first two modes, and any batch after them; one of the two "
            "needs the stride 1.",
        )

    def mma_major_mode(self) -> OperandMajorMode:
        """What an MMA op takes for an A or B in this order."""
        return OperandMajorMode.K if self is LayoutEnum.ROW_MAJOR else OperandMajorMode.MN

    sm90_mma_major_mode = mma_major_mode

    def is_k_major_a(self) -> bool:
        """Whether it is `ROW_MAJOR`."""
        return self is LayoutEnum.ROW_MAJOR

    def is_m_major_a(self) -> bool:
        """Whether it is `COL_MAJOR`."""
        return self is LayoutEnum.COL_MAJOR

    is_k_major_b = is_n_major_c = is_k_major_a
    is_n_major_b = is_m_major_c = is_m_major_a
