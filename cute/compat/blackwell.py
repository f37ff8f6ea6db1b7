"""CuTe DSL's older signatures and second names for the Blackwell helpers."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from cute.core.numeric import DType, Float4E2M1FN, Float8E4M3FN, Float8E5M2, NumericMeta
from cute.nvgpu.tcgen05 import get_tmem_copy_properties, make_smem_layout_atom, tile_to_mma_shape
from cute.utils import blackwell_helpers
from cute.utils.blackwell_helpers import compute_epilogue_tile_shape
from cute.utils.tmem import get_num_tmem_alloc_cols

__all__ = [
    "MXF8F6F4_SUPPORTED_PAIRS",
    "compute_epilogue_tile_shape",
    "create_cute_tensor_for_fp8",
    "get_num_tmem_alloc_cols",
    "get_tmem_copy_properties",
    "is_fp8_dtype",
    "make_blockscaled_trivial_tiled_mma",
    "make_smem_layout_atom",
    "make_trivial_tiled_mma",
    "tile_to_mma_shape",
]

_FP8 = (Float8E4M3FN, Float8E5M2)
MXF8F6F4_SUPPORTED_PAIRS = frozenset(
    pair for wide in _FP8 for pair in ((Float4E2M1FN, wide), (wide, Float4E2M1FN))
)


def is_fp8_dtype(dtype: DType) -> bool:
    return dtype in _FP8


def create_cute_tensor_for_fp8(*args: Any, **kwargs: Any) -> Any:
    """That of `cutlass.torch`, which `cutlass.utils` shows without needing torch to import."""
    return import_module("cute.compat.torch").create_cute_tensor_for_fp8(*args, **kwargs)


def _with_one_type(make: Callable[..., Any]) -> Callable[..., Any]:
    """`make`, which also takes a single `ab_dtype` in place of the types of A and B."""

    @wraps(make)
    def made(*args: Any, **kwargs: Any) -> Any:
        if "ab_dtype" in kwargs:
            args = (kwargs.pop("ab_dtype"),)
        has_b = "b_dtype" in kwargs or (len(args) > 1 and isinstance(args[1], NumericMeta))
        return make(*args, **kwargs) if has_b else make(*args[:1], *args, **kwargs)

    return made


make_trivial_tiled_mma = _with_one_type(blackwell_helpers.make_trivial_tiled_mma)
make_blockscaled_trivial_tiled_mma = _with_one_type(
    blackwell_helpers.make_blockscaled_trivial_tiled_mma
)
