"""What the executor needs beyond the traced language: C's functions, structs and arrays.

Every parameter, result and field is a 64-bit word: an integer, or a `Pointer`'s address.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, TypeVar, get_type_hints

from cute.core.layout import Immutable
from cute.core.numeric import DType, Float32, Int64, Uint8, Uint32, select
from cute.core.swizzle import Static
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function
from cute.dialects.targets import machine
from cute.dialects.targets import native as c
from cute.dialects.targets.cpu import abi
from cute.frontend.rewriting.source import rewritten, sources_of

if TYPE_CHECKING:
    Word: TypeAlias = Any
else:
    Word = Int64

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Struct = TypeVar("_Struct", bound="Struct")

module: ContextVar[Module] = ContextVar("module")
_DEFINITIONS: dict[str, Callable[[], None]] = {}
_HOMES: dict[str, str] = {}
_POINTERS: dict[str, type[Pointer]] = {}


class Module(c.Native):
    def __init__(self) -> None:
        super().__init__()
        self.own |= _DEFINITIONS.keys()
        self.wanted: dict[str, None] = {}
        """The functions to define, in order."""
        self._variables: dict[str, Any] = {}

    def word(self, name: str, size: int = 8) -> Any:
        """The address of a global word, or of `size` bytes, which start as 0."""
        if name not in self._variables:
            self._variables[name] = self.variable(size)
        return self._variables[name]()


class Pointer(Immutable):
    """The address of something that takes `size` bytes."""

    __slots__ = ("address",)
    address: Any
    size: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        _POINTERS[cls.__name__] = cls

    def __init__(self, address: Any = 0) -> None:
        self._set(address=as_word(address))

    @property
    def exists(self) -> Any:
        return self.address != 0

    def at(self, index: Any) -> Self:
        return type(self)(self.address + Int64(index) * self.size)

    def __bool__(self) -> NoReturn:
        raise TypeError("test a pointer with `.exists`")


class String(Pointer):
    """A C string."""


class Array(Pointer):
    dtype: ClassVar[DType]

    def __getitem__(self, index: Any) -> Any:
        return c.load(self.at(index).address, self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        """A `TensorSSA` fills that many elements."""
        is_scalar = not hasattr(value, "shape")
        given = value.address if isinstance(value, Pointer) else value
        c.store(self.at(index).address, self.dtype(given) if is_scalar else value)

    def vector(self, index: Any, lanes: int) -> Any:
        return c.load(self.at(index).address, self.dtype, lanes)


class Words(Array):
    dtype, size = Int64, 8


class Registers(Array):
    dtype, size = Uint32, 4


class Bytes(Array):
    dtype, size = Uint8, 1


class Floats(Array):
    dtype, size = Float32, 4


class Struct(Pointer):
    """Its fields are read and assigned as attributes. A subclass adds its own at the end."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for field in vars(cls).copy().values():
            if isinstance(field, Field):
                field.offset, cls.size = cls.size, cls.size + field.size

    def __setattr__(self, name: str, value: Any) -> None:
        c.store(self.address_of(name), as_word(value))

    def address_of(self, name: str) -> Any:
        return self.address + getattr(type(self), name).offset

    @classmethod
    def on_stack(cls) -> Self:
        made = cls(c.stack(cls.size))
        clear(made, cls.size)
        return made


class Field:
    """A word. With a `kind`, or the name of one that is defined later, it is such a pointer."""

    size = 8

    def __init__(self, kind: type[Pointer] | str | None = None) -> None:
        self.kind, self.offset = kind, 0

    def __get__(self, instance: Struct | None, owner: type) -> Any:
        if instance is None:
            return self
        word = c.load(instance.address + self.offset, Int64)
        kind = _POINTERS[self.kind] if isinstance(self.kind, str) else self.kind
        return kind(word) if kind else word

    if TYPE_CHECKING:

        def __set__(self, instance: Struct, value: Any) -> None: ...


