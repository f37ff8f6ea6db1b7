"""Whether a candidate gives the right results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cute.autotune.candidates import Candidate
from cute.autotune.reference import Reference
from cute.autotune.report import format_config
from cute.autotune.scratch import Scratch
from cute.autotune.tolerance import Tolerance, is_float, typical, widened

_Arrays = Mapping[int, Any]


def _same(a: _Arrays, b: _Arrays) -> bool:
    return a.keys() == b.keys() and all(a[p].tobytes() == b[p].tobytes() for p in a)


class Checker:
    """With no `reference`, the first candidate that runs serves as the reference."""

    def __init__(self, scratch: Scratch, reference: Reference | None, tolerance: Tolerance) -> None:
        self._scratch, self._reference, self._tolerance = scratch, reference, tolerance
        self._first: Any = None
        self.expected = reference.results(scratch, {}) if reference else {}
        self._accepted: _Arrays = {}
        self._reruns: dict[frozenset[int], tuple[_Arrays, _Arrays]] = {}

    def _run(self, candidate: Candidate, changes: _Arrays) -> tuple[_Arrays, str | None]:
        self._scratch.reset(changes)
        candidate.compiled.run(*self._scratch.arguments)
        return self._scratch.results()

    def check(self, candidate: Candidate) -> str | None:
        results, overrun = self._run(candidate, {})
        if overrun:
            return f"it writes outside `{overrun}`"
        if not self._reference and not self._first:
            self._first, self.expected = candidate, dict(results)
            return None
        if not _same(results, self._accepted):  # Most candidates agree to the bit.
            for position, expected in self.expected.items():
                wrong = ~self._tolerance.agree(results[position], expected)
                if wrong.any():
                    return self._difference(position, wrong, results[position], expected)
            self._accepted = results
        return self._check_stale_output(candidate)

    def _difference(self, position: int, wrong: Any, got: Any, expected: Any) -> str:
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        source = "the reference" if self._reference else format_config(self._first.config)
        limits = " (rtol={:.2g}, atol={:.2g})".format(*self._tolerance.for_values(expected))
        return (
            f"{wrong.sum():,} of {wrong.size:,} elements differ{limits * is_float(got)}: "
            f"{self._scratch.names[position]}{list(at)} is {got[at]!s}, "
            f"but {source} gives {expected[at]!s}"
        )

    def _check_stale_output(self, candidate: Candidate) -> str | None:
        """Rerun from other initial values, to catch a candidate that leaves outputs unwritten."""
        read = frozenset([*candidate.built.read, *(self._first.built.read if self._first else ())])
        if read not in self._reruns:
            self._reruns[read] = self._rerun_inputs(read)
        changes, wanted = self._reruns[read]
        results = self._run(candidate, changes)[0] if changes else {}
        for position, start in changes.items():
            got, expected = results[position], wanted[position]
            skipped = (got == start) | (expected == start)
            if not skipped.any():
                continue
            changed = widened(start) != widened(self._scratch.initial[position])
            if (wrong := skipped & changed & ~self._tolerance.agree(got, expected)).any():
                difference = self._difference(position, wrong, got, expected)
                return f"if the output does not already hold the result, {difference}"
        return None

    def _rerun_inputs(self, read: frozenset[int]) -> tuple[_Arrays, _Arrays]:
        """Different initial values for the outputs, and the results that are expected from them."""
        changes = {}
        for position, expected in self.expected.items():
            initial = self._scratch.initial[position]
            # Integers that are read may be indices or locks, and an accumulator may need its zeros.
            if position in self._scratch.aliased or (position in read and not is_float(initial)):
                continue
            stale = self._tolerance.agree(initial, expected)
            if (stale := stale & (initial != 0) if position in read else stale).any():
                changes[position] = np.where(stale, self._unlike(initial, expected), initial)
        if not changes:
            return {}, {}
        if not self._reference:
            return changes, self._run(self._first, changes)[0]
        try:
            return changes, self._reference.results(self._scratch, changes)
        except Exception:  # The new values are outside the reference's domain.
            return {}, {}

    def _unlike(self, values: Any, expected: Any) -> Any:
        """Values unlike `expected`. Halved ones are preferred, as they are likely valid input."""
        if not is_float(values):
            return ~values
        with np.errstate(all="ignore"):
            halves = (widened(values) / 2).astype(values.dtype)
            other = np.full_like(values, -typical(expected) or -1)
        return np.where(self._tolerance.agree(halves, expected), other, halves)
