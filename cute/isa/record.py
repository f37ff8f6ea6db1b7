"""The base of the records that describe atoms, and their text in the dialect."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, ClassVar

from cute.core.numeric import DTYPES, NumericMeta
from cute.core.swizzle import Static
from cute.errors import ArgumentError
from cute.isa.target import Feature

_FAMILIES: dict[str, type[Record]] = {}
"""A subclass of `Record` registers itself here by naming its `family`."""


@dataclass(frozen=True)
class Record(Static):
    """One member of a family of instructions. It prints as ``family field=value ...``."""

    family: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "family" in vars(cls):
            _FAMILIES[cls.family] = cls

    @property
    def needs(self) -> Feature | None:
        """What a target must have for this instruction, if not all have it."""
        return None

    def check_supported(self, condition: bool, fix: str) -> None:
        if not condition:
            raise ArgumentError(f"there is no instruction `{self}`", fix=fix)

    def __str__(self) -> str:
        """A field with ``repr=False`` is left out while it has its default."""
        values = {field: getattr(self, field.name) for field in fields(self)}
        shown = {f.name: value for f, value in values.items() if f.repr or value != f.default}
        settings = (f"{name}={_text(value)}" for name, value in shown.items())
        return " ".join([self.family, *settings])


def _text(value: Any) -> str:
    return value.short_name if isinstance(value, NumericMeta) else str(value)


def _value(text: str) -> Any:
    words = {"True": True, "False": False, "None": None, **DTYPES}
    return int(text) if text.isdecimal() else words.get(text, text)


@lru_cache(maxsize=1024)
def parse_record(text: str) -> Any:
    family, *settings = text.split()
    pairs = (setting.split("=") for setting in settings)
    return _FAMILIES[family](**{name: _value(value) for name, value in pairs})
