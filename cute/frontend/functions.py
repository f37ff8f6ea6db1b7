"""Tracing the functions of a module: one host function, and a kernel for each launch in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from cute.core.numeric import DType, Float32, Int32, Int64, WeakFloat
from cute.core.tensor import AddressSpace
from cute.dialects.ir.arithmetic import constant, value_of
from cute.dialects.ir.builder import (
    Function,
    Value,
    attribute_of,
    current,
    segment_sizes,
)
from cute.dialects.ir.functions import (
    KERNELS,
    add_kernel,
    add_kernel_module,
    function_body,
    kernel_block,
    set_argument_attributes,
    symbol,
)
from cute.dialects.ir.handles import Stream
from cute.dialects.ir.narrowing import narrow
from cute.dialects.ir.types import ScalarType, StreamType, VectorType, text_of
from cute.errors import ArgumentError, LaunchError, SourceLine
from cute.frontend.control.carried import Carried
from cute.frontend.state import merging
from cute.frontend.state.merging import Fixed

unlaunched: ContextVar[dict[object, tuple[str, SourceLine | None]]] = ContextVar("unlaunched")
"""The kernel's name and the user's line, for each kernel call that is not yet launched."""


@contextmanager
def check_all_launched() -> Iterator[None]:
    """Calling a kernel runs nothing, so a call that is never launched is a mistake."""
    token = unlaunched.set({})
    try:
        yield
        for name, where in unlaunched.get().values():
            raise LaunchError(
                f"the kernel {name} is called but never launched",
                fix="add `.launch(grid=..., block=...)`.",
                where=where,
            )
    finally:
        unlaunched.reset(token)


def _signature(inputs: Sequence[str], results: Sequence[str]) -> str:
    return f"({', '.join(inputs)}) -> ({', '.join(results)})"


def build_host(
    name: str,
    parameters: Sequence[tuple[str, str, DType | None]],
    body: Callable[[list[Value]], tuple[Value, str] | None],
) -> None:
    """Build the host function. A parameter is a name, a type and, for a scalar, its element type.

    `body` takes the arguments, and may give a scalar to return, with its element type.
    """
    builder, types = current(), [text for _, text, _ in parameters]
    add_kernel_module()
    attributes = {"sym_name": attribute_of(symbol(f"host_{name}")), "cute.name": attribute_of(name)}
    op = builder.operation("func.func", attributes=attributes, regions=1)
    with function_body(op, Function(is_kernel=False, default_float=WeakFloat), types) as arguments:
        result = body(arguments)
        for check in builder.exit_checks.values():
            check()
        returned = [result[0]] if result else []
        builder.operation("func.return", (), returned)
    weak = [
        x.ir for x, (*_, dtype) in zip(arguments, parameters, strict=True) if dtype is WeakFloat
    ]
    for argument in weak:
        narrow(argument, weak)
    notes = []
    for at, (label, _, dtype) in enumerate(parameters):
        element = dtype.short_name if dtype else ""
        if dtype is WeakFloat:
            element = types[at] = str(arguments[at].ir.type)
        notes.append({"cute.name": label, "cute.element": element})
    op.attributes["function_type"] = builder.attribute(
        _signature(types, [v.type for v in returned])
    )
    set_argument_attributes(op, notes)
    op.attributes["cute.result"] = attribute_of(result[1] if result else "")


def _check_passable(kind: Any, label: str) -> None:
    pointer = getattr(kind, "iterator", kind)
    if getattr(pointer, "space", None) is AddressSpace.rmem:
        raise ArgumentError(
            f"`{label}` is in the host's registers, which a kernel cannot reach",
            fix="pass its elements as scalars, or make it inside the kernel.",
        )


def _choose_default_float(kernel: Function, parameters: list[merging.Template]) -> None:
    """Python floats stay doubles only in a kernel that has a float64 argument."""
    typed = [kind for kind in merging.kinds_in(parameters) if not _is_weak(kind)]
    if any("f64" in text_of(kind) for kind in typed):
        kernel.default_float = WeakFloat
        return
    while parameters:
        template = parameters.pop()
        if isinstance(template, merging.Rebuilt):
            parameters += template.parts.values()
        elif isinstance(template, merging.Varying) and _is_weak(template.kind):
            template.kind = replace(template.kind, dtype=Float32)


def _is_weak(kind: Any) -> bool:
    return isinstance(kind, ScalarType | VectorType) and kind.dtype.is_weak


def build_launch(
    name: str,
    body: Callable[[], object],
    function: Function,
    grid: Sequence[Any],
    block: Sequence[Any],
    shared_bytes: Callable[[int], Any],
    stream: Stream | None,
    min_blocks: int,
    flags: Sequence[str],
    schedule: dict[str, int],
) -> None:
    """Trace `body` as a kernel, and launch it. It is passed each run-time value that it can reach.

    `shared_bytes` is told how much shared memory the kernel allocates, and says how much it gets.
    """
    builder, carried = current(), Carried([body], "launch")
    for place in carried.snapshot.places():
        template = merging.parameterize(carried.initial(place), carried.snapshot, at_launch=True)
        kinds = list(merging.kinds_in([template]))
        if not isinstance(template, Fixed) and StreamType() not in kinds:
            carried.templates[place] = template
            for kind in kinds:
                _check_passable(kind, carried.snapshot.label(place))
    _choose_default_float(function, list(carried.templates.values()))
    operands, types = carried.flatten({}), carried.types

    kernels = kernel_block(builder)
    taken = {each.attributes["sym_name"].value for each in kernels.operations}
    candidates = (symbol(f"{name}_{number}") for number in range(len(taken) + 1))
    unique = next(candidate for candidate in candidates if candidate not in taken)
    attributes = {
        "sym_name": attribute_of(unique),
        "function_type": _signature(types, []),
        "gpu.kernel": "unit",
        "cute.block": f"array<i32: {', '.join(str(extent or 0) for extent in function.block)}>",
        "cute.min_blocks": f"{min_blocks} : i32",
    }
    attributes |= {name: attribute_of(number) for name, number in schedule.items()}
    if function.cluster:
        attributes["cute.cluster"] = f"array<i32: {', '.join(map(str, function.cluster))}>"
    op = add_kernel(attributes)
    try:
        with function_body(op, function, types) as arguments:
            carried.run(body, starting_from=arguments)
            builder.operation("gpu.return")
        bytes_value = value_of(shared_bytes(function.shared_bytes), Int32)
    except BaseException:
        op.erase()
        raise
    op.attributes["cute.shared_bytes"] = builder.attribute(f"{function.shared_bytes} : i32")

    sizes = [[value_of(extent, Int64)] for extent in (*grid, *block)]
    clusters = [[constant(extent, Int64)] for extent in function.cluster or ()] or [[], [], []]
    groups = [[], *sizes, *clusters, [bytes_value], operands, [stream.value] if stream else []]
    launch = {"kernel": f"@{KERNELS}::@{unique}", "operandSegmentSizes": segment_sizes(groups)}
    launch |= {f"cute.{flag}": "unit" for flag in flags}
    builder.operation("gpu.launch_func", (), [value for group in groups for value in group], launch)
