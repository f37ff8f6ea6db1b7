"""What a tile kernel is specialized on for each array, and which arrays must first be copied."""

from __future__ import annotations

from typing import NamedTuple

import cute
from cute.isa.target import Feature
from cute.kernels import variants
from cute.kernels.arrays import VECTOR_BYTES
from cute.kernels.realignment import Realignment
from cute.kernels.variants import Access, Machine, access_of
from cute.runtime.dlpack import Array


class ArraySpec(NamedTuple):
    """The properties of an array that select a binary.

    A positive extent in `shape` is static. A negative one, -d, stands for any multiple of d.
    """

    dtype: type[cute.Numeric]
    shape: tuple[int, ...]
    access: Access

    @classmethod
    def of(cls, array: Array, access: Access, *, whole_vectors: bool = True) -> ArraySpec:
        leading, width = access if whole_vectors else (None, 1)
        modes = range(len(array.shape))
        return cls(array.dtype, tuple(-width if at == leading else -1 for at in modes), access)

    def fake(self) -> cute.Tensor:
        extents = [x if x > 0 else cute.sym_int(divisibility=-x) for x in self.shape]
        return variants.fake_tensor(self.dtype, extents, self.access)


class Argument(NamedTuple):
    spec: ArraySpec
    realign: Realignment | None = None


def mainloop_operand(
    array: Array, machine: Machine, along: int | None = None, *, is_gathered: bool = False
) -> Argument:
    """An operand that the main loop loads in vectors, `along` a mode if that is given."""
    # TMA can load rows that end inside a vector, but cannot gather them.
    has_tma, rank = machine.target.has(Feature.TMA) and not is_gathered, len(array.shape)
    leading, width = access = access_of(array, whole_vectors=not has_tma)
    modes = (rank - 2, rank - 1) if along is None else (along % rank,)
    steps = (
        stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1
    )
    is_wide = width * array.dtype.width == 8 * VECTOR_BYTES and min(steps, default=0) >= 0
    if is_wide and leading in modes:
        return Argument(ArraySpec.of(array, access, whole_vectors=not has_tma))
    realign = Realignment(machine.arch, array, modes[0] if leading == modes[0] else modes[-1])
    return Argument(ArraySpec.of(array, realign.access, whole_vectors=not has_tma), realign)


def direct_operand(array: Array, *, widest: int = VECTOR_BYTES) -> Argument:
    """An array that threads access themselves: in vectors, in pairs, or one element at a time."""
    leading, width = access_of(array, whole_vectors=True)
    is_wide = width * array.dtype.memory_bits == 8 * widest
    access = Access(leading, width if is_wide else 2) if width > 1 else Access(None, 1)
    return Argument(ArraySpec.of(array, access))
