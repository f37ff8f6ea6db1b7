"""Telling the user's own code from installed code, and from this package's."""

from __future__ import annotations

import sys

from cute.errors import is_library_module, module_of
from cute.frontend.state.snapshot import is_installed

STATELESS_PACKAGES = frozenset(
    """abc binascii bisect builtins cmath collections copy enum fractions functools hashlib heapq
    itertools json math ml_dtypes mlir numbers operator re sre stat statistics string struct
    textwrap types typing unicodedata warnings weakref zlib""".split()  # noqa: SIM905
)
"""What their functions return depends on their arguments alone."""


def package_of(module: object) -> str:
    """The top-level package of a module's name. A C module, such as `_json`, counts as `json`."""
    return module.partition(".")[0].lstrip("_") if isinstance(module, str) else ""


def is_users(module: str | None, file: str | None) -> bool:
    if is_library_module(module or "") or file is None:
        return False
    return not (is_installed(module or "", file) or file.startswith("<frozen "))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(module_of(kind))
    file = getattr(module, "__file__", "" if kind.__module__ == "__main__" else None)
    return is_users(module_of(kind), file)


def may_have_state(module: object) -> bool:
    """Whether the code of this installed module may read a setting, a clock or a file."""
    is_ours = isinstance(module, str) and is_library_module(module)
    return not is_ours and package_of(module) not in STATELESS_PACKAGES
