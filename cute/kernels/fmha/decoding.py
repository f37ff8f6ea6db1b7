"""Tile sizes and split-KV for calls with few queries, whose time goes into reading the keys."""

from __future__ import annotations

import cute
from cute.kernels.fmha import config
from cute.kernels.fmha.config import Config
from cute.kernels.fmha.rows import Grouping
from cute.kernels.variants import Machine

FEW_QUERIES = 64
MMA_ROWS = 16
_THREADS, _WGMMA_ROWS, _MOST_TRANSPOSED = 128, 64, 32
_STAGE_ELEMENTS, _BYTES_BESIDE_TILES = 16384, 2048
_INVARIANT_SPLITS, _INVARIANT_KEYS = 32, 512
_LEAST_KEYS, _LEAST_KEYS_WHEN_BUSY, _SPLITS_WHEN_BUSY = 256, 2048, 8
_LONG_KEYS = 4096


def tiles_for(
    machine: Machine, head_dims: tuple[int, int], rows: int, grouping: Grouping | None, width: int
) -> Config:
    """The configuration for `rows` pairs of a query and a head. Its width divides `width`."""
    if rows > _MOST_TRANSPOSED:
        tiles = config.forward(machine, head_dims, 64 if rows <= 64 else 128, width)
        return tiles._replace(grouping=grouping)
    rows, columns = cute.round_up(max(rows, 1), MMA_ROWS), sum(head_dims)
    rows = MMA_ROWS if max(head_dims) > config.LONG_HEAD_DIM else rows
    capacity = machine.target.shared.capacity

    def size(keys: int) -> int:
        elements = rows * (head_dims[0] + keys) + config.STAGES * keys * columns
        return 2 * elements + _BYTES_BESIDE_TILES

    fitting = (
        keys
        for keys in (128, 64, 32)
        if width % keys == 0
        and size(keys) <= capacity
        and (keys <= _WGMMA_ROWS or keys * columns <= _STAGE_ELEMENTS)
    )
    keys = next(fitting, MMA_ROWS)
    is_transposed = config.has_wgmma(machine) and keys >= _WGMMA_ROWS
    return Config(
        rows,
        keys,
        head_dims,
        _THREADS,
        resident=min(capacity // size(keys), 3 if rows == MMA_ROWS else 2) * is_transposed,
        grouping=grouping,
        is_transposed=is_transposed,
    )


def splits_for(
    machine: Machine,
    tiles: Config,
    blocks: int,
    queries: int,
    capacity: int,
    *,
    is_ragged: bool,
    is_gathered: bool,
) -> tuple[int, int]:
    """Into how many parts to split the keys at most, and the fewest keys of a part.

    There are `blocks` without a split. For few queries, the `capacity` of keys counts only if the
    batch `is_ragged`: one request may then be much longer than the others. One block in
    each multiprocessor saturates memory with TMA, but it takes several if keys are gathered.
    """
    resident = machine.multiprocessors * max(tiles.resident * is_gathered, 1)
    if queries > FEW_QUERIES:
        return resident // blocks if capacity >= _LONG_KEYS else 1, _LONG_KEYS // 4
    most = max(resident // blocks, 1)
    if not is_ragged or capacity <= _LONG_KEYS:
        return most, _LEAST_KEYS
    least = min(_LEAST_KEYS_WHEN_BUSY * blocks // resident, _LEAST_KEYS_WHEN_BUSY)
    return max(most, _SPLITS_WHEN_BUSY), max(least, _LEAST_KEYS)


def invariant_splits(queries: int) -> tuple[int, int]:
    """As `splits_for`, but whatever the rest of the batch and the machine are."""
    return max(_INVARIANT_SPLITS // queries, 1), _INVARIANT_KEYS
