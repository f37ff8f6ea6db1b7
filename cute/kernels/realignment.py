"""Copying a misaligned or strided operand to a buffer that the main loop can load in vectors."""

from __future__ import annotations

from math import prod
from typing import Any

import cute
from cute import arch, tile
from cute.kernels.arrays import VECTOR_BYTES, Result
from cute.kernels.variants import Access, access_of, compile_for, fake_tensor, library_cache
from cute.runtime import outputs
from cute.runtime.dlpack import Array

_TILE, _THREADS = (64, 64), 256


@cute.kernel
def copy_kernel(source: cute.Tensor, target: cute.Tensor, counts: tuple[Any, ...]) -> None:
    *batch, i, j = cute.idx2crd(arch.block_idx()[0], counts)[::-1]
    at = (*batch, i * _TILE[0], j * _TILE[1])
    tile.store(target, tile.load(source, at, _TILE).to(target.element_type), at)


@cute.jit
def copy(source: cute.Tensor, target: cute.Tensor) -> None:
    """What `target` has beyond `source` becomes zero."""
    counts = (*target.shape[:-2], *cute.ceil_div(target.shape[-2:], _TILE))[::-1]
    copy_kernel(source, target, counts).launch(grid=prod(counts), block=_THREADS)


@library_cache
def compile_copy(
    arch: str, dtypes: tuple[type[cute.Numeric], ...], rank: int, accesses: tuple[Access, Access]
) -> cute.CompiledFunction:
    fakes = (
        fake_tensor(
            dtype,
            [
                cute.sym_int(divisibility=width) if mode == leading else cute.sym_int()
                for mode in range(rank)
            ],
            Access(leading, width),
        )
        for dtype, (leading, width) in zip(dtypes, accesses, strict=True)
    )
    return compile_for(arch, (dtypes, rank, accesses), copy, *fakes)


class Realignment:
    """The copy is contiguous along the mode `leading`, which is padded to whole vectors.

    Its elements are converted to `dtype`, if that is given.
    """

    def __init__(
        self, arch: str, source: Array, leading: int, dtype: type[cute.Numeric] | None = None
    ) -> None:
        rank, dtype = len(source.shape), dtype or source.dtype
        order = [*(mode for mode in range(rank) if mode != leading), leading]
        shape = list(source.shape)
        shape[leading] = cute.round_up(shape[leading], VECTOR_BYTES * 8 // dtype.width)
        steps = Result(dtype, tuple(shape[mode] for mode in order)).strides
        strides = tuple(steps[order.index(mode)] for mode in range(rank))
        self.described = Array(dtype, tuple(shape), strides, 0, source.device)
        self.access = Access(leading, VECTOR_BYTES * 8 // dtype.width)
        accesses = access_of(source, whole_vectors=True), self.access
        self._copy = compile_copy(arch, (source.dtype, dtype), rank, accesses)

    def __call__(self, source: Any) -> Any:
        dtype, shape, strides, *_ = self.described
        target = outputs.writable(
            outputs.empty(source, dtype, shape, strides, prod(shape), VECTOR_BYTES)
        )
        self._copy(source, target)
        return target
