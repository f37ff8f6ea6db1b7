"""Mutable objects whose contents cannot be carried: iterators, buffers, random generators.

Their contents cannot hold run-time values. A `Watch` notices that one has changed, so that the loop
which changed it can be unrolled, or else refused.
"""

from __future__ import annotations

import array
import ctypes
import gc
import io
import mmap
import queue
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping, MutableSet
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from operator import is_
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, ClassVar

from cute.errors import is_library_module, module_of

MAX_COPIED_BYTES = 1 << 20
"""A larger buffer is not copied at each branch and loop. It gets one checksum for each compile."""

_UNSET: Any = object()
_C_DATA = ctypes.Array.__mro__[1]
_OBJECT_HEADER = object.__basicsize__


class Watch:
    """Remembers the state of one object. A subclass says how to read and restore that state."""

    noun: ClassVar[str]
    is_large = False

    def __init__(self, label: str, value: Any) -> None:
        self.label, self.value = label, value
        self.before = self.read()

    @staticmethod
    def held_by(value: Any) -> Iterable[Any]:
        """The other objects that code can reach through `value`."""
        return ()

    def read(self) -> Any:
        raise NotImplementedError

    def has_changed(self) -> bool:
        return bool(self.read() != self.before)

    def restore(self) -> None:
        """Put the state back, as far as that is possible. `has_changed` tells whether it was."""


class Same:
    """Some objects, compared by identity. They are kept alive, so that no address is reused."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = tuple(items)

    def __eq__(self, other: Any) -> bool:
        return len(self.items) == len(other.items) and all(map(is_, self.items, other.items))


class IteratorWatch(Watch):
    """An iterator that is written in C, or a generator. Neither can be rewound."""

    noun = "iterator"

    @staticmethod
    def held_by(value: Any) -> Iterable[Any]:
        return [each for each in gc.get_referents(value) if not isinstance(each, FrameType)]

    def read(self) -> Any:
        value = self.value
        if isinstance(value, GeneratorType):
            return value.gi_frame and value.gi_frame.f_lasti, Same(self.held_by(value))
        # No interface shows the position of every iterator, but its C struct holds it.
        struct = ctypes.string_at(id(value), type(value).__basicsize__)[_OBJECT_HEADER:]
        is_nditer = hasattr(type(value), "iterindex")  # Its position is behind a pointer.
        return struct, is_nditer and (value.finished or value.iterindex), Same(self.held_by(value))


class StreamWatch(Watch):
    """What is written to a file is output, like that of `print`. What is read from it is state."""

    noun = "stream"

    def read(self) -> Any:
        stream = self.value
        with suppress(OSError, ValueError):  # It is closed, or has no position.
            if isinstance(stream, io.StringIO | io.BytesIO):
                return stream.tell(), stream.getvalue()
            if not stream.writable():
                return stream.tell(), None
        return None

    def restore(self) -> None:
        with suppress(OSError, ValueError, TypeError):
            position, contents = self.before
            if contents is not None:
                self.value.truncate(self.value.seek(0))
                self.value.write(contents)
            self.value.seek(position)


class BufferWatch(Watch):
    noun = "buffer"

    def read(self) -> Any:
        with suppress(ValueError), memoryview(self.value) as view:  # It may have been closed.
            if view.readonly:
                return None
            self.is_large = view.nbytes > MAX_COPIED_BYTES and view.c_contiguous
            return zlib.crc32(view) if self.is_large else view.tobytes()
        return None

    def restore(self) -> None:
        with suppress(TypeError, ValueError, BufferError):
            if isinstance(self.value, array.array) and not self.is_large:
                self.value[:] = array.array(self.value.typecode, self.before)
            elif not self.is_large:
                is_resizable = isinstance(self.value, bytearray)
                (self.value if is_resizable else memoryview(self.value).cast("B"))[:] = self.before


class ArrayWatch(Watch):
    """A NumPy array, or one record of a structured array."""

    noun = "array"

    def __init__(self, label: str, value: Any) -> None:
        self.is_large = value.nbytes > MAX_COPIED_BYTES
        self._copy = None if self.is_large else self._plain(value).copy()
        super().__init__(label, value)

    @staticmethod
    def _plain(value: Any) -> Any:
        return sys.modules["numpy"].asarray(value)

    @staticmethod
    def held_by(value: Any) -> Iterable[Any]:
        return ArrayWatch._plain(value).flat if value.dtype == object else ()

    def read(self) -> Any:
        data = self._plain(self.value)
        if not self.is_large:
            return data.shape, data.tobytes()
        checksum, flags = 0, ["external_loop", "buffered", "refs_ok"]
        for chunk in sys.modules["numpy"].nditer(data, flags) if data.flags.writeable else ():
            checksum = zlib.crc32(chunk.tobytes(), checksum)
        return data.shape, checksum

    def restore(self) -> None:
        if self._copy is not None:
            with suppress(ValueError):  # Its shape has changed, or it has become read-only.
                self._plain(self.value)[...] = self._copy


class TorchTensorWatch(Watch):
    """A small CPU tensor is copied. For any other, PyTorch's version counter shows a change."""

    noun = "tensor"

    def read(self) -> Any:
        tensor, torch = self.value, sys.modules["torch"]
        with suppress(RuntimeError):  # It has no storage of its own.
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
                storage = tensor.untyped_storage()
                if storage.data_ptr() and storage.nbytes() <= MAX_COPIED_BYTES:
                    place = (storage.data_ptr(), storage.nbytes())
                    return (place, tensor.shape), ctypes.string_at(*place)
        return None, None if tensor.is_inference() else tensor._version

    def restore(self) -> None:
        memory, contents = self.before
        if memory is not None and memory == self.read()[0]:
            ctypes.memmove(memory[0][0], contents, len(contents))


