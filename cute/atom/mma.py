"""MMA atoms, and MMAs tiled over many threads."""

from __future__ import annotations

from enum import Enum
from functools import reduce
from operator import or_
from typing import Any

from cute.atom import fragments
from cute.atom.base import Atom, expect, thread_index
from cute.core import modes, tuples
from cute.core.layout import Layout, as_layout, concatenate, fragment_layout
from cute.core.leaves import Leaf
from cute.core.numeric import Boolean, Int32, Numeric, Uint8
from cute.core.partition import MmaTiling
from cute.core.swizzle import Static
from cute.core.tensor import AddressSpace, Tensor
from cute.core.tuples import Tree, pretty_str
from cute.dialects.ir.types import MmaType
from cute.errors import ArgumentError
from cute.isa.mma import MmaRecord
from cute.isa.nvidia import tcgen05
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.tensor import check_pointer, make_rmem_tensor


class Field(Enum):
    """The run-time state of an MMA atom. While `ACCUMULATE` is false, C counts as zero.

    It starts true, except for tcgen05, which can also negate an operand. `SFA` and `SFB` say where
    a block-scaled MMA finds the scale factors of A and B.
    """

    ACCUMULATE = "accumulate"
    NEGATE_A = "negate_a"
    NEGATE_B = "negate_b"
    SFA = "scale_a"
    SFB = "scale_b"


def _fields_of(record: MmaRecord) -> dict[Field, Numeric]:
    """The fields that an MMA has, with their first values."""
    is_tcgen05 = isinstance(record, Tcgen05Mma)
    fields: dict[Field, Numeric] = {Field.ACCUMULATE: Boolean(not is_tcgen05)}
    if is_tcgen05 and record.c is not Int32:
        fields |= dict.fromkeys((Field.NEGATE_A, Field.NEGATE_B), Boolean(False))
    if getattr(record, "scale", None):
        fields |= dict.fromkeys((Field.SFA, Field.SFB), Int32(0))
    return fields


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
    """An MMA instruction. Its layouts map (thread, value) into A (M,K), B (N,K) and C (M,N).

    Make one with `make_mma_atom`.
    """

    accumulate: Boolean

    def __init__(self, op: MmaOp) -> None:
        self.op, self.type = op, MmaType(op.record)
        for field, value in _fields_of(op.record).items():
            setattr(self, field.value, value)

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
        """Set a field, perhaps to a run-time value, for the `cute.gemm` calls that follow.

        Args:
            field: The field to set.
            value: A truth value; or a pointer for `SFA` and `SFB`. For mma.sync it points into
                registers, which are read now.

        Raises:
            ArgumentError: If this MMA has no such field.
        """
        is_scale = self._attribute(field) in (Field.SFA.value, Field.SFB.value)
        setattr(self, field.value, self._scale_factors(value) if is_scale else Boolean(value))

    def get(self, field: Field) -> Numeric:
        """Read a field.

        Args:
            field: The field to read.

        Returns:
            A `Boolean`; or for `SFA` and `SFB`, the 32 bits that the MMA is given.
        """
        value: Numeric = getattr(self, self._attribute(field))
        return value

    def _attribute(self, field: Field) -> str:
        if expect(field, Field, "cute.nvgpu.warpgroup.Field") not in _fields_of(self.type.record):
            raise ArgumentError(
                f"`{self.type.record}` has no field {field.name}",
                fix="negate with a tcgen05 op, and scale with a block-scaled one.",
            )
        return field.value

    def _scale_factors(self, pointer: Any) -> Int32:
        record: Any = self.type.record
        start = check_pointer(pointer, "the scale factors", record.space_of("C"))
        if start.dtype is not record.scale:
            raise ArgumentError(
                f"`{record}` takes scale factors of {record.scale}, not {start.dtype}",
                fix=f"recast the pointer to {record.scale}, or use another op.",
            )
        if start.memspace is AddressSpace.tmem:
            return Int32(start.toint())
        factors = range(record.k // record.scale_block)
        return Int32(reduce(or_, (Int32(start.read(i).bitcast(Uint8)) << 8 * i for i in factors)))

    def operands(self) -> list[Numeric]:
        """The run-time state other than `ACCUMULATE`, as `cute.make_mma_atom` takes it.

        :meta private:
        """
        fields = _fields_of(self.type.record)
        scales = [self.get(field) for field in (Field.SFA, Field.SFB) if field in fields]
        if Field.NEGATE_A not in fields:
            return scales
        a, b = (Int32(self.get(field)) for field in (Field.NEGATE_A, Field.NEGATE_B))
        return [a * tcgen05.NEGATE_A | b * tcgen05.NEGATE_B, *scales]

    def _make_fragment(self, operand: str, like: Any) -> Tensor:
        record: Any = self.type.record
        if record.reads_shared(operand):
            return fragments.descriptors(record, operand, like)
        if record.space_of(operand) is AddressSpace.tmem:
            return fragments.in_tensor_memory(record, operand, like)
        if operand == "C":
            return make_rmem_tensor(modes.shape(like), record.c)
        layout = like.domain if isinstance(like, Tensor) else as_layout(like)
        return make_rmem_tensor(fragment_layout(layout), record.container(operand))

    def make_fragment_A(self, input: Any) -> Tensor:
        """Make what `cute.gemm` takes as its operand A.

        Args:
            input: A thread's partition of A.

        Returns:
            New registers; or descriptors or tensor memory, if the MMA reads A from there.
        """
        return self._make_fragment("A", input)

    def make_fragment_B(self, input: Any) -> Tensor:
        """Make what `cute.gemm` takes as its operand B.

        Args:
            input: A thread's partition of B.

        Returns:
            New registers; or descriptors, if the MMA reads B from shared memory.
        """
        return self._make_fragment("B", input)

    def make_fragment_C(self, input: Any) -> Tensor:
        """Make an accumulator for `cute.gemm`.

        It is in registers, except for tcgen05. There it starts at address 0 of tensor memory, and
        nothing is allocated: give its layout the pointer from a `cute.utils.TmemAllocator`.

        Args:
            input: A thread's partition of C, or its shape.

        Returns:
            A tensor of the accumulator's type, whose elements start undefined.
        """
        return self._make_fragment("C", input)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(map(str, (self.type.record, *self.type.tiling)))})"
        )


