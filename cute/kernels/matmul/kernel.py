"""The tile kernel that every GEMM runs.

On Hopper the compiler makes it a persistent kernel in which one warp loads with TMA, for all the
blocks of its cluster, while warpgroups multiply with wgmma. On Blackwell a second warp
issues tcgen05 MMAs. On Ampere it uses cp.async and mma.sync. What differs between GEMMs is the
body of the main loop, which their `Mainloop` gives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cute
from cute import arch, tile
from cute.kernels.matmul.config import Config
from cute.kernels.matmul.scheduler import TileCoord, TileScheduler, Work
from cute.kernels.pdl import has_pdl, overlap_launches
from cute.tile import Tile

SCALE_BLOCK = 128
_REDUCTION_THREADS, _REDUCTION_ROWS, _REDUCTION_PARTS = 128, 4, 8


@dataclass(frozen=True)
class Mainloop:
    """The main loop for dense matrices, or batches of them.

    With `promotes`, each iteration's MMA result is added to a float32 accumulator, as the tensor
    cores keep only about 14 bits of a sum of fp8. It is first multiplied by the `block_scales`, if
    there are any: one for each row of A, and one for B's block. If the `config` takes rows, a
    tile has that many `rows`.
    """

    a: cute.Tensor
    b: cute.Tensor
    config: Config
    promotes: bool = False
    block_scales: tuple[cute.Tensor, cute.Tensor] | None = None
    rows: Any = None

    def steps(self, coord: TileCoord) -> Any:
        return cute.ceil_div(self.a.shape[-1], self.config.tile[2])

    def work(self, scheduler: TileScheduler) -> Work:
        return scheduler.work(self.steps)

    def accumulate(self, acc: Tile, coord: TileCoord, step: Any) -> Tile:
        (m, n, k), evict_first = self.config.tile, self.config.evict_first
        in_a, in_b = coord.at(self.a, coord.row, step * k), coord.at(self.b, step * k, coord.column)
        left = tile.load(self.a, in_a, (m, k), rows=self.rows, evict_first="a" in evict_first)
        right = tile.load(self.b, in_b, (k, n), evict_first="b" in evict_first)
        if right.dtype is cute.Int8:
            right = _as_float(right).to(left.dtype)
        if self.config.is_transposed:
            left, right = right.T, left.T
        if self.block_scales:
            scales = self._scales(self.block_scales, coord, step * k // SCALE_BLOCK)
            scales = scales.T if self.config.is_transposed else scales
            total: Tile = acc + tile.gemm(left, right) * scales
            return total
        return acc + tile.gemm(left, right) if self.promotes else tile.gemm(left, right, acc)

    def _scales(self, tensors: tuple[cute.Tensor, ...], coord: TileCoord, block: Any) -> Any:
        of_a, of_b = tensors
        of_rows = tile.load(of_a, (coord.row, block), (self.config.tile[0], 1))
        return of_rows * tile.load(of_b, coord.at(of_b, block, coord.column // SCALE_BLOCK), (1, 1))


def _as_float(x: Tile) -> Any:
    """Small integers become a float's last bits, as the conversion instruction is slow."""
    base = cute.Float32(1.5 * 2**23)
    return (x.to(cute.Int32) + base.bitcast(cute.Int32)).bitcast(cute.Float32) - base


class Transform(Protocol):
    """An object, because a kernel's arguments do not include the tensors of a bound method."""

    def apply(self, x: Tile, coord: TileCoord) -> Tile: ...