class RandomWatch(Watch):
    """A random generator of Python, NumPy or PyTorch."""

    noun = "random generator"

    def __init__(self, label: str, value: Any) -> None:
        super().__init__(label, getattr(value, "bit_generator", value))
        self._saved = self._state()

    def _state(self) -> Any:
        source = self.value
        if isinstance(source, random.Random):
            return source.getstate()
        if hasattr(source, "manual_seed"):
            return source.get_state()
        return source.get_state(legacy=False) if hasattr(source, "get_state") else source.state

    def read(self) -> Any:
        return _comparable(self._state())

    def restore(self) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(self._saved)
        elif hasattr(self.value, "set_state"):
            self.value.set_state(self._saved)
        else:
            self.value.state = self._saved


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(part) for key, part in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


class ContextWatch(Watch):
    noun = "context variable"

    @staticmethod
    def held_by(value: Any) -> Iterable[Any]:
        with suppress(LookupError):
            return (value.get(),)
        return ()

    def read(self) -> Any:
        return Same(self.held_by(self.value))

    def restore(self) -> None:
        for each in self.before.items:
            self.value.set(each)


class CollectionWatch(Watch):
    """A container of the standard library that is not a list, dict, set or deque."""

    noun = "container"

    @staticmethod
    def held_by(value: Any) -> Iterable[Any]:
        if isinstance(value, queue.Queue):
            return [*copy(value.queue)]
        if isinstance(value, queue.SimpleQueue):
            return range(value.qsize())
        return [*value, *value.values()] if isinstance(value, MutableMapping) else [*value]

    def read(self) -> Any:
        items = [*self.held_by(self.value)]
        plain = [each for each in items if type(each) in (str, int)]
        return plain, Same(each for each in items if type(each) not in (str, int))


class MembersWatch(Watch):
    """The attributes of a class or a module of an installed package. They are not looked into."""

    noun = "class or module"

    def __init__(self, label: str, value: Any, names: Iterable[str]) -> None:
        self._names = [name for name in names if name in vars(value)]
        super().__init__(label, value)

    def read(self) -> Any:
        return Same(vars(self.value).get(name, _UNSET) for name in self._names)

    def restore(self) -> None:
        for name, member in zip(self._names, self.before.items, strict=True):
            if vars(self.value).get(name, _UNSET) is not member:
                setattr(self.value, name, member)


