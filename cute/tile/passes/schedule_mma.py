"""The schedule-mma pass.

An asynchronous MMA accumulates in a fragment. Three schedules keep the tensor cores busier:

- If a loop only accumulates its MMAs, the wait for them is delayed by one iteration.
- With ``overlap=True``, a loop's last MMA moves to stage 1. It then starts right after the first
  MMA of the next iteration, and runs beside that iteration's pointwise work. If that MMA is in
  another role, the commit that passes its operand moves instead.
- With ``alternate=True``, the warpgroups start their first MMA one after another (ping-pong).
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from cute.dialects.ir.builder import current
from cute.tile.analysis import views
from cute.tile.analysis.effects import MMA_QUEUE, can_overlap_mma
from cute.tile.analysis.mma_tiling import SCALED_MODES, tiling_of
from cute.tile.analysis.roles import user_roles
from cute.tile.analysis.slices import accumulator_chain, backward_slice, invariant_ops, ops_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, erase, erase_unused, remove_carried, update
from cute.tile.ir.graph import LOOPS, CarriedValue, Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.types import FragmentType, registers

_MAY_NAME_BARRIERS = ("isa.barrier", "isa.inline_ptx")
_BESIDE_FRAGMENTS = 26
"""The registers that a thread needs around those of its MMAs."""


def schedule_mma(kernel: Kernel, backend: TileBackend) -> None:
    """Make asynchronous MMAs explicit, and order them so that they run beside other work."""
    mmas = [each for each in kernel.ops("tile.mma") if tiling_of(each).is_async]
    if not mmas:
        return
    for mma in filter(_reads_a_from_registers, mmas):
        _hoist_invariant_a(mma)
    delayed = {mma: group for mma in mmas if (group := _group_to_delay(mma))}
    is_async = set(mmas)
    overlapped, late_commits, ping_pong = dict[Node, Node](), dict[Node, Node](), set[Node]()
    for loop in kernel.ops("scf.for"):
        own = [mma for mma in loop.blocks[0].nodes if mma in is_async]
        if len(own) > 1 and loop.get("overlap") and _can_overlap(loop, own[0], own[-1]):
            overlapped[own[-1]] = own[0]
        if len(own) > 1 and loop.get("alternate") and _can_ping_pong(own[0]):
            ping_pong.add(own[0])
        if own and loop.get("overlap") and own[-1] not in overlapped:
            leader = _end_of_chain(own)
            late_commits |= dict.fromkeys(_commits_to_delay(loop, leader), leader)
    _keep_operands_alive(mmas)
    started: dict[Node, Node] = {}
    for mma in mmas:
        # An MMA that starts alone edits only ops that no later MMA asks about. So straight code
        # is not indexed again for each.
        is_alone = tiling_of(mma).accumulates_in_registers and not (
            mma in delayed or mma in overlapped
        )
        if not is_alone:
            kernel.reindex()
        if mma in delayed:
            _delay_wait(mma, delayed[mma], started)
        elif mma in overlapped:
            _overlap(mma, started[overlapped[mma]])
        elif not is_alone and accumulator_chain(mma):
            started[mma] = _keep_across_iterations(mma)
        else:
            started[mma] = _start_alone(mma)
        if not is_alone:
            kernel.reindex()
        if mma in ping_pong:
            started[mma].named["ping_pong"] = True
            InsertionPoint.after(started[mma]).add("tile.ping_pong", step="next")
    for commit, leader in late_commits.items():
        commit.named["stage"] = 1
        InsertionPoint.after(started[leader]).put(commit)
    if ping_pong:
        InsertionPoint.at_start(kernel.main_block, kernel).add("tile.ping_pong", step="start")
        InsertionPoint.at_end(kernel.main_block, kernel).add("tile.ping_pong", step="finish")
    erase_unused(kernel, views.is_view)


def _reads_a_from_registers(mma: Node) -> bool:
    return bool(mma.get("a_in_registers")) and tiling_of(mma).accumulates_in_registers


def _hoist_invariant_a(mma: Node) -> None:
    """Compute it before the loops that do not change it, so that `_keep_operands_alive` sees it.

    LLVM would hoist it anyway.
    """
    a, root = mma["a"], views.root_of(mma["a"])
    for loop in [x for x in mma.ancestors() if x.name in LOOPS][::-1]:
        if isinstance(root.layout, RegisterLayout) and loop not in root.node.ancestors():
            return
        if (ops := invariant_ops(a, loop)) is not None:
            (at := InsertionPoint.before(loop, mma)).put(*ops)
            kind = registers(a.dtype, tiling_of(mma).a)
            update(mma, a=at.add("tile.convert_layout", kind, x=a).result)
            mma.kernel.reindex()
            return


def _keep_operands_alive(mmas: list[Node]) -> None:
    """Use each A that is in registers again after the loops that only read it.

    Otherwise ptxas 12.9 and 13.0 may give those registers to another wgmma in the loop.
    """
    kept: dict[tuple[Var, Node], None] = {}
    for mma in mmas:
        if _reads_a_from_registers(mma):
            root = views.root_of(mma["a"])
            outer = {root.block.owner, *root.block.owner.ancestors()}
            loops = [x for x in mma.ancestors() if x.name in LOOPS and x not in outer]
            is_held = isinstance(root.layout, RegisterLayout)
            if loops and is_held and root.layout.size * root.dtype.memory_bits % 32 == 0:
                kept[root, loops[-1]] = None
    for root, loop in kept:
        at = InsertionPoint.after(loop)
        at.add("tile.keep_alive", fragment=_fragment(at, root, root.layout, root))
    mmas[0].kernel.reindex()


def _fragment(at: InsertionPoint, like: Var, layout: RegisterLayout, x: Var | None) -> Var:
    return at.add("tile.alloc_fragment", FragmentType(like.dtype, like.shape, layout), x=x).result


def _read_from(fragment: Var, old: Var) -> None:
    """Replace a tile by the contents of a fragment, which are read just before its first use."""
    if any(views.readers(old)):
        at, kind = (
            InsertionPoint.before(views.first_use(old)),
            registers(old.dtype, fragment.layout),
        )
        at.location = old.node.location
        views.redirect_readers(old, at.add("tile.fragment_load", kind, fragment=fragment).result)


def _start(mma: Node, acc: Var, a: Var, *, accumulate: bool = True) -> Node:
    given = {"b": mma["b"], "atom": mma["atom"], "split": mma["split"], "accumulate": accumulate}
    for name in filter(mma.get, SCALED_MODES):
        layout = tiling_of(mma).scales(name, mma[name].shape[1])
        given[name] = _fragment(InsertionPoint.before(mma), mma[name], layout, mma[name])
        given[name].node.named["holds_scales"] = True
    if x := mma["metadata"]:
        kind = registers(x.dtype, tiling_of(mma).metadata)
        given["metadata"] = InsertionPoint.before(mma).add("tile.convert_layout", kind, x=x).result
    return InsertionPoint.before(mma).add("tile.async_mma", a=a, acc=acc, **given)


def _continued_fragment(mma: Node) -> Var | None:
    """The accumulator of the MMA whose result only this one adds to, if they can share it.

    One of them has its A in registers. No wait comes between them, so the second's A is computed,
    or arrives, while the first runs.
    """
    load = mma["acc"].node
    if load.name != "tile.fragment_load" or load.block is not mma.block:
        return None
    if not tiling_of(mma).accumulates_in_registers:
        return None
    fragment: Var = load["fragment"]
    earlier = (x["a"].kind for x in fragment.users if x.name == "tile.async_mma")
    if not (mma.get("a_in_registers") or any(isinstance(x, FragmentType) for x in earlier)):
        return None
    mma.kernel.reindex()
    others = [x for x in fragment.users if x is not load]
    is_same = all((x.get("atom"), x.get("split")) == (mma["atom"], mma["split"]) for x in others)
    is_own = fragment.block is mma.block and load.result.users == [mma]
    return fragment if is_same and is_own else None


def _start_alone(mma: Node) -> Node:
    at, tiling, a = InsertionPoint.before(mma), tiling_of(mma), mma["a"]
    accumulate = not views.is_zero(mma["acc"])
    if acc := _continued_fragment(mma):
        erase(mma["acc"].node)
    else:
        acc = _fragment(at, mma.result, tiling.c, mma["acc"] if accumulate else None)
    a = _fragment(at, a, tiling.a, a) if mma.get("a_in_registers") else a
    started = _start(mma, acc, a, accumulate=accumulate)
    _read_from(acc, mma.result)
    erase(mma)
    return started


def _release_of(index: Var) -> Node:
    return next(user for user in index.users if user.name == "tile.pipeline_release")


def _can_hold(index: Var, mma: Node) -> bool:
    """Whether `mma` is the last to read a stage, and may keep it into the next iteration.

    With one stage, the next iteration's copies would queue behind the one that it still holds.
    """
    stages = views.stage_views(index)
    is_last = max(views.last_use(each).position for each in stages) == mma.position
    return is_last and stages[0].node["buffer"].kind.stages > 1


def _group_to_delay(mma: Node) -> list[Node]:
    """All the MMAs of its loop, if one wait for them can be delayed."""
    if not (chain := accumulator_chain(mma)):
        return []
    loop = chain[-1].owner
    group = [x for x in loop.walk() if x.name == "tile.mma"]
    can_delay = all(x.block is mma.block and _can_delay(x, loop, group[-1]) for x in group)
    return group if can_delay else []


def _can_delay(mma: Node, loop: Node, last: Node) -> bool:
    tiling = tiling_of(mma)
    is_in_place = tiling.is_async and tiling.accumulates_in_registers
    reads_registers = mma.get("a_in_registers") or mma["metadata"]
    if not is_in_place or reads_registers or not accumulator_chain(mma):
        return False
    for root in (views.root_of(mma["a"]), views.root_of(mma["b"])):
        if loop in root.node.ancestors():
            if not ((index := views.stage_index(root)) and _can_hold(index, last)):
                return False
        elif root.node.get("mutable"):
            return False
    return True


def _keep_across_iterations(mma: Node) -> Node:
    """Its accumulator stays in one fragment from before its loop until after it."""
    chain, tiling, a = accumulator_chain(mma), tiling_of(mma), mma["a"]
    result, before = chain[-1].targets[0], InsertionPoint.before(chain[-1].owner)
    acc = _fragment(before, result, tiling.c, chain[-1].given[0])
    a = _fragment(InsertionPoint.before(mma), a, tiling.a, a) if mma.get("a_in_registers") else a
    started = _start(mma, acc, a)
    mma.kernel.reindex()
    _read_from(acc, result)
    mma.kernel.reindex()
    remove_carried(accumulator_chain(mma))
    erase(mma)
    return started


def _delay_wait(mma: Node, group: list[Node], started: dict[Node, Node]) -> None:
    loop = accumulator_chain(mma)[-1].owner
    started[mma] = _keep_across_iterations(mma)
    started[mma].named["delayed_wait"] = True
    if mma is not group[-1]:
        return
    # Else a loop of no iterations would set the registers on a path of its own, and for that ptxas
    # would make each MMA wait for the one before.
    InsertionPoint.before(loop).add("tile.mma_fence")
    InsertionPoint.after(started[mma]).add("tile.async_wait", queue=MMA_QUEUE, pending=len(group))
    (after := InsertionPoint.after(loop)).add("tile.async_wait", queue=MMA_QUEUE, pending=0)
    operands = (started[each][name] for each in group for name in "ab")
    for index in dict.fromkeys(filter(None, map(views.stage_index, operands))):
        if loop in index.node.ancestors():
            _release_of(index).named["distance"] = 1
            after.add("tile.pipeline_release", state=index.node["state"], distance=1)


def _carried_result(mma: Node) -> CarriedValue:
    end = mma.result.block.nodes[-1]
    return end.carries[end.operands.index(mma.result)]


def _can_overlap(loop: Node, leader: Node, mma: Node) -> bool:
    body = loop.blocks[0]
    if mma.result.users != body.nodes[-1:] or any(x.get("stage") for x in loop.walk()):
        return False
    if mma["scale_a"] or mma["metadata"]:
        return False
    streamed = ("b",) if mma.get("a_in_registers") else ("a", "b")
    if any(views.is_in_shared_memory(mma[x]) for x in ("a", "acc") if x not in streamed):
        return False
    for index in (views.stage_index(mma[name]) for name in streamed):
        if not (index and index.block is body and _can_hold(index, mma)):
            return False
        if _has_earlier_readers(index, mma) and not _can_share_stage(index, leader, mma):
            return False
    crossed = (x for x in body.nodes if not leader.position <= x.position <= mma.position)
    is_read_later = (
        views.first_use(argument := _carried_result(mma).targets[1]).position > leader.position
    )
    return (is_read_later or not argument.users) and all(map(can_overlap_mma, crossed))


def _has_earlier_readers(index: Var, mma: Node) -> bool:
    return any(views.first_use(each) is not mma for each in views.stage_views(index))


def _can_share_stage(index: Var, leader: Node, mma: Node) -> bool:
    """Whether `mma` can come back to a stage an iteration after its other readers.

    No other transfer may use the ring, and the registers must hold both MMAs.
    """
    waits = [x for x in index.node["state"].users if x.name == "tile.pipeline_wait"]
    roles = (x for x in mma.ancestors() if x.name == "tile.role")
    available = next(roles).get("registers", current().target.registers.per_thread)
    needed = _registers_of(leader) + _registers_of(mma) + _BESIDE_FRAGMENTS
    return len(waits) == 1 and bool(needed <= available)


def _registers_of(mma: Node) -> int:
    tiling = tiling_of(mma)
    bits = tiling.c.size * mma.result.dtype.width * tiling.accumulates_in_registers
    return (
        int(bits + (tiling.a.size * mma["a"].dtype.width if mma.get("a_in_registers") else 0)) // 32
    )


def _wait_again(index: Var, mma: Node) -> None:
    """Give `mma` a position of its own in the ring, from which the stage is then released."""
    state = index.node["state"]
    InsertionPoint.after(state.node).clone([state.node], values := dict[Var, Var]())
    own, at = values[state], InsertionPoint.before(mma)
    again = at.add("tile.pipeline_wait", "i32", state=own).result
    for old in views.stage_views(index):
        if mma in views.readers(old):
            stage = at.add("tile.subview", old.kind, buffer=old.node["buffer"], index=again)
            views.redirect_readers(old, stage.result, [mma])
    update(release := _release_of(index), state=own, index=again)
    InsertionPoint.after(release).add("tile.pipeline_advance", state=own)
    mma.kernel.reindex()


def _overlap(mma: Node, leader: Node) -> None:
    """Its operands wait in fragments for the next iteration. Its pipelines' ops move with it."""
    for name in "b" if mma.get("a_in_registers") else "ab":
        if (index := views.stage_index(mma[name])) and _has_earlier_readers(index, mma):
            _wait_again(index, mma)
    carried, tiling, a = _carried_result(mma), tiling_of(mma), mma["a"]
    loop, (result, argument) = carried.owner, carried.targets
    before, here = InsertionPoint.before(loop), InsertionPoint.before(mma)
    acc = _fragment(before, result, tiling.c, carried.given[0])
    here.add("tile.fragment_store", x=mma["acc"], fragment=acc)
    if mma.get("a_in_registers"):
        here.add("tile.fragment_store", x=a, fragment=(a := _fragment(before, a, tiling.a, None)))
    started = _start(mma, acc, a)
    mma.kernel.reindex()
    moved = ops_of(backward_slice([started], loop))
    for wait in [each for each in moved if each.name == "tile.pipeline_wait"]:
        own = (x for x in wait["state"].users if x.block is wait.block)
        advance = next(x for x in own if x.name == "tile.pipeline_advance")
        moved += [_release_of(wait.result), advance]
    for node in moved:
        node.named["stage"] = 1
    InsertionPoint.after(leader).put(*moved)
    mma.kernel.reindex()
    _read_from(acc, result)
    mma.operands = []
    mma.kernel.is_edited = True
    mma.kernel.reindex()
    _read_from(acc, argument)
    mma.kernel.reindex()
    remove_carried([_carried_result(mma)])
    erase(mma)


