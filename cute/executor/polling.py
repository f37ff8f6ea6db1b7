"""Loops: sharing the core among threads that are in them, and seeing that one only waits.

A turn of a `while` loop is idle if it changed no memory, and nothing that the loop depends on.
Until something else changes memory, each further turn will be the same.
"""

from __future__ import annotations

from cute.executor.fibers import give_way
from cute.executor.language import String, Word, native
from cute.executor.state import Cluster, Thread, Wait

_TURNS_PER_SLICE = 256
_LONG_POLL = 1024
_IDLE_TURNS_TO_BE_SURE = 3


def _advance(thread: Thread) -> None:
    thread.idle_loop, thread.cluster.has_advanced = 0, True


@native
def end_iteration(thread: Thread, site: String) -> None:
    """The end of a loop's turn. No thread keeps the core for long."""
    thread.turns += 1
    if thread.turns % _TURNS_PER_SLICE == 0:
        give_way(thread, site, Wait.TURN)


@native
def record_effect(thread: Thread, site: String, is_real: Word) -> None:
    if is_real:
        thread.effects += 1
        _advance(thread)


@native
def count_effects(thread: Thread, site: String) -> Word:
    return thread.effects


@native
def poll(
    thread: Thread, site: String, loop: Word, goes_on: Word, has_moved: Word, effects_before: Word
) -> None:
    """As `end_iteration`, for a `while` loop.

    A loop inside an idle one, such as a delay, is no progress.
    """
    if goes_on and not has_moved and thread.effects == effects_before:
        thread.idle_loop, thread.idle_turns = loop, thread.idle_turns + 1
        give_way(thread, site, Wait.POLL)
        return
    if thread.idle_loop == loop:
        _advance(thread)
    thread.polls += 1
    if thread.polls == _LONG_POLL:  # It may count its tries, and so never be idle.
        thread.cluster.may_be_waiting = True
    end_iteration(thread, site)


@native
def forget_idle_turns(cluster: Cluster) -> None:
    for actor in range(cluster.launch.actors):
        cluster.threads.at(actor).idle_turns = 0


@native
def is_going_nowhere(cluster: Cluster) -> Word:
    """Whether every thread that can run has had whole idle turns since they were last forgotten."""
    for actor in range(cluster.launch.actors):
        thread = cluster.threads.at(actor)
        if thread.watch[0] != thread.watched and thread.idle_turns < _IDLE_TURNS_TO_BE_SURE:
            return False
    return not cluster.landings.first.exists
