"""NVIDIA's architectures, from sm_80 on.

The constants are for code that is only ever about NVIDIA's GPUs. Other code reads the `Target`.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from cute.core.tensor import AddressSpace
from cute.isa.target import TARGETS, Feature, RegisterFile, Space, Target, named

WARP_SIZE = 32
WARPGROUP_SIZE = 128
MAX_BLOCK_THREADS = 1024
MAX_CLUSTER_BLOCKS = 16
PORTABLE_CLUSTER_BLOCKS = 8
"""A kernel must opt in to larger clusters, which not every GPU or MIG instance can run."""
NAMED_BARRIERS = 16
BANK_BYTES, BANK_ROW_BYTES = 4, 128
"""The width of one bank of shared memory, and of all the banks."""
SECTOR_BYTES = 32
TMEM_LANES, TMEM_COLUMNS = 128, 512
"""Tensor memory is a grid of 32-bit cells. An address is ``lane << 16 | column``."""
TMEM_ALLOCATION_COLUMNS = 32

_KIBIBYTES_WARPS_BLOCKS = {
    80: (163, 64, 32),
    86: (99, 48, 16),
    87: (163, 48, 16),
    88: (99, 48, 16),
    89: (99, 48, 24),
    90: (227, 64, 32),
    100: (227, 64, 32),
    103: (227, 64, 32),
    107: (227, 32, 16),
    110: (227, 48, 24),
    120: (99, 48, 24),
    121: (99, 48, 24),
}
"""For each generation: a block's shared memory, and a multiprocessor's warps and blocks."""
_FEATURES_SINCE = {
    80: (
        Feature.PTX,
        Feature.NAMED_BARRIERS,
        Feature.MBARRIER,
        Feature.WARP_REDUCE,
        Feature.LDMATRIX,
        Feature.CP_ASYNC,
        Feature.MMA_SYNC,
    ),
    89: (Feature.FP8,),
    90: (
        Feature.MBARRIER_TRY_WAIT,
        Feature.ELECT,
        Feature.BF16_ATOMICS,
        Feature.VECTOR_ATOMICS,
        Feature.STMATRIX,
        Feature.TMA,
        Feature.CLUSTERS,
        Feature.PDL,
    ),
    100: (Feature.CLUSTER_LAUNCH_CONTROL, Feature.PACKED_F32),
}
_FAMILY_SPECIFIC = {
    Feature.SETMAXNREG: range(90, 130),
    Feature.TENSOR_MAP_REPLACE: range(90, 130),
    Feature.NARROW_FLOATS: range(100, 130),
    Feature.BYTE_MATRICES: range(100, 130),
    Feature.TCGEN05: range(100, 120),
    Feature.TCGEN05_LOAD_REDUCE: range(103, 120),
    Feature.MMA_SYNC_F8F6F4: range(120, 130),
}
"""The generations whose targets have each feature, if their names end in "f" or "a"."""
_ARCHITECTURE_SPECIFIC = {
    Feature.WGMMA: (90,),
    Feature.TCGEN05_INT8: (100, 110),
    Feature.TCGEN05_SHIFT: (100, 103, 110),
}
"""The generations whose targets have each feature, if their names end in "a"."""
_TENSOR_MEMORY = Space(
    capacity=4 * TMEM_LANES * TMEM_COLUMNS,
    allocation_unit=4 * TMEM_LANES * TMEM_ALLOCATION_COLUMNS,
    bank_bytes=4,
    row_bytes=4 * TMEM_LANES,
)
_NEWER_PTX_VERSIONS = {88: 90, 107: 94, 110: 90}


def _target(name: str, generation: int) -> Target:
    kibibytes, warps, blocks = _KIBIBYTES_WARPS_BLOCKS[generation]
    specific: dict[str, Mapping[Feature, Container[int]]]
    specific = {"f": _FAMILY_SPECIFIC, "a": {**_FAMILY_SPECIFIC, **_ARCHITECTURE_SPECIFIC}}
    features = frozenset[Feature]().union(
        *(added for since, added in _FEATURES_SINCE.items() if since <= generation),
        (each for each, having in specific.get(name[-1], {}).items() if generation in having),
    )
    shared = Space(
        capacity=kibibytes * 1024,
        allocation_unit=128,
        bank_bytes=BANK_BYTES,
        row_bytes=BANK_ROW_BYTES,
        reserved=1024,
    )
    return Target(
        name=name,
        vendor="nvidia",
        generation=generation,
        features=features,
        warp_size=WARP_SIZE,
        vector_bytes=16,
        sector_bytes=SECTOR_BYTES,
        max_block_threads=MAX_BLOCK_THREADS,
        max_block=(1024, 1024, 64),
        max_grid=(2**31 - 1, 65535, 65535),
        max_cluster_blocks=PORTABLE_CLUSTER_BLOCKS if Feature.CLUSTERS in features else 1,
        resident_warps=warps,
        resident_blocks=blocks,
        memory={AddressSpace.smem: shared}
        | ({AddressSpace.tmem: _TENSOR_MEMORY} if Feature.TCGEN05 in features else {}),
        registers=RegisterFile(
            per_multiprocessor=1 << 16, per_thread=255, allocation_unit=8, partitions=4
        ),
    )


TARGETS.update(
    (f"sm_{generation}{suffix}", _target(f"sm_{generation}{suffix}", generation))
    for generation in _KIBIBYTES_WARPS_BLOCKS
    for suffix, since in (("", 0), ("f", 100), ("a", 90))
    if generation >= since
)
DEFAULT = TARGETS["sm_90a"]
CPU_MULTIPROCESSORS = 132
"""The CPU runs kernels as an H100 would, with this many."""


def of_generation(generation: int) -> Target:
    """The most capable target that a GPU of compute capability `generation` / 10 runs."""
    return TARGETS.get(f"sm_{generation}a") or named(f"sm_{generation}")


def runs_on(target: Target) -> range:
    """The generations that run its CUBINs: later ones of its family, unless it ends in "a"."""
    first = target.generation
    return range(first, first + 1 if target.name.endswith("a") else first // 10 * 10 + 10)


def ptx_version(target: Target) -> int:
    """The PTX ISA version to emit, times ten: 88 for 8.8."""
    return _NEWER_PTX_VERSIONS.get(target.generation, 88)


def ptx_header(target: Target) -> str:
    """The `.version` and `.target` directives of its PTX."""
    return f".version {ptx_version(target) / 10}\n.target {target.name}"
