"""tcgen05.ld, st and wait: moves between a warp's registers and its quadrant of tensor memory.

A store takes effect at its wait. A load reads at once, but for the checker it goes on until it is
waited for, or until the thread uses what it has loaded.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float32, Int32, Int64, Uint32, select
from cute.dialects.lowering.floats import extreme
from cute.dialects.targets.cpu.abi import code
from cute.errors import BarrierError, MemoryAccessError
from cute.executor import clocks
from cute.executor.blackwell.pipeline import run_leading_copies
from cute.executor.blackwell.tensor_memory import (
    CELL_LANES,
    QUADRANTS,
    Action,
    Engine,
    check_region,
    column_of,
    lane_of,
    next_epoch_of,
    tensor_access,
    tensor_memory_of,
    warp_clock,
    warp_state,
)
from cute.executor.heap import allocate, deallocate, enqueue, take_before
from cute.executor.language import Field, Registers, String, Word, libc, native, pick
from cute.executor.reports import fault
from cute.executor.state import Pending, Thread
from cute.executor.warps import converge_full_warp
from cute.isa.nvidia.targets import TMEM_COLUMNS, WARP_SIZE

_ROWS, _HALVES = (code("access_shape", name) for name in ("32x32b", "16x32bx2"))


class Move(Pending):
    """One instruction of a warp. Each thread has `count` registers; a store copies them."""

    lane = Field()
    column = Field()
    shape = Field()
    is_packed = Field()
    half_offset = Field()
    count = Field()
    words = Field(Registers)


def _position(shape: Any, thread: Any, register: Any) -> tuple[Any, Any]:
    """The lane and the column of a thread's register, from the address of the instruction."""
    group, member = thread >> 2, thread & 3
    positions = {
        "32x32b": (thread, register),
        "16x64b": (group + 8 * (member & 1), (member >> 1) + 2 * register),
        "16x128b": (group + 8 * (register & 1), member + 4 * (register >> 1)),
        "16x256b": (
            group + 8 * (register >> 1 & 1),
            2 * member + (register & 1) + 8 * (register >> 2),
        ),
        "16x32bx2": (thread & 15, register),
    }
    lane, column = (
        pick(shape, {code("access_shape", name): at[axis] for name, at in positions.items()})
        for axis in (0, 1)
    )
    return lane, column


