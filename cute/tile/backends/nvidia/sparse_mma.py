"""2:4 sparse MMAs of 16-bit floats: mma.sp and wgmma.sp."""

from __future__ import annotations

from itertools import product
from typing import Any

from cute.algorithm import gemm
from cute.atom.mma import MmaAtom, MmaOp
from cute.core.numeric import BFloat16, DType, Float16, Float32, Int32, Numeric, Uint32
from cute.dialects.ir.vectors import regrouped
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.mma import SPARSE_K, SparseWarpgroupMma, SparseWarpMma
from cute.isa.nvidia.targets import WARP_SIZE
from cute.isa.target import Target
from cute.tile.analysis.mma_tiling import MmaTiling, tiling_of
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import Shape
from cute.tile.lowering.emitter import Emitter
from cute.tile.ops.gemm import in_registers, shifted


def sparse_tiling(
    target: Target, dtype: DType, shape: Shape, threads: int, split: Shape
) -> MmaTiling | None:
    (m, n, k), warps, found = shape, threads // WARP_SIZE, []
    if dtype not in (Float16, BFloat16) or k % SPARSE_K:
        return None
    types = dtype, dtype, Float32
    atoms: list[MmaRecord] = [SparseWarpMma(*types, 16, 8, SPARSE_K)]
    widths = (each for each in range(8, 257, 8) if n % each == 0)
    atoms += [SparseWarpgroupMma(*types, 64, each, SPARSE_K, True, "K", "K") for each in widths]
    for atom in (each for each in atoms if target.has(each.needs)):
        for down, across in product(range(1, warps + 1), repeat=2):
            own = down * atom.threads // WARP_SIZE, across
            divides = warps % (own[0] * across) == m % (down * atom.m) == n % (across * atom.n) == 0
            if divides and split in ((), own):
                found.append(MmaTiling((m, n, k), threads, atom, (down, across)))

    def merit(x: MmaTiling) -> tuple[int, ...]:
        assert x.atom
        down, across = x.split
        return (
            x.busy_threads,
            x.is_async,
            down if x.is_async else -(m // down + n // across),
            x.atom.n,
        )

    return max(found, key=merit, default=None)


class SparseAtom(MmaAtom):
    """An MMA whose next instructions take this word of `metadata`."""

    metadata: Int32

    def operands(self) -> list[Numeric]:
        return [self.metadata]


def metadata_words(node: Node, gpu: Emitter) -> list[list[Any]]:
    """For each step of K, and each instruction along M.

    A ragged edge loads as zeros, for which the hardware's result is undefined. So a second position
    of 0 becomes 1.
    """
    tiling = tiling_of(node)
    words = regrouped(gpu.read(node["metadata"], tiling.metadata), Uint32)
    valid = (words | ~(words | words >> 1) & 0x44444444).bitcast(Int32).scalars()
    rows = tiling.repeats[0]
    return [valid[at : at + rows] for at in range(0, len(valid), rows)]


def lower_mma(node: Node, gpu: Emitter) -> Any:
    tiling = tiling_of(node)
    assert tiling.atom
    (rows, columns, steps), atom = tiling.repeats, SparseAtom(MmaOp(tiling.atom))
    acc, whole = in_registers(gpu.read(node["acc"], tiling.c), rows, columns), None
    if node.get("a_in_registers"):
        whole = in_registers(gpu.read(node["a"], tiling.a), rows, steps)
    for k, words in enumerate(metadata_words(node, gpu)):
        if whole is not None:
            a = whole[None, None, k]
        else:
            a = in_registers(
                gpu.read(node["a"], tiling.a_step, shifted(1, k * SPARSE_K // 2)), rows
            )
        b = in_registers(gpu.read(node["b"], tiling.b_step, shifted(0, k * SPARSE_K)), columns)
        for i, j in product(range(rows), range(columns)):
            atom.metadata = words[i]
            gemm(atom, acc[None, i, j], a[None, i], b[None, j], acc[None, i, j])
    return acc.load().reshape(tiling.c.size)
