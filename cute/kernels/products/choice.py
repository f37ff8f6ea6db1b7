"""Choosing a product's tile shape and split, from a model of how long each would take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import cute
from cute import ceil_div
from cute.isa.target import Feature
from cute.kernels.products.config import Config, Split, Tiling
from cute.kernels.variants import Machine
from cute.runtime.dlpack import Array

_ROW_BYTES = 128
"""Of a step along K: the widest that TMA swizzles."""
_PANEL = 64
_STORE_BYTES, _BARRIER_BYTES = 16 << 10, 2 << 10
_MOST_STAGES = 8
_LARGE_BYTES = 24 << 20
_LOOP_TILE = 256, 256, 128
_PARTS = (2, 3, 4, 6, 8, 12, 16, 32, 64)

# Fitted to an H100's times for many bf16 tilings of 18 shapes, and int4 tilings of 17.
# The costs of storing were fitted to an H200's, for 60 shapes. The rates of other types
# are estimates. Only ratios matter, so other GPUs use them too. `benchmarks/gemm_configs.py`
# compares the model's choices with the best.
# A multiprocessor's rates, for each nanosecond
_PRODUCTS = {8: 7400, 16: 3700, 32: 1850}
_PLAIN_PRODUCTS = 250
_SHARED_BYTES = 270
_LOADED_BYTES = 112
_STORED_BYTES = 92
_MEMORY_BYTES = 21
_SUMMED_BYTES = 14
_UNPACKED_WEIGHTS = 80
# Nanoseconds
_TILE_START = 300
_CLUSTER_START = 530
_CLUSTER_STEP = 190
_SECOND_KERNEL = 1300
_NARROW_STORE = 60
_UNHIDDEN_STORES = 500
# Factors
_MOVING_SHOWS = 0.1
_STRADDLING = 2
_ACROSS_ROWS = 2.5
_UNEVEN = 1.01
_IN_STEP = 1.02
"""In a single wave all loads come from memory, and a cluster waits for its slowest block's."""
_OVERLAP = 3.5
_WAITING = 0.2
"""A warpgroup waits at the start and end of each step. Only other warpgroups overlap that."""
_DISPLACED_BYTES = 12 << 20


class Kind(NamedTuple):
    """All that decides which configurations can run.

    `dtype` is what is multiplied. With `is_packed`, B has 4 bits. Along M and K, a tile divides
    `block`. If `is_ragged_in_m`, only the GPU knows which rows belong together. If it
    `needs_registers`, a second tile is held beside the sums.
    """

    dtype: type[cute.Numeric]
    promotes: bool = False
    needs_registers: bool = False
    is_packed: bool = False
    block: tuple[int, int] = (0, 0)
    is_ragged_in_m: bool = False


class Problem(NamedTuple):
    """`batch` products of (M, N, K), of which the fraction `density` is computed.

    `straddling` names those of "a" and "b" whose rows do not start on lines of L2, and `along_k`
    those that are known to be contiguous along K.
    """

    kind: Kind
    shape: tuple[int, int, int]
    batch: int = 1
    out_is_by_columns: bool = False
    density: float = 1
    straddling: str = ""
    along_k: str = ""


def straddling(**operands: Array) -> str:
    return "".join(
        name
        for name, x in operands.items()
        if max(map(abs, x.strides[-2:])) * x.dtype.memory_bits // 8 % _ROW_BYTES
    )


def choose(problem: Problem, machine: Machine) -> Tiling:
    """The one place where a product's configuration is decided."""
    if machine.runs_loops:
        return Tiling(_config_of_loops(problem, machine))
    return min(options(problem, machine), key=lambda each: nanoseconds(problem, each))


def _config_of_loops(problem: Problem, machine: Machine) -> Config:
    """A core copies each step's operands, which large tiles repay. Padding costs full price."""
    kind, pairs = problem.kind, zip(problem.shape, _LOOP_TILE, strict=True)
    m, n, k = (min(max(1 << (extent - 1).bit_length(), 16), most) for extent, most in pairs)
    m, k = gcd(kind.block[0], m), _LOOP_TILE[2] if kind.is_packed else gcd(kind.block[1], k)
    return Config((m, n, k), 1, 128, machine.multiprocessors, is_transposed=kind.is_packed)


def options(problem: Problem, machine: Machine) -> Iterator[Tiling]:
    for config in configs(problem.kind, machine):
        # Any other would get a narrow swizzle, and so small boxes from TMA.
        if _is_uneven(config) and "ba"[config.is_transposed] not in problem.along_k:
            continue
        hinted = with_hints(problem, config)
        yield from (Tiling(hinted, split) for split in splits(problem, config))


