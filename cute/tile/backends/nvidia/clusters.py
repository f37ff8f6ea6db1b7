"""The expand-all-gather pass, and the lowering of the ops that it makes.

The stores are asynchronous and report to an mbarrier of the receiver. A cluster barrier in their
place would also wait for all the global writes of the block's threads.
"""

from __future__ import annotations

from math import prod

from cute import arch
from cute.core.numeric import Int32
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.vectors import regrouped
from cute.tile.analysis import views
from cute.tile.analysis.slices import program_of
from cute.tile.analysis.vectorization import WORD
from cute.tile.backend import Rules, TileBackend
from cute.tile.backends.nvidia.mbarriers import add_mbarrier
from cute.tile.ir.editing import InsertionPoint, redefine
from cute.tile.ir.graph import Kernel, Node
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import when


def expand_all_gather(kernel: Kernel, backend: TileBackend) -> None:
    """Split each `all_gather` into a send and a receive, so that several travel together."""
    if not (gathers := kernel.ops("tile.all_gather")):
        return
    # The wait for the barriers' setup is put off, unless something else may use the cluster's.
    waits_late = not (kernel.ops("isa.cluster_arrive") or any(gathers[0].ancestors()))
    setup = InsertionPoint.before(program_of(kernel)[0], kernel)
    start = setup.foreign("isa.mbarrier_init_fence", [])
    setup.foreign("isa.cluster_arrive", [], relaxed="true")
    setup.foreign("isa.cluster_wait", []) if not waits_late else None
    for node in gathers:
        kernel.reindex()
        first_use = views.first_use(node.result)
        mbarrier = add_mbarrier(InsertionPoint.before(start, node))
        # Where it can run again, all blocks must first have read what it brought before.
        sync = "wait" if waits_late and node is gathers[0] else "none"
        sync = "arrive_and_wait" if any(node.ancestors()) else sync
        given = {"x": node["x"], "layout": node["layout"], "mbarrier": mbarrier, "sync": sync}
        InsertionPoint.after(node).add("tile.cluster_send", dst=node.result, **given)
        InsertionPoint.before(first_use, node).add("tile.mbarrier_wait", mbarrier=mbarrier)
        redefine(node, "tile.alloc", permanent=True)  # Other blocks write it at times of their own.
        InsertionPoint.before(mbarrier.node["memory"].node).put(node)


def _send(node: Node, gpu: Emitter) -> None:
    layout, array, barrier = node["layout"], gpu[node["dst"]], gpu[node["mbarrier"]].pointer
    words, shared = regrouped(gpu.read(node["x"], layout), Int32), array.layout
    if node["sync"] == "arrive_and_wait":
        arch.cluster_arrive()
    if node["sync"] != "none":
        arch.cluster_wait()
    with only_if(gpu.thread == 0):
        arch.mbarrier_arrive_and_expect_tx(barrier, prod(shared.shape) * shared.item)
    with when(layout.is_first(gpu.thread)):
        for number, word in enumerate(words.scalars()):
            value, half = divmod(number, shared.item // WORD)
            offset = shared([arch.block_idx_in_cluster(), *layout(gpu.thread, value)]) + half * WORD
            given = {
                "dst": array.pointer(Int32(offset), WORD).value,
                "value": value_of(word, Int32),
            }
            for block in (value_of(each, Int32) for each in range(shared.shape[0])):
                current().emit("isa.store_async", **given, barrier=barrier.value, block=block)


RULES: Rules = {"tile.cluster_send": _send}
