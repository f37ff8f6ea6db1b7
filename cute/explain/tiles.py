"""What the tile layer decided for a kernel: each tile's layout, and each change of layout."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import gcd
from typing import NamedTuple

from cute.core.layout import Layout
from cute.core.swizzle import ComposedLayout
from cute.dialects.ir.builder import Function, Scope
from cute.dialects.ir.context import has_tiles, line_of
from cute.dialects.lowering.driver import find_ops, lowering
from cute.dialects.lowering.kernels import kernels_of
from cute.errors import SourceLine
from cute.explain.report import LayoutChange, Place, Tile
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.target import Target
from cute.tile.emitting.exchange import Move
from cute.tile.emitting.kernel import Kernel
from cute.tile.planning import views
from cute.tile.planning.arrangement import Arrangement
from cute.tile.planning.memory import Part
from cute.tile.planning.plan import Plan


class Decisions(NamedTuple):
    """`own_bytes` is the shared memory that the kernel's author allocated.

    `unaligned` has the loads and stores that are narrow only for want of a promise of alignment.
    """

    tiles: tuple[Tile, ...] = ()
    changes: tuple[LayoutChange, ...] = ()
    own_bytes: int | None = None
    unaligned: frozenset[SourceLine | None] = frozenset()


def layout_of(arrangement: Arrangement) -> Layout | ComposedLayout:
    """From coordinates to offsets in elements."""
    rank, panel, item = len(arrangement.shape), arrangement.panel, arrangement.item

    def step(axis: int, by: int) -> int:
        return int(arrangement.unswizzled([by * (each == axis) for each in range(rank)]) // item)

    modes = [
        ((panel, extent // panel), (1, step(axis, panel)))
        if axis == arrangement.axis and panel < extent
        else (extent, step(axis, 1))
        for axis, extent in enumerate(arrangement.shape)
    ]
    layout, swizzle = Layout(*zip(*modes or [(1, 0)], strict=True)), arrangement.swizzle
    is_swizzled = swizzle and swizzle.num_bits
    return (
        ComposedLayout(swizzle.rescaled(8 * item, 8), 0, layout)
        if swizzle and is_swizzled
        else layout
    )


def _tiles(plan: Plan) -> Iterator[Tile]:
    for var in (var for node in plan.root.inner() if node.is_tile_op for var in node.results):
        if not var.is_tile or views.is_view(var) or var in plan.formulas:
            continue
        place = Place.of(line_of(var.node.location))
        kind = f"{var.dtype.short_name}[{','.join(map(str, var.shape))}]"
        if arrangement := plan.shared.get(var):
            yield Tile(place, kind, "shared", str(layout_of(arrangement)), 0, arrangement.bytes)
        else:
            held = plan.held(var)
            registers = -(-held.size * var.dtype.memory_bits // 32)
            yield Tile(place, kind, "registers", str(held.layout), registers, 0)


def _unaligned(plan: Plan) -> Iterator[SourceLine | None]:
    for part in (Part(x) for x in plan.root.inner() if x.name in ("tile.load", "tile.store")):
        if part.is_global and not part.is_selective and part.axis is not None:
            widest = gcd(part.tile.shape[part.axis], UNIT // part.item)
            if part.run < widest:
                yield line_of(part.node.location)


def _change(move: Move) -> LayoutChange:
    method = "shared" if move.shared_bytes else "shuffles" if move.shuffles else "registers"
    layouts = str(move.source.layout), str(move.target.layout)
    place = Place.of(line_of(move.location))
    return LayoutChange(place, str(move.tile), *layouts, method, move.shuffles, move.shared_bytes)


def decisions_in(text: str, target: Target, launched: Collection[str]) -> dict[str, Decisions]:
    """`text` is a module as it was traced. Its tile kernels are planned and emitted once more."""
    found: dict[str, Decisions] = {}
    if not has_tiles(text):
        return found
    with lowering(text, target) as (module, builder):
        for op in kernels_of(module):
            name, own_bytes = (op.attributes[x].value for x in ("sym_name", "cute.shared_bytes"))
            if name in launched and find_ops(op, "tile."):
                with builder.entering(Scope(Function(is_kernel=False), op)):
                    (kernel := Kernel(Plan(op))).emit()
                tiles = tuple(dict.fromkeys(_tiles(kernel.plan)))
                unaligned = frozenset(_unaligned(kernel.plan))
                changes = tuple(map(_change, kernel.moves))
                found[name] = Decisions(tiles, changes, own_bytes, unaligned)
    return found