class Epilogue(NamedTuple):
    """Writes ``activation(acc * scale_a * scale_b + bias) * factor + addend``.

    All the arrays but `addend` broadcast. A `transform`, which may mix a row's elements, follows
    the activation.
    """

    out: cute.Tensor
    bias: cute.Tensor | None = None
    scale_a: cute.Tensor | None = None
    scale_b: cute.Tensor | None = None
    factor: cute.Tensor | None = None
    activation: Callable[[Tile], Tile] | None = None
    addend: cute.Tensor | None = None
    transform: Transform | None = None

    def finish(self, x: Tile, coord: TileCoord, *, evict_first: bool = False) -> None:
        for scale in (self.scale_a, self.scale_b):
            x = x if scale is None else x * _load_broadcast(x, scale, coord)
        x = x if self.bias is None else x + _load_broadcast(x, self.bias, coord)
        x = x if self.activation is None else self.activation(x)
        x = x if self.transform is None else self.transform.apply(x, coord)
        x = x if self.factor is None else x * _load_broadcast(x, self.factor, coord)
        end = None if coord.end is None else (coord.end, None)
        at = coord.at(self.out, coord.row, coord.column)
        if self.addend is not None:
            x = x + tile.load(self.addend, at, x.shape, end=end).to(cute.Float32)
        tile.store(self.out, x.to(self.out.element_type), at, end=end, evict_first=evict_first)


def _load_broadcast(x: Tile, tensor: cute.Tensor, coord: TileCoord) -> Any:
    """The part of `tensor` that broadcasts against the tile `x`."""
    if not (rank := len(tensor.shape)):
        return cute.Float32(tile.load(tensor, (), ()))
    at, shape = list(coord.at(tensor, coord.row, coord.column)[-rank:]), list(x.shape[-rank:])
    for mode in range(-len(shape), 0):
        if cute.is_static(tensor.shape[mode]):  # Only an extent of 1 is compiled in.
            at[mode], shape[mode] = 0, 1
    return tile.load(tensor, at, shape).to(cute.Float32)


@cute.kernel
def gemm_kernel(
    mainloop: Mainloop, epilogue: Epilogue, partials: cute.Tensor | None, scheduler: TileScheduler
) -> None:
    overlap_launches()
    config, work = mainloop.config, mainloop.work(scheduler)
    m, n, _ = config.tile
    acc = tile.zeros((n, m) if config.is_transposed else (m, n))
    for step in tile.pipelined(work.first_step, work.end_step, stages=config.stages):
        acc = mainloop.accumulate(acc, work.coord, step)
    acc = acc.T if config.is_transposed else acc
    if not work.is_split:
        epilogue.finish(acc, work.coord, evict_first="c" in config.evict_first)
    else:
        end = (None, None, mainloop.rows, None) if config.takes_rows else None
        tile.store(partials, acc, (*work.slot, 0, 0), end=end)  # type: ignore[arg-type]


@cute.kernel
def split_k_reduce_kernel(
    epilogue: Epilogue, partials: cute.Tensor, scheduler: TileScheduler
) -> None:
    """The split-K reduction and epilogue for some rows of a tile. The sum is deterministic."""
    (number, strip, _), n = arch.block_idx(), scheduler.config.tile[1]
    coord, first = scheduler.coord_of_split(number), strip * _REDUCTION_ROWS
    overlap_launches()
    acc = tile.zeros((_REDUCTION_ROWS, n))
    for part in range(0, partials.shape[0], _REDUCTION_PARTS):
        shape = (_REDUCTION_PARTS, None, *acc.shape)
        acc += tile.load(partials, (part, number, first, 0), shape).sum(0)
    epilogue.finish(acc, coord._replace(row=coord.row + first))


def launch_gemm(
    mainloop: Mainloop, epilogue: Epilogue, partials: cute.Tensor | None, shape: Any = None
) -> None:
    """Launch the kernels, for tiles that cover `shape`; by default, that of the result."""
    config = mainloop.config
    scheduler = TileScheduler(shape or epilogue.out.shape, partials, config, mainloop.rows)
    scheduler.launch(gemm_kernel(mainloop, epilogue, partials, scheduler))
    if partials is not None:
        split_k_reduce_kernel(epilogue, partials, scheduler).launch(
            grid=(partials.shape[1], scheduler.tile_rows // _REDUCTION_ROWS),
            block=_REDUCTION_THREADS,
            use_pdl=has_pdl(),
        )
