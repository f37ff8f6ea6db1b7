"""The tile compiler's driver: it runs a back end's passes on each kernel, and lowers the result."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pkgutil import resolve_name
from typing import Any

from cute.dialects.ir.builder import Builder, Function, Scope, current
from cute.dialects.ir.context import print_module
from cute.dialects.ir.definitions import PURE, SWIZZLE
from cute.dialects.ir.stage import compile_stage
from cute.dialects.lowering.driver import find_ops, lowering
from cute.dialects.lowering.kernels import kernels_of
from cute.errors import ArgumentError
from cute.isa.target import Feature, Target
from cute.tile.backend import TileBackend
from cute.tile.ir import text as ir_text
from cute.tile.ir.graph import Kernel
from cute.tile.lowering.emitter import lower_to_cute
from cute.tile.lowering.launch import rewrite_launch

LAST_PASS = "lower-to-cute"
_BACKENDS = {"amd": "amd:Amd", "nvidia": "nvidia.backend:Nvidia"}
"""Each vendor's class in `cute.tile.backends`. Only the one that a compile needs is imported."""
_LAST_PASS_RUN = re.compile(r'tile\.last_pass = "([\w-]+)"')


def backend_for(target: Target) -> TileBackend:
    name = "nvidia.blackwell:Blackwell" if target.has(Feature.TCGEN05) else _BACKENDS[target.vendor]
    backend: TileBackend = resolve_name(f"cute.tile.backends.{name}")(target)
    return backend


def _name_of(run: Callable[..., Any]) -> str:
    return run.__name__.replace("_", "-")


def pass_summaries(target: Target) -> dict[str, str]:
    """The name and purpose of each of the target's passes, in order."""
    functions = (*backend_for(target).passes(), lower_to_cute)
    return {_name_of(run): (run.__doc__ or "").partition("\n")[0] for run in functions}


def run_passes(kernel: Kernel, backend: TileBackend) -> Iterator[str]:
    """Run the passes that `kernel` has not been through, and yield the name of each after it."""
    passes, done = backend.passes(), kernel.get("last_pass")
    names = list(map(_name_of, passes))
    if (arch := kernel.get("arch")) not in (None, wanted := current().target.name):
        raise ArgumentError(
            f"the module has been through passes for {arch!r:.80}, so it cannot go on for {wanted}",
            fix="give the same --arch as when it was printed, or start from `compiled.tile_mlir`.",
        )
    if done not in (None, *names):
        raise ArgumentError(
            f"the module has been through {done!r:.80}, which is not a pass of this target",
            fix="give the same --arch as when it was printed.",
        )
    for run in passes[names.index(done) + 1 if done else 0 :]:
        kernel.set_location()
        run(kernel, backend)
        kernel.reindex()
        kernel.named |= {"last_pass": _name_of(run), "arch": wanted}
        yield kernel["last_pass"]


def tile_kernels(module: Any, *, but_pure: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each function that the tile compiler must lower, with the op that launches it.

    A module that was written by hand may have kernels alone, and then there are no such ops.
    """
    has_host_code = len(module.body.operations) > 1
    launches = find_ops(module.operation, "gpu.launch_func")
    by_name = {op.attributes["kernel"].value[-1]: op for op in launches}
    for function in kernels_of(module):
        launch = by_name.get(function.attributes["sym_name"].value)
        if launch is None and has_host_code:  # It is left from a trace that was thrown away.
            function.erase()
        elif but_pure and PURE in function.attributes:
            continue
        elif SWIZZLE in function.attributes or find_ops(function, "tile."):
            yield function, launch


def _before(builder: Builder, op: Any) -> Any:
    return builder.entering(Scope(Function(is_kernel=False), op))


@compile_stage
def lower_tiles(text: str, target: Target, *, but_pure: bool = False) -> str:
    """From a module with `tile` ops, after any pass, to one in the `cute` dialect alone.

    With `but_pure`, the kernels that can run as CPU loops stay as they are.
    """
    backend = backend_for(target)
    with lowering(text, target) as (module, builder):
        for function, launch in tile_kernels(module, but_pure=but_pure):
            kernel = ir_text.read(function)
            for _ in run_passes(kernel, backend):
                pass
            with _before(builder, function):
                parameters = lower_to_cute(kernel, backend)
            if launch is not None:
                with _before(builder, launch):
                    rewrite_launch(launch, kernel, parameters)
                launch.erase()
            function.erase()
        return print_module(module)


@compile_stage
def _run_next_pass(text: str, target: Target) -> str:
    with lowering(text, target) as (module, builder):
        for function, _ in tile_kernels(module):
            next(run_passes(kernel := ir_text.read(function), backend_for(target)), None)
            with _before(builder, function):
                ir_text.write(kernel)
            function.erase()
        return print_module(module)


def run_through(
    text: str, target: Target, last: str, report: Callable[[str, str], None] | None = None
) -> str:
    """The module after the pass named `last`, and after any earlier one that has not yet run.

    `report` is called with the name of each pass and the module that it made.
    """
    if last == LAST_PASS and not report:
        return lower_tiles(text, target)
    names, done = list(pass_summaries(target)), _LAST_PASS_RUN.search(text)
    first = names.index(done[1]) + 1 if done and done[1] in names else 0
    if first > names.index(last):
        raise ArgumentError(
            f"the module has been through {last} already",
            fix=f"name passes that come after {names[first - 1]}.",
        )
    for name in names[first : names.index(last) + 1]:
        text = lower_tiles(text, target) if name == LAST_PASS else _run_next_pass(text, target)
        report(name, text) if report else None
    return text
