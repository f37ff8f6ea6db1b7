"""The copy ops of cp.async and TMA, which `cpasync` exports."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from cute.atom.base import expect
from cute.atom.copy import CopyOp
from cute.core.numeric import DType
from cute.dialects.ir.reductions import ReductionOp
from cute.errors import ArgumentError
from cute.isa.nvidia.copy import (
    REDUCED_TYPES,
    AsyncCopy,
    BulkLoad,
    BulkStore,
    RemoteStore,
)
from cute.nvgpu.common import CtaGroup


class LoadCacheMode(Enum):
    """Where a load is cached: in L1 and L2 (`ALWAYS`), or in L2 alone (`GLOBAL`)."""

    ALWAYS = "ca"
    GLOBAL = "cg"


@dataclass(frozen=True)
class CopyG2SOp(CopyOp):
    """cp.async: 32, 64 or 128 bits from global to shared memory. `GLOBAL` takes only 128.

    Args:
        cache_mode: Whether the data is cached in L1 as well as in L2.
    """

    cache_mode: LoadCacheMode = LoadCacheMode.ALWAYS

    def record(self, dtype: DType, bits: int | None) -> AsyncCopy:
        mode = expect(self.cache_mode, LoadCacheMode, "LoadCacheMode")
        return AsyncCopy(bits or dtype.memory_bits, l1=mode is LoadCacheMode.ALWAYS)


@dataclass(frozen=True)
class CopyBulkTensorTileG2SOp(CopyOp):
    """A TMA load. What lies outside the tensor reads as zeros.

    With `CtaGroup.TWO`, each block of a pair loads its own tile, and both report their bytes to
    the first block's mbarrier.

    Args:
        cta_group: Whether the load is for one block or, on Blackwell, for a pair.
    """

    cta_group: CtaGroup = CtaGroup.ONE


@dataclass(frozen=True)
class CopyBulkTensorTileG2SMulticastOp(CopyOp):
    """A TMA load into several blocks of a cluster, each of which issues a slice of it.

    Args:
        cta_group: Whether the load is for one block or, on Blackwell, for a pair.
    """

    cta_group: CtaGroup = CtaGroup.ONE


@dataclass(frozen=True)
class CopyBulkTensorTileS2GOp(CopyOp):
    """A TMA store. What lies outside the tensor is dropped. Rows must be multiples of 16 bytes."""


def reduction_name(kind: ReductionOp, dtype: DType) -> str:
    operation = expect(kind, ReductionOp, "cute.ReductionOp").value
    if dtype.short_name not in REDUCED_TYPES.get(operation, ()):
        offered = [
            name.upper() for name, types in REDUCED_TYPES.items() if dtype.short_name in types
        ]
        raise ArgumentError(
            f"TMA cannot reduce {dtype} by {kind.name}",
            fix=f"use {' or '.join(offered) or 'another type'}; or use atomics.",
        )
    return operation


@dataclass(frozen=True)
class CopyReduceBulkTensorTileS2GOp(CopyOp):
    """A TMA store that atomically combines each element with what is in memory.

    Args:
        reduction_kind: How an element is combined with the one in memory. Not every type has every
            kind.
    """

    reduction_kind: ReductionOp = ReductionOp.ADD


@dataclass(frozen=True)
class CopyBulkG2SOp(CopyOp):
    """A load of contiguous bytes by TMA: of `num_bits_per_copy`, or else of a whole first mode.

    Each thread that calls the copy issues it. Its size and addresses are multiples of 16 bytes.
    """

    def record(self, dtype: DType, bits: int | None) -> BulkLoad:
        return BulkLoad(bits or 128, not bits)


@dataclass(frozen=True)
class CopyBulkG2SMulticastOp(CopyOp):
    """As `CopyBulkG2SOp`, into each block of `mcast_mask`."""

    def record(self, dtype: DType, bits: int | None) -> BulkLoad:
        return BulkLoad(bits or 128, not bits, multicast=True)


@dataclass(frozen=True)
class CopyBulkS2GOp(CopyOp):
    """As `CopyBulkG2SOp`, for a store. It is committed and waited for as a TMA store is."""

    def record(self, dtype: DType, bits: int | None) -> BulkStore:
        return BulkStore(bits or 128, not bits)


@dataclass(frozen=True)
class CopyReduceBulkS2GOp(CopyOp):
    """As `CopyBulkS2GOp`, but it atomically combines each element with what is in memory.

    Args:
        reduction_kind: How an element is combined with the one in memory. Not every type has every
            kind.
    """

    reduction_kind: ReductionOp = ReductionOp.ADD

    def record(self, dtype: DType, bits: int | None) -> BulkStore:
        return BulkStore(bits or 128, not bits, reduction_name(self.reduction_kind, dtype))


@dataclass(frozen=True)
class CopyDsmemStoreOp(CopyOp):
    """st.async: store 32 bits at a time from registers to another block of the cluster.

    The destination and `mbar_ptr`, which counts the bytes, are from `cute.arch.map_dsmem_ptr`.
    """

    def record(self, dtype: DType, bits: int | None) -> RemoteStore:
        return RemoteStore(bits or 32)
