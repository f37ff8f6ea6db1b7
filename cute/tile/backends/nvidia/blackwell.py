"""The back end for GPUs with tcgen05, whose MMAs accumulate in tensor memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from cute.core.numeric import DType
from cute.errors import CuteError
from cute.isa.mma import MmaRecord
from cute.isa.target import Target
from cute.tile.backend import Pass
from cute.tile.backends.nvidia import tcgen05, tensor_memory
from cute.tile.backends.nvidia.backend import Nvidia
from cute.tile.backends.nvidia.deferred_stores import defer_stores
from cute.tile.backends.nvidia.mma_role import pair_ctas, specialize_mma
from cute.tile.passes.insert_waits import insert_waits
from cute.tile.passes.specialize_warps import specialize_warps

_WIDEST = 256


class Blackwell(Nvidia):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.rules = {**self.rules, **tcgen05.RULES, **tensor_memory.RULES}

    def passes(self) -> Sequence[Pass]:
        added: dict[Pass, list[Pass]] = {
            specialize_warps: [specialize_mma, pair_ctas],
            insert_waits: [tcgen05.track_mmas, tensor_memory.allocate_tensor_memory],
        }
        # The epilogue already runs beside the next tile's MMAs, so no store is deferred.
        shared = (each for each in super().passes() if each is not defer_stores)
        return [each for first in shared for each in (first, *added.get(first, ()))]

    def mma_candidates(self, a: DType, b: DType, c: DType, columns: int) -> Iterator[MmaRecord]:
        widths = [n for n in range(_WIDEST, 0, -8) if columns % n == 0 and c.width == 32]
        for n, (m, warpgroups) in product(widths, ((128, 1), (128, 2), (64, 1))):
            with suppress(CuteError):
                record = tcgen05.TileMma(a, b, c, m, n, 256 // a.width, warpgroups)
                if self.target.has(record.needs):
                    yield record
        yield from super().mma_candidates(a, b, c, columns)
