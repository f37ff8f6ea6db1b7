"""The insert-fences pass.

Threads reach memory through the generic proxy, and TMA and wgmma through the asynchronous one. A
barrier alone does not order an access of one kind with an access of the other.
"""

from __future__ import annotations

from cute import arch
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import only_if
from cute.tile.analysis import views
from cute.tile.analysis.effects import (
    after_last_global_write,
    buffer_effects,
    completions,
    global_writes,
)
from cute.tile.analysis.roles import user_programs
from cute.tile.backend import Rules, TileBackend
from cute.tile.backends.nvidia.tma import Tma
from cute.tile.ir.editing import InsertionPoint
from cute.tile.ir.graph import Block, Kernel, Node, Var
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.launch import outputs_alias


def insert_fences(kernel: Kernel, backend: TileBackend) -> None:
    """Put a proxy fence wherever threads and an asynchronous engine share memory."""
    _fence_wgmma_operands(kernel)
    _fence_releases(kernel)
    for block in user_programs(kernel):
        _fence_stores(block)


def _fence_wgmma_operands(kernel: Kernel) -> None:
    """After the threads' writes to what a wgmma reads, and before the barrier that follows."""
    operands = {x.through for mma in kernel.ops("tile.async_mma") for x in buffer_effects(mma)}
    completed = completions(kernel)
    writers = [x for x in kernel.ops() if x.name != "tile.async_copy" or _is_passed_on(x)]
    for node in writers if operands else ():
        effects = (x for op in completed.get(node, [node]) for x in buffer_effects(op))
        if any(each.writes and each.through in operands for each in effects):
            InsertionPoint.after(node).add("tile.proxy_fence")


def _is_passed_on(copy: Node) -> bool:
    """Whether one role's threads make it for the others, so that no wait completes it."""
    return bool(copy["state"] and copy["state"].node["pipeline"].node.get("commits"))


def _fence_releases(kernel: Kernel) -> None:
    """Or TMA could refill a stage under a thread's pending load from it."""
    for release in kernel.ops("tile.pipeline_release"):
        if release["state"].node["pipeline"].node.get("commits"):
            continue
        stages = (each for wait in _waits_for(release) for each in views.stage_views(wait.result))
        readers = (x for each in filter(_is_filled_by_tma, stages) for x in views.readers(each))
        if any(each.name != "tile.async_mma" for each in readers):
            InsertionPoint.before(release).add("tile.proxy_fence")


def _waits_for(release: Node) -> list[Node]:
    """Those that may have given the stage. A role can wait for one stage from two states."""
    pipeline, index = release["state"].node["pipeline"], release["index"]
    states = (x.result for x in pipeline.users if x.name == "tile.pipeline_state")
    waits = (x for state in states for x in state.users if x.name == "tile.pipeline_wait")
    if index:
        return [each for each in waits if each.block is index.block]
    return [each for each in waits if each["state"] is release["state"]]


def _is_filled_by_tma(stage: Var) -> bool:
    views_of_buffer = (x for x in views.allocation_of(stage).users if x.name == "tile.subview")
    users = (user for each in views_of_buffer for user in each.result.users)
    return any(each.name == "tile.async_copy" and each["engine"] == Tma.name for each in users)


def _fence_stores(program: Block) -> None:
    """From the first TMA store on, each global write follows those that it may overlap."""
    nodes = list(program.owner.walk())
    if not (staged := [each for each in nodes if each.name == "tile.staged_store"]):
        return
    earlier, kinds = set[Var | None](), set[tuple[Var | None, str]]()
    for write in [each for node in nodes for each in global_writes(node)]:
        kinds.add((write.argument, write.kind))
        commutes = len(kinds) == 1 and write.kind not in ("write", "fetch")
        if earlier and not commutes and write.node.position >= staged[0].position:
            is_certain = write.argument is None or not earlier.isdisjoint([None, write.argument])
            after_last_global_write(write.node).add(
                "tile.store_fence", if_aliased=not is_certain or None
            )
        earlier.add(write.argument)
    InsertionPoint.at_end(program, staged[-1]).add("tile.store_wait")


def _store_fence(node: Node, gpu: Emitter) -> None:
    with only_if(outputs_alias(gpu) if node.get("if_aliased") else True):
        arch.cp_async_bulk_wait_group(0)
        current().emit("isa.async_proxy_fence", space="global")
        gpu.barrier()


RULES: Rules = {
    "tile.proxy_fence": lambda node, gpu: arch.fence_view_async_shared(),
    "tile.store_fence": _store_fence,
    "tile.store_wait": lambda node, gpu: arch.cp_async_bulk_wait_group(0, read=True),
}
