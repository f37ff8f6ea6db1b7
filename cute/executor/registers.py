"""Accesses to register tensors, which lie on the thread's stack, and through generic pointers.

When checking, each register has a `RegisterState` that says whether a wgmma may use it now.
"""

from __future__ import annotations

from typing import Any

from cute.dialects.targets.cpu.abi import MAPPED, Use
from cute.errors import MemoryAccessError, RaceError
from cute.executor.global_races import access_global, check_global, own_record
from cute.executor.language import Field, String, Struct, Word, libc, native
from cute.executor.polling import record_effect
from cute.executor.reports import fault, log, stop
from cute.executor.shared_memory import access_mapped, verb_for
from cute.executor.state import Thread

REGISTER_BYTES = 4


class RegisterState(Struct):
    """A register's wgmma hazards. Both counts are offset by the cluster's `generation`."""

    groups_to_wait_for = Field()
    wgmma_site = Field(String)
    fences_before_use = Field()
    use_site = Field(String)


def _state_at(thread: Thread, address: Any) -> RegisterState:
    return RegisterState(thread.cluster.register_states).at(
        (address - thread.cluster.stacks) // REGISTER_BYTES
    )


@native
def start_accumulating(
    thread: Thread, site: String, address: Word, count: Word, group: Word
) -> None:
    generation, worker = thread.cluster.generation, thread.cluster.worker
    for index in range(count):
        state = _state_at(thread, address).at(index)
        is_unfenced = state.fences_before_use == generation + thread.wgmma_fences
        if is_unfenced or not thread.wgmma_fences:
            log(worker, "a wgmma fence is missing\n{} starts a wgmma\nat {}", thread, site)
            if is_unfenced:
                text = "\nwith no fence since it used register {} of the accumulator\nat {}"
                log(worker, text, index, state.use_site)
            stop(worker, RaceError, "call warpgroup.fence() before the wgmma.")
        state.groups_to_wait_for, state.wgmma_site = generation + group + 1, site


@native
def access_registers(
    thread: Thread, site: String, address: Word, start: Word, capacity: Word, size: Word, use: Word
) -> Word:
    cluster = thread.cluster
    if not start <= address <= start + capacity - size:
        text = "{} {} bytes at byte {} of a register tensor of {} bytes, which is out of bounds"
        values = verb_for(use), size, address - start, capacity
        fault(thread, site, MemoryAccessError, text, *values, fix="keep the index inside it.")
    if cluster.launch.is_checked:
        for ptr in range(address, address + size, REGISTER_BYTES):
            state = _state_at(thread, ptr)
            if state.groups_to_wait_for > cluster.generation + thread.wgmma_groups_done:
                text = (
                    "an accumulator is used before its wait\n{} {} its register {}\nat {}"
                    "\nwhile this wgmma may still be running:\nat {}"
                )
                register = (ptr - start) // REGISTER_BYTES
                log(cluster.worker, text, thread, verb_for(use), register, site, state.wgmma_site)
                fix = "call warpgroup.commit_group() and warpgroup.wait_group(0) first."
                stop(cluster.worker, RaceError, fix)
            state.fences_before_use, state.use_site = cluster.generation + thread.wgmma_fences, site
    return address


@native
def access_generic(thread: Thread, site: String, address: Word, size: Word, use: Word) -> Word:
    cluster = thread.cluster
    launch, bottom = cluster.launch, thread.stack_top - cluster.launch.stack_bytes
    if bottom <= address < thread.stack_top:
        return access_registers(thread, site, address, bottom, launch.stack_bytes, size, use)
    if address & MAPPED:
        return access_mapped(thread, site, address, size, use)
    return access_global(thread, site, address, 0, size, use)


@native
def store_through(
    thread: Thread,
    site: String,
    address: Word,
    origin: Word,
    size: Word,
    value: Word,
    is_watched: Word,
) -> None:
    """A store through a global or generic pointer. The checker needs its value, at `value`."""
    launch = thread.cluster.launch
    is_global = not (address & MAPPED or 0 < thread.stack_top - address <= launch.stack_bytes)
    if is_global:
        ptr = access_global(thread, site, address, origin, size, Use.WRITES)
    else:
        ptr = access_generic(thread, site, address, size, Use.WRITES)
    if is_watched:
        record_effect(thread, site, libc("memcmp", ptr, value, size, result="i32"))
    if is_global and launch.is_checked:
        check_global(thread, thread.clock, own_record(thread, site, Use.WRITES), ptr, size, value)
    else:
        libc("memcpy", ptr, value, size)
