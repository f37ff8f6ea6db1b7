"""Choosing the instruction for a `tile.gemm`, and sharing its work among the warps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from cute.core.numeric import Float64
from cute.dialects.ir.builder import current
from cute.errors import CuteError, LayoutError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.mma import WarpgroupMma, WarpMma
from cute.isa.nvidia.targets import WARP_SIZE
from cute.tile.distribution import Digit, Distribution, digits
from cute.tile.planning import views
from cute.tile.planning.graph import Node

_WIDEST_WGMMA = 256
_NARROW = 16
"""With so few columns and A in registers, mma.sync is quicker: it interleaves with what makes A."""


@dataclass(frozen=True)
class Product:
    """Groups of threads are split over (M, N); `copies` of them all do the same.

    With no `record`, each thread multiplies and adds by itself.
    """

    shape: tuple[int, int, int]
    threads: int
    record: MmaRecord | None = None
    split: tuple[int, int] = (1, 1)

    @property
    def is_wgmma(self) -> bool:
        return isinstance(self.record, WarpgroupMma)

    @property
    def repeats(self) -> tuple[int, int, int]:
        """How many instructions a group issues along M, N and K."""
        assert self.record
        m, n, k = (
            a // b // c
            for a, b, c in zip(self.shape, self.record.shape, (*self.split, 1), strict=True)
        )
        return m, n, k

    def _spread(self, operand: int, modes: tuple[int, int]) -> Distribution:
        """One step of an operand, whose axes are those `modes` of (M, N, K)."""
        assert self.record
        held = Distribution.of(
            self.record.layouts[operand], tuple(self.record.shape[m] for m in modes)
        )
        assert held
        for mode in (0, 1):
            if mode in modes:
                held = held.repeated(modes.index(mode), self.repeats[mode])
                held = held.repeated(modes.index(mode), self.split[mode], over_threads=True)
            else:
                held = held.shared_by(self.split[mode])
        return held.shared_by(self.threads // self.record.threads // self.split[0] // self.split[1])

    @cached_property
    def c(self) -> Distribution:
        return self._spread(2, (0, 1)) if self.record else _squares(self.shape[:2], self.threads)

    @cached_property
    def a_step(self) -> Distribution:
        return self._spread(0, (0, 2))

    @cached_property
    def a(self) -> Distribution:
        return self.a_step.repeated(1, self.repeats[2])

    @cached_property
    def b_step(self) -> Distribution:
        return self._spread(1, (1, 2)).transposed((1, 0))


def _squares(shape: tuple[int, ...], threads: int) -> Distribution:
    """Each thread's part is as square as it can be, so that it reads the least."""
    left, spread = list(shape), list[Digit]()
    for prime in (each.extent for each in digits(threads)):
        axis = max((a for a in (1, 0) if left[a] % prime == 0), key=left.__getitem__, default=None)
        spread.append(Digit(prime, axis))
        if axis is not None:
            left[axis] //= prime
    run = [next(r for r in (4, 2, 1) if extent % r == 0) for extent in left]
    held = Distribution((1, 1), (), ()).repeated(1, run[1]).repeated(0, run[0])
    for prime, axis, _ in sorted(spread, key=lambda each: each.extent):
        held = (
            held.shared_by(prime) if axis is None else held.repeated(axis, prime, over_threads=True)
        )
    return held.repeated(1, left[1] // run[1]).repeated(0, left[0] // run[0])


def _records(gemm: Node, columns: int) -> Iterator[MmaRecord]:
    """The instructions that the target has for these types, best first."""
    types = a, _, _ = [gemm[role].dtype for role in ("a", "b", "acc")]
    depth = 256 // a.width
    widths = [n for n in range(_WIDEST_WGMMA, 0, -8) if columns % n == 0]
    options = [(WarpgroupMma, (64, n, depth, True, "K", "K")) for n in widths]
    shapes = [(8, 8, 4)] if a is Float64 else [(16, 8, depth), (16, 8, depth // 2)]
    for family, fields in [*options, *((WarpMma, shape) for shape in shapes)]:
        with suppress(CuteError):
            if current().target.has((record := family(*types, *fields)).needs):
                yield record


def _options(gemm: Node, threads: int) -> Iterator[Product]:
    (m, k), n, warps = gemm["a"].shape, gemm["b"].shape[1], threads // WARP_SIZE
    counts = [count for count in range(1, warps + 1) if warps % count == 0]
    for across, down in product(counts, counts):
        for record in _records(gemm, n // across) if n % across == 0 else ():
            split = (down * record.threads // WARP_SIZE, across)
            divides = m % (down * record.m) == n % (across * record.n) == k % record.k == 0
            if divides and warps % (split[0] * split[1]) == 0 and gemm["split"] in ((), split):
                yield Product((m, n, k), threads, record, (down, across))


def plan_product(gemm: Node, threads: int, *, by_rows: bool) -> Product:
    """With `by_rows`, whole rows stay in a warp if they can, as reducing or chaining them needs."""
    is_computed = views.root_of(gemm["a"]).node.name == "tile.pointwise"
    wants_wgmma = not (is_computed and gemm.result.shape[1] <= _NARROW)

    def merit(each: Product) -> tuple[int, ...]:
        assert each.record
        (m, n, _), (down, across) = each.shape, each.split
        shape = down if by_rows or each.is_wgmma else -(m // down + n // across)
        return (
            down * across * each.record.threads,
            each.is_wgmma == wants_wgmma,
            shape,
            each.record.n,
            each.record.k,
        )

    best = max(_options(gemm, threads), key=merit, default=None)
    if best is None and gemm["split"]:
        raise LayoutError(
            f"the tensor cores cannot split {gemm.result} among {gemm['split']} warps",
            fix="give each warp a multiple of 16 rows and 8 columns, or leave `warps` out.",
        )
    return best or Product((*gemm.result.shape, gemm["a"].shape[1]), threads)  # type: ignore[arg-type]
