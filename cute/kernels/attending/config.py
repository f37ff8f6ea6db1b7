"""The tiles of the kernels that take many queries at a time, and the order of their blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cute
from cute import arch, tile
from cute.isa.target import Feature
from cute.kernels.variants import Machine

MAX_SIZE = 256
STAGES = 2
_PANEL = 64
_WIDTHS = (128, 64, 32, 16)
_REGISTERS_FOR_TILES = 192
_BYTES_BESIDE_TILES = 1024


class Config(NamedTuple):
    """A block owns `rows` queries, or keys, and walks through the others `width` at a time.

    `sizes` are those of keys and of values, rounded up. With `multiprocessors` it is persistent.
    """

    rows: int
    width: int
    sizes: tuple[int, int]
    threads: int
    overlap: bool = False
    alternate: bool = False
    multiprocessors: int = 0

    def turns(self, count: Any) -> Any:
        return tile.pipelined(count, stages=STAGES, overlap=self.overlap, alternate=self.alternate)


def padded(key_size: int, value_size: int) -> tuple[int, int]:
    """Loads fill the rest with zeros, and stores drop it."""
    return cute.round_up(max(key_size, 1), _PANEL), cute.round_up(max(value_size, 1), _PANEL)


def has_wgmma(machine: Machine) -> bool:
    return machine.target.has(Feature.WGMMA)


def _fitted(
    machine: Machine, config: Config, kept: int, registers: Callable[[int], float]
) -> Config:
    """With the widest step that fits. Each row has `kept` elements in shared memory throughout."""
    room = machine.target.shared.capacity - _BYTES_BESIDE_TILES
    # Warps that split a row pass its weights to each other.
    passed = config.rows * (config.threads > 2 * config.rows)
    # mma.sync takes both operands from registers.
    most = _REGISTERS_FOR_TILES - 32 * (not has_wgmma(machine))
    fitting = (
        width
        for width in _WIDTHS
        if config.width % width == 0
        and 2 * (config.rows * kept + width * (STAGES * sum(config.sizes) + passed)) <= room
        and config.rows * registers(width) / config.threads <= most
    )
    return config._replace(width=next(fitting, _WIDTHS[-1]))


def _most_rows(machine: Machine, sizes: tuple[int, int]) -> int:
    return 128 if has_wgmma(machine) or max(sizes) <= 128 else 64


def forward(machine: Machine, sizes: tuple[int, int], rows: int = 128, width: int = 128) -> Config:
    """Its tiles divide `rows` and `width`."""
    rows = min(rows & -rows, _most_rows(machine, sizes))
    config = Config(rows, width, sizes, 2 * rows, overlap=True, alternate=max(sizes) <= 128)
    return _fitted(machine, config, sizes[0], lambda n: sizes[1] + 1.5 * n)


def for_queries(machine: Machine, sizes: tuple[int, int]) -> Config:
    """For their gradient."""
    rows = 128 if has_wgmma(machine) else 64
    config = Config(rows, _WIDTHS[0], sizes, 2 * rows)
    return _fitted(machine, config, sum(sizes), lambda n: sizes[0] + 2 * n)


def for_keys(machine: Machine, sizes: tuple[int, int]) -> Config:
    """For their gradient and that of the values. Warps split long rows of those."""
    is_long = sum(sizes) > 256
    rows = (128 if has_wgmma(machine) else 64) // (1 + is_long)
    config = Config(rows, _WIDTHS[0], sizes, 2 * rows * (1 + is_long))
    return _fitted(machine, config, sum(sizes), lambda n: sum(sizes) + 2 * n)


def grid(config: Config, x: cute.Tensor) -> Any:
    batch, heads, length, _ = x.shape
    return cute.Int64(batch) * heads * cute.ceil_div(length, config.rows)


def place(config: Config, x: cute.Tensor, *, last_first: bool = True) -> tuple[Any, Any, Any]:
    """The batch, head and first row of this block's tile of `x`.

    A head's tiles are neighbours, and so share L2. Those with the most causal work start first.
    """
    number, count = arch.block_idx()[0], cute.Int32(cute.ceil_div(x.shape[2], config.rows))
    if config.multiprocessors:
        number = _paired(number, config.multiprocessors)
    head, rank = number // count, number % count
    if config.multiprocessors:  # From both ends in turn.
        rank = tile.where(rank % 2 == 0, rank // 2, count - 1 - rank // 2)
    block = count - 1 - rank if last_first else rank
    return head // x.shape[1], head % x.shape[1], block * config.rows


def _paired(number: Any, resident: int) -> Any:
    """A persistent block takes every `resident`-th number. This gives it 2 i, and then 2 i + 1.

    So causal work is even. The last round may have too few for all the blocks to take two.
    """
    first = number // (2 * resident) * (2 * resident)
    at, count = number - first, tile.minimum(arch.grid_dim()[0] - first, 2 * resident)
    evens, odds = (count + 1) // 2, tile.maximum(count // 2, 1)
    odd = (at - evens + tile.maximum(count - resident, 0)) % odds
    return first + tile.where(at < evens, 2 * at, 2 * odd + 1)
