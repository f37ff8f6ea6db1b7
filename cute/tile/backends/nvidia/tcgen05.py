"""Blackwell's MMA. One thread issues it for the block, and it completes at an mbarrier."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from cute import arch
from cute.core.layout import Layout, concatenate, from_leaves
from cute.core.numeric import Boolean, DType, Int32, Uint16, Uint32, Uint64
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.shared_tiles import UNIT, Tcgen05Format, tcgen05_format
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.isa.nvidia.tcgen05 import SCALE_A_SHIFT, SCALE_B_SHIFT, Tcgen05Mma, instruction_descriptor
from cute.isa.target import Feature
from cute.tile.analysis import views
from cute.tile.analysis.effects import MMA_QUEUE, completions
from cute.tile.analysis.mma_tiling import MmaTiling, tiling_of
from cute.tile.backend import Rules, TileBackend
from cute.tile.backends.nvidia.matrices import SharedMatrix
from cute.tile.backends.nvidia.mbarriers import add_mbarrier
from cute.tile.backends.nvidia.scaled_mma import instruction_fields
from cute.tile.backends.nvidia.tensor_memory import fence_after_sync
from cute.tile.ir.editing import InsertionPoint, erase, update
from cute.tile.ir.graph import Kernel, Node
from cute.tile.ir.register_layout import RegisterLayout, digits
from cute.tile.ir.types import FragmentType
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import when
from cute.tile.lowering.shared_memory import SharedArray

ENGINE = "tcgen05"
_ADDRESS_MASK = (1 << 18) - 1


@dataclass(frozen=True)
class TileMma(MmaRecord):
    """A tcgen05.mma, with the layouts in which that many `warpgroups` read C and write A.

    A warp reaches only its own quarter of tensor memory's lanes. It moves 16 lanes at a time, in
    the pattern of mma.sync, so that epilogues can use stmatrix. Two warpgroups take 16 lanes each.
    """

    family, is_async = "tcgen05_tile", True
    warpgroups: int = 1
    scale: DType | None = field(default=None, repr=False)
    scale_block: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        assert self.instruction

    def scale_layout(self, tiling: MmaTiling, mode: int, factors: int) -> RegisterLayout:
        """Every warp holds them all, with a row in each lane and four factors in each word."""
        words = RegisterLayout((WARP_SIZE, 1), digits(WARP_SIZE, 0, 1), ()).repeated(1, 4)
        rows = words.repeated(0, tiling.shape[mode] // WARP_SIZE)
        return rows.repeated(1, factors // 4).replicated(tiling.threads // WARP_SIZE)

    @cached_property
    def instruction(self) -> Tcgen05Mma:
        fields = instruction_fields(self) if self.scale else (self.a, self.b, self.c, *self.shape)
        return Tcgen05Mma(*fields, scale=self.scale, scale_block=self.scale_block)  # type: ignore[misc]

    @property
    def threads(self) -> int:  # type: ignore[override]
        return WARPGROUP_SIZE * self.warpgroups

    @property
    def needs(self) -> Feature:
        return self.instruction.needs

    def space_of(self, operand: str) -> AddressSpace:
        return self.instruction.space_of(operand)

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        def layout(run: int, columns: int) -> Layout:
            m, halves = self.m, self.m // 64 // self.warpgroups
            threads = [(4, run * m), (8, 1), (4, m // 4), (self.warpgroups, 16)]
            values = [(run, m), (2, 8), (columns // run // 4, 4 * run * m), (halves, 16)]
            return concatenate([from_leaves(threads), from_leaves(values)])

        b = Layout((self.threads, self.n * self.k), (0, 1))
        return layout(32 // self.a.width, self.k), b, layout(2, self.n)


def track_mmas(kernel: Kernel, backend: TileBackend) -> None:
    """Give each MMA that the user's threads wait for an mbarrier, and a barrier before it."""
    start = InsertionPoint.at_start(kernel.main_block)
    for wait, mmas in completions(kernel).items():
        if wait["queue"] == MMA_QUEUE:
            for mma in mmas:
                start.location = mma.location
                update(mma, completion=add_mbarrier(start))
                # The threads' accesses to tensor memory must be over. Also, each of them must have
                # seen the mbarrier's last phase before the next one can complete.
                if not _follows_mma(mma):
                    InsertionPoint.before(mma).add("tile.barrier")
            for mma in mmas:
                InsertionPoint.before(wait).add("tile.mbarrier_wait", mbarrier=mma["completion"])
    erase(*kernel.ops("tile.mma_fence"))


def _follows_mma(mma: Node) -> bool:
    assert mma.block
    earlier = reversed(mma.block.nodes[: mma.block.nodes.index(mma)])
    harmless = ("tile.pipeline_wait", "tile.pipeline_advance", "tile.subview")
    previous = next((x for x in earlier if not (x.name in harmless or views.is_view(x))), None)
    return previous is not None and previous.name == "tile.async_mma"


