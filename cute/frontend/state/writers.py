"""Which code may have written to a variable, attribute or item, judged from its bytecode.

A snapshot shows only that a place has changed. If another thread ran meanwhile, this tells that
thread's writes from those of the traced code.
"""

from __future__ import annotations

import dis
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from cute.frontend.state.mentions import names_in
from cute.frontend.state.snapshot import Globals, holds_users_data

_NAMED_STORES = frozenset(
    f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF")
)
_ITEM_STORES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_ITEM_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"}
    | {"popleft", "remove", "reverse", "rotate", "setdefault", "setitem", "sort", "update"}
)
_ATTRIBUTE_FUNCTIONS = frozenset({"setattr", "delattr", "vars", "globals", "__dict__", "bind"})


class Evidence(IntEnum):
    """How strongly some code suggests that it writes to a place."""

    NONE = 0
    POSSIBLE = 1
    NAMED = 2


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_inner(each)


@lru_cache(maxsize=1024)
def _stores_in(code: CodeType) -> tuple[frozenset[str], bool]:
    """The names that it assigns to, and whether it changes the items of any container."""
    instructions = [*dis.get_instructions(code)]
    names = frozenset(each.argval for each in instructions if each.opname in _NAMED_STORES)
    stores_items = any(each.opname in _ITEM_STORES for each in instructions)
    return names, stores_items or not _ITEM_METHODS.isdisjoint(code.co_names)


def _is_called_by_name(code: CodeType) -> bool:
    """Whether it is a method that runs only if other code names it, or only on a new object."""
    owner, _, name = code.co_qualname.rpartition(".")
    is_method = bool(owner) and not owner.endswith("<locals>")
    return is_method and (not name.startswith("__") or name in ("__init__", "__post_init__"))


class Code:
    """The code that may run: all that is `running`, and all `reached` except unused methods."""

    def __init__(self, reached: Iterable[CodeType], running: Iterable[CodeType] = ()) -> None:
        waiting = set(reached)
        found = {code for code in waiting if not _is_called_by_name(code)} | set(running)
        self.codes: list[CodeType] = []
        self.names: set[str] = set()
        """The variables, globals and attributes that it mentions."""
        while found:
            waiting -= found
            for code in found:
                self.codes += _with_inner(code)
                self.names.update(names_in(code), code.co_freevars, code.co_varnames)
            found = {code for code in waiting if code.co_name in self.names}

    def writes(self, key: Any, *, is_item: bool) -> Evidence:
        """Whether it writes to the item, variable or attribute that `key` names."""
        found = Evidence.NONE
        for code in self.codes:
            names, stores_items = _stores_in(code)
            is_possible = (
                stores_items if is_item else not _ATTRIBUTE_FUNCTIONS.isdisjoint(code.co_names)
            )
            is_literal = is_possible and type(key) is str and key in code.co_consts
            if is_literal or (not is_item and key in names):
                return Evidence.NAMED
            found = max(found, Evidence(is_possible))
        return found


def _cpu_time(thread: threading.Thread) -> int | None:
    """None if the thread has ended, or if the system does not say."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:  # Linux's clock for one thread. `pthread_getcpuclockid` can crash if that has ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class OtherThreads:
    """Tells what the process's other threads have been running since this object was made."""

    def __init__(self) -> None:
        self._started = {
            thread: (_cpu_time(thread), _activity(thread)) for thread in self._threads()
        }

    @staticmethod
    def _threads() -> list[threading.Thread]:
        if threading.active_count() == 1:
            return []
        return [each for each in threading.enumerate() if each.ident != threading.get_ident()]

    def activity(self) -> tuple[list[tuple[str, Any]], list[CodeType]]:
        """For the threads that have run: the objects their user code can name, and that code."""
        seen: list[Any] = []
        for thread in {*self._started, *self._threads()}:
            before, earlier = self._started.get(thread, (None, []))
            if before is None or before != _cpu_time(thread):
                seen += [*earlier, *_activity(thread)]
        frames = [each for each in seen if isinstance(each, FrameType)]
        roots = [("", each) for each in seen if not isinstance(each, FrameType)]
        for frame in frames:
            roots += [*frame.f_locals.items()]
            roots.append(("", Globals(frame.f_globals, names_in(frame.f_code))))
        return roots, [frame.f_code for frame in frames]


def _activity(thread: threading.Thread) -> list[Any]:
    """The frames of user code that it is in, and the user function that it was started with."""
    stack = _stack(sys._current_frames().get(thread.ident or 0))
    found: list[Any] = [f for f in stack if holds_users_data(f.f_globals.get("__name__") or "")]
    target = getattr(thread, "_target", None) or getattr(thread, "function", thread.run)
    if holds_users_data(getattr(target, "__module__", None) or "builtins"):
        found += [target, getattr(thread, "_args", ())]
    return found
