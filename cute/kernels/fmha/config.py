"""Tile sizes and schedules for the kernels that process many queries at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cute
from cute import tile
from cute.isa.target import Feature
from cute.kernels.fmha.rows import Grouping
from cute.kernels.variants import Machine

MAX_HEAD_DIM, LONG_HEAD_DIM = 512, 256
STAGES = 2
DQ_REGISTERS = 64
"""Those of each thread that adds to dQ, which the dK/dV kernel's others give up."""
_PANEL = 64
_WIDTHS = (128, 64, 32, 16)
_REGISTERS_FOR_TILES, _MOST_REGISTERS = 192, 208
_BYTES_BESIDE_TILES = 1024
_MOST_PADDING = 0.04
_LONG_QUERIES = 4096


class Config(NamedTuple):
    """A block owns `rows` queries (or keys), and iterates over `width` keys (or queries) at a time.

    `head_dims` are the padded head dimensions of keys and of values. With `multiprocessors` the
    launch is persistent. `alternate` asks for ping-pong scheduling of the warpgroups.

    With a `grouping`, a tile of queries has all the heads that share a key head. `resident` blocks
    must fit in a multiprocessor. For `is_transposed`, see `online_softmax.gemm`. `partial_sums`
    are those of `OnlineSoftmax`; with 0, they suit the threads. With `looks_ahead`, each
    iteration's Q K^T runs beside the exponentials of the iteration before. With `has_bias_stages`,
    TMA loads the bias as it does the keys. With `adds_dq`, the dK/dV kernel also adds its part to
    dQ. With `holds_queries`, the dQ kernel keeps them in registers. For `sorts_tail`, see
    `scheduling.Grid.own`.
    """

    rows: int
    width: int
    head_dims: tuple[int, int]
    threads: int
    overlap: bool = False
    alternate: bool = False
    multiprocessors: int = 0
    stages: int = STAGES
    resident: int = 0
    grouping: Grouping | None = None
    is_transposed: bool = False
    partial_sums: int = 0
    looks_ahead: bool = False
    adds_dq: bool = False
    has_bias_stages: bool = False
    holds_queries: bool = False
    sorts_tail: bool = False

    @property
    def _has_room_for_dv(self) -> bool:
        values = self.rows * (sum(self.head_dims) + 2.5 * self.width)
        most = _MOST_REGISTERS - self.adds_dq * DQ_REGISTERS // 2
        has_neighbour = self.threads > 128 or self.resident > 1
        return has_neighbour and self.threads == 2 * self.rows and values / self.threads <= most

    @property
    def rounds_weights(self) -> bool:
        """Whether the dK/dV kernel, short of registers, rounds the weights before it starts dP."""
        return self.adds_dq and not self._has_room_for_dv

    @property
    def starts_dv_early(self) -> bool:
        """Whether the dK/dV kernel has the registers to accumulate dV while it computes dS."""
        return self._has_room_for_dv or self.rounds_weights

    def pipelined(self, *bounds: Any) -> Any:
        return tile.pipelined(
            *bounds, stages=self.stages, overlap=self.overlap, alternate=self.alternate
        )


def padded(key_dim: int, value_dim: int) -> tuple[int, int]:
    """The head dimensions, rounded up. Loads fill the padding with zeros, and stores drop it."""
    return cute.round_up(max(key_dim, 1), _PANEL), cute.round_up(max(value_dim, 1), _PANEL)


def has_wgmma(machine: Machine) -> bool:
    return machine.target.has(Feature.WGMMA)


def _fitted(
    machine: Machine, config: Config, kept: int, registers: Callable[[int], float]
) -> Config:
    """`config` with the widest tile that fits.

    `kept` elements of each row stay in shared memory.
    """
    available = machine.target.shared.capacity - _BYTES_BESIDE_TILES
    # Warps that split a row exchange its weights through shared memory.
    exchanged = config.rows * (config.threads > 2 * config.rows)
    # mma.sync takes both operands from registers.
    max_registers = _REGISTERS_FOR_TILES - 32 * (not has_wgmma(machine))
    fitting = (
        width
        for width in _WIDTHS
        if config.width % width == 0
        and 2 * (config.rows * kept + width * (STAGES * sum(config.head_dims) + exchanged))
        <= available
        and config.rows * registers(width) / config.threads <= max_registers
    )
    return config._replace(width=next(fitting, _WIDTHS[-1]))


def _for_mfma(head_dims: tuple[int, int], rows: int, width: int) -> Config:
    """Up to four waves, each with whole rows. The block's own tiles stay in registers."""
    is_long = max(head_dims) > 128
    rows, width = min(rows & -rows, 128 >> is_long), min(width & -width, 64 >> is_long)
    return Config(rows, width, head_dims, min(4 * rows, 256))


def _max_rows(machine: Machine, head_dims: tuple[int, int]) -> int:
    return 128 if has_wgmma(machine) or max(head_dims) <= 128 else 64


def _for_long_heads(machine: Machine, head_dims: tuple[int, int], rows: int, kept: int) -> Config:
    """Above `LONG_HEAD_DIM`, warps split each row. Only Hopper has room for more than 16 rows."""
    config = Config(rows if has_wgmma(machine) else 16, _WIDTHS[1], head_dims, 256)
    config = _fitted(machine, config, kept, lambda _: 0)
    needed = 2 * (config.rows * kept + config.width * STAGES * sum(head_dims))
    return config._replace(stages=STAGES if needed < 0.95 * machine.target.shared.capacity else 1)


