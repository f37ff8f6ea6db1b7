"""Following a trace into installed code, to find the settings, clocks and files that it reads.

A profile function sees every call, which slows the trace. So it is used only for a program whose
fingerprint has met installed code, or an object with hidden state.
"""

from __future__ import annotations

import dis
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any

from cute.errors import is_library_module, module_of
from cute.frontend.dependencies import contents
from cute.frontend.dependencies.guards import Guards
from cute.frontend.dependencies.name_uses import uses_in
from cute.frontend.dependencies.origins import is_users, may_have_state, package_of
from cute.frontend.rewriting.nodes import CONSTRUCTS
from cute.frontend.state.snapshot import ABSENT

_DEPENDENCIES = {*map(package_of, sys.stdlib_module_names), "ml_dtypes", "numpy", "torch"}
"""The packages that the tracer calls for purposes of its own."""

_RANDOM = re.compile(r"rand|seed|dropout|bernoulli|multinomial|poisson|^normal|(uniform|tial)_$")
_GETTER = re.compile(r"(_cuda)?_?(get|is|has|are)")
_VOLATILE = {"__subclasses__", "fromfile", "from_file", "input", "locked", "open", "tofile"}
_HARMLESS = frozenset(
    """_getframe _getframemodulename _get_device_properties _has_torch_function
    _has_torch_function_unary _has_torch_function_variadic _make_extobj _set_grad_enabled
    acquire_lock allocate_lock copy_context exc_info fspath get_ident intern release_lock
    _path_normpath""".split()  # noqa: SIM905
)
_VALUE_CLASSES = frozenset({"Context", "Decimal", "HASH", "RLock", "lock", "timedelta"})


