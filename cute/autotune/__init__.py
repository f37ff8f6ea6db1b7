"""Choosing the fastest of a jit function's configurations. Calling this module is the decorator."""

import sys
from types import ModuleType

from cute.autotune import decorator
from cute.autotune.decorator import TunedFunction
from cute.autotune.report import Report, Trial

__all__ = ["Report", "Trial", "TunedFunction"]


class _CallableModule(ModuleType):
    """Importing a subpackage sets the attribute of that name, so no function could keep it."""

    __call__ = staticmethod(decorator.autotune)


sys.modules[__name__].__class__ = _CallableModule
