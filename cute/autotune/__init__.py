"""Choosing the fastest of a jit function's configurations. Calling this module is the decorator."""

import sys
from types import ModuleType

from cute.autotune import decorator
from cute.autotune.decorator import TunedFunction
from cute.autotune.report import Report, Trial
from cute.errors import ArgumentError
from cute.tracebacks import entry_point

__all__ = ["Report", "Trial", "TunedFunction"]


class _CallableModule(ModuleType):
    """Makes `cute.autotune` callable. Importing this package would overwrite a plain function."""

    __call__ = staticmethod(entry_point(decorator.autotune, ArgumentError))


sys.modules[__name__].__class__ = _CallableModule
