"""Copy atoms, and copies tiled over many threads."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import Any

from cute.atom.base import Atom, expect, thread_index
from cute.atom.mma import MmaOp, TiledMma, make_mma_atom
from cute.core.layout import Layout, as_layout
from cute.core.leaves import Leaf
from cute.core.modes import size
from cute.core.numeric import DType, check_dtype
from cute.core.partition import CopyTiling, cotiled, make_layout_tv, smallest_tile
from cute.core.recast import upcast
from cute.core.swizzle import Static
from cute.core.tensor import Tensor
from cute.core.tuples import as_count, as_tree, pretty_str
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import TensorMap
from cute.dialects.ir.types import CopyType
from cute.errors import ArgumentError
from cute.isa.copy import CopyRecord, OrderedCopy, VectorCopy
from cute.isa.instructions import ATOMIC_TYPES
from cute.isa.nvidia.copy import MatrixCopy
from cute.isa.nvidia.tma import Dimensions
from cute.isa.target import Feature


class CacheEvictionPriority(Enum):
    """How soon a cache should drop what a copy brings into it: L1, or for TMA, L2."""

    EVICT_NORMAL = "evict_normal"
    EVICT_FIRST = "evict_first"
    EVICT_LAST = "evict_last"
    EVICT_UNCHANGED = "evict_unchanged"
    NO_ALLOCATE = "no_allocate"


class MemoryOrder(Enum):
    """How a copy's accesses are ordered. `VOLATILE` is `RELAXED` for the whole system."""

    WEAK = "weak"
    RELAXED = "relaxed"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"
    VOLATILE = "volatile"


class MemoryScope(Enum):
    """The threads for which a copy that is not `WEAK` is ordered."""

    CTA = "cta"
    CLUSTER = "cluster"
    GPU = "gpu"
    SYS = "sys"


class CopyOp(Static):
    """A kind of copy instruction, before it is given an element type and a width."""

    def record(self, dtype: DType, bits: int | None) -> CopyRecord:
        """:meta private:"""
        raise ArgumentError(
            f"an atom of {self} needs the tensor that it copies",
            fix="make it with cute.nvgpu.cpasync.make_tiled_tma_atom.",
        )


class CopyAtom(Atom):
    """A copy instruction for one element type. Its layouts map (thread, value) to an element.

    Make one with `make_copy_atom` or `make_tiled_tma_atom`.
    """

    def __init__(
        self,
        op: CopyOp,
        kind: CopyType,
        tensor_map: TensorMap | None = None,
        dimensions: Dimensions | None = None,
    ) -> None:
        self.op, self.type, self.tensor_map, self.dimensions = op, kind, tensor_map, dimensions

    def _in_elements(self, bits: Layout) -> Layout:
        return upcast(bits, self.value_type.memory_bits)

    @property
    def value_type(self) -> DType:
        """The element type."""
        return self.type.dtype

    @property
    def thr_id(self) -> Layout:
        """The threads that execute one instruction together."""
        return Layout(size(self.type.record.reference, 0))

    @property
    def layout_src_tv(self) -> Layout:
        """(thread, value) -> the element that one instruction reads."""
        return self._in_elements(self.type.record.layouts[0])

    @property
    def layout_dst_tv(self) -> Layout:
        """(thread, value) -> the element that one instruction writes."""
        return self._in_elements(self.type.record.layouts[1])

    @property
    def layout_ref_tv(self) -> Layout:
        """The side that a tiled copy's thread-value layout describes."""
        return self._in_elements(self.type.record.reference)

    def __repr__(self) -> str:
        parts = (self.type.record, self.value_type, *self.type.tiling)
        return f"{type(self).__name__}({', '.join(map(str, parts))})"


