"""Whether launches on the CPU are checked now."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from cute.executor.loading import change_checking

FALSE_VALUES = ("", "0", "false", "no", "off")

_open_contexts: list[None] = []
# Each call on the CPU asks, and `os.environ` is slow to say that a variable is not set.
_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.PyDLL(None)))


def is_checking() -> bool:
    setting = _getenv(b"CUTE_CHECK")
    return bool(
        _open_contexts or (setting and setting.lower().decode("latin-1") not in FALSE_VALUES)
    )


@contextmanager
def checking() -> Iterator[None]:
    change_checking(1)
    _open_contexts.append(None)
    try:
        yield
    finally:
        _open_contexts.pop()
        change_checking(-1)
