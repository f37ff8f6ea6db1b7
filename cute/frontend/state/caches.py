"""Looking into the caches of `functools.cache` and `functools.lru_cache`."""

from __future__ import annotations

import gc
from functools import cache
from typing import Any

CachedFunction = type(cache(len))


def entries(function: Any) -> dict[Any, Any]:
    """The results that it keeps, by key. Only the garbage collector's interface shows them."""
    held = gc.get_referents(function)
    table = [each for each in held if type(each) is dict and each is not vars(function)][-1]
    if function.cache_parameters()["maxsize"] is None:
        return dict(table)
    # A bounded cache first lists its entries, each as a key followed by its result.
    listed = [each for each in held if not _is_entry_class(each)]
    start = next((at for at, each in enumerate(listed) if each is not type(function)), 0)
    pairs = listed[start : start + 2 * len(table)]
    return dict(zip(pairs[::2], pairs[1::2], strict=True))


def _is_entry_class(value: Any) -> bool:
    return isinstance(value, type) and value.__name__ == "_lru_list_elem"


def compute_again(function: Any, key: Any) -> Any:
    """Call the undecorated function with the arguments that `key` was made of."""
    parts = [*key] if type(key) is tuple else [key]
    # A key lists the positional arguments; a marker, and each name and value; and their types.
    marker = next((at for at, each in enumerate(parts) if type(each) is object), None)
    if function.cache_parameters()["typed"]:
        count = len(parts) // 2 if marker is None else marker + (len(parts) - 2 * marker - 1) // 3
        parts = parts[: len(parts) - count]
    named = [] if marker is None else parts[marker + 1 :]
    return function.__wrapped__(*parts[:marker], **dict(zip(named[::2], named[1::2], strict=True)))
