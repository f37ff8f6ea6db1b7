"""Deriving a TMA descriptor from a global layout and the layout of its tile in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import Any

from cute.core import leaves, tuples
from cute.core.basis import E, ScaledBasis
from cute.core.compose import composition
from cute.core.inverses import right_inverse
from cute.core.layout import Layout, concatenate, make_identity_layout, unchecked_layout
from cute.core.modes import is_static, size
from cute.core.numeric import require
from cute.core.simplify import coalesce
from cute.core.swizzle import Static
from cute.core.tensor import AddressSpace, PointerType
from cute.core.tuples import flatten_to_tuple, pretty_str
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.isa.nvidia.shared_tiles import UNIT

MAX_RANK = 5
MAX_BOX_EXTENT = 256
SHARED_ALIGNMENT = 128
EVICT_FIRST = 0x12F0 << 48
"""The policy that ``createpolicy.fractional.L2::evict_first`` gives."""
MAP_BYTES = 128
MAP_ALIGNMENT = 64
PACKED_BYTES = {"": UNIT, "b6x16_p32": 12, "b4x16_p64": 8}
"""For each packing, how many of every 16 bytes of shared memory hold data."""


@dataclass(frozen=True)
class TensorMapType(Static):
    """What a kernel must know of a descriptor: one instruction's box, and its swizzle's rows.

    Attributes:
        swizzle_atom: The bytes that the swizzle keeps together: 16, or 32 with 128-byte rows.
        packing: A key of `PACKED_BYTES`. If it is not empty, elements of 4 or 6 bits are packed in
            global memory, and each 16 are padded to 16 bytes in shared memory. The tensor is then
            described as bytes, but its first extent, box and coordinate count those elements.
    """

    box: tuple[int, ...]
    row_bytes: int
    swizzle_atom: int = UNIT
    packing: str = ""


@dataclass(frozen=True)
class TmaPlan:
    """`view` is the global tensor with its modes in TMA's order, which `coordinates` maps to.

    `values` counts the elements of the box before multicast splits it among blocks. `order` lists
    which leaf of the global layout each of TMA's dimensions is.
    """

    view: Layout
    coordinates: Layout
    map_type: TensorMapType
    values: int
    order: tuple[int, ...]


def plan(
    global_layout: Layout,
    shared_layout: Layout,
    tiler: Any,
    element_bytes: int,
    row_bytes: int,
    blocks: int,
) -> TmaPlan:
    """Choose the box: the longest prefix of shared memory that is a box of the global tensor."""
    identity = make_identity_layout(tuples.modes(global_layout.shape))
    is_cut = isinstance(tiler, Layout) and any(
        isinstance(d, ScaledBasis) for _, d in tiler.leaves()
    )
    tile = tiler if is_cut else composition(identity, tuples.modes(tiler))
    order = right_inverse(shared_layout)
    if not is_static((tile, shared_layout)) or not size(tile) == size(shared_layout) == size(order):
        raise LayoutError(
            f"the shared layout {shared_layout} does not hold the tile {pretty_str(tiler)} "
            "without gaps",
            fix="pass the compact compile-time layout of exactly one tile, as of one stage.",
        )
    paths = [basis.path for basis in flatten_to_tuple(identity.stride)]
    box: dict[int, int] = {}
    for extent, step in coalesce(composition(tile, order)).leaves():
        if not isinstance(step, ScaledBasis) or step.value != 1:
            break
        fits = extent if extent <= MAX_BOX_EXTENT else gcd(extent, MAX_BOX_EXTENT)
        box[paths.index(step.path)] = fits
        if fits < extent:
            break

    pairs = global_layout.leaves()
    first = next(iter(box), None)
    if first is None or not (leaves.same(pairs[first][1], 1) or leaves.same(pairs[first][0], 1)):
        raise LayoutError(
            f"the shared layout {shared_layout} and the global layout {global_layout} "
            "are not contiguous along the same mode",
            fix="lay out shared memory in the tensor's order; mark its leading_dim if dynamic.",
        )
    dimensions = [*box, *(index for index in range(len(pairs)) if index not in box)]
    units = [at for at in dimensions[len(box) :] if leaves.same(pairs[at][0], 1)]
    dropped = units[: max(len(pairs) - MAX_RANK, 0)]
    dimensions = [index for index in dimensions if index not in dropped]
    extents = _multicast_slice([box.get(index, 1) for index in dimensions], blocks)
    if extents[0] * element_bytes % UNIT or (
        row_bytes > UNIT and extents[0] * element_bytes != row_bytes
    ):
        wanted = f"{row_bytes}, as the swizzle's" if row_bytes > UNIT else f"a multiple of {UNIT}"
        raise LayoutError(
            f"the TMA box {pretty_str(extents)} has rows of {extents[0] * element_bytes} bytes",
            fix=f"choose a shared layout whose contiguous bytes are {wanted}.",
        )
    view = concatenate(unchecked_layout(*pairs[index]) for index in dimensions)
    # A step along a dropped mode of extent 1 leaves the tensor, so it passes the last dimension.
    past_the_end = E(len(dimensions) - 1) * pairs[dimensions[-1]][0] if dropped else None
    steps = [past_the_end if at in dropped else E(dimensions.index(at)) for at in range(len(pairs))]
    coordinates = unchecked_layout(
        global_layout.shape, tuples.unflatten(steps, global_layout.shape)
    )
    map_type = TensorMapType(tuple(extents), row_bytes)
    return TmaPlan(view, coordinates, map_type, tuples.product(tuple(box.values())), (*dimensions,))


def _multicast_slice(box: list[int], blocks: int) -> list[int]:
    """One block's slice of a multicast box, which is split from the slowest dimension inwards."""
    part, left = list(box), blocks
    for dimension in reversed(range(len(box))):
        cut = left if box[dimension] % left == 0 else box[dimension]
        if left % cut:
            break
        part[dimension], left = box[dimension] // cut, left // cut
    if left > 1:
        raise LayoutError(
            f"the TMA box {pretty_str(box)} cannot be shared among {blocks} blocks",
            fix="choose a tile that num_multicast divides.",
        )
    return part


def check_addressable(pointer: PointerType, view: Layout) -> None:
    if pointer.space is not AddressSpace.gmem or pointer.swizzle:
        raise ArgumentError(f"TMA cannot address {pointer}", fix="pass a tensor in global memory.")
    if len(view.leaves()) > MAX_RANK:
        raise LayoutError(
            f"TMA addresses at most {MAX_RANK} modes, but {view} has more", fix="coalesce some."
        )
    # The host function checks the strides that are known only then.
    strides = [d for s, d in view.leaves()[1:] if type(d) is int and not leaves.same(s, 1)]
    alignment = gcd(pointer.alignment, leaves.common_divisor(*strides) * pointer.element_bytes)
    if alignment % UNIT:
        raise AlignmentError(
            f"TMA needs each row to start on a {UNIT}-byte boundary, but {alignment} is all "
            f"that is known\nThe tensor is {pointer} with the layout {view}.",
            fix="wrap it with from_dlpack(x, assumed_align=16), and pad rows of other sizes.",
        )


def check_storable(pointer: PointerType, view: Layout) -> None:
    """TMA clips a store in units of 16 bytes, so it would write past the end of a shorter row."""
    row, unit = view.leaves()[0][0], UNIT // pointer.element_bytes
    require(
        leaves.mod(row, unit) == 0,
        AlignmentError,
        f"TMA stores {UNIT} bytes at a time, so it would overrun rows of {{}} {pointer.dtype}s",
        row,
        fix=f"pad the contiguous extent to a multiple of {unit}, or store without TMA.",
    )
