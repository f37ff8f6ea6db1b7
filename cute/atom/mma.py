"""MMA atoms, and MMAs tiled over many threads."""

from __future__ import annotations

from enum import Enum
from typing import Any

from cute.atom.base import Atom, expect, thread_index
from cute.core import leaves, modes, tuples
from cute.core.layout import Layout, as_layout, concatenate, fragment_layout, unchecked_layout
from cute.core.leaves import Leaf
from cute.core.numeric import Boolean
from cute.core.partition import MmaTiling
from cute.core.swizzle import ComposedLayout, Static
from cute.core.tensor import AddressSpace, Tensor, check_tensor
from cute.core.tuples import Tree, pretty_str
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import MatrixDescriptor
from cute.dialects.ir.types import MmaType, text_of
from cute.errors import AlignmentError, ArgumentError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.mma import WarpgroupMma
from cute.isa.nvidia.shared_tiles import UNIT, matrix_format
from cute.tensor import check_pointer, make_rmem_tensor


class Field(Enum):
    """The run-time state of an MMA atom. While `ACCUMULATE` is false, C counts as zero."""

    ACCUMULATE = "accumulate"


class MmaOp(Static):
    """A matrix multiply-accumulate instruction."""

    def __init__(self, record: MmaRecord) -> None:
        self.record = record
        self.a_dtype, self.b_dtype, self.acc_dtype = record.a, record.b, record.c

    @property
    def shape_mnk(self) -> tuple[int, int, int]:
        """The M, N and K of one instruction."""
        return self.record.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MmaOp) and self.record == other.record

    def __hash__(self) -> int:
        return hash(self.record)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.record})"


class MmaAtom(Atom):
    """An MMA instruction. Its layouts map (thread, value) into A (M,K), B (N,K) and C (M,N)."""

    def __init__(self, op: MmaOp) -> None:
        self.op, self.type = op, MmaType(op.record)
        self.accumulate = Boolean(True)

    @property
    def shape_mnk(self) -> tuple[int, int, int]:
        """The M, N and K of one instruction."""
        return self.type.record.shape

    @property
    def thr_id(self) -> Layout:
        """The threads that execute one instruction together."""
        return Layout(self.type.record.threads)

    @property
    def tv_layout_A(self) -> Layout:
        """(thread, value) -> column-major index into one instruction's A."""
        return self.type.record.layouts[0]

    @property
    def tv_layout_B(self) -> Layout:
        """(thread, value) -> column-major index into one instruction's B."""
        return self.type.record.layouts[1]

    @property
    def tv_layout_C(self) -> Layout:
        """(thread, value) -> column-major index into one instruction's C."""
        return self.type.record.layouts[2]

    def set(self, field: Field, value: Any) -> None:
        """Set a field, perhaps to a run-time value, for the `cute.gemm` calls that follow."""
        expect(field, Field, "cute.nvgpu.warpgroup.Field")
        self.accumulate = Boolean(value)

    def get(self, field: Field) -> Boolean:
        """The value of a field."""
        expect(field, Field, "cute.nvgpu.warpgroup.Field")
        return self.accumulate

    def _make_input(self, operand: str, partition: Any) -> Tensor:
        record = self.type.record
        if isinstance(record, WarpgroupMma) and record.reads_shared(operand):
            return _descriptors(record, operand, check_tensor(partition, f"{operand} of a wgmma"))
        like = partition.domain if isinstance(partition, Tensor) else as_layout(partition)
        return make_rmem_tensor(fragment_layout(like), record.a if operand == "A" else record.b)

    def make_fragment_A(self, input: Any) -> Tensor:
        """What `cute.gemm` takes for a partition of A: registers, or wgmma's descriptors."""
        return self._make_input("A", input)

    def make_fragment_B(self, input: Any) -> Tensor:
        """What `cute.gemm` takes for a partition of B: registers, or wgmma's descriptors."""
        return self._make_input("B", input)

    def make_fragment_C(self, input: Any) -> Tensor:
        """Registers for the accumulator of a partition of C, or of its shape."""
        return make_rmem_tensor(modes.shape(input), self.type.record.c)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(map(str, (self.type.record, *self.type.tiling)))})"
        )


def _descriptors(record: WarpgroupMma, operand: str, partition: Tensor) -> Tensor:
    """One descriptor for each instruction's tile of `partition`, derived from its layout."""
    pointer = check_pointer(partition.iterator, f"{operand} of a wgmma", AddressSpace.smem)
    dtype, rows, major = (
        (record.a, record.m, record.a_major)
        if operand == "A"
        else (record.b, record.n, record.b_major)
    )
    if pointer.dtype is not dtype or isinstance(partition.layout, ComposedLayout):
        raise ArgumentError(
            f"wgmma cannot take {partition} for {operand}, which it needs as {dtype}",
            fix="allocate it with that type and a layout tiled from make_smem_layout_atom.",
        )
    tile, *rest = partition.domain
    form = matrix_format(tile, rows, dtype, major, pointer.type.swizzle)
    unit, steps = UNIT // pointer.type.element_bytes, concatenate(rest)
    strides = [stride for extent, stride in steps.leaves() if not leaves.same(extent, 1)]
    if pointer.alignment % UNIT or leaves.common_divisor(*strides) % unit:
        raise AlignmentError(
            f"wgmma needs each tile to start on a {UNIT}-byte boundary, unlike {partition}",
            fix="allocate it with byte_alignment=1024, and slice it by whole tiles.",
        )
    in_units = tuples.transform_leaf(lambda stride: leaves.floordiv(stride, unit), steps.stride)
    start = current().emit("cute.make_matrix_desc", text_of(form), pointer=pointer.value)
    return Tensor(
        MatrixDescriptor(start, form), unchecked_layout((1, *steps.shape), (0, *in_units))
    )


