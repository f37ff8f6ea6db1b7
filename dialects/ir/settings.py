"""What a module says about how it is to be compiled. It is in the text, as the program is."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from cute.dialects.ir.builder import attribute_of
from cute.dialects.ir.context import new_context, parse_module

_ATTRIBUTE = "cute.settings"


@dataclass(frozen=True)
class Settings:
    """A failed check in a kernel does what `assertions` says: "report", "trap" or "ignore"."""

    opt_level: int = 3
    line_info: bool = False
    assertions: str = "trap"
    contract: bool = True

    def write_to(self, module: Any) -> None:
        if self != Settings():
            module.operation.attributes[_ATTRIBUTE] = attribute_of(json.dumps(asdict(self)))

    @classmethod
    def of(cls, module: Any) -> Settings:
        attributes = module.operation.attributes
        return (
            cls(**json.loads(attributes[_ATTRIBUTE].value)) if _ATTRIBUTE in attributes else cls()
        )

    @classmethod
    def in_text(cls, text: str) -> Settings:
        with new_context():
            return cls.of(parse_module(text))
