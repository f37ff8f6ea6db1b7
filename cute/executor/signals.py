"""Ctrl-C."""

from __future__ import annotations

from cute.dialects.targets import native as c
from cute.executor.language import Word, Words, libc, native
from cute.executor.state import Worker

INTERRUPTED = "EnvErrorAlreadySet"
"""The error by which TVM-FFI learns that Python has one of its own to raise."""

_MONOTONIC_CLOCK = 1
SIGNAL_INTERVAL = 50_000_000


@native
def now() -> Word:
    """In nanoseconds."""
    time = Words(c.stack(16))
    libc("clock_gettime", _MONOTONIC_CLOCK, time)
    return time[0] * 10**9 + time[1]


@native
def check_signals(worker: Worker) -> None:
    """Let Python handle Ctrl-C. That takes the GIL, so it is done only periodically."""
    if not worker.is_caller:
        return
    launch, time = worker.launch, now()
    is_due = 0 < worker.next_signal_check <= time
    if is_due or not worker.next_signal_check:
        worker.next_signal_check = time + SIGNAL_INTERVAL
    if is_due and not launch.is_interrupted and libc("TVMFFIEnvCheckSignals", result="i32"):
        launch.is_interrupted = launch.is_stopped = True
