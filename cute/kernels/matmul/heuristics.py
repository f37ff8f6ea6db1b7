"""Choosing a GEMM's tile shape and split-K from a cost model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import product
from math import gcd, isqrt, prod
from typing import NamedTuple

import cute
from cute import ceil_div
from cute.isa.target import Feature
from cute.kernels.matmul import short_list_costs
from cute.kernels.matmul.config import Config, SplitK, Tiling
from cute.kernels.matmul.costs import Costs, costs_for
from cute.kernels.matmul.short_list import FEW_TOKENS, ROW_COUNTS, ROW_STEP, SHORT_LIST, Entry
from cute.kernels.variants import Machine
from cute.runtime.dlpack import Array

_ROW_BYTES = 128
"""The bytes of a tile's row along K: the widest that TMA swizzles."""
_PANEL = 64
_STORE_BYTES, _BARRIER_BYTES = 16 << 10, 2 << 10
_MAX_STAGES = 8
_LARGE_BYTES = 24 << 20
_CPU_PACKED_DEPTH = 128
_WORD_BYTES = 4
_MFMA_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64), (64, 16))
_SPLIT_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32, 64)


class GemmKind(NamedTuple):
    """The properties of a GEMM that decide which configurations can run.

    `dtype` is the type that is multiplied. With `is_packed`, B has `packed_bits` and is converted
    in registers, and `group_arrays` hold its scales and zero points. Along M and K, a tile divides
    `block`, and along N `block_columns`. If `is_ragged_in_m`, only the GPU knows which rows belong
    together. If it `needs_registers`, a second tile is live beside the accumulator. If it
    `accumulates`, the result is added to an array of its shape. If it `is_gated`, half of a tile's
    columns come from each of two matrices.
    """

    dtype: type[cute.Numeric]
    promotes: bool = False
    needs_registers: bool = False
    is_packed: bool = False
    block: tuple[int, int] = (0, 0)
    is_ragged_in_m: bool = False
    accumulates: bool = False
    is_gated: bool = False
    packed_bits: int = 4
    group_arrays: int = 1
    block_columns: int = 0


class Problem(NamedTuple):
    """`batch` GEMMs of (M, N, K), of which the fraction `density` is computed.

    `unaligned` names those of "a" and "b" whose rows do not start on lines of L2, and `along_k`
    those that are known to be contiguous along K. If it `has_few_binaries`, its tiling comes from
    a short list where there is one. A tile's columns are a multiple of `column_unit`.
    """

    kind: GemmKind
    shape: tuple[int, int, int]
    batch: int = 1
    out_is_column_major: bool = False
    density: float = 1
    unaligned: str = ""
    along_k: str = ""
    has_few_binaries: bool = False
    column_unit: int = 1


def unaligned(**operands: Array) -> str:
    return "".join(
        name
        for name, x in operands.items()
        if max(map(abs, x.strides[-2:])) * x.dtype.memory_bits // 8 % _ROW_BYTES
    )


def choose(problem: Problem, machine: Machine) -> Tiling:
    """The one place where a GEMM's configuration is decided."""
    if machine.runs_loops:
        return Tiling(_cpu_config(problem, machine))
    has_list = machine.target.has(Feature.WGMMA) and problem.kind.dtype.width == 16
    if problem.has_few_binaries and has_list:
        return _choose_listed(problem, machine)
    costs = costs_for(machine.target)
    return min(options(problem, machine), key=lambda each: nanoseconds(problem, each, costs))


def _cpu_config(problem: Problem, machine: Machine) -> Config:
    """A packed tile of B takes up to a quarter of L2, and so does the accumulator.

    Large tiles amortize the packing, but padding is computed in full.
    """
    kind, words = problem.kind, machine.caches.l2 // 4 // _WORD_BYTES
    side = 1 << isqrt(words).bit_length() - 1
    limits = side, side, side * (2 if kind.dtype is cute.BFloat16 else 1)
    pairs = zip(problem.shape, limits, strict=True)
    m, n, k = (min(max(1 << (extent - 1).bit_length(), 16), limit) for extent, limit in pairs)
    m, k = gcd(kind.block[0], m), _CPU_PACKED_DEPTH if kind.is_packed else gcd(kind.block[1], k)
    n = max(gcd(kind.block_columns, n), problem.column_unit)
    return Config((m, n, k), 1, 128, machine.multiprocessors, is_transposed=kind.is_packed)


