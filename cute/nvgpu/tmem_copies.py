"""The copies that reach tensor memory, and their tilings. `cute.nvgpu.tcgen05` shows them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

from cute.atom.base import expect
from cute.atom.copy import CopyAtom, CopyOp, TiledCopy, make_cotiled_copy
from cute.atom.fragments import descriptor_at, steps_in_units
from cute.core import modes
from cute.core.compose import composition
from cute.core.layout import Layout, concatenate
from cute.core.numeric import DType
from cute.core.recast import upcast
from cute.core.simplify import coalesce
from cute.core.swizzle import ComposedLayout
from cute.core.tensor import AddressSpace, Tensor, check_tensor
from cute.errors import ArgumentError, LayoutError
from cute.isa.nvidia import tmem
from cute.isa.nvidia.shared_tiles import UNIT, tcgen05_format
from cute.isa.nvidia.targets import WARP_SIZE
from cute.isa.nvidia.tmem import SharedToTmem, TmemAccess, TmemLoad, TmemStore
from cute.nvgpu.common import CtaGroup
from cute.tensor import check_pointer


class Repetition(Enum):
    """How many times a load or a store repeats its shape along the columns."""

    x1 = 1
    x2 = 2
    x4 = 4
    x8 = 8
    x16 = 16
    x32 = 32
    x64 = 64
    x128 = 128

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ArgumentError(f"there is no Repetition({value!r})", fix="use a power of 2 up to 128.")


class Pack(Enum):
    """Whether a load packs the low halves of two columns into a register (f16 accumulators)."""

    NONE = False
    PACK_16b_IN_32b = True


class Unpack(Enum):
    """Whether a store spreads a register's halves over two columns."""

    NONE = False
    UNPACK_32b_IN_16b = True


class TmemLoadRedOp(Enum):
    """What a load reduces each thread's values to."""

    MAX = "max"
    MIN = "min"


@dataclass(frozen=True)
class _AccessOp(CopyOp):
    shape: ClassVar[str]
    repeat: Repetition = Repetition.x1

    @property
    def _count(self) -> int:
        return expect(self.repeat, Repetition, "tcgen05.Repetition").value


@dataclass(frozen=True)
class _LoadOp(_AccessOp):
    pack: Pack = Pack.NONE

    def record(self, dtype: DType, bits: int | None) -> TmemLoad:
        return TmemLoad(self.shape, self._count, expect(self.pack, Pack, "tcgen05.Pack").value)


@dataclass(frozen=True)
class _ReducingLoadOp(_LoadOp):
    redOp: TmemLoadRedOp = TmemLoadRedOp.MAX

    def record(self, dtype: DType, bits: int | None) -> TmemLoad:
        plain, how = super().record(dtype, bits), expect(self.redOp, TmemLoadRedOp, "TmemLoadRedOp")
        plain.check_supported(dtype.short_name in ("f32", "i32", "u32"), "reduce a 32-bit type.")
        return TmemLoad(plain.shape, plain.repeat, plain.packed, how.value)


@dataclass(frozen=True)
class _StoreOp(_AccessOp):
    unpack: Unpack = Unpack.NONE

    def record(self, dtype: DType, bits: int | None) -> TmemStore:
        spreads = expect(self.unpack, Unpack, "tcgen05.Unpack").value
        return TmemStore(self.shape, self._count, spreads)


class Ld32x32bOp(_LoadOp):
    """tcgen05.ld in which each thread loads `repeat` columns of its own lane.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
    """

    shape = "32x32b"


class Ld16x32bx2Op(_LoadOp):
    """tcgen05.ld of 16 lanes. Each half of the warp loads `repeat` columns of them.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
    """

    shape = "16x32bx2"


class Ld16x64bOp(_LoadOp):
    """tcgen05.ld of 16 lanes, in which two threads share a lane and alternate columns.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
    """

    shape = "16x64b"


class Ld16x128bOp(_LoadOp):
    """tcgen05.ld of 16 lanes, in which four threads share a lane and alternate columns.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
    """

    shape = "16x128b"


class Ld16x256bOp(_LoadOp):
    """tcgen05.ld of 16 lanes, into the register layout of mma.sync's accumulator.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
    """

    shape = "16x256b"


class LdRed32x32bOp(_ReducingLoadOp):
    """`Ld32x32bOp` that also reduces: `cute.copy` takes the destinations (values, reductions).

    It needs sm_103a.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
        redOp: The reduction.
    """

    shape = "32x32b"


class LdRed16x32bx2Op(_ReducingLoadOp):
    """`Ld16x32bx2Op` that also reduces, as `LdRed32x32bOp` does.

    Args:
        repeat: How many times the shape is repeated along the columns.
        pack: Whether the low halves of two columns are packed into one register.
        redOp: The reduction.
    """

    shape = "16x32bx2"


class St32x32bOp(_StoreOp):
    """tcgen05.st with the layout of `Ld32x32bOp`.

    Args:
        repeat: How many times the shape is repeated along the columns.
        unpack: Whether a register's halves are spread over two columns.
    """

    shape = "32x32b"


