"""Filling an array of one element type from another, as for types that frameworks cannot round."""

from __future__ import annotations

from typing import Any

from cute import arch
from cute.compiler import jit, kernel
from cute.core import modes, select
from cute.core.numeric import Int64, Uint8
from cute.core.tensor import Tensor
from cute.core.tuples import ceil_div
from cute.errors import ArgumentError
from cute.runtime import dlpack
from cute.runtime.arguments import TensorArgument
from cute.runtime.overlap import may_overlap, repeats_elements
from cute.tensor import make_rmem_tensor, recast_tensor

_THREADS = 256


def _convert_unit(src: Tensor, dst: Tensor) -> None:
    """Each thread writes one element, or one byte of a packed type."""
    index, dtype = Int64(arch.block_idx()[0]) * _THREADS + arch.thread_idx()[0], dst.element_type
    count = _elements_per_thread(dst)
    if index * count < modes.size(dst):
        unit = make_rmem_tensor(count, dtype)
        for i in range(count):
            unit[i] = src[index * count + i].to(dtype)
        stored = Uint8 if count > 1 else dtype
        recast_tensor(dst, stored)[index] = recast_tensor(unit, stored)[0]


def _elements_per_thread(dst: Tensor) -> int:
    return max(8 // dst.element_type.memory_bits, 1)


_convert_kernel = kernel(_convert_unit)


def _convert_all(src: Tensor, dst: Tensor) -> None:
    # With the contiguous mode first, neighbouring threads write neighbouring elements.
    order = sorted(range(modes.rank(dst)), key=lambda m: (not modes.is_major(m, dst.stride), -m))
    if order:
        src, dst = select(src, order), select(dst, order)
    blocks = ceil_div(modes.size(dst), _THREADS * _elements_per_thread(dst))
    _convert_kernel(src, dst).launch(grid=blocks, block=_THREADS)


_convert = jit(_convert_all)


def convert(src: Any, dst: Any) -> None:
    """Copy an array into one of another element type, on the arrays' device.

    Args:
        src: An array with any strides, or what `from_dlpack` returns.
        dst: Another of the same shape. Each element is set to that of `src`, converted as by
            `Numeric.to`.

    Raises:
        ArgumentError: If the shapes differ, or `dst` shares memory with itself or with `src`.
    """
    source, target = (
        (isinstance(each, TensorArgument) and each.description) or dlpack.describe(each, name)
        for each, name in ((src, "`src`"), (dst, "`dst`"))
    )
    if source.shape != target.shape:
        raise ArgumentError(
            f"`src` has the shape {source.shape}, but `dst` has {target.shape}",
            fix="pass arrays of one shape.",
        )
    if repeats_elements(target) or may_overlap(source, target):
        raise ArgumentError(
            f"`dst`, with the strides {target.strides}, shares memory with itself or `src`",
            fix="pass an array of its own.",
        )
    _convert(src, dst)
