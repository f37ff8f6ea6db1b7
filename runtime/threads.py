"""The setting of how many threads run kernels on the CPU."""

from __future__ import annotations

import os
from numbers import Integral

from cute.errors import ArgumentError

SETTING = "CUTE_NUM_THREADS"
MAX_THREADS = 1024


def set_num_threads(count: int | None) -> None:
    """Run kernels on the CPU with up to `count` threads; for None, one for each usable core.

    It sets ``CUTE_NUM_THREADS``, so exported functions and child processes follow it too.
    """
    if count is None:
        os.environ.pop(SETTING, None)
    elif isinstance(count, Integral) and 1 <= count <= MAX_THREADS:
        os.environ[SETTING] = str(int(count))
    else:
        raise ArgumentError(
            f"cannot use {count!r:.80} threads", fix=f"pass 1 to {MAX_THREADS}, or None."
        )
