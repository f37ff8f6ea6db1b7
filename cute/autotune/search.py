"""One search: compile the candidates, check them, and time those that are left."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from statistics import median

import numpy as np

from cute.autotune import devices, progress
from cute.autotune.candidates import Candidate, build, surviving
from cute.autotune.checking import Checker
from cute.autotune.reference import Reference
from cute.autotune.report import UNFIT, WRONG, Report, Trial, format_config, summary
from cute.autotune.scratch import Scratch
from cute.autotune.tolerance import Tolerance, is_float, widened
from cute.compiler.decorators import Call
from cute.errors import ArgumentError, DriverError
from cute.runtime import dlpack, unloading

_MAX_ROUNDS, _SECONDS_FOR_MORE_ROUNDS = 50, 0.25
_CONTENDER_RATIO = 1.25
"""After the first rounds, only those within this factor of the best are timed further."""


def _check(candidates: Sequence[Candidate], checker: Checker, device: devices.Cpu) -> None:
    with progress.bar("Checking", len(candidates)) as advance:
        for each in candidates:
            with each.attempt():
                if fault := checker.check(each):
                    each.drop(WRONG, fault)
            try:
                device.wait()
            except DriverError as error:
                raise DriverError(
                    f"the candidate {format_config(each.config)} faulted, which leaves the GPU "
                    f"unusable in this process: {error.message}",
                    fix="run it on CPU arrays under cute.testing.checked(), to find the line.",
                ) from None
            advance()


def _time(candidates: Sequence[Candidate], scratch: Scratch) -> None:
    """Time the candidates in interleaved rounds, so that clock drift affects all alike."""
    device, samples = scratch.device, {each: list[float]() for each in candidates}

    def seconds(candidate: Candidate) -> float:
        scratch.reset()  # A kernel that counts or accumulates must do the same work each time.
        return device.seconds(partial(candidate.compiled.tvm_ffi, *scratch.arguments))

    with progress.bar("Timing", (device.min_rounds + 1) * len(candidates)) as advance:
        end = time.perf_counter() + device.warm_up_seconds
        while time.perf_counter() < end:
            seconds(candidates[0])
        for each in [*candidates] * device.min_rounds:
            samples[each].append(seconds(each))
            advance()
        limit = _CONTENDER_RATIO * min(map(median, samples.values()))
        contenders = [each for each in candidates if min(samples[each]) <= limit]
        end = time.perf_counter() + _SECONDS_FOR_MORE_ROUNDS
        for _ in range(device.min_rounds, _MAX_ROUNDS if len(contenders) > 1 else 0):
            if time.perf_counter() < end:
                for each in contenders:
                    samples[each].append(seconds(each))
    for each in candidates:
        each.trial = Trial(each.config, median(samples[each]) * 1e6)


def _dropped(candidates: Sequence[Candidate]) -> list[Trial]:
    return [each.trial for each in candidates if each.trial and each.trial.dropped]


def _require_one(name: str, candidates: Sequence[Candidate]) -> None:
    if not surviving(candidates):
        raise ArgumentError(
            f"no candidate of {name} works for these arguments\n{summary(_dropped(candidates))}",
            fix=f"call `{name}.function` with one of them for its full error; "
            "if the results are only less exact, give rtol and atol.",
        )


def _require_majority(name: str, candidates: Sequence[Candidate]) -> None:
    wrong = [each for each in _dropped(candidates) if each.dropped == WRONG]
    if len(wrong) >= len(surviving(candidates)):
        raise ArgumentError(
            f"the candidates of {name} disagree, and nothing says which are right\n"
            + summary(wrong),
            fix="give cute.autotune a `reference`; or, if they only round differently, an rtol.",
        )


def search(
    call: Call,
    candidates: Sequence[Candidate],
    reference: Reference | None,
    tolerance: Tolerance,
    executor: Executor | None,
) -> tuple[Report, bool]:
    """The report, and whether the results could be verified, so that it may be kept on disk."""
    name = call.function.__name__
    assert call.device
    build(candidates, call.device[0], executor)
    _require_one(name, candidates)
    if not (written := {x for each in surviving(candidates) for x in each.built.written}):
        raise ArgumentError(
            f"{name} writes none of its arrays, so tuning has nothing to check",
            fix="pass the arrays that it writes as arguments.",
        )
    with devices.opened(call.device, [each.example for each in call.passed]) as device:
        scratch = Scratch(device, call.passed, written)
        checker = Checker(scratch, reference, tolerance)
        _check(surviving(candidates), checker, device)
        _require_one(name, candidates)
        if not reference:
            _require_majority(name, candidates)
        _time(timed := surviving(candidates), scratch)
    winner = min(timed, key=lambda each: (each.trial and each.trial.microseconds) or 0)
    for each in candidates:
        if each.compiled and each is not winner:
            each.compiled.unload()
    if call.device[0] == dlpack.CUDA:
        unloading.unload_retired(())  # `devices.opened` has refused a stream capture.
    if suspects := [each for each in _dropped(candidates) if each.dropped != UNFIT]:
        warnings.warn(f"tuning dropped candidates of {name}:\n{summary(suspects)}", stacklevel=1)
    results = [each for each in checker.expected.values() if each.size]
    is_verified = not all(is_float(x) and np.isnan(widened(x)).all() for x in results)
    if results and not is_verified:
        text = f"all the results of {name} are NaN, so tuning could not check them; use real inputs"
        warnings.warn(text, stacklevel=1)
    trials = tuple(each.trial for each in candidates if each.trial)
    return Report(devices.name_of(call.device), trials), is_verified