def dividing(machine: Machine, config: Config, rows: int, width: int) -> Config:
    """`config` with tiles that divide `rows` and `width`."""
    rows = math.gcd(config.rows, rows)
    threads = max(config.threads * rows // config.rows, machine.target.warp_size)
    return config._replace(rows=rows, width=math.gcd(config.width, width), threads=threads)


def persistent(machine: Machine, config: Config) -> Config:
    """`config` with a persistent launch, if that is faster for tiles of similar cost."""
    if has_wgmma(machine) and not machine.runs_loops and config.rows > 64:
        return config._replace(multiprocessors=machine.multiprocessors)
    return config


def forward(
    machine: Machine, head_dims: tuple[int, int], rows: int = 128, width: int = 128
) -> Config:
    """The configuration of the forward pass. Its tile sizes divide `rows` and `width`."""
    if machine.runs_loops:  # With one partial sum, a single sweep computes and sums the weights.
        rows, width = (min(each & -each, _WIDTHS[0]) for each in (rows, width))
        return Config(rows, width, head_dims, 2 * rows, partial_sums=1)
    if max(head_dims) > LONG_HEAD_DIM:
        return dividing(machine, _for_long_heads(machine, head_dims, 64, head_dims[0]), rows, width)
    if machine.target.has(Feature.MFMA):
        return _for_mfma(head_dims, rows, width)
    rows = min(rows & -rows, _max_rows(machine, head_dims))
    config = Config(rows, width, head_dims, 2 * rows, overlap=True, alternate=max(head_dims) <= 128)
    return _fitted(machine, config, head_dims[0], lambda n: head_dims[1] + 1.5 * n)


def for_short_heads(machine: Machine, config: Config, heads: int, queries: int) -> Config:
    """At head dimension 64, the exponentials take as long as the MMAs, so more must overlap.

    It needs registers that only plain scores leave free. If every query sees every key, there are
    `queries` in each of `heads` heads. Otherwise both are 0.
    """
    if not has_wgmma(machine) or machine.runs_loops or config[:3] != (128, 128, (64, 64)):
        return config
    three = config._replace(rows=192, threads=384)
    four = Config(256, 64, config.head_dims, 512, stages=3)
    for each in (three, four):  # More warpgroups overlap more, if their tiles fill the GPU.
        tiles, needed = cute.ceil_div(queries, each.rows), cute.round_up(queries, config.rows)
        is_full = tiles * each.rows <= (1 + _MOST_PADDING) * needed
        if is_full and heads * tiles >= machine.multiprocessors:
            return each
    return config._replace(overlap=False, looks_ahead=True)


def backward_dq(machine: Machine, head_dims: tuple[int, int]) -> Config:
    """The configuration of the dQ kernel."""
    if max(head_dims) > LONG_HEAD_DIM:
        return _for_long_heads(machine, head_dims, 32, sum(head_dims))
    if machine.target.has(Feature.MFMA):
        return _for_mfma(head_dims, 64, 32)
    rows = 128 if has_wgmma(machine) else 64
    config = Config(rows, _WIDTHS[0], head_dims, 2 * rows)
    if head_dims[0] == LONG_HEAD_DIM and machine.target.has(Feature.MMA_SYNC_F8F6F4):
        config = config._replace(threads=4 * rows)  # Warps split each row, or they would spill.
    return _fitted(machine, config, sum(head_dims), lambda n: head_dims[0] + 2 * n)


def backward_dkv(machine: Machine, head_dims: tuple[int, int]) -> Config:
    """The configuration of the dK/dV kernel. Warps split the rows of large head dimensions."""
    if max(head_dims) > LONG_HEAD_DIM:
        return _for_long_heads(machine, head_dims, 32, sum(head_dims))
    if machine.target.has(Feature.MFMA):
        return _for_mfma(head_dims, 64, 32)
    is_long = sum(head_dims) > 256
    has_room = machine.has_async_mma if is_long else has_wgmma(machine)
    rows = (128 if has_room else 64) // (1 + is_long)
    config = Config(rows, _WIDTHS[0], head_dims, 2 * rows * (1 + is_long))
    return _fitted(machine, config, sum(head_dims), lambda n: sum(head_dims) + 2 * n)


def for_head_dim_128(
    machine: Machine, tiles: tuple[Config, Config], *, has_score_mod: bool, queries: int
) -> tuple[Config, Config]:
    """Faster schedules of the backward pass, if it has Hopper's usual `tiles`.

    A block of keys iterates over so many `queries`, or they are 0 if that is not known. On a short
    loop, two small blocks hide each other's loads and stores. A long one overlaps its own GEMMs.
    """
    (dq, dkv), dims = tiles, (128, 128)
    usual = backward_dq(machine, dims), backward_dkv(machine, dims)
    if not has_wgmma(machine) or machine.runs_loops or tiles != usual:
        return tiles
    if has_score_mod:  # Narrow tiles leave the registers to run the function beside a GEMM.
        dq = dq._replace(width=64, stages=4, overlap=True, holds_queries=True)
    if queries >= _LONG_QUERIES:
        return dq, dkv._replace(stages=3, overlap=True)
    return dq, dkv._replace(rows=64, threads=128, resident=2)


def can_add_dq(machine: Machine, head_dims: tuple[int, int]) -> bool:
    """Whether the dK/dV kernel has the registers to add to dQ too, and gains from that."""
    return has_wgmma(machine) and max(head_dims) <= 128 and not machine.runs_loops


def with_atomics(dkv: Config) -> tuple[Config, Config]:
    """The configurations of the kernels around one that adds to dQ, and of that kernel."""
    return Config(64, 0, dkv.head_dims, 256), dkv._replace(width=64, adds_dq=True)
