"""Warp collectives. The last lane to arrive executes the instruction for all of them."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from cute.core.numeric import Int64, select
from cute.dialects.targets.cpu.abi import code, shuffle_sources
from cute.errors import BarrierError
from cute.executor import clocks
from cute.executor.atomics import update
from cute.executor.fibers import suspend
from cute.executor.language import String, Word, clear, libc, native, pick
from cute.executor.races import lowest_bit
from cute.executor.reports import fault, log, stop
from cute.executor.state import Thread, Wait

_UNDEFINED = 2**32 - 1


class Collective(IntEnum):
    """Lanes converge only at the same instruction.

    A variant of one adds a multiple of `VARIANT`.
    """

    SYNC = 1
    SHUFFLE = 2
    VOTE = 3
    ELECT = 4
    BARRIER = 5
    ALIGNED = 6
    REDUCE = 7
    VARIANT = 8


def has(lanes: Any, lane: Any) -> Any:
    return lanes >> lane & 1


def first_lanes(count: Any) -> Any:
    """The mask of the first `count` lanes, which may be all 64."""
    return ~(Int64(-2) << count - 1)


def all_lanes(thread: Thread) -> Any:
    return first_lanes(thread.warp.lane_count)


@native
def have_all_arrived(thread: Thread) -> Word:
    warp = thread.warp
    needed = thread.lanes & warp.live
    if needed & ~warp.waiting:
        return False
    first, instruction, lanes = warp.lanes, thread.instruction, thread.lanes
    for lane in range(warp.lane_count):
        other = first.at(lane)
        if has(needed, lane) and (other.instruction != instruction or other.lanes != lanes):
            return False
    return True


@native
def converge(thread: Thread, site: String, instruction: Word, lanes: Word) -> Word:
    """Wait for those of `lanes` that have not exited.

    One lane gets the mask of those that arrived, and resumes first. The others get 0.
    """
    warp = thread.warp
    if not has(lanes, thread.lane):
        text = "is not in its own mask of lanes, 0x{:x}"
        fix = "let only the lanes of the mask call this."
        fault(thread, site, BarrierError, text, lanes, fix=fix)
    thread.instruction, thread.lanes, thread.site = instruction, lanes, site
    warp.waiting |= Int64(1) << thread.lane
    while has(warp.waiting, thread.lane):
        if have_all_arrived(thread):
            warp.waiting &= ~lanes
            warp.version += 1
            return lanes & warp.live
        suspend(thread, site, Wait.WARP, lanes, warp.address_of("version"), warp.version)
    return 0


@native
def check_converged(thread: Thread, site: String, lanes: Word) -> None:
    """Stop unless `lanes` of the warp are all at `site`."""
    warp, worker = thread.warp, thread.cluster.worker
    for lane in range(thread.warp.lane_count):
        other = warp.lanes.at(lane)
        if has(lanes, lane) and not (has(warp.live, lane) and other.site.address == site.address):
            text = "a warp has diverged at an instruction that needs all of it\n{} is\nat {}"
            log(worker, text, thread, site)
            if has(warp.live, lane):
                log(worker, "\nbut {} is\nat {}", other, other.site)
            elif has(warp.launched, lane):
                log(worker, "\nbut {} has exited", other)
            else:
                log(worker, "\nbut its warp has only {} threads", lane)
            stop(worker, BarrierError, "move it out of any branch that differs within a warp.")


@native
def converge_full_warp(thread: Thread, site: String) -> Word:
    """As `converge`, for an instruction that is defined only if all lanes execute it."""
    if lanes := converge(thread, site, Collective.ALIGNED, all_lanes(thread)):
        check_converged(thread, site, all_lanes(thread))
    return lanes


@native
def sync_warp(thread: Thread, site: String, mask: Word) -> None:
    cluster, warp = thread.cluster, thread.warp
    lanes = converge(thread, site, Collective.SYNC, mask)
    if lanes and cluster.launch.clock_length:
        size = clocks.clock_bytes(cluster.launch)
        joint = clocks.clock_in(cluster, cluster.address_of("scratch_clock"))
        clear(joint, size)
        for lane in range(thread.warp.lane_count):
            if has(lanes, lane):
                clocks.join(cluster.launch, joint, warp.lanes.at(lane).clock)
        for lane in range(thread.warp.lane_count):
            if has(lanes, lane):
                libc("memcpy", warp.lanes.at(lane).clock, joint, size)
                clocks.tick(warp.lanes.at(lane))
                warp.lanes.at(lane).has_acquired = True


def _source_lane(thread: Thread, offset: Word, control: Word, mode: Word) -> Word:
    lane = thread.lane
    moves, bound = shuffle_sources(lane, offset, control, thread.warp.lane_count)
    indexed, is_up = moves.pop("idx"), mode == code("mode", "up")
    source = pick(mode, {code("mode", k): to for k, to in moves.items()}, indexed)
    return select(select(is_up, source >= bound, source <= bound), source, lane)


@native
def shuffle(
    thread: Thread, site: String, value: Word, offset: Word, control: Word, mask: Word, mode: Word
) -> Word:
    thread.operands[0], thread.operands[1] = value, _source_lane(thread, offset, control, mode)
    if lanes := converge(thread, site, Collective.SHUFFLE + mode * Collective.VARIANT, mask):
        first = thread.warp.lanes
        for lane in range(thread.warp.lane_count):
            if has(lanes, lane):
                receiver = first.at(lane)
                source = first.at(receiver.operands[1])
                receiver.result = select(has(lanes, source.lane), source.operands[0], _UNDEFINED)
    return thread.result


@native
def broadcast_result(thread: Thread, lanes: Word, result: Word) -> None:
    first = thread.warp.lanes
    for lane in range(thread.warp.lane_count):
        if has(lanes, lane):
            first.at(lane).result = result


@native
def vote(thread: Thread, site: String, predicate: Word, mask: Word, question: Word) -> Word:
    thread.operands[0] = predicate
    if lanes := converge(thread, site, Collective.VOTE + question * Collective.VARIANT, mask):
        ballot = Int64(0)
        for lane in range(thread.warp.lane_count):
            ballot |= (has(lanes, lane) & thread.warp.lanes.at(lane).operands[0]) << lane
        answers = {
            "any": ballot != 0,
            "all": ballot == lanes,
            "uni": (ballot == 0) | (ballot == lanes),
        }
        answer = pick(question, {code("question", k): each for k, each in answers.items()}, ballot)
        broadcast_result(thread, lanes, answer)
    return thread.result


@native
def reduce_warp(
    thread: Thread, site: String, value: Word, mask: Word, operation: Word, element: Word
) -> Word:
    thread.operands[0] = value
    if lanes := converge(thread, site, Collective.REDUCE + operation * Collective.VARIANT, mask):
        for lane in range(thread.warp.lane_count):
            if has(lanes, lane) and lane != thread.lane:
                other = thread.warp.lanes.at(lane).operands[0]
                update(thread.operands, element, operation, other, 0, False)
        broadcast_result(thread, lanes, thread.operands[0])
    return thread.result


@native
def elect(thread: Thread, site: String) -> Word:
    if lanes := converge(thread, site, Collective.ELECT, all_lanes(thread)):
        broadcast_result(thread, lanes, lowest_bit(lanes))
    return thread.result == thread.lane
