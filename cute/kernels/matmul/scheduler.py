"""The tile scheduler: which output tile a block computes, and over which iterations along K."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import cute
from cute import FastDivmodDivisor as Divisor
from cute import arch, tile
from cute.kernels.matmul.config import Config
from cute.kernels.pdl import has_pdl


class TileCoord(NamedTuple):
    """A tile's coordinates in the batch, and its first row and column.

    If there is an `end`, rows from there on are another tile's.
    """

    batch: tuple[Any, ...]
    row: Any
    column: Any
    end: Any = None

    def at(self, tensor: cute.Tensor, row: Any, column: Any) -> tuple[Any, ...]:
        """The coordinates of an element of this tile's matrix in `tensor`, which may broadcast."""
        extents = tensor.shape[:-2]
        pairs = zip(self.batch[len(self.batch) - len(extents) :], extents, strict=True)
        return *(tile.minimum(index, extent - 1) for index, extent in pairs), row, column


class Work(NamedTuple):
    """What one block does. If `is_split`, its sum goes to `slot` of the partial sums."""

    coord: TileCoord
    first_step: Any
    end_step: Any
    is_split: Any = False
    slot: tuple[Any, Any] = (0, 0)


class TileScheduler:
    """Maps clusters to cluster tiles, each of which is the output tiles of one cluster's blocks.

    They are rasterized in groups of rows, so that those that run together share L2. The first
    `unsplit` take one cluster each. The `split` ones after them are split along K into `parts`.
    """

    def __init__(
        self,
        shape: tuple[Any, ...],
        partials: cute.Tensor | None,
        config: Config,
        tile_rows: Any = None,
    ):
        """For a result of `shape`. `partials` is (parts, tiles, M, N). Make it in host code.

        If the `config` takes rows, each tile has `tile_rows`.
        """
        self.tile_rows = tile_rows if config.takes_rows else config.tile[0]
        self.all_rows = cute.Int32(shape[-2]) if config.takes_rows else None
        sizes = zip(shape[-2:], (self.tile_rows, config.tile[1]), config.cluster, strict=True)
        rows, columns = (
            cute.Int32(cute.ceil_div(extent, size * blocks)) for extent, size, blocks in sizes
        )
        self.config, self.height = config, max(config.group_m // config.cluster[0], 1)
        self.full_groups = rows // self.height
        self.batch = tuple(map(Divisor, shape[1:-2]))
        self.per_matrix = Divisor(rows * columns) if len(shape) > 2 else None
        self.per_group = Divisor(tile.minimum(rows, self.height) * columns)
        self.last_height = Divisor(tile.maximum(rows % self.height, 1))
        self.unsplit = cute.Int32(prod(shape[:-2]) * rows * columns)
        self.split, self.parts = None, None
        if partials is not None:
            self.split = Divisor(partials.shape[1] // prod(config.cluster))
            self.parts = Divisor(partials.shape[0])
            self.unsplit -= self.split.divisor

    @property
    def grid(self) -> tuple[Any, int]:
        down, across = self.config.cluster
        pieces = self.split.divisor * self.parts.divisor if self.split and self.parts else 0
        return (self.unsplit + pieces) * down, across

    def launch(self, kernel: Any) -> None:
        """Launch a kernel that has been given its arguments, and starts with `overlap_launches`."""
        config = self.config
        kernel.launch(
            grid=self.grid,
            block=config.threads,
            cluster=config.cluster,
            min_blocks_per_mp=config.blocks,
            persistent=config.multiprocessors * config.is_persistent,
            use_pdl=has_pdl(),
        )

    def coord(self, cluster_tile: Any, member: tuple[Any, ...]) -> TileCoord:
        m, n, (down, across) = self.tile_rows, self.config.tile[1], self.config.cluster
        batch: tuple[Any, ...] = ()
        if self.per_matrix:
            rest, cluster_tile = divmod(cluster_tile, self.per_matrix)
            for extent in reversed(self.batch):
                rest, index = divmod(rest, extent)
                batch = (index, *batch)
            batch = (rest, *batch)
        group, cluster_tile = divmod(cluster_tile, self.per_group)
        in_full, in_last = divmod(cluster_tile, self.height), divmod(cluster_tile, self.last_height)
        column, row = map(partial(cute.where, group < self.full_groups), in_full, in_last)
        row = ((row + group * self.height) * down + member[0]) * m
        end = None if self.all_rows is None else tile.minimum(row + m, self.all_rows)
        return TileCoord(batch, row, (column * across + member[1]) * n, end)

    def coord_of_split(self, number: Any) -> TileCoord:
        """The output tile that the partial sums with this number belong to."""
        down, across = self.config.cluster
        member = number % down, number // down % across
        return self.coord(self.unsplit + number // (down * across), member)

    def work(self, steps_for: Callable[[TileCoord], Any]) -> Work:
        """The work of the running block. `steps_for` gives the iterations of an unsplit tile."""
        number, member = arch.cluster_idx()[0], arch.block_in_cluster_idx()
        if not (self.split and self.parts):
            return Work(coord := self.coord(number, member), 0, steps_for(coord))
        is_split, (down, across) = number >= self.unsplit, self.config.cluster
        part, cluster_tile = divmod(tile.maximum(number - self.unsplit, 0), self.split)
        coord = self.coord(cute.where(is_split, self.unsplit + cluster_tile, number), member)
        steps = steps_for(coord)
        length = cute.where(is_split, tile.maximum(steps - 1, 0) // self.parts + 1, steps)
        return Work(
            coord,
            part * length,
            tile.minimum((part + 1) * length, steps),
            is_split,
            (part, (cluster_tile * across + member[1]) * down + member[0]),
        )