def matrix_descriptors(array: SharedArray, form: Tcgen05Format) -> Callable[[int], Value]:
    """A function from a byte offset in `array` to the descriptor of the matrix there."""
    # In a cluster, an address also holds the block's rank.
    start = (Uint32(array.address) & _ADDRESS_MASK) // UNIT + form.descriptor % (1 << 32)
    high = form.descriptor >> 32 << 32
    return lambda offset: value_of(Uint64(start + offset // UNIT) | high, Uint64)


def _descriptors(
    node: Node, gpu: Emitter, name: str, rows: int
) -> tuple[str, Callable[..., Value]]:
    """An operand's major mode, and the descriptor of each instruction's part of it."""
    matrix = SharedMatrix(node, gpu, name, rows)
    form = tcgen05_format(matrix.tile, rows, node[name].dtype, matrix.major, matrix.swizzle)
    descriptor = matrix_descriptors(matrix.array, form)
    return matrix.major, lambda index, step: descriptor(matrix.offset(index * rows, step))


def _commit(barrier: Pointer, blocks: int = 1, cta_group: int = 1) -> None:
    """Arrive at `barrier`, in that many blocks, once this thread's MMAs so far have completed."""
    mask = value_of((1 << blocks) - 1, Uint16) if blocks > 1 else None
    current().emit("isa.tcgen05_commit", barrier=barrier.value, blocks=mask, cta_group=cta_group)


def _scales(
    node: Node, gpu: Emitter, atom: TileMma, step: int, corner: tuple[int, int]
) -> tuple[int, dict[str, Any]]:
    """The bits of the descriptor, and the operands, that select one instruction's scale factors."""
    if not atom.scale:
        return 0, {}
    word, byte = divmod(step * atom.instruction.k // atom.scale_block, 4)
    pairs = zip(("scale_a", "scale_b"), corner, strict=True)
    addresses = {name: gpu[node[name]].address(row, word) for name, row in pairs}
    bits = byte << SCALE_A_SHIFT | byte << SCALE_B_SHIFT
    return bits, {**addresses, "scale_block": atom.scale_block}


def _async_mma(node: Node, gpu: Emitter) -> None:
    (m, n, k), atom, group = tiling_of(node).shape, tiling_of(node).atom, node.get("cta_group", 1)
    assert isinstance(atom, TileMma)
    acc, a_major, a = gpu[node["acc"]], "K", None
    if not isinstance(node["a"].kind, FragmentType):
        a_major, a = _descriptors(node, gpu, "a", atom.m)
    b_major, b = _descriptors(node, gpu, "b", atom.n // group)
    kind, types = atom.instruction.kind, (atom.instruction.a, atom.instruction.b, atom.c)
    shape, majors = (atom.m * group, atom.n), (a_major, b_major)
    fields = instruction_descriptor(kind, types, shape, majors, scale=atom.scale)
    accumulate = gpu.number(node["accumulate_if"], Boolean) if node["accumulate_if"] else True
    with when(gpu.warp == 0):
        fence_after_sync()
        with arch.elect_one():
            for step, i, j in product(*map(range, (k // atom.k, m // atom.m, n // atom.n))):
                first_bytes, scales = _scales(node, gpu, atom, step, (i * atom.m, j * atom.n))
                current().emit(
                    "isa.tcgen05_mma",
                    **scales,
                    d=acc.address(i * atom.m, j * atom.n),
                    a=a and a(i, step),
                    a_tmem=None if a else gpu[node["a"]].address(i * atom.m, step * atom.k),
                    b=b(j, step),
                    descriptor=value_of(fields | first_bytes, Uint32),
                    accumulate=value_of(step > 0 or (node["accumulate"] and accumulate), Boolean),
                    kind=kind,
                    cta_group=group,
                )
            if node["completion"]:
                _commit(gpu[node["completion"]].pointer)


def _acquire(node: Node, gpu: Emitter) -> Value:
    state = gpu[node["state"]]
    state.wait(state.barriers.empty)
    return value_of(state.stage, Int32)


def _commit_accumulator(node: Node, gpu: Emitter) -> None:
    state = gpu[node["state"]]
    with arch.elect_one():
        _commit(state.barriers.full(state.stage), *[state.barriers.cta_group] * 2)
    state.advance()


def _release_operands(node: Node, gpu: Emitter) -> None:
    barriers, stage = gpu[node["state"]].barriers, gpu.number(node["index"], Int32)
    with arch.elect_one():
        _commit(barriers.empty(stage), barriers.blocks, barriers.cta_group)


RULES: Rules = {
    "tile.async_mma": _async_mma,
    ("tile.async_wait", MMA_QUEUE): lambda node, gpu: None,  # track-mmas has added the waits.
    ("tile.pipeline_acquire", ENGINE): _acquire,
    ("tile.pipeline_commit", ENGINE): _commit_accumulator,
    ("tile.pipeline_release", ENGINE): _release_operands,
}