def _is_uneven(config: Config) -> bool:
    """Whether the tensor cores' columns end inside a panel, other than the first."""
    columns = config.tile[not config.is_transposed]
    return columns > _PANEL and columns % _PANEL != 0


def with_hints(problem: Problem, config: Config) -> Config:
    """An operand that is read once, and would fill much of L2, is to displace nothing there."""
    sizes = _step_bytes(problem.kind, problem.shape)
    covered = [
        a * b >= x for a, b, x in zip(config.tile, config.cluster, problem.shape, strict=False)
    ]
    uses = zip("ab", sizes, covered[::-1], strict=True)
    passing = (
        name for name, size, is_once in uses if is_once and problem.batch * size > _LARGE_BYTES
    )
    config = config._replace(passing="".join(passing))
    # Sparse rows differ in their work, and each reads little of B, so more of them should share it.
    return config if problem.density == 1 else config._replace(band=32, is_persistent=False)


def _shapes(kind: Kind, has_wgmma: bool) -> list[tuple[int, int]]:
    """As the tensor cores see a tile: each four warps take 64 rows, and all of the columns."""
    narrow = [(128, 64), (64, 64), (128, 32), (64, 32), (128, 16), (64, 16)]
    if kind.dtype is cute.Float32:
        return [(128, 128), (64, 64), (64, 16)]
    if kind.is_packed or not has_wgmma:
        return [(128, 128), *narrow]
    widest = 192 if kind.needs_registers else 256
    wide = [(128, columns) for columns in range(widest, 64, -16)]
    # Three warpgroups have registers for the sums and little else.
    return [*wide, *narrow, *[(192, 192)] * (kind == Kind(kind.dtype))]


@cache
def configs(kind: Kind, machine: Machine) -> list[Config]:
    has_wgmma = machine.target.has(Feature.WGMMA)
    found = []
    for (rows, columns), is_transposed in product(_shapes(kind, has_wgmma), (False, True)):
        m, n = (columns, rows) if is_transposed else (rows, columns)
        if kind.block[0] % m or (kind.is_packed and not is_transposed):
            continue
        clusters = [(1, 1)]
        if has_wgmma and rows >= 128 and columns >= 64 and not kind.is_packed:
            # Blocks share B only if they take the same steps, and the same matrix of it.
            clusters += [(1, 2), *[(2, 1)] * (not kind.block[0] and not kind.is_ragged_in_m)]
        found += [configured(kind, machine, (m, n), is_transposed, each) for each in clusters]
    return [each for each in found if each.stages > 1]


