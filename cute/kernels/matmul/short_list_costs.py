"""The cost model that chooses from the short list. Its GEMMs are short, and wait for DRAM."""

from __future__ import annotations

from dataclasses import dataclass

from cute.kernels.matmul.config import Config, Tiling

_ROW_ELEMENTS, _ITEM, _PARTIAL_ITEM = 64, 2, 4


@dataclass(frozen=True)
class ListCosts:
    """Times are nanoseconds, and rates are for one nanosecond.

    They were fitted to an H200's times for the layers of two language models.
    """

    mma_rate: float = 3500
    loaded_byte_ns: float = 0.0012
    """What a byte from L2 adds to multiplying, as its power lowers the clock."""
    shared_bandwidth: float = 154
    """At which a multiprocessor takes in tiles, while wgmma reads them."""
    unaligned_bandwidth: float = 70
    """Likewise from L2, for an operand whose rows do not start on its lines. An estimate."""
    latency_ns: float = 1120
    """Of a stage that is loaded from DRAM."""
    cluster_step_ns: float = 14
    zero_fill_ns: float = 2.8
    """For each 128 bytes of a tile that lie past the last row of an operand."""
    tile_start_ns: float = 340
    store_bandwidth: float = 190
    transposed_store_bandwidth: float = 53
    partial_store_bandwidth: float = 61
    dram_bandwidth: float = 3820
    overlap_exponent: float = 3.6
    """Compute time and memory time are combined by the p-norm with this exponent."""
    writeback_fraction: float = 0.18
    """A weight that L2 does not evict first pushes out dirty lines, which cost this much more."""
    writeback_bytes: int = 32 << 20
    reduction_launch_ns: float = 1950
    reduction_bandwidth: float = 3100


_HOPPER = ListCosts()


def _step_nanoseconds(config: Config, unaligned: str, costs: ListCosts) -> float:
    """The slowest of multiplying, loading, and a stage's round trip shared among the stages."""
    (m, n, k), (down, across) = config.tile, config.cluster
    multiplying = m * n * k / costs.mma_rate
    misaligned = m / across * ("a" in unaligned) + n / down * ("b" in unaligned)
    slowest = max(
        multiplying + (m / across + n / down) * k * _ITEM * costs.loaded_byte_ns,
        (m + n) * k * _ITEM / costs.shared_bandwidth,
        misaligned * k * _ITEM / costs.unaligned_bandwidth,
        (costs.latency_ns + 2 * multiplying) / config.stages,
    )
    return slowest + costs.cluster_step_ns * (down * across > 1)


def nanoseconds(
    shape: tuple[int, int, int],
    tiling: Tiling,
    unaligned: str = "",
    has_addend: bool = False,
) -> float:
    """The estimated time of a GEMM of (M, N, K), without its launch."""
    config, split, costs = tiling.as_run, tiling.split, _HOPPER
    (m, n, k), (down, across) = config.tile, config.cluster
    rows, steps = -(-shape[0] // (m * down)), -(-shape[2] // k)
    step = _step_nanoseconds(config, unaligned, costs)
    at_once = max(config.multiprocessors // (down * across), 1)
    waves, left = divmod(rows * -(-shape[1] // (n * across)), at_once)

    def wave(clusters: float, steps: int, storing: float) -> float:
        streamed = clusters / min(rows, config.group_m // down) * across * n * steps * k * _ITEM
        times = costs.tile_start_ns + steps * step + storing, streamed / costs.dram_bandwidth
        return float(sum(x**costs.overlap_exponent for x in times) ** (1 / costs.overlap_exponent))

    rate = costs.transposed_store_bandwidth if config.is_transposed else costs.store_bandwidth
    storing = m * n * _ITEM / rate * (1 + has_addend)
    total = waves * wave(at_once, steps, storing)
    if split:
        steps, stored = -(-steps // split.parts), m * n * _PARTIAL_ITEM
        rounds = -(-left * split.parts // at_once)
        storing = stored / costs.partial_store_bandwidth
        total += rounds * wave(left * split.parts / rounds, steps, storing)
        summed = stored * split.tiles * split.parts
        total += costs.reduction_launch_ns + summed / costs.reduction_bandwidth
    elif left:
        total += wave(left, steps, storing)
    missing = max(min(-shape[0] % (m * down), m), min(-shape[1] % (n * across), n))
    total += max(missing * k / _ROW_ELEMENTS * costs.zero_fill_ns - step, 0) * steps
    kept = min(shape[1] * shape[2] * _ITEM, costs.writeback_bytes) * ("b" not in config.evict_first)
    return total + kept * costs.writeback_fraction / costs.dram_bandwidth
