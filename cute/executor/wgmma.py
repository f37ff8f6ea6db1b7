"""wgmma. Each warp queues its 16 rows, and nothing is read or written until a wait."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import select
from cute.dialects.targets.cpu.abi import Use
from cute.errors import BarrierError
from cute.executor import clocks, races
from cute.executor.fibers import suspend
from cute.executor.heap import deallocate, enqueue, take_before
from cute.executor.language import Embedded, Field, Registers, String, Word, Words, native, pick
from cute.executor.mma import (
    Atom,
    accumulate,
    bits_at,
    bytes_of,
    expand_sparse_a,
    gather_a,
    multiply,
)
from cute.executor.registers import REGISTER_BYTES, start_accumulating
from cute.executor.reports import fault
from cute.executor.shared_memory import check_inside
from cute.executor.state import MMA_ROWS, Pending, Thread, Wait
from cute.executor.tma import UNIT, swizzled
from cute.executor.warps import converge_full_warp
from cute.isa.nvidia.targets import WARP_SIZE

_WARPS = 4
_A_REGISTERS = 4
_ROW_BYTES = {1: 128, 2: 64, 3: 32}


class Wgmma(Pending):
    """`a` and `b` are descriptors. If A is in registers, `a_registers` holds each lane's."""

    atom = Field(Atom)
    a = Field()
    b = Field()
    accumulates = Field()
    has_a_registers = Field()
    a_registers = Embedded(Registers, WARP_SIZE * _A_REGISTERS)
    metadata = Embedded(Registers, WARP_SIZE)
    accumulators = Embedded(Words, WARP_SIZE)


def _corner(unit: Any, is_mn_major: Any, is_deep: Any) -> tuple[Any, Any]:
    """The row, and the byte of K, where one of a tile's units starts.

    A tile is 32 bytes deep, or 64 if it `is_deep`, as the B of a sparse MMA is.
    """
    return (
        select(is_mn_major, (unit >> 4 + is_deep) * 8, unit >> 1 + is_deep),
        select(is_mn_major, (unit & (16 << is_deep) - 1) * 2, (unit & (2 << is_deep) - 1) * UNIT),
    )


