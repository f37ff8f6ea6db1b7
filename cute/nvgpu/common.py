"""Operations of a single thread, which every GPU has, and what the other operations share."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from cute.atom.copy import CopyOp
from cute.atom.mma import MmaOp
from cute.core.numeric import DType, check_dtype
from cute.core.tuples import as_int_tuple
from cute.errors import ArgumentError
from cute.isa.copy import VectorCopy
from cute.isa.mma import Fma


class CtaGroup(Enum):
    """Whether one block, or a pair of neighbours in a cluster, takes part in an instruction."""

    ONE = 1
    TWO = 2


@dataclass(frozen=True)
class CopyUniversalOp(CopyOp):
    """A load and a store of `num_bits_per_copy` bits; by default, as many as is safe."""

    def record(self, dtype: DType, bits: int | None) -> VectorCopy:
        return VectorCopy(bits or max(dtype.memory_bits, 8), widen=bits is None)


class MmaUniversalOp(MmaOp):
    """One thread's multiply and add.

    Args:
        abacc_dtype: The type of A, B and the accumulator.
    """

    def __init__(self, abacc_dtype: DType) -> None:
        super().__init__(Fma(*mma_fields(abacc_dtype, abacc_dtype, abacc_dtype, (1, 1, 1))))


def mma_fields(
    a: DType, b: DType, c: DType, shape: Any
) -> tuple[DType, DType, DType, int, int, int]:
    for dtype in (a, b, c):
        check_dtype(dtype)
    match as_int_tuple(shape, "shape"):
        case (int(m), int(n), int(k)):
            return a, b, c, m, n, k
    raise ArgumentError(f"{shape} is not an MMA shape", fix="pass (M, N, K), such as (16, 8, 16).")
