"""From configurations to machine code.

Tracing runs the user's Python, so it stays in this process. Only the module's text goes to an
executor, which therefore needs neither the function nor CUDA.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from cute import errors
from cute.autotune import progress
from cute.autotune.report import FAILED, UNFIT, Trial, format_config
from cute.autotune.workers import Workers, cores
from cute.compiler.compiled import CompiledFunction
from cute.compiler.decorators import Call
from cute.compiler.options import Options
from cute.compiler.program import Program, Runner
from cute.compiler.variants import Variant
from cute.dialects.lowering.argument_effects import read_arguments
from cute.dialects.targets.host.function import HostObject
from cute.frontend.dependencies.observation import Observation
from cute.frontend.state.snapshot import Snapshot
from cute.tracebacks import last_user_line

_UNFIT = (
    AssertionError,
    errors.AlignmentError,
    errors.ArchitectureError,
    errors.DriverError,  # As for a launch that needs too many registers.
    errors.LaunchError,
    errors.RunTimeCheckError,
)
_LOCATION = re.compile(r'^#loc.*\n?| loc\((?:#loc\d*|"(?:[^"\\]|\\.)*"[^()"]*)\)', re.MULTILINE)


class Built(NamedTuple):
    """`written` and `read` are positions among the native arguments."""

    host: HostObject
    written: list[int]
    read: list[int]


@dataclass(eq=False)
class Candidate:
    """One configuration for one problem, and its progress through the search."""

    config: Mapping[str, Any]
    compiled: Any = None
    built: Any = None
    trial: Trial | None = None
    has_effects: bool = False
    builds: dict[CompiledFunction, Built] = field(default_factory=dict)
    """What earlier searches have built for each variant."""

    def for_call(self, call: Call) -> Candidate:
        """A copy for one search, with the code that is specialized for this call's alignment."""
        compiled = self.compiled and Variant(self.compiled, call.passed).compiled
        return replace(self, compiled=compiled, built=self.builds.get(compiled))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Drop the candidate on a `CuteError` or a failed ``assert``. Other errors propagate."""
        try:
            yield
        except (AssertionError, errors.CuteError) as error:
            kind = UNFIT if isinstance(error, _UNFIT) else FAILED
            self.drop(kind, _reason(error))
        except Exception as error:
            error.add_note(f"While tuning the candidate {format_config(self.config)}.")
            raise

    def drop(self, kind: str, reason: str) -> None:
        self.trial = Trial(self.config, None, kind, reason)

    def digest(self) -> str:
        """A hash of the traced module, without its source locations."""
        if self.compiled is None:
            return ""
        linked = filter(Path.is_file, map(Path, _program(self.compiled).trace.linked))
        parts = _LOCATION.sub("", self.compiled.tile_mlir).encode(), *map(Path.read_bytes, linked)
        return sha256(b"".join(parts)).hexdigest()


def _program(compiled: CompiledFunction) -> Program:
    return compiled._program


def _reason(error: Exception) -> str:
    where = getattr(error, "where", None) or last_user_line(error)
    message = getattr(error, "message", str(error)) or "".join(where.quote()[:1] if where else [])
    lines = [line for line in message.splitlines() if not errors.SourceLine.named_by(line)]
    return f"{type(error).__name__}: {' '.join(lines):.500}" + (f" (at {where})" if where else "")


def surviving(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [each for each in candidates if each.trial is None]


def trace_without_effects(config: Mapping[str, Any], call: Call) -> tuple[Candidate, Observation]:
    """Trace a candidate, and undo its changes to Python's state. Only the winner may make them."""
    roots = [("", call.function), *call.bound.arguments.items()]
    for _ in range(2):  # The first trace may fill a cache, or import a module.
        snapshot, observation = Snapshot(roots), Observation(call.fingerprint)
        with observation.tracing():
            try:
                candidate = _trace(config, call)
                candidate.has_effects = bool(snapshot.changes())
            finally:
                snapshot.restore()
        if not (observation.has_changed or observation.consumes):
            return candidate, observation
        if observation.consumes:
            break
    raise errors.TraceError(
        f"{call.function.__name__} advances an iterator or a random generator, or changes an "
        "array or a setting, and tuning would do that once for each candidate",
        fix="do it before the call, and pass the value as an argument.",
    )


def _trace(config: Mapping[str, Any], call: Call) -> Candidate:
    candidate = Candidate(config)
    with candidate.attempt():
        candidate.compiled = call.compile(Options())
    if candidate.compiled and _program(candidate.compiled).trace.returns:
        raise errors.ArgumentError(
            f"{call.function.__name__} returns a run-time value, but tuning checks only arrays",
            fix="write it to an array.",
        )
    return candidate


def _build(program: Program, runner: Runner) -> Built:
    read = read_arguments(program.trace.mlir)
    return Built(program.host_object(runner), program.written, read)


def _portable(program: Program) -> Program:
    trace = replace(program.trace, result=None, argument_changes=())
    return Program(trace, program.options, specialized=program.specialized)


def build(candidates: Sequence[Candidate], device_type: int, executor: Executor | None) -> None:
    wanted = [each for each in surviving(candidates) if each.built is None]
    runners = {each: _program(each.compiled).runner_for(device_type) for each in wanted}
    with ExitStack() as stack:
        if executor is None and min(len(wanted), cores()) > 1:
            executor = stack.enter_context(Workers())
        results: Iterable[tuple[Candidate, Callable[[], Built]]]
        if executor is None:
            results = [(x, partial(_build, _program(x.compiled), runners[x])) for x in wanted]
        else:
            futures = {}
            for each in wanted:
                future = executor.submit(_build, _portable(_program(each.compiled)), runners[each])
                stack.callback(future.cancel)
                futures[future] = each
            results = ((futures[done], done.result) for done in as_completed(futures))
        advance = stack.enter_context(progress.bar("Compiling", len(wanted)))
        for each, result in results:
            with each.attempt():
                each.built = result()
                _program(each.compiled).host_objects[runners[each]] = each.built.host
            advance()
