"""Checking kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cute import executor
from cute.core.numeric import Boolean, require
from cute.errors import RunTimeCheckError


@contextmanager
def checked() -> Iterator[None]:
    """Check kernels that run on the CPU for data races and out-of-bounds accesses.

    It applies to every thread of the process, as does setting ``CUTE_CHECK=1``.

    Returns:
        A context manager, inside which the checks are made.

    Example:
        >>> @cute.kernel
        ... def count(total):
        ...     total[0] += 1
        >>> with cute.testing.checked():
        ...     count(np.zeros(1, np.int32)).launch(grid=2)
        Traceback (most recent call last):
        cute.errors.RaceError: ... a race on global memory, at element offset 0 of `total`...
    """
    with executor.checking():
        yield


def assert_(cond: Any, msg: str | None = None) -> None:
    """Assert a condition in traced code. Unlike ``assert``, this also works in plain helpers.

    It is also kept under ``python -O``. On a GPU, a false condition that depends on more than the
    arguments makes the kernel trap.

    Args:
        cond: A compile-time or run-time condition.
        msg: The text of the error.

    Raises:
        RunTimeCheckError: If `cond` is false: at once for a constant, and otherwise when the
            program runs.
    """
    text = "the condition is false" if msg is None else msg
    fix = "change the arguments, or the code, so that the assertion holds."
    require(Boolean(cond), RunTimeCheckError, "assertion failed: {}", text, fix=fix)