class Embedded(Field):
    """`count` structs or array elements, embedded in the struct instead of pointed to."""

    def __init__(self, kind: type[Pointer], count: int = 1) -> None:
        super().__init__(kind)
        self.element, self.size = kind, -(-kind.size * count // 8) * 8

    def __get__(self, instance: Struct | None, owner: type) -> Any:
        return self if instance is None else self.element(instance.address + self.offset)


def as_word(x: Any) -> Any:
    if isinstance(x, str):
        return module.get().string(x)
    return x.address if isinstance(x, Pointer | native) else Int64(x)


def inlined(function: _Function) -> _Function:
    """Trace `function` wherever it is called."""
    assert isinstance(function, FunctionType)
    return rewritten(function, sources_of(function))  # type: ignore[return-value]


class native(Static):
    """Compile a function once. Its annotations say which of its words are pointers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.symbol = function, abi.PREFIX + function.__name__
        self._kinds = get_type_hints(function)
        self._result = self._kinds.pop("return")
        _DEFINITIONS[self.symbol], _HOMES[self.symbol] = self._define, function.__module__

    @property
    def address(self) -> Any:
        module.get().wanted[self.symbol] = None
        return module.get().address_of(self.symbol)

    def __call__(self, *arguments: Any) -> Any:
        assert len(arguments) == len(self._kinds), self.symbol
        module.get().wanted[self.symbol] = None
        word = libc(self.symbol, *arguments)
        return self._result(word) if issubclass(self._result, Pointer) else word

    def _define(self) -> None:
        # As in a kernel, a division is not checked.
        types, function = ["i64"] * len(self._kinds), Function(is_kernel=True)
        with module.get().define(self.symbol, types, "i64", function) as words:
            given = zip(self._kinds.values(), words, strict=True)
            result = inlined(self._function)(*(kind(scalar(word, Int64)) for kind, word in given))
            returned = value_of(as_word(0 if result is None else result), Int64)
            module.get().builder.operation("llvm.return", (), [returned])


def in_assembly(name: str, parameters: int, text: str) -> Callable[..., None]:
    _DEFINITIONS[name] = lambda: module.get().define_in_assembly(name, parameters, text)

    def call(*arguments: Any) -> None:
        module.get().wanted[name] = None
        libc(name, *arguments, result="void")

    return call


def libc(name: str, *arguments: Any, result: str = "i64") -> Any:
    """Call a function whose parameters are all integers or pointers."""
    return module.get().call(name, *map(as_word, arguments), result=result)


def fill(start: Any, byte: int, size: Any) -> None:
    libc("memset", start, byte, size)


def clear(start: Any, size: Any) -> None:
    fill(start, 0, size)


def unravel(index: Any, extents: Words, into: Words) -> None:
    """The position of `index` among three extents, of which the first varies fastest."""
    into[0], rest = index % extents[0], index // extents[0]
    into[1], into[2] = rest % extents[1], rest // extents[1]


def pick(key: Any, options: dict[Any, Any], otherwise: Any = 0) -> Any:
    """``options.get(key, otherwise)``, as a word."""
    chosen = as_word(otherwise)
    for each, option in options.items():
        chosen = select(key == each, as_word(option), chosen)
    return chosen


@native
def fetch_and_add(address: Word, step: Word) -> Word:
    old = c.load(address, Int64)
    while (found := c.compare_and_swap(address, old, old + step)) != old:
        old = found
    return old


def defined_functions() -> dict[str, str]:
    """The symbol of each function so far, with the Python module that defines it."""
    return {symbol: _HOMES.get(symbol, "") for symbol in _DEFINITIONS}


def compile_all(finish: Callable[[], bytes], roots: Iterable[str]) -> bytes:
    """Build a module of `roots` and their callees, and return ``finish()``."""
    with machine.new_module():
        module.set(made := Module())
        made.wanted, done = dict.fromkeys(roots), 0
        while pending := list(made.wanted)[done:]:
            for symbol in pending:
                _DEFINITIONS[symbol]()
            done += len(pending)
        return finish()
