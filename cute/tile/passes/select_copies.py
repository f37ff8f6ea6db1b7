"""The select-copies pass."""

from __future__ import annotations

from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.effects import effects_of
from cute.tile.analysis.hoisting import Disjoint, Hoisting, is_scalar_op, require_disjoint
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.roles import crosses_roles
from cute.tile.analysis.slices import backward_slice, is_known_on_host, loop_stages, ops_of
from cute.tile.backend import CopyEngine, TileBackend
from cute.tile.ir.editing import InsertionPoint, arguments_of, redefine, update
from cute.tile.ir.graph import LOOPS, CarriedValue, Kernel, Node

_FOR_ALL_THREADS = (
    "isa.cluster_arrive",
    "isa.cluster_wait",
    "isa.set_max_registers",
    "tile.all_gather",
)

_MAY_RELEASE = ("isa.atomic", "isa.cluster_arrive", "isa.fence", "isa.inline_ptx", "isa.mbarrier")


def select_copies(kernel: Kernel, backend: TileBackend) -> None:
    """Choose the engine for each copy into shared memory, and for each store."""
    copies = kernel.ops("tile.async_copy")
    for engine in backend.copy_engines():
        able = [x for x in copies if not x.get("engine") and engine.can_load(MemoryRegion(x))]
        if engine.producer_threads:
            able = _for_producer(kernel, able, engine)
        elif engine.name != CopyEngine.name:  # A role passes on only what is complete.
            able = [each for each in able if not crosses_roles(each["dst"])]
        for copy in able:
            copy.named["engine"] = engine.name
    stores = [x for x in kernel.ops("tile.store", "tile.atomic") if not _is_read(x)]
    needs = {store: _to_finish_late(store) for store in stores}
    for store, pairs in needs.items():
        region = MemoryRegion(store)
        if pairs is not None and any(_stage(region, each) for each in backend.copy_engines()):
            require_disjoint(store, pairs)
        else:
            store.named["layout"] = region.layout_to_access(store["layout"])


def _for_producer(kernel: Kernel, copies: list[Node], engine: CopyEngine) -> list[Node]:
    """Those that a producer warp can issue, ahead of the others. It must be worth a loop."""
    is_full = kernel.launched_threads + engine.producer_threads > current().target.max_block_threads
    if not copies or is_full or kernel.ops(*_FOR_ALL_THREADS):
        return []
    hoisting, chosen = Hoisting(kernel), dict[Node, Disjoint]()
    is_pipelined = any(loop_stages(x) > 1 for x in kernel.ops("tile.async_copy") if _is_load(x))
    for copy in filter(_is_load, copies):
        indices = copy["indices"]
        if copy["window"]:  # The engine finds them by itself.
            update(copy, indices=[])
        part = backward_slice([copy], kernel)
        uses = map(views.first_use, (copy["dst"], *views.operand_copies(copy["dst"])))
        feeds_pipeline = max(loop_stages(copy), *(x.get("stages", 1) for x in uses)) > 1
        if (
            is_known_on_host(copy["memory"])
            and all(is_scalar_op(x) for x in ops_of(part) if x not in (copy, copy["dst"].node))
            and not any(isinstance(x, CarriedValue) and x.targets[0].is_tile for x in part)
            and (earlier := hoisting.to_run_early(copy, part, kernel)) is not None
            and (feeds_pipeline or not earlier)
            and (later := hoisting.to_run_late(copy, part)) is not None
            and (is_pipelined or not later)
        ):
            chosen[copy] = earlier + later
        if copy["window"]:
            update(copy, indices=indices)
    if not any(copy.is_in_loop for copy in chosen):
        return []
    for copy, pairs in chosen.items():
        update(copy, indices=[])
        require_disjoint(copy, pairs)
    return list(chosen)


def _is_load(copy: Node) -> bool:
    """Whether its buffer is its own, rather than one that the user also writes."""
    return not copy["dst"].node.get("mutable")


def _is_read(node: Node) -> bool:
    return any(each.users for each in node.results)


def _to_finish_late(store: Node) -> Disjoint | None:
    """What it takes for a store or a reduction to finish as late as the block does; or None."""
    if store.name == "tile.store":
        return [] if _is_last_access(store) else None
    own = next(iter(effects_of(store)), None)
    if not (own and own.argument) or own.is_shared or own.kind == "fetch" or store.get("scope"):
        return None
    loops = {each for each in store.ancestors() if each.name in LOOPS}
    later = [
        node
        for node in store.kernel.ops()
        if node.position > store.position or not loops.isdisjoint(node.ancestors())
    ]
    if any(x.name.startswith(_MAY_RELEASE) or x.get("sem") for x in later):
        return None
    effects = (x for node in later for x in effects_of(node) if not x.is_shared)
    others = [x.argument for x in effects if (x.argument, x.kind) != (own.argument, own.kind)]
    pairs = [(each, own.argument) for each in others if each not in (None, own.argument) and each]
    # Only a pipelined loop may require its arguments to be disjoint.
    is_allowed = len(pairs) == len(others) and (not pairs or loop_stages(store) > 1)
    return pairs if is_allowed else None


def _is_last_access(store: Node) -> bool:
    """Whether it is to global memory, and nothing later could see that it has not finished."""
    if store.is_in_loop or not MemoryRegion(store).is_global:
        return False
    own = effects_of(store)[0].argument
    later = (x for node in store.kernel.ops()[store.position + 1 :] for x in effects_of(node))
    return all(
        x.is_shared or (x.node.name == "tile.store" and own and x.argument not in (None, own))
        for x in later
    )


def _stage(region: MemoryRegion, engine: CopyEngine) -> bool:
    """Have `engine` make the store, if it can."""
    found = is_known_on_host(region.memory) and engine.staging_for(region)
    if found:
        store, (kind, depths) = region.node, found
        loops = [each for each in store.ancestors() if each.name in LOOPS]
        staging = InsertionPoint.before([store, *loops][-1], store).add(
            "tile.alloc", kind, use="store", permanent=True, depths=depths
        )
        arguments = {**arguments_of(store), "staging": staging.result, "engine": engine.name}
        store.results = []
        redefine(store, "tile.staged_store", **{"evict_first": False, **arguments})
        update(store, sem=None, scope=None)
    return bool(found)
