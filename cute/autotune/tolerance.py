"""Whether two arrays agree."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

_RELATIVE = {
    "float64": 1e-9,
    "float32": 1e-4,
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float8_e4m3fn": 0.13,
    "float8_e5m2": 0.26,
    "float8_e4m3fnuz": 0.13,
    "float8_e5m2fnuz": 0.26,
}
"""They allow for another order of summation, and for narrow types at least one rounding step."""
_SAMPLE = 1 << 16


def is_float(values: Any) -> bool:
    return values.dtype.name in _RELATIVE


def widened(values: Any) -> Any:
    return values.astype(np.float32) if is_float(values) and values.itemsize < 4 else values


def typical(values: Any) -> float:
    """The median magnitude. A few huge values, such as a mask's, must not loosen the check."""
    for sample in (values.flat[:: values.size // _SAMPLE | 1], values):
        sizes = np.abs(widened(sample))
        if (sizes := sizes[np.isfinite(sizes) & (sizes > 0)]).size:
            return float(np.median(sizes))
    return 0.0


class Tolerance(NamedTuple):
    """A tolerance that is None is derived from the expected values and their type."""

    rtol: float | None
    atol: float | None

    def for_values(self, expected: Any) -> tuple[float, float]:
        rtol = _RELATIVE.get(expected.dtype.name, 0) if self.rtol is None else self.rtol
        if self.atol is not None or not is_float(expected):
            return rtol, self.atol or 0
        least = float(np.ones((), f"u{expected.itemsize}").view(expected.dtype))  # A subnormal.
        return rtol, rtol and max(rtol * typical(expected), least)

    def agree(self, got: Any, expected: Any) -> Any:
        """Compare element by element. A NaN or an infinity matches only itself."""
        if not is_float(got):  # Integers, such as indices, must match exactly.
            return np.asarray(got == expected)
        rtol, atol = self.for_values(expected)
        with np.errstate(all="ignore"):
            return np.asarray(np.isclose(widened(got), widened(expected), rtol, atol, True))