class TiledCopy(CopyAtom):
    """A copy atom repeated over threads and values, so that together they cover a tile.

    Make one with `make_tiled_copy_tv`, `make_tiled_copy` or their relatives.
    """

    def __init__(self, atom: CopyAtom, tiling: CopyTiling) -> None:
        text = (str(tiling.tv), pretty_str(tiling.tiler))
        super().__init__(
            atom.op,
            CopyType(atom.type.record, atom.value_type, text),
            atom.tensor_map,
            atom.dimensions,
        )
        self.tiling = tiling

    @property
    def thread_count(self) -> int:
        """How many threads take part."""
        return int(size(self.tiling.tv, 0))

    size = thread_count

    @property
    def tiler_mn(self) -> Any:
        """The tiler that cuts out what the threads cover together."""
        return self.tiling.tiler

    @property
    def layout_tv_tiled(self) -> Layout:
        """The thread-value layout that the copy was made from."""
        return self.tiling.tv

    @property
    def layout_src_tv_tiled(self) -> Layout:
        """(thread, value) -> column-major index into the tile that is read."""
        return self.tiling.tv_in_tile(self.tiling.source_tv)

    @property
    def layout_dst_tv_tiled(self) -> Layout:
        """(thread, value) -> column-major index into the tile that is written."""
        return self.tiling.tv_in_tile(self.tiling.destination_tv)

    def get_slice(self, thr_idx: Leaf) -> ThrCopy:
        """Select one thread's slice of this copy.

        Args:
            thr_idx: The thread's index, below `thread_count`.

        Returns:
            The slice, whose methods partition tensors.
        """
        return ThrCopy(self, thread_index(thr_idx, self.thread_count))

    def retile(self, src: Tensor) -> Tensor:
        """Regroup a thread's registers, such as an MMA's fragment, as this copy moves them.

        Args:
            src: A register tensor of (values, M, N, ...).

        Returns:
            A view of the same registers, to pass to `cute.copy`.

        Raises:
            LayoutError: If this copy would move another number of values than `src` has.
        """
        retiled: Tensor = self.tiling.retile(src)
        return retiled


class ThrCopy(TiledCopy):
    """One thread's slice of a tiled copy, from `TiledCopy.get_slice`."""

    def __init__(self, copy: TiledCopy, thr_idx: Leaf) -> None:
        super().__init__(copy, copy.tiling)
        self.thr_idx = thr_idx

    def partition_S(self, src: Tensor) -> Tensor:
        """Select the elements of the source that this thread reads.

        Args:
            src: A tensor with at least as many modes as the copy's tile.

        Returns:
            A tensor of (values, tiles in the first mode, tiles in the second, ...).
        """
        partition: Tensor = self.tiling.partition(src, self.tiling.source_tv, self.thr_idx)
        return partition

    def partition_D(self, dst: Tensor) -> Tensor:
        """Select the elements of the destination that this thread writes.

        Args:
            dst: A tensor with at least as many modes as the copy's tile.

        Returns:
            A tensor of (values, tiles in the first mode, tiles in the second, ...).
        """
        partition: Tensor = self.tiling.partition(dst, self.tiling.destination_tv, self.thr_idx)
        return partition


def _ordered(
    record: CopyRecord, dtype: DType, order: MemoryOrder, scope: MemoryScope
) -> OrderedCopy:
    if not isinstance(record, VectorCopy) or dtype.short_name not in ATOMIC_TYPES:
        raise ArgumentError(
            f"`{record}` of {dtype} takes no memory_order",
            fix=f"use CopyUniversalOp, and one of {', '.join(ATOMIC_TYPES)}.",
        )
    if order is MemoryOrder.VOLATILE:
        return OrderedCopy(record.bits, "relaxed", "sys")
    if expect(scope, MemoryScope, "cute.nvgpu.MemoryScope") is MemoryScope.CLUSTER:
        current().target.check("the scope of a cluster", Feature.CLUSTERS)
    return OrderedCopy(record.bits, order.value, scope.value)


