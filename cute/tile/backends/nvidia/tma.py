"""TMA as a copy engine: which loads and stores it can make, in what boxes, by what descriptors."""

from __future__ import annotations

from math import prod
from typing import Any

from cute.core import leaves
from cute.core.numeric import Boolean, Int32, Int64, facts_of, select
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value
from cute.isa.nvidia import tma
from cute.isa.nvidia.shared_tiles import ROW_BYTES, UNIT
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.tile.analysis import vectorization, views
from cute.tile.analysis.effects import effects_of, global_writes
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.slices import copy_host_value, program_of
from cute.tile.backend import CopyEngine, TileBackend
from cute.tile.backends.nvidia import im2col, partial_loads
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.register_layout import Coordinates, Digit, RegisterLayout, Shape, count, weighted
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import STATE, BufferType, buffer
from cute.tile.lowering.emitter import Emitter

SWIZZLE_ROWS = 8
_STORED_BOX_BYTES = 2048
"""Narrow boxes are higher, as each takes a wait, a fence and an instruction."""
_OUTSIDE = -(1 << 30)
WINDOW_END, WRAP_BYTES = 1 << 30, 1 << 34
"""TMA clips only at a descriptor's extents. So a mode with a bound gets the extent `WINDOW_END`,
and its coordinate is shifted so that the bound falls there. Two more modes move the address back:
one by the bound, and one by `WINDOW_END` steps of `WRAP_BYTES` less the stride, modulo 2^64."""
_SUMMED = ("f16", "bf16", "f32", "i32", "u32", "u64")
_WORDS = ("i32", "u32", "i64", "u64")


def _can_describe(region: MemoryRegion) -> bool:
    return (
        (im2col.can_load(region) if region.node.get("window") else not region.is_masked_or_gathered)
        and region.pairs is not None
        and region.memory.kind.iterator.space is AddressSpace.gmem
        and region.mode is not None
        and region.row_alignment * region.item == UNIT
        and len(region.axes) + 2 * len(region.ends) <= tma.MAX_RANK
        and region.mode not in region.ends
        and len(region.tile.shape) <= 2
        and not any(type(step) is int and step < 0 for _, step in region.pairs)
    )


def _limits(region: MemoryRegion) -> Shape:
    """For each mode, where a descriptor ends the tensor so that TMA leaves out the tile's padding.

    It is 0 if the mode has no padding, or if the tile's start is not known.
    """
    return tuple(
        start + region.extents[axis]
        if axis in region.padded_axes and type(start) is int and start >= 0
        else 0
        for start, axis in zip(region.starts, region.axes, strict=True)
    )


def _unlimited_axes(region: MemoryRegion) -> set[int]:
    """The padded axes along which TMA would access the tensor beyond the tile's true extent."""
    modes = enumerate(zip(region.axes, _limits(region), strict=True))
    pairs = (pair for mode, pair in modes if mode not in region.ends)  # A bound can end it earlier.
    return {axis for axis, limit in pairs if axis in region.padded_axes and not limit}


def can_pad(load: MemoryRegion) -> bool:
    """Padding may hold more of the tensor, unless it must be zeros or the kernel writes there."""
    if not (axes := _unlimited_axes(load)):
        return True
    written = {x.argument for node in load.node.kernel.ops() for x in global_writes(node)}
    is_read_only = written.isdisjoint([None, effects_of(load.node)[0].argument])
    return is_read_only and axes.isdisjoint(load.node.get("zeroed", ()))


