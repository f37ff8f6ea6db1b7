"""CuTe DSL's further options of decorators, calls and launches."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import cute
from cute.compiler import CompiledFunction
from cute.compiler.decorators import JitFunction
from cute.compiler.launcher import KernelLauncher
from cute.errors import ArgumentError

__all__ = ["jit", "kernel"]

_LAUNCH_HINTS = (
    "fallback_cluster",
    "hint_smem_base_uniform",
    "max_number_threads",
    "preferred_smem_carveout",
    "smem_merge_branch_allocs",
)


def _always_rewriting(decorator: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(decorator)
    def decorate(*args: Any, preprocessor: bool = True, **kwargs: Any) -> Any:
        if not preprocessor:
            raise ArgumentError(
                "the control flow of a decorated function is always rewritten",
                fix="call a plain function from it, whose loops and branches stay Python's.",
            )
        return decorator(*args, **kwargs)

    return decorate


jit, kernel = _always_rewriting(cute.jit), _always_rewriting(cute.kernel)
_launch, _call_slow = KernelLauncher.launch, JitFunction._call_slow


@wraps(_launch)
def _launch_with_hints(self: KernelLauncher, **options: Any) -> None:
    """Drop the launch hints, none of which changes what a kernel computes."""
    _launch(self, **{name: each for name, each in options.items() if name not in _LAUNCH_HINTS})


def _call_uncached(self: JitFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "no_cache" not in self.signature.parameters and kwargs.pop("no_cache", False):
        self._compiled.clear()
    return _call_slow(self, args, kwargs)


MEMBERS: dict[type, dict[str, Any]] = {
    KernelLauncher: {"launch": _launch_with_hints},
    JitFunction: {"_call_slow": _call_uncached},
    CompiledFunction: {
        f"__{name}__": getattr(CompiledFunction, name) for name in ("cubin", "mlir", "ptx")
    },
}
