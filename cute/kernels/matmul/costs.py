"""The fitted constants of the GEMM cost model, for each target that has been measured.

`benchmarks/gemm_configs.py` compares the model's choices with the best that it can find.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from cute.isa.target import Target


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Rates are for one multiprocessor and one nanosecond. Times, named `_ns`, are nanoseconds."""

    mma_rates: Mapping[int, float]
    """Multiply-adds on tensor cores, by the width of the operands in bits."""
    fma_rate: float
    """Multiply-adds of float32, without tensor cores."""
    int4_unpack_rate: float
    shared_bandwidth: float
    l2_bandwidth: float
    store_bandwidth: float
    dram_bandwidth: float
    reduction_bandwidth: float
    """Of the kernel that sums the partial results of split-K."""

    tile_start_ns: float
    cluster_start_ns: float
    cluster_step_ns: float
    """The least that an iteration of the main loop takes in a cluster."""
    reduction_launch_ns: float
    narrow_store_ns: float
    exposed_epilogue_ns: float

    data_movement_factor: float
    """The fraction of hidden data movement that still costs time, as its power lowers the clock."""
    unaligned_factor: float
    """For loading an operand whose rows do not start on L2 lines."""
    transposed_store_factor: float
    uneven_tile_factor: float
    single_wave_cluster_factor: float
    """In a single wave all loads come from DRAM, and a cluster waits for its slowest block's."""
    overlap_exponent: float
    """Compute time and memory time are combined by the p-norm with this exponent."""
    unpack_stall_factor: float
    """A warpgroup stalls as each iteration starts and ends. Only other warpgroups hide that."""
    writeback_bytes: int
    """The most dirty data that the operands evict from L2."""


# Fitted to an H100's times for many bf16 tilings of 18 shapes, and int4 tilings of 17. The costs of
# stores were fitted to an H200's, for 60 shapes. The rates of other types are estimates.
_HOPPER = Costs(
    mma_rates={8: 7400, 16: 3700, 32: 1850},
    fma_rate=250,
    int4_unpack_rate=80,
    shared_bandwidth=270,
    l2_bandwidth=112,
    store_bandwidth=92,
    dram_bandwidth=21,
    reduction_bandwidth=14,
    tile_start_ns=300,
    cluster_start_ns=530,
    cluster_step_ns=190,
    reduction_launch_ns=1300,
    narrow_store_ns=60,
    exposed_epilogue_ns=500,
    data_movement_factor=0.1,
    unaligned_factor=2,
    transposed_store_factor=2.5,
    uneven_tile_factor=1.01,
    single_wave_cluster_factor=1.02,
    overlap_exponent=3.5,
    unpack_stall_factor=0.2,
    writeback_bytes=12 << 20,
)
_BY_TARGET = {"sm_90a": _HOPPER}


def costs_for(target: Target) -> Costs:
    """A target that has not been measured uses Hopper's costs, as only their ratios matter."""
    return _BY_TARGET.get(target.name, _HOPPER)