def options(problem: Problem, machine: Machine) -> Iterator[Tiling]:
    for config in filter(partial(_suits, problem), configs(problem.kind, machine)):
        hinted = with_hints(problem, config)
        yield from (Tiling(hinted, split) for split in splits(problem, config))


@cache
def _choose_listed(problem: Problem, machine: Machine) -> Tiling:
    """With many tokens, the weight is mostly read from L2, as the general model has it."""
    found = [x for entry in SHORT_LIST for x in _listed_options(problem, machine, entry)]
    if problem.shape[0] > FEW_TOKENS:
        fixed, costs = (x for x in found if not x.config.takes_rows), costs_for(machine.target)
        return min(fixed, key=lambda each: nanoseconds(problem, each, costs))
    others = problem.unaligned, problem.kind.accumulates
    return min(found, key=lambda each: short_list_costs.nanoseconds(problem.shape, each, *others))


def _listed_options(problem: Problem, machine: Machine, entry: Entry) -> Iterator[Tiling]:
    config = _listed_config(problem.kind, machine, entry)
    if not _suits(problem, config):
        return
    for rows in _row_counts(problem.shape[0], config) if entry.takes_rows else [0]:
        found = splits(problem, Tiling(config, rows=rows).as_run) if entry.is_split else [None]
        yield from (Tiling(config, x, rows) for x in found if bool(x) == entry.is_split)


@cache
def _listed_config(kind: GemmKind, machine: Machine, entry: Entry) -> Config:
    config = configured(kind, machine, entry.tile, entry.takes_rows, entry.cluster)
    return config._replace(takes_rows=entry.takes_rows, evict_first="b" * entry.takes_rows)