class St16x32bx2Op(_StoreOp):
    """tcgen05.st with the layout of `Ld16x32bx2Op`.

    Args:
        repeat: How many times the shape is repeated along the columns.
        unpack: Whether a register's halves are spread over two columns.
    """

    shape = "16x32bx2"


class St16x64bOp(_StoreOp):
    """tcgen05.st with the layout of `Ld16x64bOp`.

    Args:
        repeat: How many times the shape is repeated along the columns.
        unpack: Whether a register's halves are spread over two columns.
    """

    shape = "16x64b"


class St16x128bOp(_StoreOp):
    """tcgen05.st with the layout of `Ld16x128bOp`.

    Args:
        repeat: How many times the shape is repeated along the columns.
        unpack: Whether a register's halves are spread over two columns.
    """

    shape = "16x128b"


class St16x256bOp(_StoreOp):
    """tcgen05.st with the layout of `Ld16x256bOp`.

    Args:
        repeat: How many times the shape is repeated along the columns.
        unpack: Whether a register's halves are spread over two columns.
    """

    shape = "16x256b"


@dataclass(frozen=True)
class _SharedToTmemOp(CopyOp):
    form: ClassVar[tuple[str, str]]
    cta_group: CtaGroup = CtaGroup.ONE

    def record(self, dtype: DType, bits: int | None) -> SharedToTmem:
        return SharedToTmem(*self.form, expect(self.cta_group, CtaGroup, "tcgen05.CtaGroup").value)


class Cp128x256bOp(_SharedToTmemOp):
    """tcgen05.cp of 32 bytes to each of the 128 lanes.

    Args:
        cta_group: Whether the copy is for one block or a pair.
    """

    form = ("128x256b", "")


class Cp128x128bOp(_SharedToTmemOp):
    """tcgen05.cp of 16 bytes to each of the 128 lanes.

    Args:
        cta_group: Whether the copy is for one block or a pair.
    """

    form = ("128x128b", "")


class Cp4x256bOp(_SharedToTmemOp):
    """tcgen05.cp of four rows of 32 bytes. It has layouts, but cannot be tiled or issued.

    Args:
        cta_group: Whether the copy is for one block or a pair.
    """

    form = ("4x256b", "")


class Cp4x32x128bOp(_SharedToTmemOp):
    """tcgen05.cp of 32 rows of 16 bytes to the lanes of all four warps, as scale factors need.

    Args:
        cta_group: Whether the copy is for one block or a pair.
    """

    form = ("32x128b", "warpx4")


class Cp2x64x128b0213Op(_SharedToTmemOp):
    """tcgen05.cp of 64 rows of 16 bytes. Warps 0 and 2 get the same rows, as do 1 and 3.

    Args:
        cta_group: Whether the copy is for one block or a pair.
    """

    form = ("64x128b", "warpx2::02_13")


class Cp2x64x128b0123Op(_SharedToTmemOp):
    """tcgen05.cp of 64 rows of 16 bytes. Warps 0 and 1 get the same rows, as do 2 and 3.

    Args:
        cta_group: Whether the copy is for one block or a pair.
    """

    form = ("64x128b", "warpx2::01_23")


def _record(atom: CopyAtom, kind: Any, what: str) -> Any:
    record = expect(atom, CopyAtom, "cute.make_copy_atom").type.record
    if not isinstance(record, kind):
        raise ArgumentError(f"`{record}` is not {what}", fix="make the atom from a tcgen05 op.")
    return record


def _in_tmem(tensor: Tensor) -> DType:
    role = "the tensor's iterator"
    return check_pointer(check_tensor(tensor, "it").iterator, role, AddressSpace.tmem).dtype


def _cotiled(atom: CopyAtom, threads: Layout, record: tmem.TmemCopy, tensor: Tensor) -> TiledCopy:
    bits = atom.value_type.width
    if _in_tmem(tensor).width != bits:
        raise ArgumentError(
            f"the atom copies {atom.value_type}, but the tensor holds {tensor.element_type}",
            fix=f"make the atom with {tensor.element_type}, or recast the tensor.",
        )
    offsets = concatenate([threads, coalesce(upcast(record.offsets, bits))])
    try:
        return make_cotiled_copy(atom, offsets, tensor.domain)
    except LayoutError as error:
        raise LayoutError(
            f"`{record}` reaches lanes or columns that are not in {tensor}",
            fix="repeat it fewer times; use a 16-lane op if M is 64 for one block, and packing "
            "for a 16-bit accumulator.",
        ) from error


