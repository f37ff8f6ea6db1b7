"""Names of CuTe DSL that this package lacks. They import, and fail when they are used."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from cute.errors import TraceError


class UnsupportedError(TraceError, AttributeError):
    @classmethod
    def of(cls, name: str) -> UnsupportedError:
        return cls(
            f"opencute does not have `{name}`",
            fix="check the spelling, and see what the migration page lists as missing.",
        )


class Unsupported(ModuleType):
    """A placeholder: valid as an annotation, default, key or base class. Other uses raise."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__all__ = ()  # Any attribute is another placeholder, so a walk must not ask for them.

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError.of(self.__name__)

    __call__ = __bool__ = __index__ = __iter__ = __enter__ = __exit__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _refuse
    __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = ModuleType.__hash__

    def __eq__(self, other: object) -> bool:
        """Comparing with a number raises, or ``x.width == 8`` would silently pick a branch."""
        return self._refuse() if isinstance(other, int | float) else self is other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return import_module(f"{self.__name__}.{name}")

    def __instancecheck__(self, instance: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type(self.__name__, (), {"__new__": self._refuse}),)

    def __or__(self, other: Any) -> Any:
        return other

    __ror__ = __or__

    def __getitem__(self, key: Any) -> Unsupported:
        return self

    def __repr__(self) -> str:
        return f"<{self.__name__}, which opencute does not have>"
