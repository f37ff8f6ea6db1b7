"""How both GEMM kernels see their operands, and lay them out in shared memory."""

from __future__ import annotations

from typing import Any

import cute
from cute.utils import LayoutEnum, hopper_helpers


def _transposed(matrix: cute.Tensor) -> Any:
    return cute.select(matrix, [1, 0])


def as_mk_nk_mn(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor) -> tuple[Any, Any, Any]:
    """``c = a @ b`` as (M,K) x (N,K) -> (M,N). A column-major `c` is computed as its transpose."""
    if cute.is_major(0, c.stride):
        return _transposed(b), a, _transposed(c)
    return a, _transposed(b), c


def order_of(operand: cute.Tensor) -> LayoutEnum:
    """A matrix with no contiguous mode, which `LayoutEnum.from_tensor` refuses, is row-major."""
    return LayoutEnum.COL_MAJOR if cute.is_major(0, operand.stride) else LayoutEnum.ROW_MAJOR


def staged_layout(operand: cute.Tensor, tile: tuple[int, int], stages: int) -> Any:
    """(rows, columns, stages), contiguous as `operand` is, and swizzled."""
    dtype, order = operand.element_type, order_of(operand)
    return hopper_helpers.make_smem_layout_epi(dtype, order, tile, stages)
