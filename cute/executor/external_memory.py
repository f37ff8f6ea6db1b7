"""External memory: memory outside the arguments, which kernels may access through raw addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from threading import Lock
from typing import Any

_SLOTS = 256
_Page = ctypes.c_int64 * (2 + 2 * _SLOTS)
"""The next page's address, the number of slots, and each slot's two ends. No page is freed."""

_pages: list[Any] = [_Page()]
_free: list[tuple[Any, int]] = []
_adding = Lock()

FIRST_PAGE = ctypes.addressof(_pages[0])
"""The first page has no slots, so kernels pay nothing until some memory is registered."""


def register_memory(address: int, size: int) -> Callable[[], None]:
    """Let kernels access `size` bytes.

    Returns a function to call once, before the memory is freed.
    """
    with _adding:
        if not _free:
            _pages.append(page := _Page(0, _SLOTS))
            _pages[-2][0] = ctypes.addressof(page)
            _free.extend((page, 2 + 2 * slot) for slot in reversed(range(_SLOTS)))
        page, index = _free.pop()
    page[index : index + 2] = address, address + size

    def unregister() -> None:
        page[index : index + 2] = 0, 0
        _free.append((page, index))

    return unregister
