"""Launching a kernel from host code."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from math import prod
from types import FunctionType
from typing import Any

from cute.arch.operands import immediate
from cute.core import tuples
from cute.core.numeric import Int32, Integer, select
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.definitions import GRID_AXES, MULTIPROCESSORS, SWIZZLE
from cute.dialects.ir.handles import Stream
from cute.errors import LaunchError, TraceError, user_line
from cute.frontend import functions
from cute.frontend.traceable import Traceable
from cute.isa.nvidia.targets import CPU_MULTIPROCESSORS, MAX_CLUSTER_BLOCKS
from cute.isa.target import Feature, named
from cute.typing import Int
from cute.utils.hardware import launch_hardware


def _extents(given: Any, role: str, least: int, limits: tuple[int, ...]) -> tuple[Any, ...]:
    """Three extents. Those known now are checked now; the host function checks the others."""
    if isinstance(given, FunctionType):  # Triton's grid may be a function of the constants.
        raise LaunchError(
            f"the {role} is a function",
            fix="pass its extents. To compute them from tuned values, launch from a jit function.",
        )
    extents = tuples.modes(tuples.as_int_tuple(given, role))
    padded = (*extents, 1, 1)[:3]
    if not 1 <= len(extents) <= 3 or not all(
        isinstance(extent, Integer) or (type(extent) is int and least <= extent <= most)
        for extent, most in zip(padded, limits, strict=True)
    ):
        raise LaunchError(
            f"cannot launch with the {role} {tuples.pretty_str(given)}",
            fix=f"give up to three extents, from {least} up to {limits}.",
        )
    return padded


class KernelLauncher:
    """A kernel with its arguments: what calling a `@cute.kernel` function returns."""

    def __init__(self, kernel: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        current().check_on_host(f"launching {kernel.__name__}")
        self.kernel, self._bound = kernel, kernel.bind_scalars(args, kwargs)
        functions.unlaunched.get()[self] = kernel.__name__, user_line()

    def launch(
        self,
        *,
        grid: Int | Sequence[Int] = (1, 1, 1),
        block: Int | Sequence[Int] = (1, 1, 1),
        cluster: Int | Sequence[Int] | None = None,
        smem: Int | None = None,
        stream: object = None,
        min_blocks_per_mp: int = 0,
        use_pdl: bool = False,
        cooperative: bool = False,
        swizzle: int = 0,
        persistent: bool | int = False,
    ) -> None:
        """Trace the kernel and launch it.

        Args:
            grid: The number of blocks, as up to three extents. An extent of 0 runs nothing.
            block: The number of threads in each block, as up to three extents.
            cluster: The number of blocks in each cluster, as compile-time extents that divide the
                grid.
            smem: The bytes of dynamic shared memory; by default, what the kernel allocates.
            stream: The stream; by default, the framework's current one. In a jit function it must
                be one of the arguments.
            min_blocks_per_mp: Limit the registers so that this many blocks fit on a multiprocessor.
            use_pdl: Use programmatic dependent launch. The kernel may start before the one ahead of
                it ends, and must call `griddepcontrol_wait` before it uses global memory.
            cooperative: Run all the blocks at once, so that they can wait for each other. The GPU
                refuses the launch if they do not fit.
            swizzle: Run the blocks in groups of this many along x, finishing all y for one group
                before the next. This improves reuse in L2.
            persistent: Start only as many blocks as fit on the arrays' GPU, or on this many
                multiprocessors. Each runs the kernel for several blocks of the grid. Neither this
                nor `swizzle` changes what `block_idx` and `grid_dim` mean.

        Raises:
            LaunchError: If an extent is out of range, `smem` is too small, or the options conflict.
            ArchitectureError: If the target lacks clusters or programmatic dependent launch, and
                the launch asks for them.
            TraceError: If the kernel returns a value.
        """
        functions.unlaunched.get().pop(self, None)
        target = current().target
        grid = _extents(grid, "grid", 0, target.max_grid)
        block = _extents(block, "block", 1, target.max_block)
        known = tuple(extent if type(extent) is int else None for extent in block)
        if prod(extent or 1 for extent in known) > target.max_block_threads:
            raise LaunchError(
                f"the block {tuples.pretty_str(block)} has too many threads",
                fix=f"use at most {target.max_block_threads}.",
            )
        if not isinstance(stream, Stream | None):
            raise LaunchError(
                f"the stream {stream!r} is not an argument of the jit function",
                fix="pass the stream object to the function, or leave it out for the current one.",
            )
        if use_pdl:
            target.check("`use_pdl`", Feature.PDL)
        kernel, arguments = self.kernel, self._bound.arguments

        def body() -> None:
            bound = inspect.BoundArguments(kernel.signature, arguments)
            if (result := kernel.trace_body(bound)) is not None:
                raise TraceError(
                    f"the kernel {kernel.__name__} returns {result!r:.100}",
                    fix="write results to a tensor; a kernel returns nothing.",
                )

        function = Function(is_kernel=True, block=known, cluster=_cluster(cluster, grid))
        functions.build_launch(
            kernel.__name__,
            body,
            function,
            grid,
            block,
            lambda allocated: _shared_bytes(smem, allocated, function.static_bytes),
            stream,
            immediate(min_blocks_per_mp, "min_blocks_per_mp", range(33)),
            ["use_pdl"] * bool(use_pdl) + ["cooperative"] * bool(cooperative),
            _schedule(function, grid, swizzle, persistent, cooperative),
        )


def _schedule(
    function: Function, grid: tuple[Any, ...], swizzle: Any, persistent: Any, cooperative: bool
) -> dict[str, int]:
    if not (swizzle or persistent):
        return {}
    if not function.block[0] or function.block[1:] != (1, 1) or (persistent and cooperative):
        raise LaunchError(
            "`swizzle` and `persistent` need a block of one compile-time extent, and the blocks of "
            "a persistent kernel cannot wait for each other",
            fix="launch with, say, `block=128`, and without `cooperative`.",
        )
    if persistent is True:
        size = prod(function.cluster or ())
        gpu = launch_hardware()
        can_ask = size == 1 or named(gpu.get_arch()).has(Feature.CLUSTERS)
        persistent = size * gpu.get_max_active_clusters(size) if can_ask else CPU_MULTIPROCESSORS
    pairs = enumerate(zip(grid, function.cluster or (1, 1, 1), strict=True))
    spanned = [axis for axis, (extent, size) in pairs if type(extent) is not int or extent != size]
    return {
        GRID_AXES: max(spanned, default=0) + 1,
        SWIZZLE: immediate(swizzle, "`swizzle`", range(1 << 16)),
        MULTIPROCESSORS: immediate(persistent or 0, "`persistent`", range(1 << 16)),
    }


def _cluster(given: Any, grid: tuple[Any, ...]) -> tuple[int, ...] | None:
    if given is None:
        return None
    cluster = tuple(map(operator.index, _extents(given, "cluster", 1, (MAX_CLUSTER_BLOCKS,) * 3)))
    divides = all(type(g) is not int or g % c == 0 for g, c in zip(grid, cluster, strict=True))
    if prod(cluster) > MAX_CLUSTER_BLOCKS or not divides:
        raise LaunchError(
            f"cannot launch the grid {tuples.pretty_str(grid)} in clusters of {cluster}",
            fix=f"use a cluster of at most {MAX_CLUSTER_BLOCKS} blocks that divides the grid.",
        )
    if prod(cluster) == 1:
        return None
    current().target.check("a cluster", Feature.CLUSTERS)
    return cluster


def _shared_bytes(given: Any, allocated: int, static: int) -> Any:
    if given is None:
        return allocated
    size = tuples.product(given)
    if type(size) is int:
        current().target.check_shared_memory(size + static)
        if size + static < allocated:
            raise LaunchError(
                f"the launch gives smem={size}, but the kernel allocates {allocated} bytes",
                fix="leave `smem` out, and the launch asks for what is allocated.",
            )
        return size + static
    fits = (size >= 0) & (size <= Int32.limits.high - static)
    return select(fits, size + static if static else size, -1)  # The host refuses -1.
