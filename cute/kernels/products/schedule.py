"""Which tile of the result a block computes, and over which steps along K."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import cute
from cute import FastDivmodDivisor as Divisor
from cute import arch, tile
from cute.kernels.products.config import Config


class Place(NamedTuple):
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
        own = zip(self.batch[len(self.batch) - len(extents) :], extents, strict=True)
        return *(tile.minimum(index, extent - 1) for index, extent in own), row, column


class Work(NamedTuple):
    """What one block does. If `is_part`, its sum goes to `slot` of the partial sums."""

    place: Place
    first_step: Any
    end_step: Any
    is_part: Any = False
    slot: tuple[Any, Any] = (0, 0)


class Schedule:
    """A patch is the tiles of one cluster. Those that run together lie in a band, and so share L2.

    The first `whole` patches take one cluster each. The `cut` ones after them take `parts` each.
    """

    def __init__(self, shape: tuple[Any, ...], partials: cute.Tensor | None, config: Config):
        """For a result of `shape`. `partials` is (parts, tiles, M, N). Make it in host code."""
        rows, columns = (
            cute.Int32(cute.ceil_div(extent, size * blocks))
            for extent, size, blocks in zip(shape[-2:], config.tile, config.cluster, strict=False)
        )
        self.config, self.height = config, max(config.band // config.cluster[0], 1)
        self.full_bands = rows // self.height
        self.batch = tuple(map(Divisor, shape[1:-2]))
        self.per_matrix = Divisor(rows * columns) if len(shape) > 2 else None
        self.per_band = Divisor(tile.minimum(rows, self.height) * columns)
        self.last_height = Divisor(tile.maximum(rows % self.height, 1))
        self.whole = cute.Int32(prod(shape[:-2]) * rows * columns)
        self.cut, self.parts = None, None
        if partials is not None:
            self.cut = Divisor(partials.shape[1] // prod(config.cluster))
            self.parts = Divisor(partials.shape[0])
            self.whole -= self.cut.divisor

    @property
    def grid(self) -> tuple[Any, int]:
        down, across = self.config.cluster
        pieces = self.cut.divisor * self.parts.divisor if self.cut and self.parts else 0
        return (self.whole + pieces) * down, across

    def place(self, patch: Any, member: tuple[Any, ...]) -> Place:
        (m, n, _), (down, across) = self.config.tile, self.config.cluster
        batch: tuple[Any, ...] = ()
        if self.per_matrix:
            rest, patch = divmod(patch, self.per_matrix)
            for extent in reversed(self.batch):
                rest, index = divmod(rest, extent)
                batch = (index, *batch)
            batch = (rest, *batch)
        band, patch = divmod(patch, self.per_band)
        in_full, in_last = divmod(patch, self.height), divmod(patch, self.last_height)
        column, row = map(partial(cute.where, band < self.full_bands), in_full, in_last)
        row += band * self.height
        return Place(batch, (row * down + member[0]) * m, (column * across + member[1]) * n)

    def place_of_cut(self, number: Any) -> Place:
        """That of the partial sums with this number."""
        down, across = self.config.cluster
        member = number % down, number // down % across
        return self.place(self.whole + number // (down * across), member)

    def work(self, steps_for: Callable[[Place], Any]) -> Work:
        """That of the running block. `steps_for` gives the steps that a whole tile takes."""
        number, member = arch.cluster_idx()[0], arch.block_in_cluster_idx()
        if not (self.cut and self.parts):
            return Work(place := self.place(number, member), 0, steps_for(place))
        is_part, (down, across) = number >= self.whole, self.config.cluster
        part, patch = divmod(tile.maximum(number - self.whole, 0), self.cut)
        place = self.place(cute.where(is_part, self.whole + patch, number), member)
        steps = steps_for(place)
        length = cute.where(is_part, tile.maximum(steps - 1, 0) // self.parts + 1, steps)
        return Work(
            place,
            part * length,
            tile.minimum((part + 1) * length, steps),
            is_part,
            (part, (patch * across + member[1]) * down + member[0]),
        )
