"""Runs random programs traced and in plain Python on NumPy's scalars, and compares their logs.

python -m tests.fuzz.semantics --count 10000 --seed 0
"""

import argparse
import linecache
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from time import process_time

import numpy as np

import cute
from tests.fuzz.expressions import FLOATS, INTEGERS, TYPES
from tests.fuzz.statements import Program

BATCH, ROWS, SLOTS = 10, 16, 256
KERNEL_EVERY = 5
"""One batch in so many runs as a kernel, with a thread for each row of inputs."""

DOCUMENTED_REFUSALS = (
    "is decided at run time here, and one of them is changed afterwards",
    "which exists only at compile time",
)

PRELUDE = f"""
import itertools, math, random, threading
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

def incremented(buffer):
    buffer[1] = (buffer[1] + 1) % 100
    return int(buffer[1])

def thread_local():
    local = threading.local()
    local.count = 0
    return local

def counted(local):
    local.count += 1
    return local.count

class Log:
    def __init__(self, wholes, reals):
        self.wholes, self.reals, self.count = wholes, reals, 0

    def whole(self, x):
        self.wholes[self.count % {SLOTS}] = Int64(x)
        self.count += 1
        return x

    def real(self, x):
        self.reals[self.count % {SLOTS}] = Float64(x)
        self.count += 1
        return x

    def __enter__(self):
        self.whole(1111)

    def __exit__(self, *raised):
        self.whole(2222)

    def close(self, result):
        self.real(result)
        self.whole(result)

def compensated(product, addend):
    return (product + addend) - product

@dataclass
class Point:
    x: object
    y: object

@dataclass(frozen=True)
class Frozen:
    x: object
    y: object

class Span(NamedTuple):
    x: object
    y: object

class Account:
    def __init__(self, x, y):
        self.x, self.y, self.refusals = x, y, 0

    def push(self, value):
        self.x, self.y = value, self.x

    @jit
    def offer(self, value):
        if value < self.x:
            self.refusals += 1
            return self.y
        self.push(value)
        return value

    @property
    @jit
    def larger(self):
        return self.x if self.x > self.y else self.y
"""


