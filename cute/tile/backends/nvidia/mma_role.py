"""The specialize-mma and pair-ctas passes.

A GEMM's main loop needs none of the user's threads on Blackwell: TMA fills the operands, and one
thread issues the MMAs. So that loop moves to a warp of its own, which hands each finished
accumulator to the user's threads through a pipeline. They become the epilogue, and in a persistent
kernel they run beside the next tile's MMAs.
"""

from __future__ import annotations

from math import prod

from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.analysis.roles import EVERY_ROLE
from cute.tile.analysis.slices import accumulator_chain, backward_slice
from cute.tile.backend import TileBackend
from cute.tile.backends.nvidia.tcgen05 import ENGINE
from cute.tile.backends.nvidia.tensor_memory import COLUMNS, LANES, columns_of
from cute.tile.ir.editing import InsertionPoint, erase, erase_unused, replace_uses, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.types import STATE, FragmentType, buffer
from cute.tile.passes.specialize_warps import make_pipeline


def specialize_mma(kernel: Kernel, backend: TileBackend) -> None:
    """Move each loop that only multiplies what TMA loads into an MMA warp."""
    everything = [each for each in kernel.ops("tile.mma") if tiling_of(each).is_async]
    mmas = list(filter(_needs_no_threads, everything))
    if not mmas or kernel.launched_threads == current().target.max_block_threads:
        return
    main, first_warp = (
        kernel.main_block.owner,
        kernel.launched_threads // current().target.warp_size,
    )
    assert main.block
    role = InsertionPoint.at_start(main.block).add(
        "tile.role", name="mma", first_warp=first_warp, warps=1
    )
    kernel.named["block_threads"] += current().target.warp_size
    fits_twice = 2 * sum(columns_of(each.result) for each in mmas) <= COLUMNS and mmas == everything
    moved = [x for mma in mmas for x in _move(mma, role, 2 if fits_twice else 1)]
    shared = [node for node in main.walk() if node.get("role") == EVERY_ROLE]
    kernel.reindex()
    part = backward_slice([*moved, *shared], main)
    InsertionPoint.at_end(role.blocks[0]).clone(main.blocks[0].nodes[:-1], {}, only=part)
    erase(*moved)
    erase_unused(kernel)


def _needs_no_threads(mma: Node) -> bool:
    """Whether it adds, from zero, the products of stages that nothing else reads."""
    chain = [] if mma.get("a_in_registers") or mma["scale_a"] else accumulator_chain(mma)
    if not chain or not views.is_zero(views.unconverted(chain[-1].given[0])):
        return False
    for index in map(views.stage_index, (mma["a"], mma["b"])):
        if not index or index.block is not mma.block:
            return False
        stages = views.stage_views(index)
        if any(reader is not mma for each in stages for reader in views.readers(each)):
            return False
    return True


