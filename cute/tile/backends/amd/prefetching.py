"""The copy-through-registers pass.

No engine copies whole vectors from global memory to LDS, so a copy is a load and a store. In a
pipelined loop the load runs one iteration ahead, into a fragment. LDS then needs only one buffer
for the tile, however many stages the loop asks for.
"""

from __future__ import annotations

from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.slices import backward_slice
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, add_carried, arguments_of, erase, redefine, update
from cute.tile.ir.graph import LOOPS, Kernel, Node, Var
from cute.tile.ir.types import FragmentType, registers
from cute.tile.passes.expand_pipelines import has_iteration

_OF_THE_COPY = ("dst", "state", "descriptor", "engine", "stage")


def copy_through_registers(kernel: Kernel, backend: TileBackend) -> None:
    """Split each copy to LDS into a load and a store, and prefetch the loads of pipelined loops."""
    ahead = []
    for copy in list(kernel.ops("tile.async_copy")):
        region, is_staged = MemoryRegion(copy), copy.get("stage")
        layout, dst = region.coalesced(), copy["dst"]
        given = {name: x for name, x in arguments_of(copy).items() if name not in _OF_THE_COPY}
        load = InsertionPoint.before(copy).add("tile.load", registers(dst.dtype, layout), **given)
        redefine(copy, "tile.buffer_store", x=load.result, dst=dst, layout=layout)
        ahead += [copy] if is_staged else []
    for store in ahead:
        kernel.reindex()
        _prefetch(store)


def _prefetch(store: Node) -> None:
    """The load's backward slice runs before the loop, and again after each `store`."""
    load, loop = store["x"].node, next(x for x in store.ancestors() if x.name in LOOPS)
    body, kind = loop.blocks[0], load.result.kind
    before = InsertionPoint.before(loop, load)
    fragment = before.add("tile.alloc_fragment", FragmentType(kind.dtype, kind.shape, kind.layout))
    fill = InsertionPoint.after(load).add(
        "tile.fragment_store", x=load.result, fragment=fragment.result
    )
    loop.kernel.reindex()
    part, nodes = backward_slice([fill], loop), body.nodes[:-1]
    carried = [each for each in loop.carries.values() if each in part]
    initial, following = ([each.given[at] for each in carried] for at in (0, 1))

    def issue(at: InsertionPoint, index: Var, scalars: list[Var]) -> list[Var]:
        branch, inside = at.branch(has_iteration(at, loop, index), scalars)
        values = {body.arguments[0]: index}
        values |= {each.targets[1]: x for each, x in zip(carried, scalars, strict=True)}
        inside.clone(nodes, values, only=part)
        inside.next.operands = [values.get(each, each) for each in following]
        return branch.results

    first = issue(before, loop.operands[0], initial)
    top = store.ancestor_in(body)
    assert top
    after = InsertionPoint.after(top, load)
    scalars = [add_carried(loop, each) for each in first]
    body.nodes[-1].operands += issue(after, after.arith("addi", body.arguments[0], 1), scalars)
    prefetched = InsertionPoint.before(store).add(
        "tile.fragment_load", kind, fragment=fragment.result
    )
    update(store, x=prefetched.result)
    erase(fill, load)
