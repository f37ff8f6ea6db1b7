"""The call cache: the fast path for a call that is like an earlier one.

It skips classifying the arguments and fingerprinting Python's state. Instead, a generated function
computes a key from a few properties of the arguments, and `Guards` reread the state.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from cute.compiler.variants import ALIGNMENT, Variant
from cute.dialects.ir.builder import is_building
from cute.dialects.ir.types import StreamType
from cute.executor import is_checking
from cute.frontend.dependencies.guards import Guards
from cute.frontend.parameters import Constant, Fields, Group, Parameter, Passed
from cute.frontend.traceable import FunctionWrapper
from cute.runtime import calling, dlpack, driver
from cute.runtime.arguments import TensorArgument
from cute.tracebacks import hide_outer_frames

_MAX_ENTRIES = 1024
_MAX_STRUCTURES = 8
"""How many shapes of nested containers and dataclasses are cached for the same argument types."""
_MAX_VALUES = 256
"""A call with more values than this, counting containers and their items, is not cached."""

# Each is a Python expression for the key of the value `{0}`.
_ARRAY_KEYS = {
    "torch": "{0}.dtype, {0}.shape, {0}.stride(), {0}.get_device(), {0}.is_neg()",
    "numpy": "{0}.dtype, {0}.shape, {0}.strides",
    "cupy": "{0}.dtype, {0}.shape, {0}.strides, {0}.device.id",
}
_INT_KEY = "{0} >> 31 in (0, -1), {0} >> 63"
_ADDRESSES = {"torch": "{0}.data_ptr()", "numpy": "{0}.ctypes.data", "cupy": "{0}.data.ptr"}


def _key_template(parameter: Parameter, value: Any) -> str | None:
    """An expression that is equal for two values of this class only if they compile alike."""
    if isinstance(parameter, Constant):
        return "repr({0})" if type(value) in (int, float, str) else "id({0})"
    if not isinstance(parameter, Passed):
        return None
    if dlpack.is_array(value):
        return _ARRAY_KEYS.get(dlpack.framework_of(value))
    if type(value) in (bool, float) or isinstance(parameter.kind, StreamType):
        return "None"
    return _INT_KEY if type(value) is int and value >> 63 in (0, -1) else None


def _is_plain_sequence(kind: type) -> bool:
    methods = ("__getitem__", "__iter__", "__len__")
    is_tuple = all(getattr(kind, name) is getattr(tuple, name) for name in methods)
    return kind is list or (is_tuple and not kind.__dictoffset__)


def _has_only_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) and not any(vars(x).get("__slots__") for x in kind.__mro__)


@lru_cache(maxsize=256)
def _compiled_lambda(count: int, body: str) -> CodeType:
    return compile(f"lambda {', '.join(f'x{i}' for i in range(count))}: {body}", "<cute>", "eval")


class _CallCode:
    """Generates Python for one call, whose given values are named `x0`, `x1`, and so on.

    The user's values never become source text. They are bound to names in `globals`.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.globals: dict[str, Any] = {"__name__": __name__}
        self.conditions: list[str] = []
        self.keys: list[str] = []
        self.passed: list[tuple[str, Any]] = []
        self.constants: list[Any] = []

    def bind(self, value: Any) -> str:
        self.globals[name := f"g{len(self.globals)}"] = value
        return name

    def add(self, parameter: Parameter, value: Any, path: str, *, is_default: bool) -> bool:
        """Add the argument that the expression `path` gives. False if it cannot be cached."""
        if len(self.globals) > _MAX_VALUES:
            return False
        if isinstance(parameter, Group):
            members = self._members(parameter, value, path)
            return members is not None and all(
                self._add_part(parameter.members[key], part, at, is_default=is_default)
                for key, (part, at) in members.items()
            )
        if isinstance(parameter, Passed) and isinstance(value, TensorArgument):
            self.keys.append(f"{path}.compiled_as()")
            return self._add_part(parameter, value.array, f"{path}.array", is_default=is_default)
        template = _key_template(parameter, value)
        if template is None or (is_default and dlpack.is_array(value)):
            return False
        self.keys.append(template.format(path))
        if isinstance(parameter, Passed):
            self.passed.append((path, value))
        else:
            self.constants.append(value)
        return True

    def _add_part(self, parameter: Parameter, value: Any, path: str, *, is_default: bool) -> bool:
        self.conditions.append(f"type({path}) is {self.bind(type(value))}")
        return self.add(parameter, value, path, is_default=is_default)

    def _members(self, group: Group, value: Any, path: str) -> dict[Any, tuple[Any, str]] | None:
        """Each member, and its expression. The conditions then hold for this structure alone.

        None if the container's class, with its length or keys, does not fix how it is taken apart.
        """
        kind, keys = type(value), (*group.members,)
        if group.container is not kind:
            return None
        if type(group) is Fields and _has_only_dict(kind) and keys == (*vars(value),):
            self.conditions.append(f"(*{path}.__dict__,) == {self.bind(keys)}")
            return {x: (getattr(value, x), f"getattr({path}, {self.bind(x)})") for x in keys}
        if type(group) is not Group:
            return None
        if kind is dict and all(type(key) is str for key in keys):
            self.conditions.append(f"(*{path},) == {self.bind(keys)}")
            return {key: (value[key], f"{path}[{self.bind(key)}]") for key in keys}
        if _is_plain_sequence(kind):
            self.conditions.append(f"len({path}) == {len(value)}")
            return {index: (value[index], f"{path}[{index}]") for index in keys}
        return None

    def add_alignment(self) -> None:
        """The rest of what chooses a `Variant`, shapes and strides, is in the key already."""
        for path, value in self.passed:
            if dlpack.is_array(value):
                address = _ADDRESSES[dlpack.framework_of(value)].format(path)
                self.keys.append(f"not {address} % {ALIGNMENT}")
            elif type(value) is int:
                self.keys.append(f"not {path} % {ALIGNMENT}")

    def _function(self, body: str) -> Callable[..., Any]:
        function: Callable[..., Any] = eval(_compiled_lambda(self.count, body), self.globals)
        return function

    def key_function(self) -> Callable[..., Hashable]:
        """It returns None if the containers among its arguments have another structure."""
        key = f"({''.join(f'{each}, ' for each in self.keys)})"
        guard = " and ".join(self.conditions)
        return self._function(f"{key} if {guard} else None" if guard else key)

    def flatten_function(self) -> Callable[..., tuple[Any, ...]] | None:
        """It returns the host function's arguments. None if they are just the given values."""
        paths = [path for path, _ in self.passed]
        if paths == [f"x{index}" for index in range(self.count)]:
            return None
        return self._function(f"({''.join(f'{path}, ' for path in paths)})")


