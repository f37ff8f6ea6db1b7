"""What copy and MMA atoms have in common."""

from __future__ import annotations

from typing import Any, TypeVar

from cute.core import tuples
from cute.core.display import Drawn
from cute.core.leaves import Leaf
from cute.errors import ArgumentError, LayoutError

_Expected = TypeVar("_Expected")


class Atom(Drawn):
    """One instruction, with the layouts that say which thread holds which value."""

    op: Any
    """The operation that the atom was made from."""


def expect(x: object, kind: type[_Expected], maker: str) -> _Expected:
    if not isinstance(x, kind):
        raise ArgumentError(
            f"expected a {kind.__name__}, got the {type(x).__name__} {x!r:.100}",
            fix=f"pass what {maker} returns.",
        )
    return x


def thread_index(index: Any, thread_count: int) -> Leaf:
    checked = tuples.as_int_tuple(index, "thread index")
    if isinstance(checked, tuple) or not tuples.is_inside(checked, thread_count):
        raise LayoutError(
            f"there is no thread {index} among {thread_count}",
            fix="pass one index, such as cute.arch.thread_idx()[0].",
        )
    return checked
