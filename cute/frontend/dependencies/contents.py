"""Reading the state that an object keeps outside of its attributes, such as an array's elements."""

from __future__ import annotations

import ctypes
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from numbers import Number
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from cute.errors import Identity, module_of
from cute.frontend.dependencies.origins import may_have_state
from cute.frontend.state.caches import CachedFunction
from cute.frontend.state.snapshot import ABSENT
from cute.runtime import dlpack

MAX_COMPARED_BYTES = 1 << 20
"""Comparing a larger array at every call could take longer than tracing again."""

_MAX_OBJECTS, _MAX_DEPTH = 4096, 6
_SCALARS = (int, bool, str, bytes, type(None))
_WEAK_DICTS = (WeakKeyDictionary, WeakValueDictionary)
_SINGLETONS = {
    ("builtins", "bool"),
    ("builtins", "NoneType"),
    ("numpy", "ufunc"),
    *(("torch", name) for name in ("dtype", "layout", "memory_format")),
}


class UnreadableError(Exception):
    """The contents are too large to compare at every call, or are not in the host's memory."""


def is_consumed_by_use(value: Any) -> bool:
    """Whether it is an iterator, a file or a random generator, which each use advances."""
    kind = type(value)
    names = {f"{module_of(base).partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    generators = {"numpy.Generator", "numpy.RandomState", "numpy.BitGenerator", "torch.Generator"}
    return hasattr(kind, "__next__") or not names.isdisjoint(generators | {"random.Random"})


def _is_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def is_constant(value: Any) -> bool:
    """Whether it is one of the immutable singletons that programs often name, such as a dtype."""
    return (module_of(type(value)), type(value).__name__) in _SINGLETONS


def has_hidden_state(value: Any) -> bool:
    """Whether an object of an installed class can change while it stays the same object."""
    kind: Any = type(value)
    if is_constant(value):
        return False
    if dlpack.is_array(value) or is_consumed_by_use(value):
        return True
    if isinstance(value, ContextVar | threading.local | memoryview | CachedFunction):
        return True
    if isinstance(value, (*_WEAK_DICTS, WeakSet, BaseException)):
        return True
    if kind.__hash__ not in (None, object.__hash__):
        with suppress(TypeError):  # A record of a NumPy array has no hash, as it is a view.
            hash(value)
            return False  # It is a value, like a path.
    if isinstance(value, type | ModuleType) or (callable(value) and kind.__module__ == "builtins"):
        return False
    return _is_buffer(value) or may_have_state(module_of(kind))


def objects_in(value: Any) -> list[Any]:
    """The objects that one with hidden state holds for the program. They may change in turn."""
    if isinstance(value, ContextVar):
        return [value.get(None)]
    if isinstance(value, threading.local):
        return [*vars(value).values()]
    if isinstance(value, _WEAK_DICTS):
        return [*value.values()]
    is_numpy = dlpack.is_array(value) and dlpack.framework_of(value) == "numpy"
    return [*value.flat[:_MAX_OBJECTS]] if is_numpy and value.dtype == object else []


def array_attributes(array: Any, names: Iterable[str]) -> object:
    """A `summary` of what an array holds under these names, beside its elements."""
    own = getattr(array, "__dict__", {})
    found = [own.get(name, ABSENT) for name in names]
    if dlpack.framework_of(array) == "torch":
        has_gradient = "grad" in names and (array.is_leaf or array.retains_grad)
        found += [has_gradient and array.grad, "_version" in names and array._version]
    return summary(found)


def array_metadata(array: Any) -> object:
    """All that can be read of an array without reading its elements."""
    if dlpack.framework_of(array) != "torch":
        return [getattr(array, name, None) for name in ("shape", "dtype", "strides")]
    try:
        return array.shape, array.dtype, array.requires_grad, array.stride(), array.data_ptr()
    except RuntimeError:  # A sparse tensor has no strides.
        return array.shape, array.dtype


def _elements(array: Any) -> object:
    framework = dlpack.framework_of(array)
    if framework == "jax":  # Its arrays are immutable.
        return None
    is_on_host = framework == "numpy" or (framework == "torch" and array.is_cpu)
    if not is_on_host or array.nbytes > MAX_COMPARED_BYTES:
        raise UnreadableError
    if framework == "torch":
        flat = array.detach().reshape(-1).contiguous()
        return flat.view(sys.modules["torch"].uint8).numpy().tobytes()
    return summary(array.tolist()) if array.dtype.hasobject else array.tobytes()


def _bytes_of(buffer: Any) -> bytes:
    with memoryview(buffer) as view:
        if view.nbytes > MAX_COMPARED_BYTES:
            raise UnreadableError
        return view.tobytes()


def environment() -> object:
    """`os.environ` decodes each variable as it is read, which its own dict avoids."""
    return dict(getattr(os.environ, "_data", os.environ))


def _summary(value: Any, depth: int, counter: Iterator[int]) -> object:
    kind: Any = type(value)
    if next(counter) > _MAX_OBJECTS:
        raise UnreadableError
    if kind in _SCALARS:
        return kind, value
    if isinstance(value, Number) or (module_of(kind), kind.__name__) == ("decimal", "Context"):
        return kind, repr(value)
    if depth == _MAX_DEPTH:
        return Identity(value)
    inner = partial(_summary, depth=depth + 1, counter=counter)
    if isinstance(value, (dict, *_WEAK_DICTS)):
        return kind, [*map(inner, value)], [*map(inner, value.values())]
    if isinstance(value, tuple | list | deque | set | frozenset | WeakSet):
        return kind, [*map(inner, value)]
    if dlpack.is_array(value):
        return array_metadata(value), _elements(value)
    if isinstance(value, ContextVar):
        return inner(value.get(ABSENT))
    if isinstance(value, CachedFunction):
        return value.cache_info().currsize
    if isinstance(value, logging.Logger):  # Its attributes lead to every other logger.
        return value.getEffectiveLevel(), value.disabled, value.manager.disable
    if value is os.environ:
        return environment()
    if isinstance(value, BaseException):
        return Identity(value), inner((value.args, vars(value)))
    if isinstance(value, ctypes._Pointer):  # Nothing says how much of its memory is read.
        raise UnreadableError
    if _is_buffer(value):
        return _bytes_of(value)
    if isinstance(value, type | ModuleType) or callable(value):
        return Identity(value)
    if depth and is_consumed_by_use(value):
        raise UnreadableError
    attributes = getattr(value, "__dict__", None)
    if attributes is None or kind.__hash__ not in (None, object.__hash__):
        return (kind, value) if kind.__hash__ else Identity(value)
    return Identity(value), inner(attributes)


def summary(value: Any) -> object:
    """A copy of what `value` holds now, to compare with a later one.

    Raises:
        UnreadableError: No such copy can be made quickly.
    """
    try:
        return _summary(value, 0, count())
    except (RuntimeError, TypeError, ValueError) as error:  # As for a sparse or a fake tensor.
        raise UnreadableError from error


def reader_of(value: Any) -> Callable[[], object]:
    """A function that gives a `summary` of `value`, or something as good in less time."""
    if value is os.environ:
        return environment
    is_numpy = dlpack.is_array(value) and dlpack.framework_of(value) == "numpy"
    if is_numpy and not value.dtype.hasobject and value.nbytes <= MAX_COMPARED_BYTES:
        return lambda: (value.shape, value.dtype, value.strides, value.tobytes())
    return partial(summary, value)
