"""`cutlass.testing`'s search for the fastest of a function's compile-time parameters."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from cute.compiler import compile
from cute.compiler.decorators import JitFunction
from cute.dialects.ir.builder import is_building
from cute.errors import ArgumentError, CuteError
from cute.testing import JitArguments, timing

__all__ = [
    "CantImplementError",
    "add_tensor_init_args",
    "autotune_jit",
    "benchmark",
    "tune",
    "validate_tensor_init_args",
]


class CantImplementError(Exception):
    """What a program raises for a configuration that its kernel does not take."""


_REFUSALS = (CantImplementError, CuteError, NotImplementedError, TypeError, ValueError)


def benchmark(callable: Callable[..., Any], *, nvtx_tag: str = "", **options: Any) -> float:
    """`cute.testing.benchmark`. It marks no range for a profiler, so `nvtx_tag` has no effect."""
    return timing.benchmark(callable, **options)


def tune(
    func: Callable[..., Callable[[], Any]],
    params_dict: Mapping[str, Sequence[Any]],
    kernel_arguments: JitArguments | None = None,
    warmup_iterations: int = 10,
    iterations: int = 100,
    stream: Any = None,
) -> dict[str, Any]:
    """The parameters for which ``func(*arguments, **parameters)`` gives the fastest function.

    Configurations that `func` rejects are skipped. An error in the function it returns propagates.
    """
    given, timed, refusal = kernel_arguments or JitArguments(), [], None
    for values in product(*params_dict.values()):
        parameters = dict(zip(params_dict, values, strict=True))
        try:
            run = func(*given.args, **given.kwargs, **parameters)
        except _REFUSALS as error:
            refusal = error
            continue
        time = benchmark(
            partial(_without_arguments, run),
            kernel_arguments=given,  # They say which device to time.
            warmup_iterations=warmup_iterations,
            iterations=iterations,
            stream=stream,
        )
        timed.append((time, parameters))
    if not timed:
        raise ArgumentError(
            f"no choice among {dict(params_dict)} can be compiled", fix="offer one that can."
        ) from refusal
    return min(timed, key=lambda each: each[0])[1]


def _without_arguments(run: Callable[[], Any], /, *_: Any, **__: Any) -> None:
    run()


def autotune_jit(
    params_dict: Mapping[str, Sequence[Any]],
    update_on_change: Sequence[str] | None = None,
    warmup_iterations: int = 10,
    iterations: int = 100,
) -> Callable[[Any], Callable[..., Any]]:
    """Tune a jit function at its first call, and for each new value of `update_on_change`.

    Tuning runs it many times, on the call's own arguments. `cute.compile`, and a call from traced
    code, tune nothing: they take the parameters that are given, or the defaults.
    """

    def decorate(function: Any) -> Callable[..., Any]:
        if not isinstance(function, JitFunction):
            raise ArgumentError(
                f"{function!r:.100} is not a @cute.jit function",
                fix="put @autotune_jit above @cute.jit.",
            )
        signature, best = function.signature, dict[Any, dict[str, Any]]()
        if unknown := {*params_dict, *(update_on_change or ())} - signature.parameters.keys():
            raise ArgumentError(
                f"{function.__name__} has no parameter `{min(unknown)}`",
                fix=f"name some of ({', '.join(signature.parameters)}).",
            )

        def prepare(*args: Any, **kwargs: Any) -> Callable[[], Any]:
            return partial(compile(function, *args, **kwargs), *args, **kwargs)

        class Tuned(JitFunction):
            conventions = function.conventions

            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                if is_building():
                    return function(*args, **kwargs)
                given = signature.bind_partial(*args, **kwargs).arguments
                free = {name: values for name, values in params_dict.items() if name not in given}
                key = (*free, *(given.get(name) for name in update_on_change or ()))
                if key not in best:
                    arguments = JitArguments(*args, **kwargs)
                    best[key] = tune(prepare, free, arguments, warmup_iterations, iterations)
                return function(*args, **kwargs, **best[key])

        return Tuned(function.__wrapped__)

    return decorate


def add_tensor_init_args(parser: ArgumentParser, supports_int_dtypes: bool = True) -> None:
    """Give a program the options that choose how it fills its inputs."""
    note = " Integer types keep their small random integers." * supports_int_dtypes
    parser.add_argument("--init_normal", action="store_true", help=f"Draw normal numbers.{note}")
    parser.add_argument("--normal_mean", type=float, default=0.0, help="Their mean.")
    parser.add_argument("--normal_std", type=float, default=1.0, help="Their standard deviation.")


def validate_tensor_init_args(args: Namespace, parser: ArgumentParser) -> None:
    if not args.init_normal and (args.normal_mean, args.normal_std) != (0.0, 1.0):
        parser.error("--normal_mean and --normal_std need --init_normal")