def _box_to_load(shared: SharedLayout, blocks: int) -> tuple[int, int] | None:
    """The columns and rows of the boxes with which `blocks` fill a buffer, if TMA can."""
    if len(shared.shape) == 1:
        fits = shared.row_bytes % tma.SHARED_ALIGNMENT == 0 and blocks == 1
        return (tma.SHARED_ALIGNMENT // shared.item, 1) if fits else None
    share, spare = divmod(shared.rows, blocks)
    heights = range(tma.MAX_BOX_EXTENT, 0, -SWIZZLE_ROWS) if shared.swizzle and not spare else ()
    return next(((shared.panel, rows) for rows in heights if share % rows == 0), None)


def box_to_store(region: MemoryRegion) -> RegisterLayout | None:
    """How one warp holds a box of a stored tile that is all its own, and has all its lanes."""
    layout, axis, extents = region.node["layout"], region.axis or 0, [1, 1]
    lanes = tuple(digit for weight, digit in weighted(layout.threads) if weight < WARP_SIZE)
    for digit in sorted((*lanes, *layout.values), key=lambda x: (x.axis != axis, x.stride)):
        most_bytes = ROW_BYTES[-1] if digit.axis == axis else _STORED_BOX_BYTES // extents[axis]
        most = most_bytes // region.item
        grown = digit.stride * digit.extent
        if digit.axis is not None and digit.stride == extents[digit.axis] and most % grown == 0:
            extents[digit.axis] = grown

    def is_inside(digit: Digit) -> bool:
        return digit.axis is not None and digit.stride < extents[digit.axis]

    has_all_lanes = count(lanes) == WARP_SIZE and all(map(is_inside, lanes))
    if not has_all_lanes or extents[axis] * region.item not in ROW_BYTES:
        return None
    return RegisterLayout(tuple(extents), lanes, tuple(filter(is_inside, layout.values)))


class Tma(CopyEngine):
    name, producer_threads = "tma", WARPGROUP_SIZE

    def __init__(self, backend: TileBackend) -> None:
        self._backend = backend

    def can_load(self, region: MemoryRegion, blocks: int = 1) -> bool:
        is_plain = _can_describe(region) and not region.node["fill"] and can_pad(region)
        return is_plain and _box_to_load(region.tile.layout, blocks) is not None

    def staging_for(self, store: MemoryRegion) -> tuple[BufferType, Shape] | None:
        """None if the threads' own stores are as good."""
        layout, tile, axis = store.node["layout"], store.tile, store.axis or 0
        is_matrix = len(tile.shape) == 2 and tile.dtype is not Boolean
        if function := store.node.get("function"):
            is_matrix &= tile.dtype.short_name in (_SUMMED if function == "add" else _WORDS)
        # TMA clips in units of 16 bytes, so rows must also end on one.
        if not (is_matrix and _can_describe(store) and store.vector_size * store.item == UNIT):
            return None
        if _unlimited_axes(store):
            return None
        vector = vectorization.along(layout, axis, store.item, UNIT, WARP_SIZE)[1].groups[0]
        if len(vector) == store.vector_size or not (box := box_to_store(store)):
            return None
        # A box must not straddle the start of the tensor, which TMA cannot clip.
        modes = enumerate(zip(store.starts, store.axes, strict=True))
        starts = ((x, box.shape[a]) for mode, (x, a) in modes if a >= 0 and mode not in store.ends)
        if any(not (type(x) is int and x >= 0) and leaves.divisor(x) % size for x, size in starts):
            return None
        shared = self._backend.shared_layout(box.shape, store.item, axis)
        boxes, warps = layout.size // box.size, store.node.threads // WARP_SIZE
        # With room for all its boxes, a warp never waits.
        depths = tuple(dict.fromkeys((boxes, min(boxes, 2), 1)))
        return (buffer(tile.dtype, shared, warps), depths) if shared.swizzle else None


def create_descriptors(kernel: Kernel, backend: TileBackend) -> None:
    """Describe the tensor of each TMA load and store, at the start of the kernel."""
    users = [x for x in kernel.ops() if x.get("engine") == Tma.name]
    at, copies, made = (
        InsertionPoint.before(program_of(kernel)[0]),
        dict[Var, Var](),
        dict[object, Var](),
    )
    for node in users:
        region, at.location = MemoryRegion(node), node.location
        shared, axes = (node.get("staging") or node["dst"]).layout, region.axes
        blocks = prod(kernel.cluster[axis] for axis in node.get("multicast", ()))
        box = _box_to_load(shared, blocks) if node.get("dst") else (shared.panel, shared.rows)
        assert box
        order = tuple(sorted(range(len(axes)), key=lambda m: (m != region.mode, axes[m] < 0, -m)))
        order += tuple(range(len(axes), len(axes) + 2 * len(region.ends)))
        arguments = {
            "bounded": tuple(region.ends) or None,
            "tensor": copy_host_value(region.memory, at, copies),
            "order": order,
            "corners": im2col.corners(node) if node.get("window") else None,
            "box": box if node.get("window") else (*box, *[1] * len(order))[: len(order)],
            "row_bytes": shared.row_bytes if shared.swizzle else UNIT,
            "limits": _limits(region) if any(_limits(region)) else None,
        }
        if partial_loads.can_leave_out_rows(node):
            arguments |= {"rows": copy_host_value(node["rows"], at, copies), "blocks": blocks}
        if (key := tuple(arguments.values())) not in made:
            made[key] = at.add("tile.tensor_map", STATE, **arguments).result
        update(node, descriptor=made[key])
    for init in kernel.ops("tile.init_pipelines"):
        update(init, descriptors=list(made.values()))
        at = InsertionPoint.after(init)
        for copy in (each for each in users if each.get("dst")):
            at.add(
                "tile.clear_if_empty",
                dst=views.allocation_of(copy["dst"]),
                descriptor=copy["descriptor"],
            )


def starts_of(node: Node, gpu: Emitter) -> list[Any]:
    """Where a region starts in each mode of its descriptor, in the 32 bits that TMA takes."""
    starts, region = list(gpu.unpacked(node["at"])), MemoryRegion(node)
    for mode, end in enumerate(region.bounded(starts, gpu.unpacked)):
        if mode in region.ends:
            start, axis = starts[mode], region.axes[mode]
            span = region.tile.shape[axis] if axis >= 0 else 1
            span *= 2 if node.get("halved_axis") == axis else 1
            span = node["extents"][axis] if axis in region.padded_axes else span
            left = leaves.minimum(leaves.add(end, leaves.mul(start, -1)), span)
            rows = Int32(select((start < 0) | (left < 0), 0, left))
            starts[mode] = WINDOW_END - rows
            starts += [Int32(select(rows == 0, 0, Int32(start) + rows)), WINDOW_END]
    return [
        Int32(x)
        if facts_of(x).within(Int32.limits)
        else select(Int64(Int32(x)) == x, Int32(x), _OUTSIDE)
        for x in starts
    ]


def corner_of(node: Node, starts: list[Any], at: Coordinates) -> list[Any]:
    """The descriptor's coordinates of the element `at` of the tile that begins at `starts`."""
    axes = (*node["axes"], *[-1] * len(starts))
    modes = ((starts[mode], axes[mode]) for mode in node["descriptor"].node["order"])
    return [start + at[axis] if axis >= 0 else start for start, axis in modes]


def box_operands(
    node: Node, gpu: Emitter, corner: list[Any]
) -> dict[str, Value | list[Value] | None]:
    return {
        "policy": value_of(tma.EVICT_FIRST, Int64) if node["evict_first"] else None,
        "map": gpu[node["descriptor"]].map,
        "coord": [value_of(each, Int32) for each in corner],
    }
