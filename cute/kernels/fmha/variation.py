"""What sets one attention function apart from the others, which all run the same kernels."""

from __future__ import annotations

from typing import Any

import cute
from cute.kernels.arrays import Result
from cute.kernels.fmha import config, decoding
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.block_lists import BlockLists
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.expressions import Expression, Index, depends_on
from cute.kernels.fmha.launching import Axes, viewed
from cute.kernels.fmha.rows import Grouping
from cute.kernels.fmha.sequences import Padded
from cute.kernels.variants import Machine
from cute.runtime.dlpack import Array


class Variation:
    """By default, a batch of sequences that fill their arrays.

    An operator takes the three `arrays`, then the variation's own `parameters`, and then the shared
    ones. The `axes` give a view of an array as (batch, heads, length, head_dim).
    """

    name: str
    parameters: str
    arrays = "q", "k", "v"
    layout = "(batch, heads, length, head_dim)"
    query_axes: Axes = (0, 1, 2, 3)
    key_axes: Axes = (0, 1, 2, 3)
    has_backward = True
    values_are_keys = False
    converts_fp8 = True
    """Whether a call with many queries may copy all of the keys and values to widen them."""
    may_split = True
    may_grow = False
    """Whether a plan for few queries holds for any length of the keys."""

    def views(self, given: Given) -> list[Array]:
        """Q, K and V with four modes."""
        pairs = zip(given.values, (self.query_axes, self.key_axes, self.key_axes), strict=False)
        return [Array(x.dtype, *viewed(x.shape, x.strides, axes), *x[3:]) for x, axes in pairs]

    def check(self, given: Given) -> None:
        """Check the variation's own arguments. Extents may be symbolic."""

    def check_extents(self, given: Given) -> None:
        """Check what `torch.compile` should not guard on."""

    def limits(self, given: Given) -> dict[Index, Any]:
        """How many values each index of a score takes, where the host knows that."""
        q, k, _ = self.views(given)
        return dict(zip(Index, (*q.shape[:3], k.shape[2]), strict=True))

    def ragged_capacity(self, given: Given) -> int | None:
        """The most keys of a sequence, if the sequences' lengths may differ widely."""
        return None

    def sequence_count(self, given: Given) -> int:
        count: int = self.views(given)[0].shape[0]
        return count

    def tile_count(self, given: Given, x: Array, size: int) -> int:
        """How many tiles of `size` rows there are in one head of the view `x`."""
        count: int = cute.ceil_div(x.shape[2], size)
        return count

    def sequences(self, given: Given, tiles: Config, key_tiles: Config | None) -> tuple[Any, Any]:
        """Where the queries and the keys lie. Only a backward pass has `key_tiles`."""
        return Padded("query"), Padded("key")

    def forward_tiles(self, given: Given, machine: Machine, head_dims: tuple[int, int]) -> Config:
        q, k, _ = self.views(given)
        if (queries := q.shape[2]) > decoding.FEW_QUERIES:
            return config.forward(machine, head_dims)
        group = q.shape[1] // k.shape[1]
        grouping = Grouping(group, group) if group > 1 else None
        return decoding.tiles_for(machine, head_dims, queries * group, grouping, 128)

    def backward_tiles(
        self, given: Given, machine: Machine, head_dims: tuple[int, int]
    ) -> tuple[Config, Config]:
        return config.backward_dq(machine, head_dims), config.backward_dkv(machine, head_dims)

    def lists(self, given: Given, tiles: Config, mask: Expression | None, *, of_keys: bool) -> Any:
        """What lists the tiles that a block visits, or None if it visits all that it can see."""
        q, k, _ = self.views(given)
        if not mask or (q.shape[2] <= decoding.FEW_QUERIES and self.may_split):
            return None
        sides = self.sequences(given, tiles, None)
        is_shared = not (depends_on(mask, Index.BATCH) or any(x.has_padding for x in sides))
        own, other = (k, q) if of_keys else (q, k)
        rows = (
            1 if is_shared else q.shape[0],
            q.shape[1] if depends_on(mask, Index.HEAD) else 1,
            self.tile_count(given, own, tiles.rows),
        )
        columns = cute.ceil_div(other.shape[2], tiles.width)
        flags, table = Result(cute.Boolean, (*rows, columns)), table_for(rows, columns)
        return BlockLists(flags, flags, table, (tiles.rows, tiles.width), of_keys)  # type: ignore[arg-type]


def table_for(rows: tuple[int, ...], columns: int) -> Any:
    """The scratch array for `BlockLists.table`."""
    return Result(cute.Int32, (*rows, cute.round_up(1 + columns, 4)))
