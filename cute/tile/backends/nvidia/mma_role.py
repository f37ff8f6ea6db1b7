"""The specialize-mma and pair-ctas passes.

A GEMM's main loop needs none of the user's threads on Blackwell: TMA fills the operands, and one
thread issues the MMAs. So that loop moves to a warp of its own, which hands each finished
accumulator to the user's threads through a pipeline. They become the epilogue, and in a persistent
kernel they run beside the next tile's MMAs. Scale factors go through one more warp: see
`scale_factors.py`.
"""

from __future__ import annotations

from math import prod

from cute.core.tuples import round_up
from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import SCALED_MODES, tiling_of
from cute.tile.analysis.roles import EVERY_ROLE, MMA, SCALES
from cute.tile.analysis.slices import accumulator_chain, backward_slice
from cute.tile.backend import TileBackend
from cute.tile.backends.nvidia.scale_factors import pass_scales, source_of
from cute.tile.backends.nvidia.tcgen05 import ENGINE
from cute.tile.backends.nvidia.tensor_memory import (
    COLUMN_ALIGNMENT,
    COLUMNS,
    LANES,
    columns_of,
    scale_columns,
)
from cute.tile.ir.editing import InsertionPoint, erase, erase_unused, replace_uses, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.types import STATE, FragmentType, buffer
from cute.tile.passes.specialize_warps import make_pipeline


def specialize_mma(kernel: Kernel, backend: TileBackend) -> None:
    """Move each loop that only multiplies what the producer loads into an MMA warp."""
    everything = [each for each in kernel.ops("tile.mma") if tiling_of(each).is_async]
    spare = COLUMNS - sum(map(_columns, everything))
    # A moved MMA keeps its columns throughout, and fit-tensor-memory cannot help a scaled one.
    mmas = [x for x in everything if _needs_no_threads(x) and (spare >= 0 or not x["scale_a"])]
    if not mmas or kernel.launched_threads == current().target.max_block_threads:
        return
    fits_twice = sum(columns_of(each.result) for each in mmas) <= spare and mmas == everything
    main, role = kernel.main_block.owner, _add_role(kernel, MMA)
    moved: dict[Node, list[Node]] = {role: []}
    if scaled := [each for each in mmas if each["scale_a"]]:
        moved[scales := _add_role(kernel, SCALES)] = []
    for mma in scaled:
        kernel.reindex()
        moved[scales] += _take_stages([source_of(mma, name)[0] for name in SCALED_MODES], scales)
        for each, ops in zip((scales, role), pass_scales(mma, scales, role), strict=True):
            moved[each] += ops
    moved[role] += [x for mma in mmas for x in _move(mma, role, 2 if fits_twice else 1)]
    shared = [node for node in main.walk() if node.get("role") == EVERY_ROLE]
    for each, ops in moved.items():
        kernel.reindex()
        part = backward_slice([*ops, *shared], main)
        InsertionPoint.at_end(each.blocks[0]).clone(main.blocks[0].nodes[:-1], {}, only=part)
    erase(*(node for ops in moved.values() for node in ops))
    erase_unused(kernel)


def _columns(mma: Node) -> int:
    """Those of tensor memory that its fragments take."""
    scales = (scale_columns(*mma[name].shape) for name in filter(mma.get, SCALED_MODES))
    computed = [columns_of(mma["a"])] if mma.get("a_in_registers") else []
    return sum(round_up(x, COLUMN_ALIGNMENT) for x in (columns_of(mma.result), *computed, *scales))


def _add_role(kernel: Kernel, name: str) -> Node:
    """One more warp, after all the others."""
    (roles,), size = kernel.ops("tile.warp_specialize"), current().target.warp_size
    first_warp = kernel.launched_threads // size
    kernel.named["block_threads"] += size
    at = InsertionPoint.at_start(roles.blocks[0])
    return at.add("tile.role", name=name, first_warp=first_warp, warps=1)


def _needs_no_threads(mma: Node) -> bool:
    """Whether it adds, from zero, the products of stages that nothing else reads."""
    chain = [] if mma.get("a_in_registers") else accumulator_chain(mma)
    if not chain or not views.is_zero(views.unconverted(chain[-1].given[0])):
        return False
    operands = {mma["a"]: mma, mma["b"]: mma}
    scales = dict(source_of(mma, name) for name in filter(mma.get, SCALED_MODES))
    return _are_own_stages(operands, mma) and _are_own_stages(scales, mma)


def _are_own_stages(readers: dict[Var, Node], mma: Node) -> bool:
    """Whether these tiles are stages of the MMA's iteration, which only their `readers` read."""
    for index in map(views.stage_index, readers):
        if not index or index.block is not mma.block:
            return False
        found = {reader for each in views.stage_views(index) for reader in views.readers(each)}
        if not found <= set(readers.values()):
            return False
    return True


def _take_stages(tiles: list[Var], role: Node) -> list[Node]:
    """Make `role` the only consumer of the tiles' pipelines. It returns the consumer's ops."""
    moved = []
    for index in dict.fromkeys(filter(None, map(views.stage_index, tiles))):
        state = index.node["state"]
        pipeline = state.node["pipeline"].node
        pipeline.named["releases"] = pipeline["blocks"]  # One from each block.
        InsertionPoint.at_end(role.blocks[0]).put(state.node)
        moved += state.users
    return moved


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
    given = {name: mma[name] for name in ("a", "b", "atom", "split", *SCALED_MODES)}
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
    moved += _take_stages([mma["a"], mma["b"]], role)
    for release in (each for each in moved if each.name == "tile.pipeline_release"):
        release.named["engine"] = ENGINE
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
    for copy in kernel.ops("tile.copy_scales"):  # Each block has all of B's factors.
        copy.named["cta_group"] = 2
        scales = copy["x"].node["index"].node["state"].node["pipeline"].node
        scales.named |= {"cta_group": 2, "blocks": 2, "commits": 2}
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