class TiledMma(MmaAtom):
    """An MMA atom repeated over more threads, and over more values, to cover a larger tile."""

    def __init__(self, atom: MmaAtom, tiling: MmaTiling) -> None:
        self.op, self.accumulate, self.tiling = atom.op, atom.accumulate, tiling
        self.type = MmaType(
            atom.type.record, (str(tiling.atom_layout), pretty_str(tiling.permutation))
        )

    @property
    def thr_layout_vmnk(self) -> Layout:
        """(thread of an atom, atom in M, atom in N, atom in K) -> thread."""
        return self.tiling.threads_vmnk

    @property
    def thread_count(self) -> int:
        """How many threads take part."""
        return int(modes.size(self.thr_layout_vmnk))

    size = thread_count

    @property
    def permutation_mnk(self) -> tuple[Any, ...]:
        """The tile in M, N and K: each an extent, or a layout that reorders it."""
        return tuple(map(self.tiling.tile, range(3)))

    def get_tile_size(self, mode_idx: int) -> int:
        """The extent of the tile in M (0), N (1) or K (2)."""
        return self.tiling.tile_size(modes.get((0, 1, 2), mode_idx))

    @property
    def tv_layout_A_tiled(self) -> Layout:
        """(thread, value) -> column-major index into the whole tile of A."""
        return self.tiling.tv("A")

    @property
    def tv_layout_B_tiled(self) -> Layout:
        """(thread, value) -> column-major index into the whole tile of B."""
        return self.tiling.tv("B")

    @property
    def tv_layout_C_tiled(self) -> Layout:
        """(thread, value) -> column-major index into the whole tile of C."""
        return self.tiling.tv("C")

    def partition_shape_A(self, shape_mk: Tree) -> Tree:
        """The shape of a thread's partition of an A of `shape_mk`."""
        return self.tiling.partition("A", Layout(shape_mk), 0).shape

    def partition_shape_B(self, shape_nk: Tree) -> Tree:
        """The shape of a thread's partition of a B of `shape_nk`."""
        return self.tiling.partition("B", Layout(shape_nk), 0).shape

    def partition_shape_C(self, shape_mn: Tree) -> Tree:
        """The shape of a thread's partition of a C of `shape_mn`."""
        return self.tiling.partition("C", Layout(shape_mn), 0).shape

    def get_slice(self, thr_idx: Leaf) -> ThrMma:
        """The slice of this MMA for one thread, which partitions tensors."""
        return ThrMma(self, thread_index(thr_idx, self.thread_count))


class ThrMma(TiledMma):
    """One thread's slice of a tiled MMA."""

    def __init__(self, mma: TiledMma, thr_idx: Leaf) -> None:
        super().__init__(mma, mma.tiling)
        self.thr_idx = thr_idx

    def _partition(self, operand: str, tensor: Tensor) -> Tensor:
        partition: Tensor = self.tiling.partition(operand, tensor, self.thr_idx)
        return partition

    def partition_A(self, input_mk: Tensor) -> Tensor:
        """This thread's part of an (M, K, ...) tensor: (values, M, K, ...)."""
        return self._partition("A", input_mk)

    def partition_B(self, input_nk: Tensor) -> Tensor:
        """This thread's part of an (N, K, ...) tensor: (values, N, K, ...)."""
        return self._partition("B", input_nk)

    def partition_C(self, input_mn: Tensor) -> Tensor:
        """This thread's part of an (M, N, ...) tensor: (values, M, N, ...)."""
        return self._partition("C", input_mn)


def make_mma_atom(op: MmaOp) -> MmaAtom:
    """The atom of an MMA op from `cute.nvgpu`."""
    return MmaAtom(expect(op, MmaOp, "an MMA op of cute.nvgpu"))


def make_tiled_mma(
    op_or_atom: MmaOp | MmaAtom, atom_layout_mnk: Any = (1, 1, 1), permutation_mnk: Any = None
) -> TiledMma:
    """Run one atom on each group of threads in `atom_layout_mnk`.

    `permutation_mnk` gives the tile's extent, or a layout that reorders it, in M, N and K. Where
    that is more than the atoms cover, each thread holds more values.
    """
    atom = op_or_atom if isinstance(op_or_atom, MmaAtom) else make_mma_atom(op_or_atom)
    record = atom.type.record
    atoms = concatenate(modes.append_ones(as_layout(atom_layout_mnk), 3))
    permutation = modes.append(tuples.modes(tuples.as_tree(permutation_mnk)), None, 3)
    return TiledMma(
        atom, MmaTiling(record.shape, record.threads, record.layouts, atoms, permutation)
    )