class _Entry(NamedTuple):
    """One cached call. `constants` keeps objects alive, so that their `id`s are not reused."""

    guards: Guards
    flatten: Callable[..., tuple[Any, ...]] | None
    run: Callable[..., Any]
    constants: object


_Table = tuple[Callable[..., Hashable], dict[Hashable, _Entry]]
"""A key function, and the entries by the keys that it gives."""


class CallCache:
    """The argument types and keywords of a call select the tables that are searched.

    `extra_key` takes a call's `args` and `kwargs`, and returns a further part of that selection.
    """

    def __init__(self, extra_key: Callable[[Any, Any], Hashable] | None = None) -> None:
        self.extra_key = extra_key
        self.tables: dict[Hashable, list[_Table]] = {}

    def clear(self) -> None:
        self.tables = {}

    def add(
        self,
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        parameters: dict[str, Parameter],
        variant: Variant,
        guards: Guards,
        extra: Hashable = None,
    ) -> None:
        """Cache a call that has run, if it is of a kind that can be. `extra` is its `extra_key`."""
        values, declared = (*args, *kwargs.values()), signature.parameters
        names = [*list(declared)[: len(args)], *kwargs]
        is_variadic = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in declared.values())
        if is_variadic or variant.compiled._program.trace.argument_changes:
            return
        code = _CallCode(len(values))
        for name, each in declared.items():
            if name in names:
                value, path = values[index := names.index(name)], f"x{index}"
            else:
                value, path = each.default, code.bind(each.default)
            if not code.add(parameters[name], value, path, is_default=name not in names):
                return
        if variant.depends_on_alignment:
            code.add_alignment()
        if variant.depends_on_checker:
            guards, on_state = Guards(), guards
            guards.extend(on_state)
            guards.add(is_checking)
        selector: Hashable = (*map(type, values), *kwargs)
        entries, key = self._entries_for(
            (selector, extra) if self.extra_key else selector, code, values
        )
        run = variant.runner_for([value for _, value in code.passed])
        entries[key] = _Entry(guards, code.flatten_function(), run, code.constants)

    def _entries_for(
        self, selector: Hashable, code: _CallCode, values: tuple[Any, ...]
    ) -> tuple[dict[Hashable, _Entry], Hashable]:
        """The table that a call belongs in, with space for one more entry, and its key there."""
        if len(self.tables) >= _MAX_ENTRIES:
            self.clear()
        key_of, tables = code.key_function(), self.tables.get(selector, [])
        key = key_of(*values)
        for known, entries in tables:
            if known.__code__ == key_of.__code__ and known(*values) == key:
                if len(entries) >= _MAX_ENTRIES:
                    entries.clear()
                return entries, key
        entries = {}
        self.tables[selector] = [(key_of, entries), *tables][:_MAX_STRUCTURES]
        return entries, key


def hidden_from_dynamo(function: Callable[..., Any]) -> Any:
    """Under ``torch.compile`` this breaks the graph, so that the compiler is not itself traced."""
    dynamo = None if is_building() else sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if hasattr(dynamo, "disable") and dynamo else function


class CachedCallable(FunctionWrapper):
    """The base of jit and tuned functions. A call tries the call cache, and then `_call_slow`."""

    _call_cache: CallCache

    def _call_slow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _call_uncached(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with nullcontext() if is_building() else driver.relaxed_capture():
            return self._call_slow(args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # This is all one function, to keep the overhead of a cached call low.
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            if not is_building():
                cache = self._call_cache
                selector: Hashable = (*map(type, values), *kwargs)
                if cache.extra_key:
                    selector = selector, cache.extra_key(args, kwargs)
                for key_of, entries in cache.tables.get(selector, ()):
                    try:
                        entry = entries.get(key_of(*values))
                    except RuntimeError:  # A sparse tensor has no strides.
                        break
                    if entry and entry.guards.is_unchanged():
                        try:
                            return entry.run(*(entry.flatten(*values) if entry.flatten else values))
                        except calling.ARGUMENT_ERRORS as error:
                            raise calling.as_cute_error(error) from None
            return hidden_from_dynamo(self._call_uncached)(args, kwargs)
        except Exception as error:  # As `entry_point` does, which would slow each call.
            hide_outer_frames(error)
            raise
