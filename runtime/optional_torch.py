"""PyTorch, or None if it is not installed. TVM-FFI imports it anyway.

Code that `torch.compile` traces cannot look it up in `sys.modules`: Dynamo would go through all of
that dict, and fail if a module were imported meanwhile.
"""

from contextlib import suppress
from importlib import import_module
from typing import Any

torch: Any = None
with suppress(ImportError):
    torch = import_module("torch")
