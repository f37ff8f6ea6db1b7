"""The names and the modules that some code mentions."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType

_BY_NAME = frozenset({"getattr", "globals", "hasattr", "setattr", "vars"})


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that it mentions. With ``getattr``, a string may be one."""
    names = [*code.co_names]
    for each in code.co_consts:
        if isinstance(each, CodeType):
            names += names_in(each)
        elif isinstance(each, str) and not _BY_NAME.isdisjoint(code.co_names):
            names.append(each)
    return tuple(dict.fromkeys(names))


@lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> frozenset[str]:
    """The modules that the code, or a function that it defines, imports."""
    inner = (imports_in(each) for each in code.co_consts if isinstance(each, CodeType))
    has_import = dis.opmap["IMPORT_NAME"] in code.co_code[::2]
    instructions = dis.get_instructions(code) if has_import else ()
    return frozenset(x.argval for x in instructions if x.opname == "IMPORT_NAME").union(*inner)