class TiledMma(MmaAtom):
    """An MMA atom repeated over more threads, and over more values, to cover a larger tile.

    Make one with `make_tiled_mma`.
    """

    def __init__(self, atom: MmaAtom, tiling: MmaTiling) -> None:
        self.op, self.tiling = atom.op, tiling
        for field in _fields_of(atom.type.record):
            setattr(self, field.value, atom.get(field))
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
        """Return the extent of the tile in one mode.

        Args:
            mode_idx: 0 for M, 1 for N or 2 for K.

        Returns:
            The extent in elements.
        """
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
        """Compute the shape of a thread's partition of A.

        Args:
            shape_mk: The shape of A, as (M, K, ...).

        Returns:
            (values, M, K, ...).
        """
        return self.tiling.partition("A", Layout(shape_mk), 0).shape

    def partition_shape_B(self, shape_nk: Tree) -> Tree:
        """Compute the shape of a thread's partition of B.

        Args:
            shape_nk: The shape of B, as (N, K, ...).

        Returns:
            (values, N, K, ...).
        """
        return self.tiling.partition("B", Layout(shape_nk), 0).shape

    def partition_shape_C(self, shape_mn: Tree) -> Tree:
        """Compute the shape of a thread's partition of C.

        Args:
            shape_mn: The shape of C, as (M, N, ...).

        Returns:
            (values, M, N, ...).
        """
        return self.tiling.partition("C", Layout(shape_mn), 0).shape

    def get_slice(self, thr_idx: Leaf) -> ThrMma:
        """Select one thread's slice of this MMA.

        Args:
            thr_idx: The thread's index, below `thread_count`.

        Returns:
            The slice, whose methods partition tensors.
        """
        return ThrMma(self, thread_index(thr_idx, self.thread_count))


class ThrMma(TiledMma):
    """One thread's slice of a tiled MMA, from `TiledMma.get_slice`."""

    def __init__(self, mma: TiledMma, thr_idx: Leaf) -> None:
        super().__init__(mma, mma.tiling)
        self.thr_idx = thr_idx

    def _partition(self, operand: str, tensor: Tensor) -> Tensor:
        partition: Tensor = self.tiling.partition(operand, tensor, self.thr_idx)
        return partition

    def partition_A(self, input_mk: Tensor) -> Tensor:
        """Select this thread's elements of A.

        Args:
            input_mk: A tensor of (M, K, ...).

        Returns:
            A tensor of (values, repeats in M, repeats in K, ...).
        """
        return self._partition("A", input_mk)

    def partition_B(self, input_nk: Tensor) -> Tensor:
        """Select this thread's elements of B.

        Args:
            input_nk: A tensor of (N, K, ...).

        Returns:
            A tensor of (values, repeats in N, repeats in K, ...).
        """
        return self._partition("B", input_nk)

    def partition_C(self, input_mn: Tensor) -> Tensor:
        """Select this thread's elements of C.

        Args:
            input_mn: A tensor of (M, N, ...).

        Returns:
            A tensor of (values, repeats in M, repeats in N, ...).
        """
        return self._partition("C", input_mn)


def make_mma_atom(op: MmaOp) -> MmaAtom:
    """Make the atom of an MMA instruction.

    Args:
        op: An MMA op from `cute.nvgpu` or `cute.amdgpu`.

    Returns:
        The atom, for `cute.gemm` or `make_tiled_mma`.
    """
    return MmaAtom(expect(op, MmaOp, "an MMA op of cute.nvgpu"))


def make_tiled_mma(
    op_or_atom: MmaOp | MmaAtom, atom_layout_mnk: Any = (1, 1, 1), permutation_mnk: Any = None
) -> TiledMma:
    """Repeat an MMA atom over groups of threads, to cover a larger tile.

    Args:
        op_or_atom: An MMA op, or its atom.
        atom_layout_mnk: The shape or layout of the atoms in M, N and K. Each runs on its own
            threads.
        permutation_mnk: The tile's extent, or a layout that reorders it, in M, N and K. Where that
            is more than the atoms cover, each thread holds more values.

    Returns:
        The tiled MMA.

    Raises:
        LayoutError: If the atoms do not divide `permutation_mnk`.

    Example:
        >>> op = cute.nvgpu.warp.MmaF16BF16Op(cute.Float16, cute.Float32, (16, 8, 16))
        >>> mma = cute.make_tiled_mma(op, (2, 2, 1))
        >>> mma.thread_count, mma.partition_shape_C((128, 128))
        (128, ((2, 2), 4, 8))
    """
    atom = op_or_atom if isinstance(op_or_atom, MmaAtom) else make_mma_atom(op_or_atom)
    record = atom.type.record
    atoms = concatenate(modes.append_ones(as_layout(atom_layout_mnk), 3))
    permutation = modes.append(tuples.modes(tuples.as_tree(permutation_mnk)), None, 3)
    return TiledMma(
        atom, MmaTiling(record.shape, record.threads, record.layouts, atoms, permutation)
    )
