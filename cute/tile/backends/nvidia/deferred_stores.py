"""The defer-stores pass.

A persistent block's result waits in spare registers, and each iteration of the next main loop sends
one box of it. The tensor cores then stand idle between two tiles for little more than it takes to
round the accumulator.
"""

from __future__ import annotations

from cute.tile.analysis.effects import global_writes
from cute.tile.backend import TileBackend
from cute.tile.backends.nvidia.tma_stores import Boxes
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Kernel, Node
from cute.tile.ir.types import STATE, RegistersType

_FOR_SCALARS = 48
"""Registers for addresses, counters and coordinates. A plain GEMM uses about 26."""
_FEWEST_WORDS = 32
"""With fewer to spare, an epilogue such as GELU spills for what the deferred store adds."""
_NARROWEST = 16
"""Narrower elements are unpacked to be staged, and LLVM does that before the loop."""


def defer_stores(kernel: Kernel, backend: TileBackend) -> None:
    """Let a persistent GEMM send its last store during the main loop of its next tile."""
    main, mmas = (
        kernel.main_block,
        [x for x in kernel.ops("tile.async_mma") if x.get("delayed_wait")],
    )
    is_one_loop = len({each.block for each in mmas}) == 1 and not kernel.get("roles")
    if not (kernel.get("multiprocessors") and main.owner.get("registers") and is_one_loop):
        return
    loop = next(x for x in mmas[0].ancestors() if x.name == "scf.for")
    taken = sum(x["acc"].layout.size * x["acc"].dtype.width // 32 for x in mmas)
    words = main.owner["registers"] - _FOR_SCALARS - taken
    store = next(filter(global_writes, reversed(kernel.ops())), None)
    if not (store and words >= _FEWEST_WORDS and _can_defer(store, loop)):
        return
    boxes = Boxes(store)
    # The first box goes at once: after the last tile, nothing would hide its delay.
    if (first_box := max(boxes.count - words // boxes.words, 1)) == boxes.count:
        return
    at = InsertionPoint.at_start(main, store)
    at.put(store["staging"].node)
    given = {
        "first_box": first_box,
        "words": words,
        "modes": len(store["descriptor"].node["order"]),
    }
    update(store, deferred=(deferred := at.add("tile.deferred_store", STATE, **given).result))
    assert loop.block
    following = loop.block.nodes[loop.block.nodes.index(loop) + 1 :]
    after = next(x for x in following if x.name not in ("tile.async_wait", "tile.pipeline_release"))
    for place in (loop.blocks[0].nodes[-1], after, main.nodes[-1]):
        is_last_chance = place.block is not loop.blocks[0]
        InsertionPoint.before(place, store).add(
            "tile.send_deferred", deferred=deferred, all=is_last_chance
        )


def _can_defer(store: Node, loop: Node) -> bool:
    """The spare registers are free only after the loop, and where the store is sure to follow.

    So that is where all other tiles must be made.
    """
    assert store.block and loop.block
    if store.name != "tile.staged_store" or not loop.block.owner.get("over_grid"):
        return False
    end = loop.blocks[0].nodes[-1].position
    made = (x for x in store.kernel.ops() if x.is_tile_op and x.results)
    others = (x for x in made if isinstance(x.result.kind, RegistersType) and not _is_copy(x))
    return (
        store["x"].dtype.width >= _NARROWEST
        and end < store.position
        and all(end < x.position < store.position and x.ancestor_in(store.block) for x in others)
    )


def _is_copy(node: Node) -> bool:
    is_delayed = node.name == "tile.fragment_load" and any(
        user.get("delayed_wait") for user in node["fragment"].users
    )
    return is_delayed or node.name == "tile.convert_layout"
