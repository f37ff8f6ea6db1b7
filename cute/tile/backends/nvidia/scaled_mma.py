"""sm_120's block-scaled mma.sync. To the passes, two packed 4-bit floats are one byte."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from cute.core.layout import Layout
from cute.core.numeric import DType, Float4E2M1FN, Float32, Int8, Int32, Uint8, Uint32
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.dialects.lowering.blackwell import narrow_mma
from cute.errors import CuteError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.mma import NarrowWarpMma, WarpMma
from cute.isa.nvidia.targets import WARP_SIZE
from cute.isa.target import Feature
from cute.tile.analysis.mma_tiling import MmaTiling, tiling_of
from cute.tile.backend import ScaledFormats
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import Digit, RegisterLayout, Shape, digits
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import assembled, picker
from cute.tile.ops.gemm import shifted

STEP_BYTES = 32
"""How much of K one instruction takes."""


def containers(a: DType, b: DType) -> tuple[DType, DType] | None:
    """The types of the tiles that hold two operands, if an instruction can read them unchanged."""
    if a is b is Float4E2M1FN:
        return Uint8, Uint8
    return (a, b) if a.width == b.width == 8 and Uint8 not in (a, b) else None


def instruction_fields(record: MmaRecord) -> tuple[Any, ...]:
    """The types and the shape of the instruction that a block-scaled record stands for."""
    if record.a is Uint8:
        return Float4E2M1FN, Float4E2M1FN, record.c, record.m, record.n, 2 * record.k
    return record.a, record.b, record.c, *record.shape


@dataclass(frozen=True)
class ScaledWarpMma(MmaRecord):
    family, threads = "scaled_mma_tile", WARP_SIZE
    scale: DType
    scale_block: int

    @cached_property
    def instruction(self) -> NarrowWarpMma:
        return NarrowWarpMma(*instruction_fields(self), self.scale, self.scale_block)  # type: ignore[call-arg]

    @property
    def needs(self) -> Feature:
        return Feature.MMA_SYNC_F8F6F4

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        return WarpMma(Int8, Int8, Int32, *self.shape).layouts

    def scale_layout(self, tiling: MmaTiling, mode: int, factors: int) -> RegisterLayout:
        """Each thread holds all the `factors` of one row in each instruction's part of A or B."""
        rows, lanes = self.shape[mode], (digits(4) if mode else (Digit(2, 0, 8), Digit(2)))
        layout = RegisterLayout((rows, 1), (*lanes, *digits(8, 0, 1)), ()).repeated(1, factors)
        layout = layout.repeated(0, tiling.repeats[mode])
        for each, warps in enumerate(tiling.split):
            is_own = each == mode
            layout = (
                layout.repeated(0, warps, over_threads=True) if is_own else layout.replicated(warps)
            )
        return layout.replicated(tiling.threads // WARP_SIZE // tiling.split[0] // tiling.split[1])


def scaled_tiling(
    formats: ScaledFormats, shape: Shape, threads: int, split: Shape
) -> MmaTiling | None:
    (a, b, scale, block), (m, n, k), warps = formats, shape, threads // WARP_SIZE
    if not (types := containers(a, b)) or k % STEP_BYTES:
        return None
    atom = ScaledWarpMma(*types, Float32, 16, 8, STEP_BYTES, scale, block)
    try:
        assert atom.instruction
    except CuteError:
        return None
    splits = [
        (down, across)
        for down, across in product(range(1, warps + 1), repeat=2)
        if warps % (down * across) == m % (down * atom.m) == n % (across * atom.n) == 0
        and split in ((), (down, across))
    ]
    best = max(splits, key=lambda x: (x[0] * x[1], -(m // x[0] + n // x[1])), default=None)
    return best and MmaTiling((m, n, k), threads, atom, best)


def _parts(values: TensorSSA, count: int) -> list[TensorSSA]:
    pick, size = picker(values), values.shape // count
    return [pick(range(at, at + size)) for at in range(0, values.shape, size)]


def _scale_words(node: Node, gpu: Emitter, name: str, count: int, steps: int) -> list[Any]:
    """For each instruction's rows and then each step of K, a word with its factors in low bytes."""
    values = gpu.read(node[name], node.definition.operand_layout(node, name)).bitcast(Uint8)  # type: ignore[arg-type]
    return [
        sum((Uint32(x) << 8 * at for at, x in enumerate(part.scalars())), Uint32(0)).value
        for part in _parts(values, count * steps)
    ]


def lower_mma(node: Node, gpu: Emitter) -> Any:
    tiling = tiling_of(node)
    atom = tiling.atom
    assert isinstance(atom, ScaledWarpMma)
    rows, columns, steps = tiling.repeats
    acc = _parts(gpu.read(node["acc"], tiling.c), rows * columns)
    scale_a = _scale_words(node, gpu, "scale_a", rows, steps)
    scale_b = _scale_words(node, gpu, "scale_b", columns, steps)
    whole = node.get("a_in_registers") and _parts(gpu.read(node["a"], tiling.a), steps)
    for k in range(steps):
        in_a, in_b = shifted(1, k * atom.k), shifted(0, k * atom.k)
        a = _parts(whole[k] if whole else gpu.read(node["a"], tiling.a_step, in_a), rows)
        b = _parts(gpu.read(node["b"], tiling.b_step, in_b), columns)
        for j, i in product(range(columns), range(rows)):
            left, right = (regrouped(x, Uint32).value for x in (a[i], b[j]))
            scales = [scale_a[i * steps + k], scale_b[j * steps + k]]
            total = narrow_mma(atom.instruction, left, right, acc[j * rows + i].value, scales)
            acc[j * rows + i] = TensorSSA(total, VectorType(Float32, total.lanes))
    pieces = (([*range(at * x.shape, (at + 1) * x.shape)], x) for at, x in enumerate(acc))
    return assembled(pieces, range(tiling.c.size))
