"""The alias's `jit`, `kernel` and `compile`. Only marked functions follow its conventions."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

from cute.compat import events
from cute.compat.arguments import CONVENTIONS
from cute.compat.experimental.arrays import Array
from cute.compat.targets import chosen_arch
from cute.compiler import CompiledFunction, GPUArch, ahead_of_time, decorators, launcher
from cute.compiler.options import Options
from cute.core.tensor import Tensor
from cute.errors import ArgumentError

__all__ = ["compile", "jit", "kernel"]

_LAUNCH_HINTS = (
    "fallback_cluster",
    "hint_smem_base_uniform",
    "loc",
    "ip",
    "max_number_threads",
    "preferred_smem_carveout",
    "smem_merge_branch_allocs",
)


class _Named:
    __wrapped__: Any

    def set_name_prefix(
        self, name: str, *, remove_cutlass_symbol: bool = False, keep_mangled_name: bool = True
    ) -> None:
        """`remove_cutlass_symbol` is ignored, as no symbol here contains `cutlass`."""
        if not isinstance(name, str) or not (name or keep_mangled_name):
            raise ArgumentError(f"{name!r} is not a valid prefix for a name", fix="pass a word.")
        own = self.__wrapped__.__name__ if keep_mangled_name else ""
        self.__name__ = "_".join(filter(None, (name, own)))


class JitFunction(decorators.JitFunction, _Named):
    conventions = CONVENTIONS

    def _call_slow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "no_cache" not in self.signature.parameters and kwargs.pop("no_cache", False):
            self._compiled.clear()
        return super()._call_slow(args, kwargs)


class KernelLauncher(launcher.KernelLauncher):
    def launch(self, **options: Any) -> None:
        """Drop the launch hints, none of which changes what a kernel computes.

        A `use_pdl` that is known only at run time is dropped too: the kernel then starts later.
        """
        if not getattr(options.get("use_pdl"), "is_constant", True):
            del options["use_pdl"]
        to_record = events.take_from(options)
        super().launch(**{name: x for name, x in options.items() if name not in _LAUNCH_HINTS})
        for event in to_record:
            events.record(event, options["stream"])


class KernelFunction(decorators.KernelFunction, _Named):
    conventions = CONVENTIONS

    def __call__(self, *args: Any, **kwargs: Any) -> KernelLauncher:
        parameters = self.signature.parameters

        def adapted(name: str, value: Any) -> Any:
            is_array = name in parameters and parameters[name].annotation is Array
            return Array.of(value) if is_array and isinstance(value, Tensor) else value

        given = tuple(map(adapted, chain(parameters, repeat("")), args))
        return KernelLauncher(self, given, {name: adapted(name, x) for name, x in kwargs.items()})


class Compiler(ahead_of_time.Compiler):
    def __call__(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CompiledFunction:
        """Compile for `CUTE_DSL_ARCH`, if it is set and no option names a target."""
        arch = None if self._options.target else chosen_arch()
        options = self._options.updated([GPUArch(arch)] if arch else [])
        made: CompiledFunction = ahead_of_time.Compiler(options)(func, *args, **kwargs)
        return made


def _decorator(kind: Callable[..., Any]) -> Callable[..., Any]:
    def decorate(function: Any = None, *, preprocessor: bool = True) -> Any:
        if not preprocessor:
            raise ArgumentError(
                "the control flow of a decorated function is always rewritten",
                fix="call a plain function from it, whose loops and branches stay Python's.",
            )
        return kind if function is None else kind(function)

    return decorate


jit, kernel = _decorator(JitFunction), _decorator(KernelFunction)
compile = Compiler(Options())
