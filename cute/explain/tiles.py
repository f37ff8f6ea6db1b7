"""What the tile passes decided for a kernel: each tile's layout, and each change of layout."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from cute.core import leaves
from cute.dialects.ir.context import has_tiles, line_of
from cute.dialects.lowering.driver import lowering
from cute.errors import SourceLine
from cute.explain import slowdowns
from cute.explain.report import LayoutChange, Place, Slowdown, Tile
from cute.isa.target import Target
from cute.tile.analysis import views
from cute.tile.analysis.conversions import within_warps
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.compiler import backend_for, run_passes, tile_kernels
from cute.tile.ir import text as ir_text
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.types import BufferType


class Decisions(NamedTuple):
    """`own_bytes` is the shared memory that the kernel's author allocated.

    `threads` is the size of the block without a producer warp.

    `unaligned` has the accesses that are narrow because their tensor's alignment is unknown.
    """

    tiles: tuple[Tile, ...] = ()
    changes: tuple[LayoutChange, ...] = ()
    own_bytes: int | None = None
    unaligned: frozenset[SourceLine | None] = frozenset()
    threads: int | None = None
    slowdowns: tuple[Slowdown, ...] = ()


def _is_partial_result(var: Var) -> bool:
    return var.node.name == "tile.reduce" and var.shape[var.node["axis"]] > 1


def _tiles(kernel: Kernel) -> Iterator[Tile]:
    """The tiles that the user wrote.

    A load that is converted at once is shown in its new layout.
    """
    for node in (each for each in kernel.ops() if each.is_tile_op and each.results):
        if not (var := node.result).layout or node.get("use") or _is_partial_result(var):
            continue
        place = Place.of(line_of(node.location))
        kind = f"{var.dtype.short_name}[{','.join(map(str, var.shape))}]"
        if isinstance(var.kind, BufferType):
            yield Tile(place, kind, "shared", str(var.layout.as_layout()), 0, var.layout.bytes)
        elif node.name != "tile.convert_layout":
            copies = [x.result for x in var.users if x.name == "tile.convert_layout"]
            layout = (copies[0] if copies and node.name == "tile.load" else var).layout
            registers = -(-layout.size * var.dtype.memory_bits // 32)
            yield Tile(place, kind, "registers", str(layout.as_layout()), registers, 0)


def _tensor_alignment(region: MemoryRegion) -> int:
    """A number of elements that the start and the end of each row are known to be multiples of."""
    assert region.pairs
    pairs = enumerate(region.pairs)
    steps = [
        e if at == region.mode else s
        for at, (e, s) in pairs
        if at == region.mode or not leaves.same(e, 1)
    ]
    return gcd(region.memory.kind.iterator.alignment // region.item, leaves.common_divisor(*steps))


def _unaligned(kernel: Kernel, target: Target) -> Iterator[SourceLine | None]:
    for region in map(MemoryRegion, kernel.ops("tile.load", "tile.async_copy", "tile.store")):
        widest = slowdowns.widest_vector(region, target)
        if widest > 1 and _tensor_alignment(region) % widest:
            yield line_of(region.node.location)


def _change(node: Node, target: Target) -> LayoutChange:
    tile, wanted, shuffles, shared_bytes = views.root_of(node["x"]), node.result.layout, 0, 0
    if node["method"] == "shared":
        shared_bytes = tile.kind.bytes
        tile = next(user["x"] for user in tile.users if user.get("dst") is tile)
    elif plan := within_warps(tile.layout, wanted, views.map_to_root(node["x"]), target.warp_size):
        shuffles = plan.shuffles(tile.dtype, tile.layout)
    name = str(views.unconverted(tile))
    if _is_partial_result(tile):
        name = f"what each warp has reduced of {views.unconverted(tile.node['x'])}"
    place, layouts = Place.of(line_of(node.location)), (tile.layout, wanted)
    source, result = (str(each.as_layout()) for each in layouts)
    return LayoutChange(place, name, source, result, node["method"], shuffles, shared_bytes)


def _summed(changes: Iterable[LayoutChange]) -> tuple[LayoutChange, ...]:
    """Shuffles that would be reported alike, such as the steps of a sort, are reported as one."""
    found: dict[object, LayoutChange] = {}
    for at, change in enumerate(changes):
        key = at if change.shared_bytes else replace(change, shuffles=0)
        earlier = found[key].shuffles if key in found else 0
        found[key] = replace(change, shuffles=earlier + change.shuffles)
    return tuple(found.values())


def _decisions(kernel: Kernel, target: Target) -> Decisions:
    found = Decisions(own_bytes=kernel.attribute("cute.shared_bytes"), threads=kernel.threads)
    for name in run_passes(kernel, backend := backend_for(target)):
        if name == "infer-layouts":
            tiles, unaligned = dict.fromkeys(_tiles(kernel)), frozenset(_unaligned(kernel, target))
            found = found._replace(tiles=tuple(tiles), unaligned=unaligned)
        elif name == "select-copies":
            missed = dict.fromkeys(slowdowns.in_tile_kernel(kernel, backend, target))
            found = found._replace(slowdowns=tuple(missed))
        elif name == "insert-conversions":
            break
    conversions = (node for node in kernel.ops("tile.convert_layout") if node.get("method"))
    return found._replace(changes=_summed(_change(node, target) for node in conversions))


def decisions_in(text: str, target: Target, launched: Collection[str]) -> dict[str, Decisions]:
    """`text` is a module as it was traced. The decisions are read from the IR between passes."""
    if not has_tiles(text):
        return {}
    with lowering(text, target) as (module, _):
        kernels = (ir_text.read(function) for function, _ in tile_kernels(module))
        named = {each.attribute("sym_name"): each for each in kernels}
        return {name: _decisions(each, target) for name, each in named.items() if name in launched}