def run_cell(source, name, namespace):
    """Run `source` as a notebook does, which keeps its lines where a traceback finds them."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace


def _numpy_conversion(kind):
    dtype = np.dtype(kind.lower())

    def to_integer(x):
        if isinstance(x, float | np.floating):  # NumPy leaves this undefined out of range.
            limits = np.iinfo(dtype)
            x = 0 if math.isnan(x) else min(max(float(x), limits.min), limits.max)
        return np.uint64(int(x) % 2**64).astype(dtype)

    return dtype.type if kind in FLOATS else to_integer


@cache
def _prelude(is_traced):
    if is_traced:
        names = {name: getattr(cute, name) for name in (*TYPES, "jit", "range_constexpr")}
        names |= {"cute": cute, "implicitly": lambda dtype, x: x}
    else:
        names = {kind: _numpy_conversion(kind) for kind in TYPES}
        names |= {"jit": lambda f: f, "range_constexpr": range, "implicitly": lambda to, x: to(x)}
    return run_cell(PRELUDE, "<prelude>", {"__name__": __name__, **names})


def _load(source, *, is_traced):
    return run_cell(source, "<program>", dict(_prelude(is_traced)))["program"]


def _inputs(seed):
    """Mostly small numbers, so that comparisons go both ways; then some from the edges."""
    random = np.random.default_rng(seed)
    limits = [np.iinfo(kind.lower()) for kind in INTEGERS[:-1]]
    whole_edges = [end for each in limits for end in (each.min, each.max)] + [2**24 + 1, -1, 0]
    real_edges = [np.nan, np.inf, -np.inf, -0.0, 1e-7, 1e-40, 65504.0, 3e9, -1e19, 0.1, 1e300]
    shape = (ROWS, 4)
    is_edge = random.random(shape) < np.linspace(0, 0.6, ROWS)[:, None]
    wholes = np.where(is_edge, random.choice(whole_edges, shape), random.integers(-6, 10, shape))
    reals = np.where(is_edge, random.choice(real_edges, shape), random.integers(-20, 30, shape) / 4)
    return wholes, reals


def _new_logs(count):
    return np.zeros((count, ROWS, SLOTS), np.int64), np.zeros((count, ROWS, SLOTS))


@cute.jit
def _run_row(programs, row, wholes, reals, whole_logs, real_logs):
    for index, program in enumerate(programs):
        log = _prelude(True)["Log"](whole_logs[index, row, None], real_logs[index, row, None])
        log.close(program(log, wholes[row, None], reals[row, None]))


@cute.kernel
def _kernel(programs, *arrays):
    _run_row(programs, cute.arch.thread_idx()[0], *arrays)


@cute.jit
def _host(programs: cute.Constexpr, as_kernel: cute.Constexpr, row, *arrays):
    if as_kernel:
        _kernel(programs, *arrays).launch(block=ROWS)
    else:
        _run_row(programs, row, *arrays)


def compile_traced(sources, *, as_kernel):
    programs = [_load(each, is_traced=True) for each in sources]
    arrays = map(cute.runtime.from_dlpack, (*_inputs(0), *_new_logs(len(sources))))
    return cute.compile(_host, programs, as_kernel, 0, *arrays)


def traced_logs(sources, inputs, *, as_kernel):
    compiled, logs = compile_traced(sources, as_kernel=as_kernel), _new_logs(len(sources))
    for row in range(1 if as_kernel else ROWS):
        compiled(row, *inputs, *logs)
    return list(zip(*logs, strict=True))


def python_logs(source, inputs):
    program, ((whole_log,), (real_log,)) = _load(source, is_traced=False), _new_logs(1)
    with np.errstate(all="ignore"):
        for row, (wholes, reals) in enumerate(zip(*inputs, strict=True)):
            log = _prelude(False)["Log"](whole_log[row], real_log[row])
            log.close(program(log, wholes, reals))
    return whole_log, real_log


def difference(source, inputs, traced):
    """The first logged value that differs. Zeros have signs, and all NaNs are alike."""
    for got, wanted in zip(traced, python_logs(source, inputs), strict=True):
        same = (got.view(np.int64) == wanted.view(np.int64)) | (np.isnan(got) & np.isnan(wanted))
        for row, slot in np.argwhere(~same):
            given = ", ".join(str(each[row].tolist()) for each in inputs)
            return f"logged value {slot} is {got[row, slot]}, not {wanted[row, slot]}, for {given}"
    return None


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def add(self, seed, source, outcome, problem=None):
        self.outcomes[outcome] += 1
        if problem:
            self.failures.append(f"--seed {seed}: {problem}\n{source}")


def _check_batch(sources, report, *, as_kernel):
    """`sources` share one compile, unless that fails. A program's inputs follow from its batch."""
    inputs = _inputs(min(sources) // BATCH)
    try:
        logs = traced_logs(sources.values(), inputs, as_kernel=as_kernel)
    except Exception as error:
        for seed, source in sources.items():
            if len(sources) > 1:
                _check_batch({seed: source}, report, as_kernel=as_kernel)
            elif any(phrase in str(error) for phrase in DOCUMENTED_REFUSALS):
                report.add(seed, source, "refused")
            else:
                report.add(seed, source, "failed", f"{type(error).__name__}: {error}")
        return
    for (seed, source), traced in zip(sources.items(), logs, strict=True):
        problem = difference(source, inputs, traced)
        agreed = "agreed as a kernel" if as_kernel else "agreed on the host"
        report.add(seed, source, "failed" if problem else agreed, problem)


def check(seeds):
    report = Report()
    for batch in sorted({seed // BATCH for seed in seeds}):
        as_kernel = batch % KERNEL_EVERY == KERNEL_EVERY - 1
        sources = {
            seed: Program(seed, on_host=not as_kernel).source("program")
            for seed in range(batch * BATCH, (batch + 1) * BATCH)
            if seed in seeds
        }
        _check_batch(sources, report, as_kernel=as_kernel)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    options = parser.parse_args()
    report = check(range(options.seed, options.seed + options.count))
    print(*report.failures, f"{dict(report.outcomes)} in {process_time():.0f} s of CPU", sep="\n")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
