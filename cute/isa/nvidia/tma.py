"""Deriving a TMA descriptor from a global layout and the layout of its tile in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd, prod
from typing import Any

from cute.core import leaves, tuples
from cute.core.basis import ScaledBasis
from cute.core.compose import composition
from cute.core.inverses import right_inverse
from cute.core.layout import Layout, concatenate, make_identity_layout, unchecked_layout
from cute.core.modes import is_static, size
from cute.core.numeric import require
from cute.core.simplify import coalesce, filter_zeros
from cute.core.swizzle import Static, Swizzle
from cute.core.tensor import AddressSpace, PointerType
from cute.core.tuples import flatten_to_tuple, pretty_str
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.isa.nvidia.shared_tiles import UNIT, row_bytes_of, swizzle_atom

MAX_RANK = 5
MAX_BOX_EXTENT = 256
SHARED_ALIGNMENT = 128
EVICT_FIRST = 0x12F0 << 48
"""The policy that ``createpolicy.fractional.L2::evict_first`` gives."""
MAP_BYTES = 128
MAP_ALIGNMENT = 64
PACKED_BYTES = {"": UNIT, "b6x16_p32": 12, "b4x16_p64": 8}
"""For each packing, how many of every 16 bytes of shared memory hold data."""
PACKINGS = {0: "", 6: "b6x16_p32", 4: "b4x16_p64"}
UNPACKED_ROW = 128


@dataclass(frozen=True)
class TensorMapType(Static):
    """What a kernel must know of a descriptor: one instruction's box, and its swizzle's rows.

    Attributes:
        swizzle_atom: The bytes that the swizzle keeps together: 16, or 32 with 128-byte rows.
        packing: A key of `PACKED_BYTES`. If it is not empty, elements of 4 or 6 bits are packed in
            global memory, and each 16 are padded to 16 bytes in shared memory. The tensor is then
            described as bytes, but its first extent, box and coordinate count those elements.
        corners: For im2col: the lower corner, the upper corner and the stride of each spatial
            dimension. The box then has only its channels and its pixels.
    """

    box: tuple[int, ...]
    row_bytes: int
    swizzle_atom: int = UNIT
    packing: str = ""
    corners: tuple[tuple[int, int, int], ...] = ()


@dataclass(frozen=True)
class Dimensions(Static):
    """How the `leaf_count` leaves of a global layout become TMA's dimensions.

    Each dimension is one of the `groups`: leaves that continue one another in memory. A leaf that
    is in none does not change the address. TMA counts `pack` neighbouring elements as one.
    The `dropped` leaves have an extent of 1, and a step along one leaves the tensor. With
    `unpacked_bits`, rows count elements of so many bits, and strides count bytes.
    """

    groups: tuple[tuple[int, ...], ...]
    leaf_count: int
    pack: int = 1
    dropped: tuple[int, ...] = ()
    unpacked_bits: int = 0

    def view(self, layout: Layout) -> Layout:
        """`layout` as TMA sees it."""
        pairs = layout.leaves()
        (row, step), *others = (
            (tuples.product(tuple(pairs[leaf][0] for leaf in group)), pairs[group[0]][1])
            for group in self.groups
        )
        multiple = UNPACKED_ROW if self.unpacked_bits else self.pack
        for count in (
            (row, *(d for n, d in others if not leaves.same(n, 1))) if multiple > 1 else ()
        ):
            require(
                leaves.mod(count, multiple) == 0,
                AlignmentError,
                f"TMA moves these elements {multiple} at a time, so {{}} cannot be the extent of a "
                "row or a stride",
                count,
                fix="pad the rows.",
            )
        if self.unpacked_bits:
            others = [(n, leaves.mul(leaves.floordiv(d, 8), self.unpacked_bits)) for n, d in others]
        elif self.pack > 1:
            row = leaves.floordiv(row, self.pack)
            others = [(n, leaves.floordiv(d, self.pack)) for n, d in others]
        return concatenate(unchecked_layout(*pair) for pair in [(row, step), *others])

    def coordinates(self, layout: Layout, ignored: Sequence[int] = ()) -> Layout:
        """A coordinate of `layout` -> TMA's coordinate, with its first dimension in elements.

        A step along one of the `ignored` leaves changes nothing.
        """
        pairs = layout.leaves()
        steps: list[Any] = [0] * len(pairs)
        for dimension, group in enumerate(self.groups):
            for position, leaf in enumerate(group):
                inner = tuples.product(tuple(pairs[each][0] for each in group[:position]))
                steps[leaf] = ScaledBasis(inner, dimension)
        for leaf in self.dropped:  # A step passes the end of the last dimension.
            steps[leaf] = ScaledBasis(pairs[self.groups[-1][0]][0], len(self.groups) - 1)
        for leaf in ignored:
            steps[leaf] = 0
        return unchecked_layout(layout.shape, tuples.unflatten(steps, layout.shape))


@dataclass(frozen=True)
class TmaPlan:
    """`values` counts the elements of the box before multicast splits it among blocks."""

    dimensions: Dimensions
    map_type: TensorMapType
    values: int


def _tile_of(identity: Layout, tiler: Any) -> Layout:
    is_cut = isinstance(tiler, Layout) and any(
        isinstance(d, ScaledBasis) for _, d in tiler.leaves()
    )
    tile: Layout = tiler if is_cut else composition(identity, tuples.modes(tiler))
    return tile


def broadcast_leaves(global_layout: Layout, tiler: Any) -> list[int]:
    """The leaves of stride 0 that the tile does not span, such as a batch that shares a matrix."""
    identity = make_identity_layout(tuples.modes(global_layout.shape))
    spanned = {d.path for _, d in _tile_of(identity, tiler).leaves() if isinstance(d, ScaledBasis)}
    pairs = zip(global_layout.leaves(), flatten_to_tuple(identity.stride), strict=True)
    return [
        leaf
        for leaf, ((_, stride), basis) in enumerate(pairs)
        if leaves.same(stride, 0) and basis.path not in spanned
    ]


def _box(global_layout: Layout, shared_layout: Layout, tiler: Any, pack: int) -> dict[int, int]:
    """The longest prefix of shared memory that is a box: its extent along each global leaf."""
    identity = make_identity_layout(tuples.modes(global_layout.shape))
    tile, order = _tile_of(identity, tiler), right_inverse(shared_layout)
    if (
        not is_static((tile, shared_layout))
        or size(tile) != size(shared_layout)
        or size(order) != size(filter_zeros(shared_layout))
    ):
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
        most = MAX_BOX_EXTENT * (1 if box else pack)
        fits = extent if extent <= most else gcd(extent, most)
        box[paths.index(step.path)] = fits
        if fits < extent:
            break
    return box


def _folded(layout: Layout, box: dict[int, int], most: int) -> list[tuple[int, ...]]:
    """Fewer and longer dimensions, as the chunks of scale factors need.

    The box's first leaves join while they are whole and contiguous, up to `most` elements. Outside
    the box, a leaf is left out if it does not change the address: it has a stride of 0, or an
    extent of 1 that no coordinate can exceed, as it is not the last of its mode.
    """
    pairs, (first, *others) = layout.leaves(), box
    row = [first]
    while others and leaves.same(pairs[row[-1]][0], box[row[-1]]):
        length = prod(box[leaf] for leaf in row)
        if not leaves.same(pairs[others[0]][1], length) or length * box[others[0]] > most:
            break
        row.append(others.pop(0))
    last = {count - 1 for count in accumulate(len(mode.leaves()) for mode in layout)}
    others += [
        leaf
        for leaf, (extent, stride) in enumerate(pairs)
        if leaf not in box
        and (leaf in last if leaves.same(extent, 1) else not leaves.same(stride, 0))
    ]
    return [tuple(row), *((leaf,) for leaf in others)]


def plan(
    global_layout: Layout,
    shared_layout: Layout,
    tiler: Any,
    element_bits: int,
    swizzle: Swizzle | None,
    blocks: int,
    internal_bits: int,
) -> TmaPlan:
    """Choose the box and the dimensions. Folded ones count in elements of `internal_bits`.

    If that is a byte and the elements are smaller, TMA unpacks them. `swizzle` acts on bytes.
    """
    unpacked_bits = element_bits if element_bits < internal_bits == 8 else 0
    element_bits, row_bytes = 8 if unpacked_bits else element_bits, row_bytes_of(swizzle)
    pack = max(8 // element_bits, 1)
    box, pairs = _box(global_layout, shared_layout, tiler, pack), global_layout.leaves()
    first = next(iter(box), None)
    if first is None or not (leaves.same(pairs[first][1], 1) or leaves.same(pairs[first][0], 1)):
        raise LayoutError(
            f"the shared layout {shared_layout} and the global layout {global_layout} "
            "are not contiguous along the same mode",
            fix="lay out shared memory in the tensor's order; mark its leading_dim if dynamic.",
        )
    rest = (leaf for leaf in range(len(pairs)) if leaf not in box)
    groups: list[tuple[int, ...]] = [(leaf,) for leaf in (*box, *rest)]
    is_broadcast = size(shared_layout) > size(filter_zeros(shared_layout))
    if is_broadcast or (len(groups) > MAX_RANK and box[first] * element_bits < 8 * UNIT):
        pack = max(internal_bits // element_bits, pack)
        most = MAX_BOX_EXTENT * pack if row_bytes == UNIT else 8 * row_bytes // element_bits
        groups = _folded(global_layout, box, most)
    outside = [leaf for leaf, *_ in groups if leaf not in box]
    spare = [leaf for leaf in outside if leaves.same(pairs[leaf][0], 1)]
    spare += [leaf for leaf in outside if leaf not in spare and leaves.same(pairs[leaf][1], 0)]
    dropped = spare[: max(len(groups) - MAX_RANK, 0)]
    groups = [group for group in groups if group[0] not in dropped]
    row, *others = (prod(box.get(leaf, 1) for leaf in group) for group in groups)
    extents = _multicast_slice([-(-row // pack), *others], blocks)
    length = min(extents[0] * pack, row) * element_bits / 8
    if length % UNIT or (row_bytes > UNIT and length != row_bytes):
        wanted = f"{row_bytes}, as the swizzle's" if row_bytes > UNIT else f"a multiple of {UNIT}"
        raise LayoutError(
            f"the TMA box {pretty_str(extents)} has rows of {length:g} bytes",
            fix=f"choose a shared layout whose contiguous bytes are {wanted}.",
        )
    if unpacked_bits and extents[0] != UNPACKED_ROW:
        raise LayoutError(
            f"TMA unpacks rows of {UNPACKED_ROW} elements, but the box is {pretty_str(extents)}",
            fix=f"give the tile a multiple of {UNPACKED_ROW} contiguous elements.",
        )
    units = tuple(leaf for leaf in dropped if leaves.same(pairs[leaf][0], 1))
    dimensions = Dimensions(tuple(groups), len(pairs), pack, units, unpacked_bits)
    map_type = TensorMapType(
        tuple(extents), row_bytes, swizzle_atom(swizzle), PACKINGS[unpacked_bits]
    )
    return TmaPlan(dimensions, map_type, prod(box.values()))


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