def make_copy_atom(
    op: CopyOp,
    copy_internal_type: DType,
    *,
    num_bits_per_copy: int | None = None,
    l1c_evict_priority: CacheEvictionPriority = CacheEvictionPriority.EVICT_NORMAL,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.CTA,
) -> CopyAtom:
    """Make the atom of a copy instruction for one element type.

    Only a `CopyUniversalOp` takes an `l1c_evict_priority`, or else a `memory_order`.

    Args:
        op: A copy op from `cute.nvgpu`.
        copy_internal_type: The element type.
        num_bits_per_copy: How many bits one instruction moves. By default the op decides.
        l1c_evict_priority: How soon L1 should drop the data.
        memory_order: With an order other than `WEAK`, each element outside of registers is accessed
            as by `arch.load` and `arch.store`.
        memory_scope: The threads for which that order holds.

    Returns:
        The atom, for `cute.copy` or to tile.

    Raises:
        ArgumentError: If the op does not take that type, width or option.

    Example:
        >>> atom = cute.make_copy_atom(cute.nvgpu.warp.LdMatrix8x8x16bOp(), cute.Float16)
        >>> print(atom.layout_dst_tv)
        (32,2):(2,1)
    """
    check_dtype(copy_internal_type)
    record = expect(op, CopyOp, "an op of cute.nvgpu").record(
        copy_internal_type, as_count(num_bits_per_copy or 0, "number of bits") or None
    )
    if not isinstance(record, MatrixCopy):  # It may be used only for its layouts.
        record.check_moves(copy_internal_type)
    priority = expect(l1c_evict_priority, CacheEvictionPriority, "cute.CacheEvictionPriority")
    if expect(memory_order, MemoryOrder, "cute.nvgpu.MemoryOrder") is not MemoryOrder.WEAK:
        record = _ordered(record, copy_internal_type, memory_order, memory_scope)
    if isinstance(record, VectorCopy):
        record = replace(record, eviction=priority.value)
    elif priority is not CacheEvictionPriority.EVICT_NORMAL:
        raise ArgumentError(
            f"`{record}` takes no eviction priority", fix="use CopyUniversalOp, with no order."
        )
    return CopyAtom(op, CopyType(record, copy_internal_type))


def make_atom(op: CopyOp | MmaOp, *args: Any, **kwargs: Any) -> Atom:
    """Make an MMA atom or a copy atom, whichever suits `op`.

    Args:
        op: An MMA op or a copy op.
        *args: The other arguments of `make_copy_atom`.
        **kwargs: Its keywords.

    Returns:
        The result of `make_mma_atom` or `make_copy_atom`.
    """
    maker: Any = make_mma_atom if isinstance(op, MmaOp) else make_copy_atom
    made: Atom = maker(op, *args, **kwargs)
    return made


def make_tiled_copy(atom: CopyAtom, layout_tv: Layout, tiler_mn: Any) -> TiledCopy:
    """Tile a copy atom with a thread-value layout.

    Args:
        atom: The copy instruction.
        layout_tv: A compile-time layout from (thread, value) to a column-major index into the tile.
        tiler_mn: The shape of the tile, or a tiler that cuts it out.

    Returns:
        The tiled copy.

    Raises:
        LayoutError: If the layout leaves the tile, or its threads or values are not a multiple of
            the atom's.
    """
    expect(atom, CopyAtom, "cute.make_copy_atom")
    sides = (atom.layout_src_tv, atom.layout_dst_tv, atom.layout_ref_tv)
    return TiledCopy(atom, CopyTiling(*sides, as_layout(layout_tv), as_tree(tiler_mn)))


def make_tiled_copy_tv(atom: CopyAtom, thr_layout: Layout, val_layout: Layout) -> TiledCopy:
    """Tile a copy atom over a grid of threads, each of which holds a block of values.

    Args:
        atom: The copy instruction.
        thr_layout: A compact layout from a position in the grid of threads to a thread's index.
        val_layout: A compact layout from a position in one thread's block to a value's index.

    Returns:
        A copy whose tile is the grid times the block.

    Raises:
        LayoutError: If the threads or the values are not a multiple of the atom's.

    Example:
        >>> atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cute.Float16)
        >>> copy = cute.make_tiled_copy_tv(atom, cute.Layout((4, 8), (8, 1)), cute.Layout((1, 8)))
        >>> print(copy.tiler_mn, copy.layout_tv_tiled)
        (4, 64) ((8,4),8):((32,1),4)
    """
    tiler, layout_tv = make_layout_tv(thr_layout, val_layout)
    return make_tiled_copy(atom, layout_tv, tiler)


