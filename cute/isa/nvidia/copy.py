"""NVIDIA's families of copy instructions: cp.async, ldmatrix, stmatrix and TMA."""

from __future__ import annotations

from dataclasses import dataclass, field

from cute.core.layout import Layout, concatenate, from_leaves
from cute.core.tensor import AddressSpace
from cute.isa.copy import GLOBAL, REGISTERS, SHARED, CopyRecord, Spaces, ThreadCopy
from cute.isa.instructions import WORD_TYPES
from cute.isa.target import Feature


@dataclass(frozen=True)
class AsyncCopy(ThreadCopy):
    """cp.async, from global to shared memory; `l1` says whether L1 keeps the data."""

    family = "cp_async"
    l1: bool = True

    def __post_init__(self) -> None:
        self.check_supported(
            self.bits in ((32, 64, 128) if self.l1 else (128,)),
            "pass num_bits_per_copy=32, 64 or 128; LoadCacheMode.GLOBAL takes only 128.",
        )

    @property
    def needs(self) -> Feature:
        return Feature.CP_ASYNC

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return GLOBAL, SHARED


@dataclass(frozen=True)
class MatrixCopy(CopyRecord):
    """A warp moves `count` 8x8 matrices of 16-bit elements between shared memory and registers."""

    count: int
    transpose: bool

    def __post_init__(self) -> None:
        self.check_supported(self.count in (1, 2, 4), "pass num_matrices=1, 2 or 4.")

    @property
    def contiguous_bits(self) -> int:
        return 16 if self.transpose else 32

    @property
    def rows(self) -> Layout:
        """Each of the first lanes names one row of 128 bits. The others' addresses are unused."""
        if self.count == 4:
            return Layout((32, 128), (128, 1))
        return Layout(((8 * self.count, 4 // self.count), 128), ((128, 0), 1))

    @property
    def reference(self) -> Layout:
        """Each lane holds two elements of each matrix: neighbours in a row, or else in a column."""
        if self.transpose:
            lanes, extents, strides = Layout((4, 8), (256, 16)), [16, 2], [1, 128]
        else:
            lanes, extents, strides = Layout(32, 32), [32], [1]
        if self.count > 1:
            extents, strides = [*extents, self.count], [*strides, 1024]
        bits = Layout(extents, strides) if len(extents) > 1 else Layout(32, 1)
        return Layout((lanes.shape, bits.shape), (lanes.stride, bits.stride))


@dataclass(frozen=True)
class MatrixLoad(MatrixCopy):
    family = "ldmatrix"

    @property
    def needs(self) -> Feature:
        return Feature.LDMATRIX

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return SHARED, REGISTERS

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.rows, self.reference


@dataclass(frozen=True)
class MatrixStore(MatrixCopy):
    family = "stmatrix"

    @property
    def needs(self) -> Feature:
        return Feature.STMATRIX

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return REGISTERS, SHARED

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.reference, self.rows


@dataclass(frozen=True)
class ByteMatrixCopy(MatrixCopy):
    """Blackwell's forms for bytes. A matrix has rows of 16 bytes, and `count` counts registers.

    A transposed one is 16x16 for a load, which fills two registers, and 16x8 for a store.
    """

    @property
    def needs(self) -> Feature:
        return Feature.BYTE_MATRICES

    @property
    def contiguous_bits(self) -> int:
        return 8

    @property
    def reference(self) -> Layout:
        if not self.transpose:
            return super().reference
        values = [(8, 1), (2, 128), (2, 64), (self.count, 1024)][: 3 + (self.count > 1)]
        return concatenate([Layout((4, 8), (256, 8)), from_leaves(values)])


@dataclass(frozen=True)
class ByteMatrixLoad(ByteMatrixCopy):
    """With `packed_bits`, a row has 16 elements of 4 or 6 bits and padding. Each gets a byte.

    A `permuted` load reorders its rows and bytes, so that it has the layout of `ByteMatrixStore`.
    """

    family = "ldmatrix_bytes"
    packed_bits: int = 0
    permuted: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_supported(
            self.packed_bits in ((0, 4, 6) if self.transpose else (4, 6)), "unpack 4 or 6 bits."
        )
        self.check_supported(
            self.count > 1 or not self.transpose, "load one or two 16x16 matrices."
        )

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return SHARED, REGISTERS

    @property
    def reference(self) -> Layout:
        if self.permuted or not self.transpose:
            return super().reference
        values = [(8, 1), (4, 128), (2, 64), (2, 2048)][: 3 + (self.count > 2)]
        return concatenate([Layout((4, 8), (512, 8)), from_leaves(values)])

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        if not self.permuted:
            return self.rows, self.reference
        lanes = (128, 1024, 256, 2048 if self.count == 4 else 0)
        return Layout(((2, 2, 4, 2), 128), (lanes, 1)), self.reference


@dataclass(frozen=True)
class ByteMatrixStore(ByteMatrixCopy):
    family = "stmatrix_bytes"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_supported(self.transpose, "pass transpose=True, or store 16-bit elements.")

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return REGISTERS, SHARED

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.reference, self.rows


@dataclass(frozen=True)
class TmaCopy(ThreadCopy):
    """The tensor memory accelerator moves one box. Each of `blocks` blocks issues a slice of it."""

    blocks: int = 1

    @property
    def needs(self) -> Feature:
        return Feature.TMA


@dataclass(frozen=True)
class TmaLoad(TmaCopy):
    """With a `cta_group` of 2, the bytes are reported to the first block of each pair."""

    family = "tma_load"
    multicast: bool = False
    cta_group: int = field(default=1, repr=False)

    @property
    def needs(self) -> Feature:
        return Feature.TCGEN05 if self.cta_group == 2 else Feature.TMA

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return (), SHARED


@dataclass(frozen=True)
class TmaStore(TmaCopy):
    """An `operation` other than "exch" combines each element with what is in memory."""

    family = "tma_store"
    operation: str = "exch"

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return SHARED, ()


@dataclass(frozen=True)
class BulkCopy(ThreadCopy):
    """TMA moves contiguous bytes, with no descriptor. With `whole`, the whole first mode."""

    whole: bool = False

    def __post_init__(self) -> None:
        self.check_supported(self.bits % 128 == 0, "copy a multiple of 16 bytes at a time.")

    @property
    def needs(self) -> Feature:
        return Feature.TMA


@dataclass(frozen=True)
class BulkLoad(BulkCopy):
    family = "bulk_load"
    multicast: bool = False

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return GLOBAL, SHARED


@dataclass(frozen=True)
class BulkStore(BulkCopy):
    family = "bulk_store"
    operation: str = "exch"

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return SHARED, GLOBAL


@dataclass(frozen=True)
class RemoteStore(ThreadCopy):
    """st.async to the shared memory of another block, whose mbarrier counts the bytes."""

    family = "st_async"

    def __post_init__(self) -> None:
        self.check_supported(self.bits in (32, 64, 128), "copy 32, 64 or 128 bits.")

    @property
    def needs(self) -> Feature:
        return Feature.CLUSTERS

    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        return REGISTERS, (AddressSpace.generic,)


_ADD_TYPES = ("i32", "u32", "u64", "f16", "bf16", "f32")
REDUCED_TYPES = {
    "add": _ADD_TYPES,
    **dict.fromkeys(("min", "max"), (*WORD_TYPES, "f16", "bf16")),
    **dict.fromkeys(("and", "or", "xor"), ("i32", "u32", "u64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
}
"""The element types for which TMA has each operation."""
