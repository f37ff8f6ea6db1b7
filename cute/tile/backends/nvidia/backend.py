"""The back end for NVIDIA GPUs whose MMAs accumulate in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import gcd, prod
from typing import Any

from cute.core.numeric import DType, Float64
from cute.errors import CuteError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.mma import WarpgroupMma, WarpMma
from cute.isa.nvidia.shared_tiles import ROW_BYTES, UNIT, swizzle_for
from cute.isa.target import Feature, Target
from cute.tile.analysis.mma_tiling import MmaTiling
from cute.tile.backend import CopyEngine, Pass, Rules, ScaledFormats
from cute.tile.backends.nvidia import (
    clusters,
    cp_async,
    deferred_stores,
    fences,
    mbarriers,
    partial_loads,
    reductions,
    registers,
    scaled_mma,
    sparse_mma,
    tma_loads,
    tma_stores,
    wgmma,
)
from cute.tile.backends.nvidia.tma import SWIZZLE_ROWS, Tma, create_descriptors
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import Shape
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.lowering.emitter import Emitter
from cute.tile.passes.allocate_memory import allocate_memory
from cute.tile.passes.assign_memory import assign_memory
from cute.tile.passes.assign_roles import assign_roles
from cute.tile.passes.canonicalize import canonicalize
from cute.tile.passes.expand_pipelines import expand_pipelines
from cute.tile.passes.infer_layouts import infer_layouts
from cute.tile.passes.insert_barriers import insert_barriers
from cute.tile.passes.insert_conversions import insert_conversions
from cute.tile.passes.insert_waits import insert_waits
from cute.tile.passes.pad_extents import pad_extents
from cute.tile.passes.prefetch_registers import prefetch_registers
from cute.tile.passes.schedule_grid import schedule_grid
from cute.tile.passes.schedule_loops import schedule_loops
from cute.tile.passes.schedule_mma import schedule_mma
from cute.tile.passes.select_copies import select_copies
from cute.tile.passes.select_mma import select_mma
from cute.tile.passes.specialize_warps import specialize_warps

_PASSES = (
    canonicalize,
    assign_roles,
    pad_extents,
    select_mma,
    assign_memory,
    infer_layouts,
    select_copies,
    schedule_loops,
    prefetch_registers,
    schedule_grid,
    clusters.expand_all_gather,
    specialize_warps,
    registers.allocate_registers,
    schedule_mma,
    expand_pipelines,
    insert_waits,
    insert_conversions,
    allocate_memory,
    create_descriptors,
    tma_loads.prefetch_loads,
    deferred_stores.defer_stores,
    fences.insert_fences,
    insert_barriers,
    partial_loads.narrow_mmas,
)
_WITH_RULES = (
    clusters,
    cp_async,
    fences,
    mbarriers,
    reductions,
    registers,
    tma_loads,
    tma_stores,
    wgmma,
)
_WIDEST_WGMMA = 256


def _lower_mma(node: Node, gpu: Emitter) -> Any:
    if node["scale_a"]:
        return scaled_mma.lower_mma(node, gpu)
    return sparse_mma.lower_mma(node, gpu) if node["metadata"] else node.definition.lower(node, gpu)


class Nvidia:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.rules: Rules = {key: rule for each in _WITH_RULES for key, rule in each.RULES.items()}
        self.rules = {**self.rules, "tile.mma": _lower_mma}

    def passes(self) -> Sequence[Pass]:
        return [x for x in _PASSES if x is not assign_roles or self.target.has(Feature.TMA)]

    def mma_candidates(self, a: DType, b: DType, c: DType, columns: int) -> Iterator[MmaRecord]:
        k = 256 // a.width
        widths = [n for n in range(_WIDEST_WGMMA, 0, -8) if columns % n == 0]
        options = [(WarpgroupMma, (64, n, k, True, "K", "K")) for n in widths]
        shapes = [(8, 8, 4)] if a is Float64 else [(16, 8, k), (16, 8, k // 2)]
        for family, fields in [*options, *((WarpMma, shape) for shape in shapes)]:
            with suppress(CuteError):
                if self.target.has((record := family(a, b, c, *fields)).needs):
                    yield record

    def scaled_tiling(
        self, formats: ScaledFormats, shape: Shape, threads: int, split: Shape
    ) -> MmaTiling | None:
        has_them = self.target.has(Feature.MMA_SYNC_F8F6F4)
        return scaled_mma.scaled_tiling(formats, shape, threads, split) if has_them else None

    def sparse_tiling(
        self, dtype: DType, shape: Shape, threads: int, split: Shape
    ) -> MmaTiling | None:
        return sparse_mma.sparse_tiling(self.target, dtype, shape, threads, split)

    def copy_engines(self) -> Sequence[CopyEngine]:
        producers = [Tma(self), cp_async.ProducerCpAsync()] if self.target.has(Feature.TMA) else []
        return [*producers, cp_async.CpAsync(), CopyEngine()]

    def shared_layout(self, shape: Shape, item: int, axis: int, unit: int = 0) -> SharedLayout:
        """The swizzled layout of TMA and wgmma with the widest panels, if the shape has one."""
        if not shape:
            return SharedLayout.row_major(shape, item)
        row = gcd(shape[axis] * item, unit * item, ROW_BYTES[-1])
        if row < UNIT or prod(shape) // shape[axis] % SWIZZLE_ROWS:
            return SharedLayout(shape, item, axis, shape[axis])
        return SharedLayout(shape, item, axis, row // item, swizzle_for(row))

    def can_read_in_place(self, operand: SharedLayout, is_k_major: bool) -> bool:
        return operand.swizzle is not None and (is_k_major or operand.item == 2)
