"""Latent attention as a variation of paged attention, for any page size and number of queries."""

from __future__ import annotations

import cute
from cute.isa.target import Feature
from cute.kernels.arrays import check_shape
from cute.kernels.fmha import checks, config
from cute.kernels.fmha.arguments import Given
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.operators import Operators
from cute.kernels.fmha.paged import PagedVariation, check_table
from cute.kernels.fmha.paged_cache import KEY_DIM, PAGE, VALUE_DIM
from cute.kernels.fmha.rows import Grouping
from cute.kernels.variants import Machine
from cute.runtime.dlpack import Array


def tile_shape(machine: Machine, rows: int) -> tuple[int, int, int, bool]:
    """For so many `rows`: a tile's rows and keys, its threads, and whether it is transposed."""
    if machine.target.has(Feature.MFMA):  # Q stays in registers, and half a page fills the LDS.
        return 64 if rows > 16 else 16, PAGE // 2, 256, False
    if not config.has_wgmma(machine):
        return 16, PAGE // 2, 128, False
    if rows <= 32:
        return cute.round_up(rows, 16), PAGE, 128, True
    return 64, PAGE, 256, False


def check_arrays(q: Array, pages: Array, table: Array, lengths: Array) -> None:
    checks.check_types(q=q, kv_cache=pages)
    fix = f"join the {VALUE_DIM} latent and the {KEY_DIM - VALUE_DIM} rotary columns."
    for name, array in (("q", q), ("kv_cache", pages)):
        check_shape(name, array, (*array.shape[:-1], KEY_DIM), fix=fix)
    check_table(table, lengths, q.shape[0], pages.shape[1])


class Latent(PagedVariation):
    """The cache has one head, and is passed as both the keys and the values."""

    name, arrays = "latent_attention", ("q", "kv_cache", "v_cache")
    layout = f"(batch, queries, heads, {KEY_DIM}), or a cache of (pages, page_size, {KEY_DIM})"
    key_axes = (0, None, 1, 2)
    allows_negative = values_are_keys = True

    def views(self, given: Given) -> list[Array]:
        q, k, v = super().views(given)
        return [q, k, v._replace(shape=(*v.shape[:3], VALUE_DIM))]

    def check(self, given: Given) -> None:
        check_arrays(given.q, given.kv_cache, given.block_table, given.seq_lens)

    def forward_tiles(self, given: Given, machine: Machine, head_dims: tuple[int, int]) -> Config:
        _, queries, heads, _ = given.q.shape
        rows, width, threads, is_transposed = tile_shape(machine, queries * heads)
        tiles = Config(rows, width, head_dims, threads, is_transposed=is_transposed)
        return tiles._replace(grouping=Grouping(heads, heads))


OPERATORS = Operators(Latent())