def _commits_to_delay(loop: Node, leader: Node) -> list[Node]:
    """Those that pass an MMA's operand to another role, if they can wait for the next `leader`.

    That role then works an iteration behind, so this one must need nothing more from it: it may
    wait only for loads, and each load that the other role holds must have another stage.
    """
    kernel, body = loop.kernel, loop.blocks[0]
    if not user_roles(kernel) or any(x.get("stage") for x in loop.walk()):
        return []
    waits = (x for x in loop.walk() if x.name == "tile.pipeline_wait")
    if any(_pipeline_of(each).get("commits") for each in waits):
        return []
    commits = [
        x
        for x in body.nodes
        if x.name == "tile.pipeline_commit"
        and x.position > leader.position
        and any(each.name == "tile.mma" for each in _readers_of(_pipeline_of(x)))
    ]
    passed = {_pipeline_of(x) for x in loop.walk() if x.name == "tile.pipeline_commit"}
    waits = (x for x in kernel.ops("tile.pipeline_wait") if x.role != loop.role)
    held = (_pipeline_of(each) for each in waits if each.is_in_loop)
    return commits if all(x["stages"] > 1 or x in passed for x in held) else []


def _end_of_chain(mmas: list[Node]) -> Node:
    """The last of the MMAs that sum one product with the first."""
    pairs = pairwise(mmas)
    return next(
        (a for a, b in pairs if a.result.users != [b] or b["acc"] is not a.result), mmas[-1]
    )


def _pipeline_of(node: Node) -> Node:
    pipeline: Node = node["state"].node["pipeline"].node
    return pipeline


def _readers_of(pipeline: Node) -> Iterator[Node]:
    states = (x.result for x in pipeline.result.users if x.name == "tile.pipeline_state")
    waits = (x for state in states for x in state.users if x.name == "tile.pipeline_wait")
    for stage in (each for wait in waits for each in views.stage_views(wait.result)):
        yield from views.readers(stage)


def _can_ping_pong(mma: Node) -> bool:
    kernel, tiling = mma.kernel, tiling_of(mma)
    assert tiling.atom
    groups, spare = divmod(kernel.threads, tiling.atom.threads)
    uses_barriers = any(node.name.startswith(_MAY_NAME_BARRIERS) for node in kernel.ops())
    is_main = mma.ancestor_in(kernel.main_block) is not None
    return (
        is_main and tiling.accumulates_in_registers and groups > 1 and not (spare or uses_barriers)
    )
