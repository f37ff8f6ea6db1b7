"""The setting of how many threads run kernels on the CPU."""

from __future__ import annotations

import os
from numbers import Integral

from cute.errors import ArgumentError

SETTING = "CUTE_NUM_THREADS"
MAX_THREADS = 1024


def set_num_threads(count: int | None) -> None:
    """Set how many threads run kernels on the CPU.

    It sets ``CUTE_NUM_THREADS``, so exported functions and child processes follow it too.

    Args:
        count: The most threads to use, from 1 to 1024; or None, for one on each usable core.

    Raises:
        ArgumentError: If `count` is out of range.
    """
    if count is None:
        os.environ.pop(SETTING, None)
    elif isinstance(count, Integral) and 1 <= count <= MAX_THREADS:
        os.environ[SETTING] = str(int(count))
    else:
        raise ArgumentError(
            f"cannot use {count!r:.80} threads", fix=f"pass 1 to {MAX_THREADS}, or None."
        )