@native
def move_registers(move: Move, index: Word, registers: Registers, stores: Word) -> None:
    """Move the registers of the warp's thread `index`. Packed halves take a column each."""
    memory, is_packed = tensor_memory_of(move.thread.cluster, move.thread.block), move.is_packed
    shape, first = move.shape, move.column
    first += select(shape == _HALVES, index // CELL_LANES * move.half_offset, 0)
    corner = memory.word_at(move.lane, first)
    for register in range(move.count):
        lane, column = _position(shape, index, register)
        words = corner.at(lane * TMEM_COLUMNS + (column << is_packed))
        if is_packed and stores:
            words[0], words[1] = registers[register] & 0xFFFF, registers[register] >> 16
        elif is_packed:
            registers[register] = words[0] & 0xFFFF | words[1] << 16
        elif stores:
            words[0] = registers[register]
        else:
            registers[register] = words[0]


@native
def start_move(move: Move, address: Word, action: Word, engine: Word) -> None:
    """A GPU takes the quadrant from the warp's number, whichever the address names."""
    thread, site, lane = move.thread, move.site, lane_of(address)
    for index in range(WARP_SIZE):
        if thread.warp.lanes.at(index).operands[0] != address:
            text = "gives tcgen05.ld or st another address than lane {} of its warp"
            fault(thread, site, BarrierError, text, index, fix="give the warp's own corner.")
    lanes, own = select(move.shape == _ROWS, WARP_SIZE, CELL_LANES), thread.warp.number % QUADRANTS
    is_foreign = thread.cluster.launch.is_checked != 0 and lane // WARP_SIZE != own
    if is_foreign or lane % lanes:
        text = "accesses lanes {} to {} of tensor memory, but its warp has lanes {} to {}"
        ranges = lane, lane + lanes - 1, own * WARP_SIZE, (own + 1) * WARP_SIZE - 1
        fix = "start at lane 32 * (warp % 4), or 16 lanes on for a shape of 16 lanes."
        fault(thread, site, MemoryAccessError, text, *ranges, fix=fix)
    move.lane, move.column = own * WARP_SIZE + lane % WARP_SIZE, column_of(address)
    is_wide = (move.shape != _ROWS) & (move.shape != _HALVES)
    columns, corner = move.count << move.is_packed + is_wide, move.lane << 16 | move.column
    now = tensor_access(thread, site, action, engine, next_epoch_of(thread, engine))
    clock = warp_clock(thread)
    check_region(now, clock, thread.block, corner, lanes, columns)
    if move.shape == _HALVES:
        # The halves may overlap, and do not race with each other.
        skipped = max(columns - move.half_offset, 0)
        second = corner + move.half_offset + skipped
        if skipped < columns:
            check_region(now, clock, thread.block, second, lanes, columns - skipped)


@native
def tcgen05_ld(
    thread: Thread,
    site: String,
    address: Word,
    shape: Word,
    is_packed: Word,
    half_offset: Word,
    result: Word,
    count: Word,
) -> None:
    thread.operands[0], thread.operands[1] = address, result
    if converge_full_warp(thread, site):
        move = Move.on_stack()
        move.thread, move.site, move.count = thread, site, count
        move.shape, move.is_packed, move.half_offset = shape, is_packed, half_offset
        start_move(move, address, Action.LOAD, Engine.LOADS)
        for index in range(WARP_SIZE):
            move_registers(move, index, thread.warp.lanes.at(index).operands[1], False)


@native
def tcgen05_ld_reduce(
    thread: Thread,
    site: String,
    address: Word,
    shape: Word,
    half_offset: Word,
    operation: Word,
    element: Word,
    is_absolute: Word,
    propagates_nan: Word,
    result: Registers,
    count: Word,
) -> None:
    tcgen05_ld(thread, site, address, shape, False, half_offset, result, count - 1)
    mask, is_max = Uint32(0xFFFFFFFF) >> Uint32(is_absolute), operation == code("operation", "max")
    found = result[0] & mask
    for index in range(1, count - 1):
        bits = result[index] & mask
        if element == code("element", "f32"):
            found = _float_extreme(found, bits, is_max, propagates_nan)
        else:
            is_signed = element == code("element", "i32")
            a, b = (select(is_signed, Int64(Int32(x)), Int64(x)) for x in (found, bits))
            found = select((b > a) == is_max, bits, found)
    result[count - 1] = found


def _float_extreme(a: Any, b: Any, is_max: Any, propagates_nan: Any) -> Any:
    def of(function: str) -> Any:
        floats = a.bitcast(Float32), b.bitcast(Float32)
        options = (extreme(function, *floats, nan_wins=x).bitcast(Uint32) for x in (True, False))
        return select(propagates_nan != 0, *options)

    return select(is_max, of("max"), of("min"))


@native
def tcgen05_st(
    thread: Thread,
    site: String,
    address: Word,
    words: Word,
    count: Word,
    shape: Word,
    is_packed: Word,
    half_offset: Word,
) -> None:
    thread.operands[0], thread.operands[1] = address, words
    if converge_full_warp(thread, site):
        move, size = enqueue(Move, warp_state(thread).stores, thread, site), count * Registers.size
        move.shape, move.is_packed, move.half_offset = shape, is_packed, half_offset
        move.count, move.words = count, allocate(thread.cluster, WARP_SIZE * size)
        start_move(move, address, Action.STORE, Engine.STORES)
        for index in range(WARP_SIZE):
            source = thread.warp.lanes.at(index).operands[1]
            libc("memcpy", move.words.at(index * count), source, size)


@native
def observe_engine(thread: Thread, engine: Word) -> None:
    """Order all that the warp's `engine` has started before what the thread does next."""
    if thread.cluster.launch.is_checked:
        thread.clock[clocks.tensor_engine(thread, engine)] = warp_state(thread).epochs[engine]
        thread.cluster.has_used_clocks = True


@native
def tcgen05_use_loaded(thread: Thread, site: String) -> None:
    """No instruction: the kernel calls it before it uses the result of a load."""
    observe_engine(thread, Engine.LOADS)


@native
def tcgen05_wait(thread: Thread, site: String, stores: Word) -> None:
    if converge_full_warp(thread, site) and stores:
        cluster, queue = thread.cluster, warp_state(thread).stores
        run_leading_copies(thread)
        while (move := Move(take_before(queue, 1))).exists:
            for index in range(WARP_SIZE):
                move_registers(move, index, move.words.at(index * move.count), True)
            deallocate(cluster, move.words, WARP_SIZE * move.count * Registers.size)
            deallocate(cluster, move, Move.size)
    observe_engine(thread, select(stores, int(Engine.STORES), int(Engine.LOADS)))
