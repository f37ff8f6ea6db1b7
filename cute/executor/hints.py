"""Instructions that change only how fast a program runs.

On the CPU a kernel starts after earlier ones have ended, so PDL instructions are also only hints.
"""

from __future__ import annotations

from cute.executor.language import String, Word, native
from cute.executor.state import Thread


@native
def sleep(thread: Thread, site: String, nanoseconds: Word) -> None:
    pass


@native
def tma_prefetch(thread: Thread, site: String, map: Word, corner: Word, rank: Word) -> None:
    pass


@native
def tma_prefetch_map(thread: Thread, site: String, map: Word) -> None:
    pass


@native
def launch_dependents(thread: Thread, site: String) -> None:
    pass


@native
def wait_for_prerequisites(thread: Thread, site: String) -> None:
    pass
