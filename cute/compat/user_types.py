"""Numeric types of a program's own, such as a complex number held in the bits of a `Float64`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute.core.numeric import DTYPES, Float, Integer, NumericMeta
from cute.dialects.ir.context import new_context
from cute.errors import ArgumentError

__all__ = ["FloatMeta", "IntegerMeta"]

_FROM_STORAGE = ("width", "exponent_width", "mantissa_width", "signed")


class _Family(type):
    """So that ``isinstance(Float32, FloatMeta)`` holds."""

    family: type

    def __instancecheck__(cls, kind: object) -> bool:
        return isinstance(kind, NumericMeta) and issubclass(kind, cls.family)


class _UserType(NumericMeta, metaclass=_Family):
    """The compiler sees only the builtin type `storage`. The class defines its own operators."""

    def __new__(
        mcs,
        name: str,
        bases: tuple[type, ...],
        members: dict[str, Any],
        width: int | None = None,
        mlir_type: Callable[[], Any] | None = None,
        signed: bool = True,
    ) -> Any:
        if mlir_type is None:  # A subclass of such a type.
            return super().__new__(mcs, name, bases, members)
        with new_context():
            text = str(mlir_type())
        storage = DTYPES.get(text if signed else text.replace("i", "u"))
        if not storage or storage.width != width or not issubclass(storage, mcs.family):
            raise ArgumentError(
                f"{name} cannot hold {width} bits in MLIR's {text}",
                fix=f"give the width and the `mlir_type` of a builtin {mcs.family} type.",
            )
        shared = {key: getattr(storage, key) for key in _FROM_STORAGE if hasattr(storage, key)}
        kind = super().__new__(mcs, name, bases, {**shared, **members, "storage": storage})
        kind.short_name = storage.short_name  # Set afterwards, or it would replace `storage`.
        return kind


class FloatMeta(_UserType):
    family = Float


class IntegerMeta(_UserType):
    family = Integer
