"""Loops: time-slicing the threads that are in them, and detecting spin-waits.

An iteration of a `while` loop is idle if it changed no memory, and nothing that the loop depends
on. Until something else changes memory, each further iteration will be the same.
"""

from __future__ import annotations

from cute.executor.fibers import yield_core
from cute.executor.language import String, Word, native
from cute.executor.state import Cluster, Thread, Wait

_ITERATIONS_PER_SLICE = 256
_LONG_POLL = 1024
_MIN_IDLE_ITERATIONS = 3


def _advance(thread: Thread) -> None:
    thread.idle_loop, thread.cluster.has_advanced = 0, True


@native
def end_iteration(thread: Thread, site: String) -> None:
    """Called after each loop iteration.

    It yields periodically, so that no thread keeps the core.
    """
    thread.iterations += 1
    if thread.iterations % _ITERATIONS_PER_SLICE == 0:
        yield_core(thread, site, Wait.YIELD)


@native
def yield_to_others(thread: Thread, site: String) -> None:
    """Let every other runnable thread run once. The checker finds a race in any order."""
    if not thread.cluster.launch.is_checked:
        yield_core(thread, site, Wait.YIELD)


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
    thread: Thread,
    site: String,
    loop: Word,
    continues: Word,
    has_changed: Word,
    effects_before: Word,
) -> None:
    """As `end_iteration`, for a `while` loop.

    A loop inside an idle one, such as a delay, is not progress.
    """
    if continues and not has_changed and thread.effects == effects_before:
        thread.idle_loop, thread.idle_iterations = loop, thread.idle_iterations + 1
        yield_core(thread, site, Wait.POLL)
        return
    if thread.idle_loop == loop:
        _advance(thread)
    thread.polls += 1
    if thread.polls == _LONG_POLL:  # It may count its retries, and so never be idle.
        thread.cluster.may_be_waiting = True
    end_iteration(thread, site)


@native
def reset_idle_counts(cluster: Cluster) -> None:
    for actor in range(cluster.launch.actors):
        cluster.threads.at(actor).idle_iterations = 0


@native
def is_spinning(cluster: Cluster) -> Word:
    """Whether every runnable thread has had whole idle iterations since the last reset."""
    for actor in range(cluster.launch.actors):
        thread = cluster.threads.at(actor)
        if thread.watch[0] != thread.watched and thread.idle_iterations < _MIN_IDLE_ITERATIONS:
            return False
    return not cluster.async_ops.first.exists
