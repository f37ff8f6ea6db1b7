"""The tile program that every product runs.

On Hopper the compiler makes it a persistent kernel in which one warp loads with TMA, for all the
blocks of its cluster, while warpgroups multiply with wgmma. On Ampere it uses cp.async and
mma.sync. What differs between products is one step of the main loop, which their `Factors` give.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.kernels.chaining import let_next_start, overlaps_launches, wait_for_last
from cute.kernels.products.config import Config
from cute.kernels.products.schedule import Place, Schedule, Work
from cute.tile import Tile

_SUMMING_THREADS, _SUMMED_ROWS, _SUMMED_PARTS = 128, 4, 8


@dataclass(frozen=True)
class Factors:
    """Dense matrices, or batches of them.

    With `promotes`, the tensor cores sum only one step. They keep about 14 bits of a sum of fp8.
    If `is_listed`, the kernel that is launched just before this one lists its work.
    """

    a: cute.Tensor
    b: cute.Tensor
    config: Config
    promotes: bool = False
    is_listed: bool = False

    def steps(self, place: Place) -> Any:
        return cute.ceil_div(self.a.shape[-1], self.config.tile[2])

    def work(self, schedule: Schedule) -> Work:
        return schedule.work(self.steps)

    def add_step(self, total: Tile, place: Place, step: Any) -> Tile:
        (m, n, k), passing = self.config.tile, self.config.passing
        in_a, in_b = place.at(self.a, place.row, step * k), place.at(self.b, step * k, place.column)
        left = tile.load(self.a, in_a, (m, k), evict_first="a" in passing)
        right = tile.load(self.b, in_b, (k, n), evict_first="b" in passing)
        if self.config.is_transposed:
            left, right = right.T, left.T
        return total + tile.gemm(left, right) if self.promotes else tile.gemm(left, right, total)


class Epilogue(NamedTuple):
    """Writes ``activation(sums * scale_a * scale_b + bias) * factor``. The arrays broadcast."""

    out: cute.Tensor
    bias: cute.Tensor | None = None
    scale_a: cute.Tensor | None = None
    scale_b: cute.Tensor | None = None
    factor: cute.Tensor | None = None
    activation: Callable[[Tile], Tile] | None = None

    def finish(self, x: Tile, place: Place, *, is_passing: bool = False) -> None:
        for scale in (self.scale_a, self.scale_b):
            x = x if scale is None else x * _beside(x, scale, place)
        x = x if self.bias is None else x + _beside(x, self.bias, place)
        x = x if self.activation is None else self.activation(x)
        x = x if self.factor is None else x * _beside(x, self.factor, place)
        is_own = (
            None if place.end is None else tile.iota(x.shape[0])[:, None] < place.end - place.row
        )
        at = place.at(self.out, place.row, place.column)
        tile.store(self.out, x.to(self.out.element_type), at, mask=is_own, evict_first=is_passing)


def _beside(x: Tile, tensor: cute.Tensor, place: Place) -> Any:
    """The part of `tensor` that broadcasts against the tile `x`."""
    if not (rank := len(tensor.shape)):
        return cute.Float32(tile.load(tensor, (), ()))
    at, shape = list(place.at(tensor, place.row, place.column)[-rank:]), list(x.shape[-rank:])
    for mode in range(-len(shape), 0):
        if cute.is_static(tensor.shape[mode]):  # Only an extent of 1 is compiled in.
            at[mode], shape[mode] = 0, 1
    return tile.load(tensor, at, shape).to(cute.Float32)


@cute.kernel
def gemm_kernel(
    factors: Factors, epilogue: Epilogue, partials: cute.Tensor | None, schedule: Schedule
) -> None:
    if factors.is_listed:
        wait_for_last()
    config, work = factors.config, factors.work(schedule)
    if partials is not None:
        let_next_start()
    m, n, _ = config.tile
    total = tile.zeros((n, m) if config.is_transposed else (m, n))
    for step in tile.pipelined(work.first_step, work.end_step, stages=config.stages):
        total = factors.add_step(total, work.place, step)
    total = total.T if config.is_transposed else total
    if not work.is_part:
        epilogue.finish(total, work.place, is_passing="c" in config.passing)
    else:
        tile.store(partials, total, (*work.slot, 0, 0))


@cute.kernel
def sum_parts_kernel(epilogue: Epilogue, partials: cute.Tensor, schedule: Schedule) -> None:
    """Finish some rows of a tile that was cut. The sum has a fixed order, so it repeats."""
    (number, strip, _), n = arch.block_idx(), schedule.config.tile[1]
    place, first = schedule.place_of_cut(number), strip * _SUMMED_ROWS
    wait_for_last()
    total = tile.zeros((_SUMMED_ROWS, n))
    for part in range(0, partials.shape[0], _SUMMED_PARTS):
        shape = (_SUMMED_PARTS, None, *total.shape)
        total += tile.load(partials, (part, number, first, 0), shape).sum(0)
    epilogue.finish(total, place._replace(row=place.row + first))


def multiply(
    factors: Factors, epilogue: Epilogue, partials: cute.Tensor | None, shape: Any = None
) -> None:
    """Launch the kernels, for tiles that cover `shape`; by default, that of the result."""
    config = factors.config
    schedule = Schedule(shape or epilogue.out.shape, partials, config)
    gemm_kernel(factors, epilogue, partials, schedule).launch(
        grid=schedule.grid,
        block=config.threads,
        cluster=config.cluster,
        min_blocks_per_mp=config.blocks,
        persistent=config.multiprocessors * config.is_persistent,
        use_pdl=factors.is_listed and overlaps_launches(),
    )
    if partials is not None:
        sum_parts_kernel(epilogue, partials, schedule).launch(
            grid=(partials.shape[1], config.tile[0] // _SUMMED_ROWS),
            block=_SUMMING_THREADS,
            use_pdl=overlaps_launches(),
        )
