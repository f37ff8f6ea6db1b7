"""AMD's architectures: CDNA3, which the MI300 series has.

AMD calls a warp a wave, a block a workgroup, a multiprocessor a compute unit, and shared memory
the local data share (LDS).
"""

from __future__ import annotations

from itertools import product

from cute.core.tensor import AddressSpace
from cute.isa.target import TARGETS, Feature, RegisterFile, Space, Target

WAVE_SIZE = 64
_SIMDS, _REGISTERS_PER_LANE = 4, 512
"""Each SIMD of a compute unit has one file, for both VGPRs and accumulation VGPRs."""
_WIDE_READ_LANES = tuple(
    half + (4 * group ^ partner) + lane
    for half, group, partner, lane in product((0, 32), range(4), (0, 20), range(4))
)
"""`ds_read_b128` serves lanes 0-3 with 20-23, then 4-7 with 16-19, and so on."""

TARGETS["gfx942"] = Target(
    name="gfx942",
    vendor="amd",
    generation=942,
    features=frozenset(
        {Feature.MFMA, Feature.BUFFER_ACCESS, Feature.FNUZ_FP8, Feature.BF16_ATOMICS}
    ),
    warp_size=WAVE_SIZE,
    vector_bytes=16,
    sector_bytes=128,
    max_block_threads=1024,
    max_block=(1024, 1024, 1024),
    max_grid=(2**31 - 1, 65535, 65535),
    max_cluster_blocks=1,
    resident_warps=8 * _SIMDS,
    resident_blocks=16,
    memory={
        AddressSpace.smem: Space(
            capacity=64 * 1024,
            allocation_unit=512,
            bank_bytes=4,
            row_bytes=128,
            wide_read_lanes=_WIDE_READ_LANES,
            pairs_loads=False,
        )
    },
    registers=RegisterFile(
        per_multiprocessor=_SIMDS * _REGISTERS_PER_LANE * WAVE_SIZE,
        per_thread=_REGISTERS_PER_LANE,
        allocation_unit=8,
        partitions=_SIMDS,
    ),
    multiprocessors=304,
)
