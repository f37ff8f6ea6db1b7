"""The prefetch-registers pass.

assign-memory leaves the small loads of a pipelined loop, such as of scale factors, to the threads.
Each such tile is loaded one iteration before it is used, and the loop carries it in registers.
"""

from __future__ import annotations

from cute.tile.analysis.hoisting import Hoisting, require_disjoint
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.slices import backward_slice, ops_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, add_carried, erase, replace_uses
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.passes.expand_pipelines import has_iteration

_MOST_BYTES = 32
"""Of a tile in one thread. The tile takes its registers twice."""


def prefetch_registers(kernel: Kernel, backend: TileBackend) -> None:
    """Load the small tiles of a pipelined loop into registers one iteration early."""
    for load in list(filter(_is_small, kernel.ops("tile.load"))):
        assert load.block
        loop = load.block.owner
        if loop.name != "scf.for" or loop.get("stages", 1) == 1:
            continue
        hoisting, part = Hoisting(kernel), backward_slice([load], loop)
        is_simple = all(
            isinstance(x, Node) and x.is_pure and not x.is_tile_op for x in part - {load}
        )
        if is_simple and (pairs := hoisting.to_run_early(load, part, loop)) is not None:
            _load_early(load, ops_of(part), loop)
            require_disjoint(loop, pairs)


def _is_small(load: Node) -> bool:
    tile = load.result
    fits = len(tile.shape) == 2 and tile.layout.size * tile.dtype.memory_bits <= 8 * _MOST_BYTES
    return fits and MemoryRegion(load).is_global


def _load_early(load: Node, nodes: list[Node], loop: Node) -> None:
    """The last iteration loads its own tile again, so nothing else is read than without this."""
    body, (start, stop, step), tile = loop.blocks[0], loop.operands[:3], load.result

    def loaded(at: InsertionPoint, index: Var) -> Var:
        at.clone(nodes, values := {body.arguments[0]: index})
        return values[tile]

    before = InsertionPoint.before(loop, load)
    unused = before.foreign("ub.poison", [tile.kind]).result
    branch, inside = before.branch(has_iteration(before, loop, start), [unused])
    inside.next.operands = [loaded(inside, start)]
    # A proxy fence before the first MMA would wait for the load.
    first = next((each for each in body.nodes if each.name == "tile.mma"), load)
    at, now = InsertionPoint.after(first, load), body.arguments[0]
    has_next = at.arith("ugt", at.arith("subi", stop, now), step)
    following = loaded(at, at.arith("select", has_next, at.arith("addi", now, step), now))
    replace_uses(tile, add_carried(loop, branch.result))
    body.nodes[-1].operands.append(following)
    erase(load)
