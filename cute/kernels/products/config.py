"""The compile-time choices of a product, and how a call shares out its tiles."""

from __future__ import annotations

from typing import NamedTuple


class Config(NamedTuple):
    """`tile` is (M, N, K), and `cluster` counts blocks along M and N.

    If `is_transposed`, a block computes the transpose of its tile, so that M is the extent that the
    tensor cores can make narrow. `band` is how many rows of tiles a sweep over the result takes.
    `blocks` share each of the `multiprocessors`. `passing` names those of "a", "b" and "c" that L2
    is not to keep. Unless it `is_persistent`, the GPU hands out tiles as blocks end.
    """

    tile: tuple[int, int, int]
    stages: int
    threads: int
    multiprocessors: int
    cluster: tuple[int, int] = (1, 1)
    is_transposed: bool = False
    band: int = 16
    blocks: int = 1
    passing: str = ""
    is_persistent: bool = True


class Split(NamedTuple):
    """The last `tiles` tiles, too few to fill the GPU, are each cut into `parts` along K."""

    tiles: int
    parts: int


class Tiling(NamedTuple):
    config: Config
    split: Split | None = None