def _row_counts(tokens: int, config: Config) -> Iterable[int]:
    """For each number of tiles that runs together, the fewest rows with which they cover M."""
    counts = range(config.tile[0], 0, -ROW_STEP)[:ROW_COUNTS]
    by_tiles = {-(-tokens // rows): rows for rows in counts}
    return (rows for tiles, rows in by_tiles.items() if tiles <= config.group_m)


def _suits(problem: Problem, config: Config) -> bool:
    # Any other would get a narrow swizzle, and so small boxes from TMA, or could not skip rows.
    needs_k = _is_uneven(config) or config.takes_rows
    loads_well = not needs_k or "ba"[config.is_transposed] in problem.along_k
    # An epilogue that mixes columns takes a transposed tile through shared memory.
    can_mix = not config.is_transposed or 4 * prod(config.tile[:2]) <= _STORE_BYTES
    is_whole = problem.column_unit == 1 or (can_mix and config.tile[1] % problem.column_unit == 0)
    return loads_well and is_whole


def _is_uneven(config: Config) -> bool:
    """Whether the tensor cores' columns end inside a panel, other than the first."""
    columns = config.tile[not config.is_transposed]
    return columns > _PANEL and columns % _PANEL != 0


def with_hints(problem: Problem, config: Config) -> Config:
    """Add cache hints: evict first an operand that is read once and would fill much of L2."""
    sizes = _step_bytes(problem.kind, problem.shape)
    covered = [
        a * b >= x for a, b, x in zip(config.tile, config.cluster, problem.shape, strict=False)
    ]
    uses = zip("ab", sizes, covered[::-1], strict=True)
    evict_first = (
        name for name, size, is_once in uses if is_once and problem.batch * size > _LARGE_BYTES
    )
    config = config._replace(evict_first="".join(evict_first))
    # Sparse rows differ in their work, and each reads little of B, so more of them should share it.
    return config if problem.density == 1 else config._replace(group_m=32, is_persistent=False)


def _shapes(kind: GemmKind, has_async_mma: bool) -> list[tuple[int, int]]:
    """Tile shapes as the MMA sees them: each warpgroup takes 64 rows, and all of the columns."""
    narrow = [(128, 64), (64, 64), (128, 32), (64, 32), (128, 16), (64, 16)]
    if kind.dtype is cute.Float32:
        return [(128, 128), (64, 64), (64, 16)]
    if kind.is_gated:
        return [(128, 256), (128, 128), (128, 64), (128, 32), (128, 16)][not has_async_mma :]
    if kind.is_packed or not has_async_mma:
        return [(128, 128), *narrow]
    widest = 192 if kind.needs_registers else 256
    wide = [(128, columns) for columns in range(widest, 64, -16)]
    # Three warpgroups have registers for the accumulator and little else.
    return [*wide, *narrow, *[(192, 192)] * (kind == GemmKind(kind.dtype))]


@cache
def configs(kind: GemmKind, machine: Machine) -> list[Config]:
    if machine.target.has(Feature.MFMA):
        return _mfma_configs(kind, machine)
    has_async_mma = machine.has_async_mma
    found = []
    for (rows, columns), is_transposed in product(_shapes(kind, has_async_mma), (False, True)):
        m, n = (columns, rows) if is_transposed else (rows, columns)
        if kind.block[0] % m or kind.block_columns % n or (kind.is_packed and not is_transposed):
            continue
        if kind.is_gated and is_transposed != (columns < 128):
            continue
        clusters = [(1, 1)]
        if has_async_mma and rows >= 128 and columns >= 64 and not kind.is_packed:
            # Blocks share B only if they take the same steps, and the same matrix of it.
            clusters += [(1, 2), *[(2, 1)] * (not kind.block[0] and not kind.is_ragged_in_m)]
        found += [configured(kind, machine, (m, n), is_transposed, each) for each in clusters]
    return [each for each in found if each.stages > 1]


def _mfma_configs(kind: GemmKind, machine: Machine) -> list[Config]:
    """Four waves, one for each SIMD. The second stage is in registers, so LDS holds only one."""
    depth = _ROW_BYTES * 8 // kind.dtype.width
    k = 128 if kind.is_packed else gcd(kind.block[1], depth)
    return [
        Config(
            (m, n, k),
            2,
            256,
            machine.multiprocessors,
            is_transposed=kind.is_packed,
            is_persistent=False,
        )
        for m, n in _MFMA_TILES
        if kind.block[0] % m == 0 and n >> kind.is_gated >= 16
    ]


def configured(
    kind: GemmKind,
    machine: Machine,
    shape: tuple[int, int],
    is_transposed: bool,
    cluster: tuple[int, int] = (1, 1),
    blocks: int = 1,
    depth: int | None = None,
) -> Config:
    """A configuration with as many stages as fit.

    Small tiles are deeper along K, as each iteration has a fixed cost.
    """
    (m, n), has_async_mma = shape, machine.has_async_mma
    if kind.is_packed:
        depth = depth or (1024 if m <= (64 if has_async_mma else 32) else 512) // kind.packed_bits
    else:
        is_small = m + n <= 128 and not kind.promotes and kind.dtype is not cute.Float32
        depth = depth or gcd(kind.block[1], (1 + is_small) * _ROW_BYTES * 8 // kind.dtype.width)
    stage = sum(_step_bytes(kind, (m, n, depth))) + 16 * n * kind.is_packed * kind.group_arrays
    staging = min(_STORE_BYTES, 4 * m * n)
    available = machine.target.shared.capacity // blocks - _BARRIER_BYTES - staging
    limit = _MAX_STAGES if has_async_mma else _MAX_STAGES // 2
    threads = 2 * (n >> kind.is_gated if is_transposed else m)
    stages, multiprocessors = min(available // stage, limit), machine.multiprocessors
    return Config(
        (m, n, depth), stages, threads, multiprocessors, cluster, is_transposed, blocks=blocks
    )


def _step_bytes(kind: GemmKind, shape: tuple[int, int, int]) -> tuple[int, int]:
    (m, n, k), bits = shape, kind.dtype.width
    return m * k * bits // 8, n * k * (kind.packed_bits if kind.is_packed else bits) // 8


def _cluster_tiles(problem: Problem, config: Config) -> tuple[int, int]:
    """How many clusters the result takes, and how many run at once."""
    (m, n, _), (tile_m, tile_n, _), (down, across) = problem.shape, config.tile, config.cluster
    count = problem.batch * -(-m // (tile_m * down)) * -(-n // (tile_n * across))
    return count, max(config.multiprocessors * config.blocks // (down * across), 1)


def splits(problem: Problem, config: Config) -> Iterator[SplitK | None]:
    """None, and each split-K that spreads the last wave's tiles over the multiprocessors."""
    yield None
    cluster_tiles, per_wave = _cluster_tiles(problem, config)
    left, steps = cluster_tiles % per_wave, ceil_div(problem.shape[2], config.tile[2])
    can_split = left and not (problem.kind.is_ragged_in_m or problem.kind.is_gated)
    for parts in _SPLIT_COUNTS if can_split else ():
        if left * parts <= 2 * per_wave and parts <= steps:
            yield SplitK(left * prod(config.cluster), parts)


def _step_nanoseconds(problem: Problem, config: Config, costs: Costs) -> float:
    """The slowest of multiplying, reading shared memory, and loading from L2."""
    (m, n, k), (down, across), kind = config.tile, config.cluster, problem.kind
    a, b = _step_bytes(kind, config.tile)
    rate: float = costs.mma_rates[kind.dtype.width]
    # A thread reads a row and a column for its square of accumulators.
    if kind.dtype is cute.Float32:
        rate = costs.fma_rate / (1 + 4 * (config.threads / (m * n)) ** 0.5)
    reread = (a if config.is_transposed else b) * (config.threads // 128 - 1)
    in_a, in_b = (costs.unaligned_factor if name in problem.unaligned else 1 for name in "ab")
    loading = (a * in_a / across + b * in_b / down) / costs.l2_bandwidth
    reading = (2 * (a + b) + reread) / costs.shared_bandwidth
    unpacking, warpgroups = n * k * kind.is_packed / costs.int4_unpack_rate, config.threads / 128
    hidden, multiplying = sorted((unpacking, m * n * k / rate))
    multiplying += (hidden + costs.unpack_stall_factor * unpacking) / (warpgroups * config.blocks)
    slowest = max(multiplying, reading, loading, costs.cluster_step_ns * (down * across > 1))
    alone = slowest + costs.data_movement_factor * (loading + reading)
    return alone * config.blocks


def _memory_nanoseconds(problem: Problem, config: Config, costs: Costs) -> float:
    """The DRAM time. Data that stays in L2 evicts lines that must first be written back."""
    sizes = [problem.batch * each for each in _step_bytes(problem.kind, problem.shape)]
    kept = sum(
        size for name, size in zip("ab", sizes, strict=True) if name not in config.evict_first
    )
    moved = sum(sizes) + min(kept, costs.writeback_bytes)
    return moved / (costs.dram_bandwidth * config.multiprocessors)


def _exposed_store_nanoseconds(config: Config, waves: int, steps: int, costs: Costs) -> float:
    """The time of stores that are not hidden.

    Each iteration hides one deferred store of the previous tile, if registers can hold it.
    """
    earlier, columns = max(waves - 1, 0), config.tile[not config.is_transposed]
    if _is_uneven(config):
        stores = columns // gcd(columns, _PANEL)
        return costs.narrow_store_ns * (stores + earlier * max(stores - steps, 0))
    return costs.exposed_epilogue_ns * earlier * (config.threads > 256)


def nanoseconds(problem: Problem, tiling: Tiling, costs: Costs) -> float:
    """The estimated time of a GEMM, without its launch."""
    config, split, _ = tiling
    (m, n, k), (cluster_tiles, per_wave) = config.tile, _cluster_tiles(problem, config)
    steps, step = (
        -(-problem.shape[2] // k),
        _step_nanoseconds(problem, config, costs) * problem.density,
    )
    # Stores across the tensor cores' rows are narrower.
    stored = (
        2
        * m
        * n
        * (
            1
            if config.is_transposed == problem.out_is_column_major
            else costs.transposed_store_factor
        )
    )
    waves = cluster_tiles // per_wave if split else -(-cluster_tiles // per_wave)
    compute = waves * (costs.tile_start_ns + steps * step + stored / costs.store_bandwidth)
    after: float = costs.cluster_start_ns * (prod(config.cluster) > 1)
    if split:
        piece = (
            costs.tile_start_ns
            + -(-steps // split.parts) * step
            + 4 * m * n / costs.store_bandwidth
        )
        compute += piece * -(-(cluster_tiles % per_wave) * split.parts // per_wave)
        summed = 4 * m * n * split.tiles * split.parts
        after += costs.reduction_launch_ns + summed / (
            costs.reduction_bandwidth * config.multiprocessors
        )
    compute *= costs.uneven_tile_factor if _is_uneven(config) else 1
    compute += _exposed_store_nanoseconds(config, waves, steps, costs)
    compute *= (
        costs.single_wave_cluster_factor
        if prod(config.cluster) > 1 and cluster_tiles <= per_wave
        else 1
    )
    # Compute and memory overlap, but not perfectly.
    memory = _memory_nanoseconds(problem, config, costs)
    return (compute**costs.overlap_exponent + memory**costs.overlap_exponent) ** (
        1 / costs.overlap_exponent
    ) + after
