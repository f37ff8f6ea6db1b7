"""Running checks in child processes, so that a fault or a hang ends only one of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import Enum
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from cute.errors import CuteError

_MAX_LINES = 8
_EXIT_SECONDS = 5


class Status(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    CRASHED = "CRASHED"
    HUNG = "HUNG"
    NOT_RUN = "NOT RUN"


class Outcome(NamedTuple):
    """`value` is what the function returned, and `fix` is that of a `CuteError`."""

    status: Status
    detail: str
    value: Any = None
    fix: str | None = None


def _outcome_of(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Outcome:
    try:
        value = function(*arguments)
    except Exception as error:
        is_ours = isinstance(error, CuteError)
        text = error.message if is_ours else f"{type(error).__name__}: {error}"  # type: ignore[attr-defined]
        detail = "\n".join(text.strip().splitlines()[:_MAX_LINES])
        return Outcome(Status.FAILED, detail, fix=getattr(error, "fix", None))
    return Outcome(Status.PASSED, str(value), value)


def _serve(pipe: Connection) -> None:
    for descriptor in (1, 2):  # Keep what drivers and crashes print out of the report.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    while True:
        pipe.send(_outcome_of(*pipe.recv()))


class Worker:
    """A child process that calls functions one after another.

    After any failure it is replaced, as a GPU's context is unusable once a kernel has faulted.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs:
            self._process.start()
        self._is_running = True

    def _stop(self) -> None:
        self._is_running = False
        self._process.kill()
        self._process.join(_EXIT_SECONDS)  # A process that is stuck in a driver may not end.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float
    ) -> Outcome:
        """Call a function that can be pickled, and give it `seconds` to return."""
        if not self._is_running:
            self._start()
        try:
            self._pipe.send((function, arguments))
            hung = Outcome(Status.HUNG, f"no answer in {seconds:g} s")
            outcome: Outcome = self._pipe.recv() if self._pipe.poll(seconds) else hung
        except (EOFError, OSError):
            self._process.join(_EXIT_SECONDS)
            outcome = Outcome(Status.CRASHED, f"its process ended with {self._process.exitcode}")
        if outcome.status is not Status.PASSED:
            self._stop()
        return outcome
