"""The schedule-grid pass."""

from __future__ import annotations

from cute.dialects.ir.builder import current
from cute.tile.analysis.slices import program_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, add_block, erase, new_var, replace_uses
from cute.tile.ir.graph import Kernel, Var
from cute.tile.lowering.helpers import NOT_UNROLLED

_OF_THE_GRID = ("ctaid.", "nctaid.", "clusterid.", "nclusterid.")


def schedule_grid(kernel: Kernel, backend: TileBackend) -> None:
    """For a swizzled or persistent launch, find each block's position from its number."""
    if not kernel.has_scheduled_grid:
        return
    *program, end = program_of(kernel)
    at = InsertionPoint((program or [end])[0], current().location)
    bounds = at.add("tile.grid_range", ["i32"] * 3).results
    number = bounds[0]
    if kernel.get("multiprocessors"):
        loop = at.foreign("scf.for", [], *bounds, **NOT_UNROLLED)
        loop.named["over_grid"], body = True, add_block(loop, "scf.yield")
        body.arguments.append(number := new_var("i32", loop, body))
        InsertionPoint.at_end(body).put(*program)
        at = InsertionPoint.at_start(body)
    made: dict[str, Var] = {}
    special = [(x, x.attribute("register")) for x in kernel.ops("isa.special_register")]
    special = [(node, name) for node, name in special if name.startswith(_OF_THE_GRID)]
    for node, name in special:
        if name not in made:
            made[name] = at.add("tile.grid_register", "i32", number=number, register=name).result
        replace_uses(node.result, made[name])
    erase(*(node for node, _ in special))