def _move(mma: Node, role: Node, most_stages: int) -> list[Node]:
    """Split the loop's work between the roles. It returns the ops that are for the MMA warp."""
    kernel, at_role = mma.kernel, InsertionPoint.at_end(role.blocks[0], mma)
    kernel.reindex()
    chain = accumulator_chain(mma)
    loop, result = chain[-1].owner, chain[-1].targets[0]
    kind, stages = result.kind, most_stages if loop.is_in_loop else 1
    (init,), (roles,) = kernel.ops("tile.init_pipelines"), kernel.ops("tile.warp_specialize")
    pipeline = make_pipeline(
        InsertionPoint.before(init, mma), stages, 1, kernel.main_block.owner["warps"]
    )
    update(init, pipelines=[*init["pipelines"], pipeline])
    fragment = FragmentType(kind.dtype, kind.shape, tiling_of(mma).c)
    whole = (
        InsertionPoint.before(roles, mma).add("tile.alloc_fragment", fragment, stages=stages).result
    )
    producer, consumer = (
        at.add("tile.pipeline_state", STATE, pipeline=pipeline, is_producer=at is at_role).result
        for at in (at_role, InsertionPoint.at_start(kernel.main_block, mma))
    )

    # In place of the accumulator, the loop carries whether any MMA has been issued.
    before, here, after = (
        InsertionPoint.before(loop),
        InsertionPoint.before(mma),
        InsertionPoint.after(loop),
    )
    initial, users = chain[-1].given[0], list(dict.fromkeys(result.users))
    for var in (each for carried in chain for each in carried.targets):
        var.type, var.kind = "i1", None
    loop.operands[chain[-1].sources[0][1]] = before.constant(0, "i1")
    acquire = before.add("tile.pipeline_acquire", "i32", state=producer, engine=ENGINE)
    acc = before.add("tile.subview", fragment, buffer=whole, index=acquire.result)
    given = {name: mma[name] for name in ("a", "b", "atom", "split")}
    replace_uses(mma.result, here.constant(1, "i1"))
    issue = here.add(
        "tile.async_mma",
        **given,
        acc=acc.result,
        state=producer,
        accumulate=True,
        accumulate_if=mma["acc"],
    )
    moved = [acquire, acc, issue, after.add("tile.pipeline_commit", state=producer, engine=ENGINE)]
    for index in dict.fromkeys(filter(None, map(views.stage_index, (mma["a"], mma["b"])))):
        state = index.node["state"]
        operands = state.node["pipeline"].node
        operands.named["releases"] = operands["blocks"]  # One commit from each block.
        at_role.put(state.node)
        moved += state.users
        next(x for x in index.users if x.name == "tile.pipeline_release").named["engine"] = ENGINE
    erase(mma)

    index = after.add("tile.pipeline_wait", "i32", state=consumer).result
    branch, inside = after.branch(result, [initial])
    finished = inside.add("tile.subview", fragment, buffer=whole, index=index).result
    inside.next.operands = [inside.add("tile.fragment_load", kind, fragment=finished).result]
    after.add("tile.pipeline_release", state=consumer, index=index)
    after.add("tile.pipeline_advance", state=consumer)
    for user in users:
        user.operands = [branch.result if each is result else each for each in user.operands]
    return moved


def pair_ctas(kernel: Kernel, backend: TileBackend) -> None:
    """Let a cluster of two blocks that share B run one MMA together, each with half of B."""
    mmas = kernel.ops("tile.async_mma")
    has_others = any(tiling_of(each).is_async for each in kernel.ops("tile.mma"))
    if prod(kernel.cluster) != 2 or len(mmas) != 1 or has_others or not _can_pair(mma := mmas[0]):
        return
    window, copies = views.window_of(mma["b"]), _copies_into(mma["b"])
    assert window
    whole, axis = views.allocation_of(mma["b"]), window.axes[1]
    shape = tuple(extent // 2 if at == axis else extent for at, extent in enumerate(whole.shape))
    half = backend.shared_layout(shape, whole.layout.item, whole.layout.axis)
    whole.set_kind(buffer(whole.dtype, half, whole.kind.stages))
    for stage in whole.users:
        stage.result.set_kind(buffer(whole.dtype, half))
    b = window.root
    if axis == 0:
        kind = type(mma["b"].kind)(b.dtype, shape[::-1])
        b = InsertionPoint.before(mma).add("tile.transpose", kind, x=b, order=(1, 0)).result
    update(mma, b=b, cta_group=2)
    update(copies[0], multicast=None, halved_axis=axis)
    # The first block issues for both. Its commits reach both, and both epilogues release to it.
    copies[0]["state"].node["pipeline"].node.named |= {"cta_group": 2, "releases": 1}
    accumulators = mma["state"].node["pipeline"].node
    accumulators.named |= {"cta_group": 2, "releases": 2 * accumulators["releases"]}
    next(x for x in mma.ancestors() if x.name == "tile.role").named["first_block_only"] = True
    erase_unused(kernel, views.is_view)


def _copies_into(operand: Var) -> list[Node]:
    stages = (each.result for each in views.allocation_of(operand).users)
    return [user for each in stages for user in each.users if user.name == "tile.async_copy"]


def _can_pair(mma: Node) -> bool:
    (a,), (b,), atom = _copies_into(mma["a"]), _copies_into(mma["b"]), tiling_of(mma).atom
    assert atom
    return (
        bool(b.get("multicast"))
        and not (a.get("multicast") or a["window"] or b["window"])
        and a["state"] is b["state"]
        and sorted(mma["b"].shape) == sorted(b["dst"].shape)
        and (atom.m, atom.n, atom.n % 32) == (LANES, mma["acc"].shape[1], 0)
    )
