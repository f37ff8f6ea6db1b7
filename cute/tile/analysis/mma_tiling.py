"""How a GEMM is shared among the warps, and the register layouts that follow from that."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from cute.core.layout import Layout
from cute.core.tensor import AddressSpace
from cute.isa.mma import MmaRecord
from cute.isa.record import parse_record
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import Digit, RegisterLayout, digits

K_AXES = {"a": 1, "b": 0}
"""The axis of each operand that is summed over."""
SCALED_MODES = {"scale_a": 0, "scale_b": 1}
"""The mode of (M, N, K) that the rows of each tile of scale factors lie along."""


@dataclass(frozen=True)
class MmaTiling:
    """The groups of threads that issue `atom` are `split` over (M, N). Spare groups repeat them.

    With no `atom`, each thread multiplies and adds by itself.
    """

    shape: tuple[int, int, int]
    threads: int
    atom: MmaRecord | None = None
    split: tuple[int, int] = (1, 1)

    @property
    def is_async(self) -> bool:
        return bool(self.atom and self.atom.is_async)

    @property
    def accumulates_in_registers(self) -> bool:
        return not self.atom or self.atom.space_of("C") is AddressSpace.rmem

    @property
    def busy_threads(self) -> int:
        """How many threads do not repeat the work of others."""
        assert self.atom
        return self.split[0] * self.split[1] * self.atom.threads

    @property
    def repeats(self) -> tuple[int, int, int]:
        """How many instructions a group issues along M, N and K."""
        assert self.atom
        parts = zip(self.shape, self.atom.shape, (*self.split, 1), strict=True)
        m, n, k = (a // b // c for a, b, c in parts)
        return m, n, k

    def _spread(self, own: Layout, modes: tuple[int, int], depth: int = 0) -> RegisterLayout:
        """One step along K of an operand, whose axes are those `modes` of (M, N, K)."""
        assert self.atom
        shape = tuple((self.atom.m, self.atom.n, depth or self.atom.k)[mode] for mode in modes)
        layout = RegisterLayout.parse(own, shape)
        for mode in (0, 1):
            if mode in modes:
                layout = layout.repeated(modes.index(mode), self.repeats[mode])
                layout = layout.repeated(modes.index(mode), self.split[mode], over_threads=True)
            else:
                layout = layout.replicated(self.split[mode])
        return layout.replicated(
            self.threads // self.atom.threads // self.split[0] // self.split[1]
        )

    @cached_property
    def c(self) -> RegisterLayout:
        return (
            self._spread(self.atom.layouts[2], (0, 1))
            if self.atom
            else _squares(self.shape[:2], self.threads)
        )

    @cached_property
    def a_step(self) -> RegisterLayout:
        assert self.atom
        return self._spread(self.atom.layouts[0], (0, 2), self.atom.depth_of_a)

    @cached_property
    def metadata(self) -> RegisterLayout:
        """For a sparse `atom`, which takes a 16-bit word for each 16 of K."""
        atom: Any = self.atom
        return self._spread(atom.metadata, (0, 2), atom.k // 16).repeated(1, self.repeats[2])

    @cached_property
    def a(self) -> RegisterLayout:
        return self.a_step.repeated(1, self.repeats[2])

    def scales(self, name: str, factors: int) -> RegisterLayout:
        """For a block-scaled `atom`: the layout of a tile with that many `factors` in each row."""
        atom: Any = self.atom
        layout: RegisterLayout = atom.scale_layout(self, SCALED_MODES[name], factors)
        return layout

    @cached_property
    def b_step(self) -> RegisterLayout:
        assert self.atom
        return self._spread(self.atom.layouts[1], (1, 2)).transposed((1, 0))


def _squares(shape: tuple[int, ...], threads: int) -> RegisterLayout:
    """Each thread's part is as square as it can be, so that it reads the least."""
    left, spread = list(shape), list[Digit]()
    for prime in (each.extent for each in digits(threads)):
        axis = max((a for a in (1, 0) if left[a] % prime == 0), key=left.__getitem__, default=None)
        spread.append(Digit(prime, axis))
        if axis is not None:
            left[axis] //= prime
    run = [next(r for r in (4, 2, 1) if extent % r == 0) for extent in left]
    layout = RegisterLayout((1, 1), (), ()).repeated(1, run[1]).repeated(0, run[0])
    for prime, axis, _ in sorted(spread, key=lambda each: each.extent):
        if axis is None:
            layout = layout.replicated(prime)
        else:
            layout = layout.repeated(axis, prime, over_threads=True)
    return layout.repeated(1, left[1] // run[1]).repeated(0, left[0] // run[0])


@lru_cache(maxsize=256)
def _tiling(
    shape: tuple[int, int, int], threads: int, atom: str, split: tuple[int, int]
) -> MmaTiling:
    return MmaTiling(shape, threads, parse_record(atom) if atom else None, split)


def tiling_of(mma: Node) -> MmaTiling:
    """That of a `tile.mma` or a `tile.async_mma`."""
    shape = (*mma["acc"].shape, mma["b"].shape[0])
    return _tiling(shape, mma.threads, mma["atom"], mma["split"])