def configured(
    kind: Kind,
    machine: Machine,
    shape: tuple[int, int],
    is_transposed: bool,
    cluster: tuple[int, int] = (1, 1),
    blocks: int = 1,
    depth: int | None = None,
) -> Config:
    """With as many stages as fit. Small tiles take deeper steps, as each step has a fixed cost."""
    (m, n), has_wgmma = shape, machine.target.has(Feature.WGMMA)
    if kind.is_packed:
        depth = depth or (256 if m <= (64 if has_wgmma else 32) else 128)
    else:
        is_small = m + n <= 128 and not kind.promotes and kind.dtype is not cute.Float32
        depth = depth or gcd(kind.block[1], (1 + is_small) * _ROW_BYTES * 8 // kind.dtype.width)
    stage = sum(_step_bytes(kind, (m, n, depth))) + 16 * n * kind.is_packed
    room = machine.target.shared.capacity // blocks - _BARRIER_BYTES - min(_STORE_BYTES, 4 * m * n)
    most = _MOST_STAGES if has_wgmma else _MOST_STAGES // 2
    threads = 2 * (n if is_transposed else m)
    stages, multiprocessors = min(room // stage, most), machine.multiprocessors
    return Config(
        (m, n, depth), stages, threads, multiprocessors, cluster, is_transposed, blocks=blocks
    )


def _step_bytes(kind: Kind, shape: tuple[int, int, int]) -> tuple[int, int]:
    (m, n, k), bits = shape, kind.dtype.width
    return m * k * bits // 8, n * k * (4 if kind.is_packed else bits) // 8


def _patches(problem: Problem, config: Config) -> tuple[int, int]:
    """How many clusters the result takes, and how many run at once."""
    (m, n, _), (tile_m, tile_n, _), (down, across) = problem.shape, config.tile, config.cluster
    count = problem.batch * -(-m // (tile_m * down)) * -(-n // (tile_n * across))
    return count, max(config.multiprocessors * config.blocks // (down * across), 1)


def splits(problem: Problem, config: Config) -> Iterator[Split | None]:
    """None, and the ways to spread the last wave's tiles over the multiprocessors."""
    yield None
    patches, at_once = _patches(problem, config)
    left, steps = patches % at_once, ceil_div(problem.shape[2], config.tile[2])
    for parts in _PARTS if left and not problem.kind.is_ragged_in_m else ():
        if left * parts <= 2 * at_once and parts <= steps:
            yield Split(left * prod(config.cluster), parts)


def _step_nanoseconds(problem: Problem, config: Config) -> float:
    """The slowest of multiplying, reading shared memory, and loading from L2."""
    (m, n, k), (down, across), kind = config.tile, config.cluster, problem.kind
    a, b = _step_bytes(kind, config.tile)
    rate: float = _PRODUCTS[kind.dtype.width]
    if kind.dtype is cute.Float32:  # A thread reads a row and a column for its square of sums.
        rate = _PLAIN_PRODUCTS / (1 + 4 * (config.threads / (m * n)) ** 0.5)
    reread = (a if config.is_transposed else b) * (config.threads // 128 - 1)
    in_a, in_b = (_STRADDLING if name in problem.straddling else 1 for name in "ab")
    loading = (a * in_a / across + b * in_b / down) / _LOADED_BYTES
    reading = (2 * (a + b) + reread) / _SHARED_BYTES
    unpacking, warpgroups = n * k * kind.is_packed / _UNPACKED_WEIGHTS, config.threads / 128
    hidden, multiplying = sorted((unpacking, m * n * k / rate))
    multiplying += (hidden + _WAITING * unpacking) / (warpgroups * config.blocks)
    slowest = max(multiplying, reading, loading, _CLUSTER_STEP * (down * across > 1))
    # Moving data takes power even while it is hidden, and the clock pays for that.
    alone = slowest + _MOVING_SHOWS * (loading + reading)
    return alone * config.blocks


def _memory_nanoseconds(problem: Problem, config: Config) -> float:
    """What L2 keeps displaces lines that must first be written back."""
    sizes = [problem.batch * each for each in _step_bytes(problem.kind, problem.shape)]
    kept = sum(size for name, size in zip("ab", sizes, strict=True) if name not in config.passing)
    moved = sum(sizes) + min(kept, _DISPLACED_BYTES)
    return moved / (_MEMORY_BYTES * config.multiprocessors)


def _further_storing(config: Config, waves: int, steps: int) -> float:
    """Each step hides one store of the tile before, if there are registers for it to wait in."""
    earlier, columns = max(waves - 1, 0), config.tile[not config.is_transposed]
    if _is_uneven(config):
        stores = columns // gcd(columns, _PANEL)
        return _NARROW_STORE * (stores + earlier * max(stores - steps, 0))
    return _UNHIDDEN_STORES * earlier * (config.threads > 256)


def nanoseconds(problem: Problem, tiling: Tiling) -> float:
    """Leaving out the launch."""
    config, split = tiling
    (m, n, k), (patches, at_once) = config.tile, _patches(problem, config)
    steps, step = -(-problem.shape[2] // k), _step_nanoseconds(problem, config) * problem.density
    # Stores across the tensor cores' rows are narrower.
    stored = 2 * m * n * (1 if config.is_transposed == problem.out_is_by_columns else _ACROSS_ROWS)
    waves = patches // at_once if split else -(-patches // at_once)
    busy = waves * (_TILE_START + steps * step + stored / _STORED_BYTES)
    after: float = _CLUSTER_START * (prod(config.cluster) > 1)
    if split:
        piece = _TILE_START + -(-steps // split.parts) * step + 4 * m * n / _STORED_BYTES
        busy += piece * -(-(patches % at_once) * split.parts // at_once)
        summed = 4 * m * n * split.tiles * split.parts
        after += _SECOND_KERNEL + summed / (_SUMMED_BYTES * config.multiprocessors)
    busy *= _UNEVEN if _is_uneven(config) else 1
    busy += _further_storing(config, waves, steps)
    busy *= _IN_STEP if prod(config.cluster) > 1 and patches <= at_once else 1
    # They overlap, but not perfectly.
    waiting = _memory_nanoseconds(problem, config)
    return (busy**_OVERLAP + waiting**_OVERLAP) ** (1 / _OVERLAP) + after  # type: ignore[no-any-return]