def make_tmem_copy(atom: CopyAtom, tmem_tensor: Tensor) -> TiledCopy:
    """Tile a tcgen05 load or store over four warps, each of which reaches its own 32 lanes.

    Slice it by ``thread_idx % 128``: warp `w` of a block can only reach the lanes of ``w % 4``.

    Args:
        atom: The atom of an `Ld` or `St` op.
        tmem_tensor: A tile in tensor memory, whose layout decides which thread gets each element.

    Returns:
        The copy. Partition with it both that tile and any tensor of the same shape.

    Raises:
        LayoutError: If one instruction of each warp does not fit in the tile.
    """
    record = _record(atom, TmemAccess, "a tcgen05 load or store")
    warp = WARP_SIZE * tmem.LANE_BITS // atom.value_type.width
    return _cotiled(atom, Layout((WARP_SIZE, 4), (0, warp)), record, tmem_tensor)


def make_s2t_copy(atom: CopyAtom, tmem_tensor: Tensor) -> TiledCopy:
    """Tile a tcgen05.cp over a destination in tensor memory.

    Args:
        atom: The atom of a `Cp` op.
        tmem_tensor: The destination. Remove the repeats of scale factors with `cute.filter_zeros`.

    Returns:
        The copy. Slice it by 0, and pass its source's partition to `get_s2t_smem_desc_tensor`.

    Raises:
        LayoutError: If one instruction does not fit in the tensor.
    """
    record = _record(atom, SharedToTmem, "a tcgen05.cp")
    return _cotiled(atom, Layout(record.cta_group, 0), record, tmem_tensor)


def get_s2t_smem_desc_tensor(atom: CopyAtom, smem_tensor: Tensor) -> Tensor:
    """The descriptors through which a tcgen05.cp reads a partition of shared memory.

    Args:
        atom: What `make_s2t_copy` gave.
        smem_tensor: What its `partition_S` gave.

    Returns:
        The source for `cute.copy`, with the same modes. It counts in units of 16 bytes.

    Raises:
        LayoutError: If no descriptor can describe one instruction's tile.
    """
    record = _record(atom, SharedToTmem, "a tcgen05.cp")
    role = "the source of a tcgen05.cp"
    pointer = check_pointer(check_tensor(smem_tensor, role).iterator, role, AddressSpace.smem)
    if isinstance(smem_tensor.layout, ComposedLayout):
        raise LayoutError(
            f"tcgen05.cp swizzles byte addresses, but {smem_tensor} swizzles element offsets",
            fix="allocate it with a layout tiled from make_smem_layout_atom.",
        )
    (rows, bits), dtype, layout = record.tile, pointer.dtype, smem_tensor.domain
    columns = bits // dtype.width
    # The first mode's values are in the order of the destination: lanes, and then columns.
    order = Layout((rows, columns))
    if record.warps == "warpx2::01_23":
        order = Layout(((32, 2), columns), ((1, 32 * columns), 32))
    tile = composition(layout[0], order)
    if record.warps == "warpx4":
        # Shared memory lacks the copies for other warps that tensor memory has, so as in CuTe the
        # partition misplaces the bytes inside a row. They are one unit, which is contiguous.
        tile = concatenate([tile[0], Layout(columns)])
    form = tcgen05_format(tile, rows, dtype, "K", pointer.type.swizzle, bits // 8)
    first, *rest = layout
    others = steps_in_units(smem_tensor, rest, "tcgen05.cp") if modes.rank(layout) > 1 else ()
    units = concatenate([upcast(first, 8 * UNIT // dtype.width), *others])
    return Tensor(descriptor_at(pointer, form), units)


def find_tmem_tensor_col_offset(tmem_tensor: Tensor) -> int:
    """How many columns a tensor in tensor memory spans, so that the next one can follow it.

    Args:
        tmem_tensor: A tensor with a compile-time layout.

    Returns:
        A number of 32-bit columns. Add it to a pointer to a 32-bit type.
    """
    return tmem.columns_of(modes.static(tmem_tensor.domain), _in_tmem(tmem_tensor))


def is_tmem_load(atom: CopyAtom) -> bool:
    """Test whether an atom loads registers from tensor memory.

    Args:
        atom: Any copy atom.

    Returns:
        True for a tcgen05.ld.
    """
    return isinstance(expect(atom, CopyAtom, "cute.make_copy_atom").type.record, TmemLoad)


def is_tmem_store(atom: CopyAtom) -> bool:
    """Test whether an atom stores registers to tensor memory.

    Args:
        atom: Any copy atom.

    Returns:
        True for a tcgen05.st.
    """
    return isinstance(expect(atom, CopyAtom, "cute.make_copy_atom").type.record, TmemStore)


def get_tmem_copy_properties(atom: CopyAtom) -> tuple[int, int, int, Pack | Unpack]:
    """Describe a tcgen05 load or store.

    Args:
        atom: Its atom, or a tiled copy of it.

    Returns:
        The lanes and the bits of its shape, its repetitions, and its `Pack` or `Unpack`.
    """
    record = _record(atom, TmemAccess, "a tcgen05 load or store")
    packing = (Pack if isinstance(record, TmemLoad) else Unpack)(record.packed)
    return record.lanes, int(record.shape[3:].partition("b")[0]), record.repeat, packing
