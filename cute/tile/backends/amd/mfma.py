"""The passes for MFMAs: widen-accumulators, keep-a-in-registers and interleave-mfma."""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from cute.core.numeric import BFloat16, Float16, Float32
from cute.core.swizzle import Swizzle
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import TileType
from cute.isa.amd.mma import Mfma
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import K_AXES, tiling_of
from cute.tile.analysis.slices import backward_slice
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, arguments_of, redefine
from cute.tile.ir.graph import LOOPS, Kernel, Node, Var
from cute.tile.ir.types import buffer

_OPERAND_BYTES = 8
"""What a lane holds of A or B for one MFMA. `ds_read_b64` serves 16 lanes at a time."""
_SHARE_OF_REGISTERS = 3
"""An A that stays in registers takes at most a third of a thread's."""


def _mfmas(kernel: Kernel) -> list[Node]:
    return [each for each in kernel.ops("tile.mma") if each["atom"]]


def widen_accumulators(kernel: Kernel, backend: TileBackend) -> None:
    """Let each GEMM with a 16-bit accumulator sum in f32, as MFMAs must, and round its result."""
    for gemm in kernel.ops("tile.gemm"):
        narrow, wide = gemm.result.kind, TileType(Float32, gemm.result.shape)
        if narrow.dtype in (Float16, BFloat16):
            at = InsertionPoint.before(gemm)
            acc = at.add("tile.pointwise", wide, function="convert", a=gemm["acc"]).result
            total = at.add("tile.gemm", wide, **arguments_of(gemm) | {"acc": acc}).result
            redefine(gemm, "tile.pointwise", function="convert", a=total)


def keep_a_in_registers(kernel: Kernel, backend: TileBackend) -> None:
    """Keep an A that is loaded once for a whole loop in registers, to leave the LDS to B."""
    file = current().target.registers
    available = min(file.per_thread, file.per_multiprocessor // kernel.threads)
    for mma in _mfmas(kernel):
        a, loop = (
            views.root_of(mma["a"]),
            next((x for x in mma.ancestors() if x.name in LOOPS), None),
        )
        if loop and a.node.name == "tile.load" and loop not in a.node.ancestors():
            needed = tiling_of(mma).a.size * a.dtype.width // 32
            if needed * _SHARE_OF_REGISTERS <= available:
                mma.named["a_in_registers"] = True


def _is_k_major(mma: Node, name: str) -> bool | None:
    """How an operand lies in shared memory. None if it is in registers, or behind other views."""
    window = views.window_of(mma[name])
    if window is None or not views.is_in_shared_memory(mma[name]):
        return None
    return bool(window.axes[K_AXES[name]] == window.root.layout.axis)


def interleave_mfma(kernel: Kernel, backend: TileBackend) -> None:
    """Group MFMAs so that a lane's operands are neighbours in LDS, and are read as vectors.

    LDS has no transposing read. For an operand that is contiguous along M or N, a lane takes the
    same columns of several MFMAs instead. A result that is the A of another MMA keeps the plain
    layout on both sides, as that is what lets it stay in its registers.
    """
    mmas = _mfmas(kernel)
    sources = {x: backward_slice([x["a"]], kernel).intersection(mmas) for x in mmas}
    feeding = set().union(*sources.values())
    for mma in mmas:
        atom = (tiling := tiling_of(mma)).atom
        assert isinstance(atom, Mfma)
        item, (rows, columns, steps) = atom.a.width // 8, tiling.repeats
        across, a_major, b_major = _OPERAND_BYTES // item, *(_is_k_major(mma, x) for x in "ab")
        along = current().target.vector_bytes // (atom.opcode.inputs_per_lane * item)
        m = gcd(rows, across) if a_major is False and len(mmas) == 1 else 1
        n = gcd(columns, across) if b_major is False and mma not in feeding else 1
        k = gcd(steps, along) if not sources[mma] and (a_major is not False or b_major) else 1
        shape = atom.m * m, atom.n * n, atom.k * k
        mma.named["atom"] = str(Mfma(atom.a, atom.b, atom.c, *shape, atom.transposed, m, n, k))
    for node in kernel.ops("tile.alloc"):
        _swizzle_for_narrow_reads(node.result)


def _swizzle_for_narrow_reads(var: Var) -> None:
    """Without `k_repeats`, the lanes of one read have 16 rows of 8 bytes, not 8 rows of 16."""

    def is_narrow(reader: Node) -> bool:
        atom = tiling_of(reader).atom if reader.name == "tile.mma" else None
        names = [x for x in "ab" if atom and views.root_of(reader[x]) is var]
        is_single = isinstance(atom, Mfma) and atom.k_repeats == 1
        return is_single and bool(names) and all(_is_k_major(reader, x) for x in names)

    if (old := var.layout.swizzle) and all(map(is_narrow, views.readers(var))):
        finer = Swizzle(old.num_bits + 1, old.num_base - 1, old.num_shift + 1)
        var.set_kind(buffer(var.dtype, replace(var.layout, swizzle=finer)))
