"""Asynchronous copies: cp.async for each thread, and TMA for whole tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cute.arch.operands import immediate
from cute.atom.base import expect
from cute.atom.copy import CopyAtom, CopyOp
from cute.atom.mma import TiledMma
from cute.core import leaves, make_layout_image_mask, modes, tuples
from cute.core.compose import composition
from cute.core.conventions import NATIVE, current_conventions
from cute.core.inverses import right_inverse
from cute.core.layout import Layout, as_layout, make_identity_layout
from cute.core.numeric import DType, Float32, TFloat32, Uint8, check_dtype, require
from cute.core.simplify import coalesce_static, filter_zeros
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tensor import Tensor, check_tensor, domain_offset
from cute.core.tiling import logical_divide
from cute.core.tuples import Tree
from cute.dialects.ir.builder import current
from cute.dialects.ir.handles import Pointer, TensorMap
from cute.dialects.ir.packing import pack
from cute.dialects.ir.reductions import ReductionOp as ReductionOp
from cute.dialects.ir.types import CopyType, text_of
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.isa.nvidia import tma
from cute.isa.nvidia.copy import (
    TmaCopy,
    TmaLoad,
    TmaStore,
)
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.nvidia.targets import MAX_CLUSTER_BLOCKS
from cute.isa.target import Feature
from cute.nvgpu.async_copies import (
    CopyBulkG2SMulticastOp,
    CopyBulkG2SOp,
    CopyBulkS2GOp,
    CopyBulkTensorTileG2SMulticastOp,
    CopyBulkTensorTileG2SOp,
    CopyBulkTensorTileS2GOp,
    CopyDsmemStoreOp,
    CopyG2SOp,
    CopyReduceBulkS2GOp,
    CopyReduceBulkTensorTileS2GOp,
    LoadCacheMode,
    reduction_name,
)
from cute.nvgpu.common import CtaGroup
from cute.nvgpu.tensor_maps import (
    copy_tensormap,
    cp_fence_tma_desc_release,
    fence_tma_desc_acquire,
    fence_tma_desc_release,
    map_of,
    packed_pointer,
    update_tma_descriptor,
)
from cute.tensor import check_pointer, recast_ptr

__all__ = [
    "CopyBulkG2SMulticastOp",
    "CopyBulkG2SOp",
    "CopyBulkS2GOp",
    "CopyBulkTensorTileG2SMulticastOp",
    "CopyBulkTensorTileG2SOp",
    "CopyBulkTensorTileS2GOp",
    "CopyDsmemStoreOp",
    "CopyG2SOp",
    "CopyReduceBulkS2GOp",
    "CopyReduceBulkTensorTileS2GOp",
    "LoadCacheMode",
    "TmaInfo",
    "copy_tensormap",
    "cp_fence_tma_desc_release",
    "create_tma_multicast_mask",
    "fence_tma_desc_acquire",
    "fence_tma_desc_release",
    "make_tiled_tma_atom",
    "prefetch_descriptor",
    "tma_partition",
    "update_tma_descriptor",
]


def _tma_record(op: CopyOp, dtype: DType, bits: int, blocks: int) -> TmaCopy:
    match op:
        case CopyBulkTensorTileG2SMulticastOp(group):
            return TmaLoad(bits, blocks, True, expect(group, CtaGroup, "tcgen05.CtaGroup").value)
        case CopyBulkTensorTileG2SOp(group) if blocks == 1:
            return TmaLoad(bits, cta_group=expect(group, CtaGroup, "tcgen05.CtaGroup").value)
        case CopyBulkTensorTileS2GOp() if blocks == 1:
            return TmaStore(bits)
        case CopyReduceBulkTensorTileS2GOp(kind) if blocks == 1:
            return TmaStore(bits, operation=reduction_name(kind, dtype))
    raise ArgumentError(
        f"{op!r} is not a TMA operation for num_multicast={blocks}",
        fix="pass one of the CopyBulkTensorTile ops; only the multicast one takes several blocks.",
    )


def _swizzle_on_bytes(layout: Layout | ComposedLayout, dtype: DType) -> Swizzle | None:
    if not isinstance(layout, ComposedLayout):
        return None
    swizzle = expect(layout.inner, Swizzle, "make_smem_layout_atom")
    return swizzle if layout.element_bits else swizzle.rescaled(8, dtype.memory_bits)


def _check_internal_type(op: CopyOp, dtype: DType, internal: DType) -> None:
    check_dtype(internal)
    is_load = isinstance(op, CopyBulkTensorTileG2SOp | CopyBulkTensorTileG2SMulticastOp)
    unpacks = is_load and dtype.memory_bits < internal.memory_bits == 8
    is_same = internal is dtype and dtype.width != 6
    if not (unpacks or is_same) and (
        isinstance(op, CopyReduceBulkTensorTileS2GOp)
        or internal is TFloat32
        or min(dtype.memory_bits, internal.memory_bits) < 8
    ):
        raise ArgumentError(
            f"TMA cannot round, unpack or reduce {dtype} as the internal_type {internal}",
            fix="leave it out; cute.recast_tensor reinterprets a tensor's bits. A load unpacks 4- "
            "or 6-bit elements to an 8-bit type, and must for 6-bit ones.",
        )


def _checked_alignment(pointer: Pointer, alignment: int) -> Pointer:
    if pointer.alignment >= alignment:
        return pointer
    require(
        pointer.toint() % alignment == 0,
        AlignmentError,
        f"this TMA copy needs a tensor that starts on a {alignment}-byte boundary",
        fix="allocate it with that alignment.",
    )
    return pointer.cast(replace(pointer.type, alignment=alignment))


@dataclass(frozen=True)
class TmaInfo:
    """What `make_tiled_tma_atom` returns. It unpacks to the `atom` and the `tma_tensor`.

    Attributes:
        atom: The copy atom, which holds the descriptor.
        tma_tensor: The tensor of coordinates, to tile in place of the tensor in global memory.
        smem_layout: The layout that the atom was made for.
    """

    atom: CopyAtom
    tma_tensor: Tensor
    smem_layout: Layout | ComposedLayout

    def __iter__(self) -> Iterator[Any]:
        return iter((self.atom, self.tma_tensor))

    def __getitem__(self, index: int) -> Any:
        return (self.atom, self.tma_tensor)[index]


def make_tiled_tma_atom(
    op: CopyOp,
    gmem_tensor: Tensor,
    smem_layout: Layout | ComposedLayout,
    cta_tiler: Any,
    num_multicast: int = 1,
    *,
    internal_type: DType | None = None,
) -> TmaInfo:
    """Make the TMA atom that moves tiles of `gmem_tensor` to or from shared memory.

    Call it in host code, and pass the atom and its tensor to the kernel. The descriptor is derived
    from the layouts.

    Args:
        op: One of the ops whose names contain ``BulkTensorTile``.
        gmem_tensor: The whole tensor in global memory.
        smem_layout: The layout of one tile in shared memory. A further mode, of stages, is ignored.
        cta_tiler: The shape of a tile; or the tile itself, as cut from the identity layout of the
            tensor's shape.
        num_multicast: How many blocks share each tile of a multicast load.
        internal_type: The type that the descriptor counts. It is accepted only where TMA would move
            the same bytes with it as without. A wider one lets a box of scale factors be longer. On
            Blackwell, an 8-bit one unpacks 4- or 6-bit elements: each 16 get 16 bytes of shared
            memory, and only the bytes read count at the mbarrier.

    Returns:
        The atom, and the tensor of coordinates to cut the tiles from.

    Raises:
        LayoutError: If no descriptor can describe the layouts.
        AlignmentError: If the tensor's address or strides are not multiples of 16 bytes.
        ArchitectureError: If the target has no TMA.
    """
    builder = current()
    builder.check_on_host("make_tiled_tma_atom")
    builder.target.check("TMA", Feature.TMA)
    pointer = check_pointer(check_tensor(gmem_tensor, "`gmem_tensor`").iterator, "its iterator")
    _check_internal_type(op, pointer.dtype, internal_type or pointer.dtype)
    blocks = immediate(num_multicast, "num_multicast", range(1, MAX_CLUSTER_BLOCKS + 1))
    tile = smem_layout.domain if isinstance(smem_layout, ComposedLayout) else as_layout(smem_layout)
    if modes.rank(tile) == modes.rank(cta_tiler) + 1:
        tile = modes.select(tile, range(modes.rank(cta_tiler)))
    layout, stored, internal = (
        as_layout(gmem_tensor.layout),
        pointer.dtype,
        internal_type or pointer.dtype,
    )
    dtype = internal if stored.memory_bits < 8 else stored
    swizzle = _swizzle_on_bytes(smem_layout, dtype)
    plan = tma.plan(
        layout, tile, cta_tiler, stored.memory_bits, swizzle, blocks, internal.memory_bits
    )
    conventions = current_conventions.get() or NATIVE
    if plan.map_type.packing:
        builder.target.check("a TMA load that unpacks", Feature.NARROW_FLOATS)
        pointer = recast_ptr(_checked_alignment(pointer, 2 * UNIT), dtype=Uint8)
    elif conventions.checks_alignment_for_tma:
        pointer = _checked_alignment(pointer, UNIT)
    pointer, view = packed_pointer(pointer, plan.dimensions.pack), plan.dimensions.view(layout)
    tma.check_addressable(pointer.type, view)
    if any(type(d) is int and d < 0 and not leaves.same(s, 1) for s, d in layout.leaves()):
        raise LayoutError(
            f"TMA cannot step backwards through {layout}", fix="pass a tensor of positive strides."
        )
    record = _tma_record(op, dtype, plan.values * dtype.memory_bits, blocks)
    builder.target.check(f"`{record}`", record.needs)
    if isinstance(record, TmaStore):
        tma.check_storable(pointer.type, view)
    described = pack(Tensor(pointer, view))
    descriptor = builder.emit("cute.make_tensor_map", text_of(plan.map_type), tensor=described)
    tensor_map = TensorMap(descriptor, plan.map_type)
    atom = CopyAtom(op, CopyType(record, dtype), tensor_map, plan.dimensions)
    ignored = tma.broadcast_leaves(layout, cta_tiler) if conventions.tma_ignores_broadcasts else ()
    steps = plan.dimensions.coordinates(layout, ignored)
    coordinates = Tensor((0,) * len(plan.map_type.box), steps)
    return TmaInfo(atom, coordinates, smem_layout)


def _for_operand(
    operand: str,
    op: CopyOp,
    gmem_tensor: Tensor,
    smem_layout: Layout | ComposedLayout,
    mma_tiler_mnk: Tree,
    tiled_mma: TiledMma,
    cluster_shape_vmnk: Tree | None,
    internal_type: DType | None,
) -> TmaInfo:
    tiler, is_a = tuples.modes(mma_tiler_mnk), operand == "A"
    cluster = (1, 1, 1, 1) if cluster_shape_vmnk is None else cluster_shape_vmnk
    if len(tiler) < 3 or modes.rank(cluster) != 4:
        raise ArgumentError(
            f"{mma_tiler_mnk} and {cluster_shape_vmnk} are no MMA tile and cluster shape",
            fix="pass (M, N, K), and (blocks of an MMA, MMAs in M, MMAs in N, MMAs in K).",
        )
    identity = make_identity_layout(check_tensor(gmem_tensor, "`gmem_tensor`").shape)
    tile = composition(identity, (tiler[not is_a], *tiler[2:]))
    share = expect(tiled_mma, TiledMma, "cute.make_tiled_mma").tiling.partition(operand, tile, 0)
    if (gmem_tensor.element_type, internal_type) == (Float32, TFloat32):
        internal_type = None
    multicasts = isinstance(op, CopyBulkTensorTileG2SMulticastOp)
    blocks = modes.size(cluster, 2 if is_a else 1) if multicasts else 1
    return make_tiled_tma_atom(
        op, gmem_tensor, smem_layout, share, blocks, internal_type=internal_type
    )


def make_tiled_tma_atom_A(
    op: CopyOp,
    gmem_tensor: Tensor,
    smem_layout: Layout | ComposedLayout,
    mma_tiler_mnk: Tree,
    tiled_mma: TiledMma,
    cluster_shape_vmnk: Tree | None = None,
    *,
    internal_type: DType | None = None,
) -> TmaInfo:
    """`make_tiled_tma_atom` for one block's share of the A of a tcgen05 MMA, or of its scales.

    Args:
        op: A TMA load. A multicast one is shared among the cluster's MMAs along N.
        gmem_tensor: A, as (M, K, ...).
        smem_layout: The share in shared memory, as (one MMA's tile, M, K) and perhaps stages.
        mma_tiler_mnk: The tile of one block, or of a pair.
        tiled_mma: The MMA.
        cluster_shape_vmnk: (blocks of an MMA, MMAs in M, MMAs in N, MMAs in K).
        internal_type: As for `make_tiled_tma_atom`. `TFloat32` is also taken for `Float32`, whose
            bits are loaded unchanged, so that the MMA truncates them.

    Returns:
        The atom and the tensor of coordinates. Partition that with the MMA, then `tma_partition`.

    Raises:
        LayoutError: If TMA cannot fill `smem_layout` from the tensor.
    """
    arguments = (smem_layout, mma_tiler_mnk, tiled_mma, cluster_shape_vmnk, internal_type)
    return _for_operand("A", op, gmem_tensor, *arguments)


def make_tiled_tma_atom_B(
    op: CopyOp,
    gmem_tensor: Tensor,
    smem_layout: Layout | ComposedLayout,
    mma_tiler_mnk: Tree,
    tiled_mma: TiledMma,
    cluster_shape_vmnk: Tree | None = None,
    *,
    internal_type: DType | None = None,
) -> TmaInfo:
    """`make_tiled_tma_atom` for one block's share of the B of a tcgen05 MMA, or of its scales.

    Args:
        op: A TMA load. A multicast one is shared among the cluster's MMAs along M.
        gmem_tensor: B, as (N, K, ...).
        smem_layout: The share in shared memory, as (one MMA's tile, N, K) and perhaps stages.
        mma_tiler_mnk: The tile of one block, or of a pair.
        tiled_mma: The MMA.
        cluster_shape_vmnk: (blocks of an MMA, MMAs in M, MMAs in N, MMAs in K).
        internal_type: As for `make_tiled_tma_atom_A`.

    Returns:
        The atom and the tensor of coordinates.
    """
    arguments = (smem_layout, mma_tiler_mnk, tiled_mma, cluster_shape_vmnk, internal_type)
    return _for_operand("B", op, gmem_tensor, *arguments)


def tma_partition(
    atom: CopyAtom, cta_coord: Tree, cta_layout: Layout, smem_tensor: Tensor, gmem_tensor: Tensor
) -> tuple[Tensor, Tensor]:
    """Partition the two sides of a TMA copy, by ordering each tile as TMA moves it.

    Elements that share an address in shared memory, as under one scale factor, appear once.

    Args:
        atom: The atom from `make_tiled_tma_atom`.
        cta_coord: This block's position in `cta_layout`. Without a multicast, 0.
        cta_layout: Numbers the blocks that share the tile. Without a multicast, ``make_layout(1)``.
        smem_tensor: The tensor in shared memory, with the whole tile as its first mode.
        gmem_tensor: The tiled tensor of coordinates, with the whole tile as its first mode.

    Returns:
        The shared and the global tensor, each as ((box, boxes), ...). For a multicast they start at
        this block's slice.

    Raises:
        LayoutError: If the first modes are not one tile, or `cta_layout` has another number of
            blocks than the atom.
    """
    map_of(atom)
    record, blocks = atom.type.record, as_layout(cta_layout)
    assert isinstance(record, TmaCopy)
    values = record.bits // atom.value_type.memory_bits
    tiles = [
        check_tensor(tensor, "a tensor for TMA").domain[0] for tensor in (smem_tensor, gmem_tensor)
    ]
    order = right_inverse(tiles[0])
    if (
        not modes.is_static(tiles[0])
        or modes.size(order) != modes.size(filter_zeros(tiles[0]))
        or modes.size(tiles[0]) != modes.size(tiles[1])
        or modes.size(order) % values
    ):
        raise LayoutError(
            f"the first modes {tiles[0]} and {tiles[1]} are not one tile of boxes of {values}",
            fix="gather each tile's modes into the first with cute.group_modes(tensor, 0, 2).",
        )
    if modes.cosize(blocks) != record.blocks:
        raise LayoutError(
            f"the atom is shared among {record.blocks} blocks, but `cta_layout` is {blocks}",
            fix=f"pass cute.make_layout({record.blocks}), or change num_multicast.",
        )
    tuples.check_inside(tuples.as_int_tuple(cta_coord, "coordinate"), blocks.shape)
    start = leaves.mul(blocks(cta_coord), values // record.blocks)

    def partition(tensor: Tensor) -> Tensor:
        others = (None,) * (modes.rank(tensor) - 1)
        by_box = coalesce_static(
            composition(tensor, (logical_divide(order, values), *others)), ((1, 1),)
        )
        return domain_offset(((start, 0), *tuples.repeat_like(0, others)), by_box)

    return partition(smem_tensor), partition(gmem_tensor)


def prefetch_descriptor(tma_atom: CopyAtom) -> None:
    """Start to fetch the atom's descriptor, so that its first copy does not wait for it.

    Args:
        tma_atom: The atom from `make_tiled_tma_atom`.
    """
    current().emit("isa.tma_prefetch_map", map=map_of(tma_atom).value)


def create_tma_multicast_mask(
    cta_layout_vmnk: Layout, cta_coord_vmnk: Tree, mcast_mode: int
) -> Any:
    """Compute the `mcast_mask` of the blocks that share a tile with this one.

    Args:
        cta_layout_vmnk: The compile-time layout from a position in the cluster to a block's rank.
        cta_coord_vmnk: This block's position.
        mcast_mode: The mode along which the tile is shared.

    Returns:
        A bit for each block whose position differs from this one's only in that mode.
    """
    return make_layout_image_mask(cta_layout_vmnk, cta_coord_vmnk, mcast_mode)
