"""Running programs that were written for NVIDIA's CuTe DSL."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from cute.compat import child_processes
from cute.compat.finder import Finder, UserPackageFinder
from cute.errors import ToolchainError
from cute.runtime import driver

__all__ = ["install"]


def install(*, cpu: bool = False) -> None:
    """Make ``import cutlass`` resolve to this package, in this process and in those that it starts.

    A second call does nothing. Functions marked with `cute.jit` or `cute.kernel` of this package
    mean what they did before.

    Args:
        cpu: Emulate an H100 on the CPU: what the program puts on the GPU through torch stays in the
            CPU's memory, and its kernels run there.

    Raises:
        ToolchainError: If another `cutlass` is already imported.
    """
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        _add_alias()
    if cpu and not driver.is_hidden():
        driver.hide()
        child_processes.start_with(partial(install, cpu=True))
        child_processes.keep_on_cpu()
        if find_spec("cuda") and find_spec("cuda.bindings"):
            import_module("cute.compat.driver_on_cpu").redirect()
        if find_spec("torch"):
            import_module("cute.compat.torch_on_cpu").redirect()


def _add_alias() -> None:
    if other := next((name for name in sys.modules if name.partition(".")[0] == "cutlass"), None):
        raise ToolchainError(
            f"another package is already imported as `{other}`, and the two cannot be mixed",
            fix="call cute.compat.install() before anything imports cutlass, or use `cute run`.",
        )
    sys.meta_path.insert(0, Finder())
    sys.meta_path.append(UserPackageFinder())
    child_processes.start_with(install)
    child_processes.add_to_path()
