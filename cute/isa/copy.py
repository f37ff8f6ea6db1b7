"""The records behind copy atoms, and the copies that every target has.

Their layouts map (thread, bit) to a bit of the whole.
"""

from __future__ import annotations

from dataclasses import dataclass

from cute.core.layout import Layout
from cute.core.numeric import DType
from cute.core.tensor import AddressSpace
from cute.errors import ArgumentError
from cute.isa.record import Record

Spaces = tuple[AddressSpace, ...]
ANYWHERE: Spaces = tuple(space for space in AddressSpace if space is not AddressSpace.tmem)
GLOBAL: Spaces = (AddressSpace.gmem,)
SHARED: Spaces = (AddressSpace.smem,)
REGISTERS: Spaces = (AddressSpace.rmem,)


@dataclass(frozen=True)
class CopyRecord(Record):
    @property
    def spaces(self) -> tuple[Spaces, Spaces]:
        """Where the source, and the destination, may lie."""
        return ANYWHERE, ANYWHERE

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        """Which bits each thread names in the source, and in the destination."""
        raise NotImplementedError

    @property
    def reference(self) -> Layout:
        """The side that a tiled copy's thread-value layout describes."""
        return self.layouts[0]

    @property
    def contiguous_bits(self) -> int:
        """How many neighbouring bits stay together. An element must not be larger."""
        raise NotImplementedError

    def check_moves(self, dtype: DType) -> None:
        if self.contiguous_bits % dtype.memory_bits:
            raise ArgumentError(
                f"`{self}` cannot move whole elements of {dtype}",
                fix=f"copy a multiple of {dtype.memory_bits} bits at a time, or use another op.",
            )


@dataclass(frozen=True)
class ThreadCopy(CopyRecord):
    """One thread moves `bits` neighbouring bits."""

    bits: int

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return (Layout((1, self.bits)),) * 2

    @property
    def contiguous_bits(self) -> int:
        return self.bits


@dataclass(frozen=True)
class VectorCopy(ThreadCopy):
    """A load and a store. With `widen`, neighbouring copies join where that is safe.

    `eviction` is what L1 is told about the accesses to global memory.
    """

    family = "vector"
    widen: bool = False
    eviction: str = "evict_normal"

    def __post_init__(self) -> None:
        self.check_supported(self.bits in (8, 16, 32, 64, 128), "copy 8, 16, 32, 64 or 128 bits.")


@dataclass(frozen=True)
class OrderedCopy(ThreadCopy):
    """A copy whose accesses outside of registers are atomic, element by element."""

    family = "ordered"
    order: str = "relaxed"
    scope: str = "gpu"
