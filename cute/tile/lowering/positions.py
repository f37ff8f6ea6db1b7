"""Conditions on the position of each of a thread's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.tile.ir.register_layout import RegisterLayout


def by_position(
    layout: RegisterLayout, axis: int, thread: Any, test: Callable[[Any], Any]
) -> list[Any]:
    """`test` of each value's coordinate along `axis`: a `bool` where all threads agree on it."""
    table, known = layout.table(lambda t, v: test(layout(t, v)[axis])), dict[bytes, Any]()

    def answer(value: int) -> Any:
        if (column := table[:, value]).all() or not column.any():
            return bool(column[0])
        if (key := column.tobytes()) not in known:
            known[key] = test(layout(thread, value)[axis])
        return known[key]

    return list(map(answer, range(layout.size)))
