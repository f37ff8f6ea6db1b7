"""The compile-time configuration of a GEMM, and its split-K."""

from __future__ import annotations

from typing import NamedTuple


class Config(NamedTuple):
    """`tile` is (M, N, K), and `cluster` counts blocks along M and N.

    If `is_transposed`, a block computes the transpose of its tile, so that M is the extent that the
    tensor cores can make narrow. Tiles are rasterized in groups of `group_m` rows, for reuse in L2.
    `blocks` blocks run on each of the `multiprocessors`. `evict_first` names those of "a", "b" and
    "c" that L2 evicts first. Unless it `is_persistent`, the GPU hands out tiles as blocks end.

    If it `takes_rows`, the tile's M is only the most: each launch says how many rows a tile has.
    """

    tile: tuple[int, int, int]
    stages: int
    threads: int
    multiprocessors: int
    cluster: tuple[int, int] = (1, 1)
    is_transposed: bool = False
    group_m: int = 16
    blocks: int = 1
    evict_first: str = ""
    is_persistent: bool = True
    takes_rows: bool = False


class SplitK(NamedTuple):
    """The last `tiles` tiles, too few to fill the GPU, are each split into `parts` along K."""

    tiles: int
    parts: int


class Tiling(NamedTuple):
    """If the `config` takes rows, each tile has that many `rows`."""

    config: Config
    split: SplitK | None = None
    rows: int = 0

    @property
    def as_run(self) -> Config:
        """The configuration, with the tile that this launch has."""
        return self.config._replace(tile=(self.rows or self.config.tile[0], *self.config.tile[1:]))