@native
def locate(op: Wgmma, descriptor: Word, is_mn_major: Word, row: Word, depth: Word) -> Word:
    """The shared address of a unit, under the canonical layouts of the PTX ISA."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * UNIT for shift in (0, 16, 32))
    width = pick(descriptor >> 62 & 3, _ROW_BYTES, UNIT)
    if not is_mn_major:
        offset = (
            row // 8 * stride
            + row % 8 * width
            + select(width == UNIT, depth // UNIT * leading, depth)
        )
    else:
        along, k = 2 * row, depth // 2
        steps = select(width == UNIT, stride, leading), select(width == UNIT, leading, stride)
        offset = along // width * steps[0] + along % width + k % 8 * width + k // 8 * steps[1]
    return check_inside(op.thread, op.site, swizzled(start + offset, width), UNIT, Use.READS)


@native
def check_tile(
    op: Wgmma,
    now: races.Access,
    clock: Word,
    descriptor: Word,
    is_mn_major: Word,
    top: Word,
    rows: Word,
    is_deep: Word,
) -> None:
    for unit in range(2 * rows << is_deep):
        row, depth = _corner(unit, is_mn_major, is_deep)
        offset = locate(op, descriptor, is_mn_major, top + row, depth)
        races.check_bytes(now, clock, op.thread.block, offset, UNIT)


@native
def gather_tile(
    op: Wgmma,
    descriptor: Word,
    is_mn_major: Word,
    top: Word,
    rows: Word,
    into: Registers,
    row_step: Word,
    k_step: Word,
    is_deep: Word,
) -> None:
    size, shared = bytes_of(op.atom.a_type), op.thread.block.shared
    step, count = select(is_mn_major, row_step, k_step), UNIT // size
    for unit in range(2 * rows << is_deep):
        row, depth = _corner(unit, is_mn_major, is_deep)
        source = shared + locate(op, descriptor, is_mn_major, top + row, depth)
        target = into.at(row * row_step + depth * count // UNIT * k_step)
        for index in range(count):
            target[index * step] = bits_at(source + index * size)


def _top_row(thread: Thread) -> Any:
    return thread.warp.number % _WARPS * MMA_ROWS


@native
def check_wgmma(op: Wgmma, group: Word) -> None:
    thread, atom = op.thread, op.atom
    registers = atom.n // 2 * bytes_of(atom.c_type) // REGISTER_BYTES
    for lane in range(WARP_SIZE):
        owner = thread.warp.lanes.at(lane)
        start_accumulating(owner, op.site, op.accumulators[lane], registers, group)
    if thread.cluster.launch.clock_length:
        clock = clocks.common_clock(thread.cluster, thread.warp)
        now = races.access_by(thread, op.site, races.WGMMA, clocks.wgmma_engine(thread), group + 1)
        if not op.has_a_registers:
            check_tile(op, now, clock, op.a, atom.a_is_mn_major, _top_row(thread), MMA_ROWS, 0)
        check_tile(op, now, clock, op.b, atom.b_is_mn_major, 0, atom.n, atom.is_sparse)


@native
def wgmma(
    thread: Thread,
    site: String,
    accumulator: Word,
    a: Word,
    a_count: Word,
    b: Word,
    accumulates: Word,
    metadata: Word,
    atom: Atom,
) -> None:
    launch, warp = thread.cluster.launch, thread.warp
    for index, operand in enumerate((accumulator, a, b, accumulates, metadata)):
        thread.operands[index] = operand
    if not converge_full_warp(thread, site):
        return
    if warp.number // _WARPS * _WARPS + _WARPS > launch.block_warps:
        text, fix = "starts a wgmma in a block of {} threads", "launch whole warpgroups of 128."
        fault(thread, site, BarrierError, text, launch.block_threads, fix=fix)
    op = enqueue(Wgmma, warp.wgmmas, thread, site)
    op.atom, op.a, op.b, op.accumulates = atom, a, b, accumulates
    op.has_a_registers = a_count
    for lane in range(WARP_SIZE):
        operands = warp.lanes.at(lane).operands
        op.accumulators[lane], op.metadata[lane] = operands[0], operands[4]
        if a_count:
            op.a_registers[lane * _A_REGISTERS] = Registers(operands[1]).vector(0, _A_REGISTERS)
        if operands[2] != b or operands[3] != accumulates or (not a_count and operands[1] != a):
            text = "gives wgmma other descriptors or another ACCUMULATE than lane {} of its warp"
            fault(thread, site, BarrierError, text, lane, fix="give a warpgroup the same tiles.")
    if launch.is_checked:
        check_wgmma(op, warp.wgmmas.groups)


@native
def complete_wgmma(op: Wgmma) -> None:
    cluster, atom = op.thread.cluster, op.atom
    if op.has_a_registers:
        for lane in range(WARP_SIZE):
            gather_a(cluster, atom, lane, op.a_registers.at(lane * _A_REGISTERS))
    else:
        top = _top_row(op.thread)
        gather_tile(op, op.a, atom.a_is_mn_major, top, MMA_ROWS, cluster.mma_a, atom.k, 1, 0)
    if atom.is_sparse:
        expand_sparse_a(cluster, atom, op.metadata)
    gather_tile(op, op.b, atom.b_is_mn_major, 0, atom.n, cluster.mma_b, 1, atom.n, atom.is_sparse)
    multiply(cluster, atom)
    for lane in range(WARP_SIZE):
        ptr = op.accumulators[lane]
        accumulate(cluster, atom, lane, ptr, ptr, op.accumulates)
    deallocate(cluster, op, Wgmma.size)


@native
def wgmma_fence(thread: Thread, site: String) -> None:
    if thread.cluster.launch.is_checked:
        converge_full_warp(thread, site)
    thread.wgmma_fences += 1


@native
def wgmma_commit(thread: Thread, site: String) -> None:
    if converge_full_warp(thread, site):
        thread.warp.wgmmas.groups += 1


@native
def wgmma_wait(thread: Thread, site: String, pending: Word) -> None:
    """A group is the whole warpgroup's, so any warp's wait finishes it for all four."""
    launch, groups = thread.cluster.launch, thread.warp.wgmmas.groups - pending
    first = thread.warp.number // _WARPS * _WARPS
    if launch.is_checked:
        converge_full_warp(thread, site)
    for number in range(first, min(first + _WARPS, launch.block_warps)):
        queue = thread.block.warps.at(number).wgmmas
        while queue.groups < groups:
            suspend(thread, site, Wait.WARPGROUP, number, queue.address_of("groups"), queue.groups)
        while (op := take_before(queue, groups)).exists:
            complete_wgmma(op)
    thread.wgmma_groups_done = max(thread.wgmma_groups_done, groups)
    if launch.clock_length:
        engine = clocks.wgmma_engine(thread)
        thread.clock[engine] = max(thread.clock[engine], groups)