def _home_of(function: Any) -> tuple[str, type | None]:
    """The package that defines a C function, and the class if it is a method."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        return package_of(function.__module__ or getattr(owner, "__name__", "builtins")), None
    bases = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
    kind = next((base for base in bases if function.__name__ in vars(base)), None)
    return package_of(module_of(kind) if kind else function.__module__), kind


def _passes_arguments(frame: FrameType) -> bool:
    """Whether the call that this frame is making may have any."""
    operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation] not in ("CALL", "PRECALL") or count > 0


class Monitor:
    """What the program ran, and what it read through installed code.

    Attributes:
        guards: The values that were read, as they were before the trace could change them.
        is_volatile: Whether something was read that cannot be checked, such as a clock or a file.
        consumes: Whether an iterator or a random generator was advanced.
    """

    def __init__(self) -> None:
        self.guards, self.is_volatile, self.consumes = Guards(), False, False
        self.program: set[CodeType] = set()
        self.installed: set[CodeType] = set()
        self._guarded: set[object] = set()
        self._ignored_globals: set[int] = set()
        self._entered: dict[int, CodeType] = {}
        streams = (getattr(type(each), "write", None) for each in (sys.stdout, sys.stderr))
        self._printing = [getattr(write, "__code__", None) for write in streams]

    @contextmanager
    def active(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        resume = getattr(previous, "enable", None) or partial(sys.setprofile, previous)
        if not (previous is None or callable(previous) or hasattr(previous, "enable")):
            self.is_volatile = True  # A profiler that is written in C could not be put back.
            yield
            return
        ignored = self._ignored_globals

        def profile(frame: FrameType, event: str, function: Any) -> None:
            if id(frame.f_globals) not in ignored and event in ("call", "c_call"):
                self._on_call(frame, function)

        sys.setprofile(profile)
        try:
            yield
        finally:
            self.is_volatile |= sys.getprofile() is not profile
            resume()

    def guard(self, key: object, read: Callable[[], object]) -> None:
        """Require `read` to give at a later call what it gives now."""
        if key not in self._guarded:
            self._guarded.add(key)
            try:
                self.guards.add_equal(read, read())
            except Exception:  # It is unreadable, or the getter needs arguments.
                self.is_volatile = True

    def guard_setting(self, getter: Callable[[], object]) -> None:
        with suppress(Exception):
            if getter not in self._guarded and contents.is_constant(getter()):  # This is quicker.
                self._guarded.add(getter)
                self.guards.add(getter)
        self.guard(getter, lambda: contents.summary(getter()))

    def _on_call(self, frame: FrameType, function: Any) -> None:
        module = frame.f_globals.get("__name__") or ""
        if is_library_module(module) or package_of(module) == "mlir":
            self._ignored_globals.add(id(frame.f_globals))
        elif function is not None:
            if self._is_for_program(frame):
                self.note_c_function(function, has_arguments=_passes_arguments(frame))
                # Locks and imports ask for the thread too, but their results do not depend on it.
                is_own = is_users(module, frame.f_code.co_filename)
                if function is get_ident and (is_own or frame.f_code.co_name == "current_thread"):
                    self.guard(get_ident, get_ident)
        elif id(code := frame.f_code) not in self._entered and self._is_for_program(frame):
            if code.co_name == "__getattr__":
                self._note_computed_attribute(frame)
            elif code is logging.getLogger.__code__:
                name = frame.f_locals.get("name")
                self.guard((code, name), lambda: contents.summary(logging.getLogger(name)))
            else:
                self._entered[id(code)] = code
            is_own = is_users(module, code.co_filename)
            (self.program if is_own or CONSTRUCTS in code.co_freevars else self.installed).add(code)
            if not is_own:
                self._note_globals(frame, module)

    def _is_for_program(self, frame: FrameType | None) -> bool:
        """Whether the program led to this frame, and not the tracer or a `print`."""
        outermost = ""
        while frame is not None:
            module = frame.f_globals.get("__name__") or ""
            if frame.f_code in self._printing:
                return False
            if is_users(module, frame.f_code.co_filename):
                return True
            if not is_library_module(module):
                outermost = module
            # That module runs the program's own `in` and `==`.
            elif module != "cute.frontend.rewriting.comparisons":
                break
            frame = frame.f_back
        return package_of(outermost) not in _DEPENDENCIES

    def _note_computed_attribute(self, frame: FrameType) -> None:
        """PyTorch keeps settings in modules that have a `__getattr__` method."""
        code = frame.f_code
        if code.co_argcount == 2:
            owner, name = (frame.f_locals.get(each) for each in code.co_varnames[:2])
            if isinstance(owner, ModuleType) and isinstance(name, str):
                self.guard((id(owner), name), lambda: contents.summary(getattr(owner, name, None)))

    def _note_globals(self, frame: FrameType, module: str) -> None:
        """Guard the data that an installed function names, in its own module and in others."""
        if frame.f_code.co_qualname.startswith("_Environ."):
            self.guard(id(os.environ), contents.environment)
        if not may_have_state(module) or package_of(module) == "importlib":
            return
        uses = uses_in(frame.f_code)
        places = [(frame.f_globals, name) for name in uses.globals]
        for namespace, name in places:  # It grows as modules are found.
            value = namespace.get(name, ABSENT)
            if value is ABSENT or callable(value) or (id(namespace), name) in self._guarded:
                continue
            if isinstance(value, ModuleType):
                if namespace is frame.f_globals and may_have_state(value.__name__):
                    places += [(vars(value), each) for each in uses.attributes]
                continue
            self._guarded.add((id(namespace), name))
            self.guards.add(namespace.get, name, ABSENT)
            if package_of(module) not in _DEPENDENCIES:
                self._note_object(value)

    def _note_object(self, value: Any) -> None:
        if contents.is_consumed_by_use(value):
            self.is_volatile = True
        elif isinstance(value, list | dict | set) or contents.has_hidden_state(value):
            with suppress(contents.UnreadableError):  # A large registry is known by its identity.
                contents.summary(value)
                self.guard(id(value), contents.reader_of(value))

    def note_c_function(self, function: Any, *, has_arguments: bool) -> None:
        """A function that is not known to be pure, or to read a setting, may do anything."""
        name, (package, kind) = function.__name__, _home_of(function)
        if kind is ContextVar:
            self.guard(id(function.__self__), contents.reader_of(function.__self__))
        elif name in _VOLATILE:
            self.is_volatile = True
        elif name in _HARMLESS or not may_have_state(package):
            return
        elif package == "random" or (package in ("torch", "posix") and _RANDOM.search(name)):
            self.consumes = True
        elif kind is None and _GETTER.match(name) and package != "numpy":
            # Getters in `torch` itself, such as `is_floating_point`, take a tensor.
            is_of_tensor = function.__module__ == "torch" and not name.startswith("get_")
            if not is_of_tensor or name.endswith("enabled"):
                self.is_volatile |= has_arguments  # A profile function cannot see them.
                self.guard_setting(function)
        elif package == "numpy":
            if name == "_get_extobj_dict":
                self.guard_setting(function)
        elif package == "torch" and (kind or not re.search("set_|_set[A-Z]|cuda", name)):
            self.guard_setting(sys.modules["torch"].get_default_dtype)
        elif kind is None or kind.__name__ not in _VALUE_CLASSES:
            self.is_volatile = True