class AttributesWatch(Watch):
    """The attributes of an array, or of an object of the standard library.

    Such an object fills private caches as it is used, so only its first attributes are compared,
    and those that are public.
    """

    noun = "object"

    def __init__(self, label: str, value: Any) -> None:
        self._first = dict(vars(value))
        super().__init__(label, value)

    @staticmethod
    def held_by(value: Any) -> Iterable[Any]:
        if module_of(type(value)).partition(".")[0] in sys.stdlib_module_names:
            return ()  # They can reach most of the process.
        has_gradient = getattr(value, "is_leaf", False)
        held = [*vars(value).values()] if hasattr(value, "__dlpack__") else []
        return [*held, value.grad if has_gradient else None]

    def _attributes(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self.value).items() if k in self._first or k[:1] != "_"}

    def read(self) -> Any:
        found = self._attributes().values()
        return Same(found), [len(each) for each in found if type(each) in (list, deque)]

    def restore(self) -> None:
        for name in self._attributes().keys() - self._first.keys():
            del vars(self.value)[name]
        vars(self.value).update(self._first)


class SettingWatch(Watch):
    """A setting of an installed package. `value` is the pair of its getter and its setter."""

    noun = "setting"

    def read(self) -> Any:
        with suppress(Exception):  # The getter may need arguments.
            if type(found := self.value[0]()).__name__ in ("bool", "int", "str", "dtype", "device"):
                return found
        return None

    def restore(self) -> None:
        self.value[1](self.before)


def settings_of(module: ModuleType, names: Iterable[str]) -> Iterator[SettingWatch]:
    """A watch for each `set_x` among `names`, if the module also has a `get_x` or an `is_x`."""
    members = vars(module)
    for name in (x.removeprefix("set_") for x in names if x.startswith("set_") and x in members):
        if getter := members.get(f"get_{name}") or members.get(f"is_{name}"):
            yield SettingWatch(name, (getter, members[f"set_{name}"]))


_FOREIGN: dict[tuple[str, str], type[Watch]] = {
    ("numpy", "ndarray"): ArrayWatch,
    ("numpy", "void"): ArrayWatch,
    ("numpy", "Generator"): RandomWatch,
    ("numpy", "RandomState"): RandomWatch,
    ("numpy", "BitGenerator"): RandomWatch,
    ("torch", "Tensor"): TorchTensorWatch,
    ("torch", "Generator"): RandomWatch,
}
"""By package and name, so that neither package has to be imported."""

_WATCHES: dict[type, type[Watch] | None] = dict.fromkeys(
    (tuple, list, dict, set, type, CellType, FunctionType, MethodType, ModuleType)
)
"""It starts with the commonest types, as a first test against an abstract class is slow."""


def watch_for(kind: type) -> type[Watch] | None:
    """What watches the instances of `kind`, if they have state outside of their attributes."""
    if kind in _WATCHES:
        return _WATCHES[kind]
    found = _choose(kind)
    if is_library_module(module_of(kind)) or kind.__module__ == "builtins":
        _WATCHES[kind] = found  # Caching a user's class would keep it alive.
    return found


def _choose(kind: type) -> type[Watch] | None:
    for base in kind.__mro__:
        if found := _FOREIGN.get((module_of(base).partition(".")[0], base.__name__)):
            return found
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else RandomWatch
    if issubclass(kind, (bytearray, memoryview, array.array, mmap.mmap, _C_DATA)):
        return BufferWatch
    if module_of(kind).startswith("cute.") and is_library_module(module_of(kind)):
        return None  # It has none of the abstract bases below.
    if issubclass(kind, io.IOBase):
        return StreamWatch
    if issubclass(kind, ContextVar):
        return ContextWatch
    if issubclass(kind, Iterator):  # One that is written in Python has attributes to carry.
        return None if hasattr(kind.__next__, "__code__") else IteratorWatch
    if issubclass(kind, queue.Queue | queue.SimpleQueue):
        return CollectionWatch
    is_collection = issubclass(kind, MutableMapping | MutableSet)
    is_other = kind.__module__ in ("configparser", "os", "weakref", "_weakrefset")
    return CollectionWatch if is_collection and is_other else None


def default_generators(module: str, names: Iterable[str]) -> list[Any]:
    """The random generators that code which mentions `names` may use through `module`."""
    if module == "random":
        return [random.random.__self__]  # type: ignore[attr-defined]
    if module == "numpy.random" or (module == "numpy" and "random" in names):
        return [sys.modules["numpy"].random.random.__self__]
    draws = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson")
    if module == "torch" and any(name.startswith(draws) for name in names):
        return [sys.modules["torch"].default_generator]
    return []
