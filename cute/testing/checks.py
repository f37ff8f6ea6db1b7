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
    """A context in which kernels that run on the CPU are searched for races and stray accesses.

    It applies to every thread of the process, as does setting ``CUTE_CHECK=1``.
    """
    with executor.checking():
        yield


def assert_(cond: Any, msg: str | None = None) -> None:
    """As an ``assert`` in a jit function, but also in plain helpers, and under ``python -O``.

    A false `cond` raises `RunTimeCheckError`: at once if it is a constant, else when the program
    runs. On a GPU, one that depends on more than the arguments makes the kernel trap.
    """
    text = "the condition is false" if msg is None else msg
    fix = "change the arguments, or the code, so that the assertion holds."
    require(Boolean(cond), RunTimeCheckError, "assertion failed: {}", text, fix=fix)