def make_cotiled_copy(atom: CopyAtom, atom_layout_tv: Layout, data_layout: Layout) -> TiledCopy:
    """Tile a copy atom so that each thread gets given offsets of the data.

    Use it when each thread's addresses matter, as for vectorization, and its coordinates do not.

    Args:
        atom: The copy instruction.
        atom_layout_tv: A layout from (thread, value) to an offset.
        data_layout: The layout of the data.

    Returns:
        The tiled copy.

    Raises:
        LayoutError: If `data_layout` lacks one of the offsets.
    """
    return make_tiled_copy(atom, *cotiled(as_layout(atom_layout_tv), as_layout(data_layout)))


def _for_operand(operand: str, atom: CopyAtom, mma: TiledMma) -> TiledCopy:
    tiling = expect(mma, TiledMma, "cute.make_tiled_mma").tiling
    return make_tiled_copy(atom, tiling.tv(operand), tiling.tile_shape(operand))


def make_tiled_copy_A(atom: CopyAtom, tiled_mma: TiledMma) -> TiledCopy:
    """Make the copy that gives each thread the values of A that it has in `tiled_mma`.

    Args:
        atom: The copy instruction.
        tiled_mma: The MMA whose fragments are copied.

    Returns:
        A copy over the MMA's (M, K) tile.
    """
    return _for_operand("A", atom, tiled_mma)


def make_tiled_copy_B(atom: CopyAtom, tiled_mma: TiledMma) -> TiledCopy:
    """Make the copy that gives each thread the values of B that it has in `tiled_mma`.

    Args:
        atom: The copy instruction.
        tiled_mma: The MMA whose fragments are copied.

    Returns:
        A copy over the MMA's (N, K) tile.
    """
    return _for_operand("B", atom, tiled_mma)


def make_tiled_copy_C(atom: CopyAtom, tiled_mma: TiledMma) -> TiledCopy:
    """Make the copy that gives each thread the values of C that it has in `tiled_mma`.

    Args:
        atom: The copy instruction.
        tiled_mma: The MMA whose fragments are copied.

    Returns:
        A copy over the MMA's (M, N) tile.
    """
    return _for_operand("C", atom, tiled_mma)


def make_tiled_copy_C_atom(atom: CopyAtom, mma: TiledMma) -> TiledCopy:
    """Make a copy like `make_tiled_copy_C` over the smallest possible tile, to store C in subtiles.

    Args:
        atom: The copy instruction.
        mma: The MMA whose fragments are copied.

    Returns:
        A copy in which each thread issues one instruction.
    """
    tiling = expect(mma, TiledMma, "cute.make_tiled_mma").tiling
    values = size(expect(atom, CopyAtom, "cute.make_copy_atom").layout_src_tv, 1)
    return make_tiled_copy(atom, *smallest_tile(tiling.tv("C"), tiling.tile_shape("C"), values))


def make_tiled_copy_S(atom: CopyAtom, tiled_copy: TiledCopy) -> TiledCopy:
    """Make a copy in which each thread holds the values that it reads in `tiled_copy`.

    Args:
        atom: The copy instruction.
        tiled_copy: The copy to match.

    Returns:
        A copy with `atom` over the same tile.
    """
    other = expect(tiled_copy, TiledCopy, "cute.make_tiled_copy")
    return make_tiled_copy(atom, other.layout_src_tv_tiled, other.tiling.tiler)


def make_tiled_copy_D(atom: CopyAtom, tiled_copy: TiledCopy) -> TiledCopy:
    """Make a copy in which each thread holds the values that it writes in `tiled_copy`.

    Args:
        atom: The copy instruction.
        tiled_copy: The copy to match.

    Returns:
        A copy with `atom` over the same tile.
    """
    other = expect(tiled_copy, TiledCopy, "cute.make_tiled_copy")
    return make_tiled_copy(atom, other.layout_dst_tv_tiled, other.tiling.tiler)
