"""The records behind MMA atoms. Each family's layouts are computed from its parameters.

Layouts map (thread, value) to a column-major index: A is (M, K), B is (N, K) and C is (M, N).
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from cute.core.layout import Layout
from cute.core.numeric import (
    DType,
)
from cute.core.tensor import AddressSpace
from cute.isa.record import Record


class Completion(Enum):
    """How a thread learns that an MMA has ended."""

    IN_ORDER = auto()
    WAIT_GROUP = auto()
    """It commits a group of them, and waits for the group."""
    MBARRIER = auto()
    """The thread that issued them commits them to an mbarrier, on which any thread can wait."""


@dataclass(frozen=True)
class MmaRecord(Record):
    """D = A B + C on an m x n x k tile."""

    threads: ClassVar[int]
    is_async: ClassVar[bool] = False
    """Whether the result arrives later, so that a wait must come before it is read."""
    completion: ClassVar[Completion] = Completion.IN_ORDER
    is_sparse: ClassVar[bool] = False
    """Whether A has only two of each four elements along K, and metadata gives their places."""
    is_elected: ClassVar[bool] = False
    """Whether one thread issues it for all. If not, its `threads` issue it together."""
    a: DType
    b: DType
    c: DType
    m: int
    n: int
    k: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def depth_of_a(self) -> int:
        """The columns of A that are stored."""
        return self.k // 2 if self.is_sparse else self.k

    @property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        raise NotImplementedError

    def space_of(self, operand: str) -> AddressSpace:
        """The memory that holds the operand "A", "B" or "C"."""
        return AddressSpace.rmem

    def container(self, operand: str) -> DType:
        """The type that holds one element of an operand. It is a byte for one that is padded."""
        return {"A": self.a, "B": self.b, "C": self.c}[operand]

    def reads_shared(self, operand: str) -> bool:
        """Whether the instruction takes this operand from shared memory, through a descriptor."""
        return self.space_of(operand) is AddressSpace.smem


@dataclass(frozen=True)
class Fma(MmaRecord):
    """One thread's multiply and add."""

    family, threads = "fma", 1

    def __post_init__(self) -> None:
        self.check_supported(
            self.shape == (1, 1, 1) and self.c.has_arithmetic, "use a type that has arithmetic."
        )

    @property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        return (Layout((1, 1)),) * 3
