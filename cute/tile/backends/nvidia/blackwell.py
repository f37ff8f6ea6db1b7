"""The back end for GPUs with tcgen05, whose MMAs accumulate in tensor memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from cute.core.numeric import DType, Float32
from cute.errors import CuteError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.targets import WARPGROUP_SIZE
from cute.isa.target import Target
from cute.tile.analysis.mma_tiling import MmaTiling
from cute.tile.backend import Pass, ScaledFormats
from cute.tile.backends.nvidia import scale_factors, tcgen05, tensor_memory
from cute.tile.backends.nvidia.backend import Nvidia
from cute.tile.backends.nvidia.deferred_stores import defer_stores
from cute.tile.backends.nvidia.fit_tensor_memory import fit_tensor_memory
from cute.tile.backends.nvidia.mma_role import pair_ctas, specialize_mma
from cute.tile.backends.nvidia.scaled_mma import STEP_BYTES, containers
from cute.tile.backends.nvidia.tensor_memory import COLUMNS, LANES, scale_columns
from cute.tile.ir.register_layout import Shape
from cute.tile.passes.assign_roles import assign_roles
from cute.tile.passes.insert_waits import insert_waits
from cute.tile.passes.schedule_loops import schedule_loops
from cute.tile.passes.select_mma import select_mma
from cute.tile.passes.specialize_warps import specialize_warps

_WIDEST = 256


class Blackwell(Nvidia):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.rules = {**self.rules, **tcgen05.RULES, **tensor_memory.RULES, **scale_factors.RULES}

    def passes(self) -> Sequence[Pass]:
        added: dict[Pass, list[Pass]] = {
            select_mma: [fit_tensor_memory],
            schedule_loops: [scale_factors.separate_scales],
            specialize_warps: [specialize_mma, pair_ctas],
            insert_waits: [tcgen05.track_mmas, tensor_memory.allocate_tensor_memory],
        }
        # The MMAs get a role of their own, and the epilogue already runs beside the next tile's.
        shared = (each for each in super().passes() if each not in (assign_roles, defer_stores))
        return [each for first in shared for each in (first, *added.get(first, ()))]

    def mma_candidates(self, a: DType, b: DType, c: DType, columns: int) -> Iterator[MmaRecord]:
        widths = [n for n in range(_WIDEST, 0, -8) if columns % n == 0 and c.width == 32]
        for n, (m, warpgroups) in product(widths, ((128, 1), (128, 2), (64, 1))):
            with suppress(CuteError):
                record = tcgen05.TileMma(a, b, c, m, n, 256 // a.width, warpgroups)
                if self.target.has(record.needs):
                    yield record
        yield from super().mma_candidates(a, b, c, columns)

    def scaled_tiling(
        self, formats: ScaledFormats, shape: Shape, threads: int, split: Shape
    ) -> MmaTiling | None:
        (a, b, scale, block), (m, n, k) = formats, shape
        factors, (warpgroups, spare) = k * 8 // a.width // block, divmod(threads, WARPGROUP_SIZE)
        columns = m // LANES * n + scale_columns(m, factors) + scale_columns(n, factors)
        is_whole = m % LANES == n % 32 == factors % 4 == spare == 0 and warpgroups <= 2
        if not (types := containers(a, b)) or not is_whole or split or columns > COLUMNS:
            return None
        width = n if n <= _WIDEST else LANES
        try:
            atom = tcgen05.TileMma(
                *types, Float32, LANES, width, STEP_BYTES, warpgroups, scale, block
            )
        except CuteError:
            return None
        return None if n % width else MmaTiling((m, n, k), threads, atom)
