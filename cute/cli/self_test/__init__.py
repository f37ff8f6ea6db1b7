"""`cute doctor --self-test`: checks and timings of this machine's GPU, as a report to send us."""

from __future__ import annotations

import os
import platform
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import cute
from cute.cli.self_test import instructions, library, timings
from cute.cli.self_test.checks import Check, Machine, find_machine
from cute.cli.self_test.privacy import redacted
from cute.cli.self_test.workers import Outcome, Status, Worker
from cute.errors import DriverError, RunTimeCheckError

CHECK_SECONDS = 90
"""A check that takes longer counts as hung."""
TOTAL_SECONDS = 300
"""No check starts after this."""
_MAX_WORKERS = 4
_NAME_COLUMNS = 34


def _show(line: str = "") -> None:
    print(redacted(line), flush=True)


def _row(name: str, outcome: Outcome) -> str:
    start = f"  {outcome.status.value:9}{name:{_NAME_COLUMNS}}"
    return (start + outcome.detail.replace("\n", "\n" + " " * 11)).rstrip()


def _outcomes(
    checks: Sequence[Check], machine: Machine, workers: Sequence[Worker], deadline: float
) -> Iterator[Outcome]:
    """Run each check on a worker that is free, and give the outcomes in order."""
    free: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        free.put(worker)

    def run_one(check: Check) -> Outcome:
        if time.monotonic() > deadline:
            return Outcome(Status.NOT_RUN, f"the {TOTAL_SECONDS} s for all checks had passed")
        worker = free.get()
        try:
            return worker.call(check.function, (machine, *check.arguments), CHECK_SECONDS)
        finally:
            free.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        yield from pool.map(run_one, checks)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _describe(machine: Machine) -> None:
    _show(f"Target      {machine.arch}")
    for subject, text in machine.facts.items():
        _show(f"{subject:12}{text}")


def run(*, quick: bool) -> None:
    """Print the report.

    Raises:
        DriverError: There is no GPU, and `CUTE_ARCH` names none for the CPU to stand for.
        RunTimeCheckError: A check did not pass.
    """
    start, counts = time.monotonic(), Counter[Status]()
    _show(f"opencute {cute.__version__} self-test" + ", quick" * quick)
    _show(f"Python      {platform.python_version()} on {platform.system()} {platform.machine()}")
    with ExitStack() as stack:
        count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        workers = [stack.enter_context(Worker()) for _ in range(count)]
        found = workers[0].call(find_machine, (), CHECK_SECONDS)
        if found.status is not Status.PASSED:
            raise DriverError(redacted(found.detail), fix=found.fix or "run `cute doctor`.")
        machine: Machine = found.value
        _describe(machine)
        sections = [
            ("Instructions and tile kernels", instructions.checks(machine), workers),
            ("Library", library.checks(machine), workers),
            ("Timings", timings.checks(machine), workers[:1]),  # Each needs the whole GPU.
        ]
        for title, listed, team in sections:
            if checks := [check for check in listed if check.is_quick or not quick]:
                _show(f"\n{title}")
            outcomes = _outcomes(checks, machine, team, start + TOTAL_SECONDS)
            for check, outcome in zip(checks, outcomes, strict=True):
                counts[outcome.status] += 1
                _show(_row(check.name, outcome))
    summary = ", ".join(f"{count} {status.value.lower()}" for status, count in counts.items())
    _show(f"\n{summary}, in {time.monotonic() - start:.0f} s")
    if problems := counts.total() - counts[Status.PASSED]:
        raise RunTimeCheckError(
            f"{problems} of {counts.total()} checks did not pass",
            fix="send this report to opencute's maintainers.",
        )
