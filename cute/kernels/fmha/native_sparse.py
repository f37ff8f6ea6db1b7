"""`native_sparse_attention`: a tile holds one query, in the heads that share a key head."""

from __future__ import annotations

import math
from typing import Any

import cute
from cute.kernels.arrays import ArrayLike, ArrayT, Result, check_rank, check_shape, check_type
from cute.kernels.fmha import arguments, checks, config, decoding
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.decoding import MMA_ROWS
from cute.kernels.fmha.expressions import Expression
from cute.kernels.fmha.operators import Operators
from cute.kernels.fmha.rows import MAX_LENGTH, Grouping
from cute.kernels.fmha.selections import Selections, Selectors
from cute.kernels.fmha.variation import Variation
from cute.kernels.variants import Machine

_WIDTH = 64


class NativeSparse(Variation):
    name, may_split = "native_sparse_attention", False
    parameters = "Tensor block_indices, int block"

    def check(self, given: Given) -> None:
        q, k, v, indices = given.values[:4]
        checks.check_batch(q, k, v)
        check_rank("block_indices", indices, [4], "(batch, heads of k, queries, selected blocks)")
        check_type("block_indices", indices, checks.INDICES)
        shape, fix = (*k.shape[:2], q.shape[2]), "give each query a row for each head of `k`."
        check_shape("block_indices", indices, (*shape, indices.shape[3]), fix=fix)

    def check_extents(self, given: Given) -> None:
        _, _, queries, selected = given.block_indices.shape
        if queries * max(selected, self._grouping(given).rows) > MAX_LENGTH:
            raise cute.ArgumentError(
                f"`block_indices` has the shape {given.block_indices.shape}",
                fix="pass the queries in parts.",
            )

    def _grouping(self, given: Given) -> Grouping:
        group = max(given.q.shape[1] // given.k.shape[1], 1)
        return Grouping(group, cute.round_up(group, MMA_ROWS))

    def forward_tiles(self, given: Given, machine: Machine, head_dims: tuple[int, int]) -> Config:
        width = math.gcd(given.block, _WIDTH)
        return decoding.tiles_for(machine, head_dims, MMA_ROWS, self._grouping(given), width)

    def backward_tiles(
        self, given: Given, machine: Machine, head_dims: tuple[int, int]
    ) -> tuple[Config, Config]:
        (dq, dkv), tiles = (
            super().backward_tiles(given, machine, head_dims),
            self.forward_tiles(given, machine, head_dims),
        )
        dq = Config(MMA_ROWS, math.gcd(dq.width, tiles.width), head_dims, tiles.threads)
        dkv = config.dividing(machine, dkv, given.block, MMA_ROWS)
        return dq._replace(grouping=tiles.grouping), dkv._replace(grouping=tiles.grouping)

    def lists(self, given: Given, tiles: Config, mask: Expression | None, *, of_keys: bool) -> Any:
        selections = Selections(given.passed("block_indices"), given.block)
        if not of_keys:
            return selections
        *heads, queries, selected = given.block_indices.shape
        blocks = cute.ceil_div(given.k.shape[2], given.block)
        shapes = (*heads, queries * selected), (*heads, blocks, 2)
        return Selectors(selections, *(Result(cute.Int32, shape) for shape in shapes))  # type: ignore[arg-type]


_OPERATORS = Operators(NativeSparse())


def native_sparse_attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    block_indices: ArrayLike,
    causal: bool = True,
    *,
    block: int = 64,
    scale: float | None = None,
    return_lse: bool = False,
    out: ArrayT | None = None,
) -> ArrayT | Any:
    """Compute `attention` in which each query sees only the blocks of keys that it has selected.

    Args:
        q: The queries, as for `attention`.
        k: The keys, likewise.
        v: The values, likewise.
        block_indices: Integers, (batch, heads of `k`, queries, selected blocks): heads of `q` that
            share one of `k` share its selection. Index i stands for the keys from ``i * block`` on.
            One that is out of range, such as -1, selects nothing. A repeated one counts twice.
        causal: Hide the keys after a query's position. The last query's position is the last key.
        block: How many keys a block has, a multiple of 16.
        scale: It multiplies the scores; by default, ``head_dim ** -0.5``.
        return_lse: Also return the log-sum-exp of each query's scores.
        out: An array to write the result to.

    Returns:
        As for `attention`, with gradients. A query that sees no key gives zeros.

    Raises:
        ArgumentError: If a type, a shape or an option is wrong.
    """
    own = block_indices, checks.block_extent(block)
    return _OPERATORS((q, k, v, *own, *arguments.shared(q, causal, scale, True)), return_lse, out)
