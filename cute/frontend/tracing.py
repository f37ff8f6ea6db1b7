"""Tracing a jit function into a module of the `cute` dialect."""

from __future__ import annotations

import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from cute.core import leaves, numeric
from cute.core.layout import unchecked_layout
from cute.core.numeric import Numeric
from cute.core.numeric.python_ints import PythonInt
from cute.core.tensor import Tensor
from cute.dialects.ir import packing
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Builder, Value, current
from cute.dialects.ir.context import location_of, new_context, print_module
from cute.dialects.ir.functions import kernel_block
from cute.dialects.ir.limits import Budget
from cute.dialects.ir.settings import Settings
from cute.dialects.ir.stage import compile_stage
from cute.dialects.ir.types import ScalarType, run_time_leaves, text_of
from cute.dialects.lowering.contraction import contract
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.overflow.checks import add_overflow_checks
from cute.errors import ArgumentError, SourceLine, TraceError
from cute.frontend.argument_changes import ArgumentCopies, Change, is_compile_time
from cute.frontend.functions import build_host, check_all_launched
from cute.frontend.parameters import Parameter, Passed, passed_in, substitute
from cute.frontend.rewriting.rewrite import RESULT
from cute.frontend.state.snapshot import GIVE_A_VALUE
from cute.frontend.traceable import Traceable
from cute.isa.target import Target
from cute.runtime.arguments import TensorArgument
from cute.tracebacks import last_user_line


@dataclass
class Trace:
    """`result` is what the function returned, unless it `returns` a run-time scalar.

    `linked` names the files that its calls of C functions come from. `mlir` may still have tiles.
    """

    mlir: str = ""
    has_kernels: bool = False
    returns: type[Numeric] | None = None
    result: Any = None
    linked: Sequence[str] = ()
    argument_changes: Sequence[Change] = ()
    is_repeatable: bool = True


@compile_stage
def trace(
    function: Traceable,
    parameters: dict[str, Parameter],
    target: Target,
    settings: Settings,
    *,
    checks_overflow: bool,
    annotate: Callable[[Builder], None],
) -> Trace:
    """Trace `function`. `annotate` may add attributes to the finished module."""
    passed = [each for parameter in parameters.values() for each in passed_in(parameter)]
    outcome = Trace()

    def body(arguments: list[Value]) -> tuple[Value, str] | None:
        symbols: dict[object, tuple[Any, str]] = {}
        values = iter(
            [_receive(p, value, symbols) for p, value in zip(passed, arguments, strict=True)]
        )
        _check_formulas(passed, symbols)
        given = {name: substitute(parameter, values) for name, parameter in parameters.items()}
        bound = inspect.BoundArguments(function.signature, given)
        copies = ArgumentCopies(parameters, given)
        builder.location = None
        with check_all_launched():
            result = function.trace_body(bound)
        builder.location = definition
        if escaped := current().escaped:
            raise TraceError(
                f"this {type(escaped).__name__} is raised under a run-time condition, and caught "
                "outside it",
                fix="set a flag or return instead; an exception would act on every path.",
                where=last_user_line(escaped),
            )
        outcome.argument_changes = copies.changes()
        if isinstance(result, Numeric):
            outcome.returns = type(result)
            return value_of(result, type(result)), type(result).short_name
        if not is_compile_time(result):
            raise TraceError(
                f"{function.__name__} returns {result!r:.100} to Python",
                fix="return one scalar or a compile-time value; write the rest to a tensor.",
            )
        outcome.result = result
        return None

    with new_context():
        # Not the line of the call, which would make each caller's module differ.
        code = function.__wrapped__.__code__
        definition = location_of(SourceLine(code.co_filename, code.co_firstlineno, 0, None))
        builder = Builder(target, Budget.for_tracing(), definition)
        builder.entry_frame = sys._getframe()
        with builder.active(), _explaining_errors():
            described = [(each.name, text_of(each.kind), _element_of(each)) for each in passed]
            build_host(function.__name__, described, body)
            if checks_overflow:
                add_overflow_checks()
        builder.entry_frame, outcome.is_repeatable = None, builder.is_repeatable
        outcome.has_kernels = len(kernel_block(builder).operations) > 0
        if settings.contract:
            with builder.active():
                contract(kernel_block(builder).owner.operation)
        settings.write_to(builder.module)
        annotate(builder)
        outcome.mlir = print_module(builder.module)
        calls = (
            find_ops(builder.module.operation, "cute.call") if '"cute.call"' in outcome.mlir else []
        )
        outcome.linked = sorted({op.attributes["source"].value for op in calls})
    return outcome


def _element_of(parameter: Passed) -> type[Numeric] | None:
    return parameter.kind.dtype if isinstance(parameter.kind, ScalarType) else None


def _receive(parameter: Passed, value: Value, symbols: dict[object, tuple[Any, str]]) -> Any:
    """An argument as the function sees it. Emit checks for what its type cannot express."""
    received, example = packing.unpack(value, parameter.kind), parameter.example
    if not isinstance(example, TensorArgument):
        return received
    for leaf in run_time_leaves(received.layout):
        leaf.python_int = PythonInt(type(leaf))
    name, (shape, stride) = parameter.name, (list(received.shape), list(received.stride))
    for mode, symbol in enumerate(example.layout.shape):
        if isinstance(symbol, leaves.SymInt):
            alias = f", which is also {symbol.symbol}," if symbol.symbol else ""
            label = f"mode {mode} of `{name}`{alias}"
            first, where = symbols.setdefault(symbol.key, (shape[mode], label))
            message = "mode {} of argument `{}` has the extent {}, but {} has {}"
            fix = "they were compiled as one sym_int, so pass equal extents."
            equal = leaves.same(first, shape[mode]) or first == shape[mode]
            numeric.require(
                equal, ArgumentError, message, mode, name, shape[mode], where, first, fix=fix
            )
            shape[mode] = first
    order = example.order or ()
    steps: Iterator[Any] = accumulate((shape[mode] for mode in order[:-1]), leaves.mul, initial=1)
    for mode, step in zip(order, steps, strict=False):
        if type(step) is not int:
            compact = (stride[mode] == step) | (stride[mode] == 0) & _never_steps(shape, mode)
            message = "argument `{}` must be compact, but has the layout {}"
            fix = "pass a contiguous copy."
            numeric.require(compact, ArgumentError, message, name, received.layout, fix=fix)
            stride[mode] = type(stride[mode])(step) if stride[mode].width < step.width else step
    if example.stride_width == 32:
        pairs = zip(shape, stride, strict=True)
        reach = sum(abs(numeric.Int64(step)) * (extent - 1) for extent, step in pairs)
        message = "argument `{}` has the layout {}, whose offsets do not fit in 32 bits"
        fits, fix = reach <= numeric.Int32.limits.high, "compile it without use_32bit_stride."
        numeric.require(fits, ArgumentError, message, name, received.layout, fix=fix)
    return Tensor(received.iterator, unchecked_layout(tuple(shape), tuple(stride)))


def _check_formulas(passed: Sequence[Passed], symbols: dict[object, tuple[Any, str]]) -> None:
    """An extent that was compiled as an expression of others, such as ``n // 2``, must equal it."""

    def evaluate(extent: Any, *, by_formula: bool = False) -> Any:
        if not isinstance(extent, leaves.SymInt):
            return numeric.Int64(extent)
        if extent.key in symbols and not by_formula:
            return numeric.Int64(symbols[extent.key][0])
        if not extent.formula:
            return None  # No tensor has this extent, so nothing can be checked.
        a, b = map(evaluate, extent.formula[1:])
        return None if a is None or b is None else getattr(operator, extent.formula[0])(a, b)

    tensors = (each.example for each in passed if isinstance(each.example, TensorArgument))
    extents = (x for tensor in tensors for x in tensor.layout.shape)
    for extent in (x for x in extents if getattr(x, "formula", None)):
        if (wanted := evaluate(extent, by_formula=True)) is not None:
            actual, where = symbols[extent.key]
            message = "{} has the extent {}, but the expression that it was compiled as gives {}"
            fix = "pass tensors whose extents are related as those of the fake tensors were."
            numeric.require(
                actual == wanted, ArgumentError, message, where, actual, wanted, fix=fix
            )


def _never_steps(shape: list[Any], mode: int) -> Any:
    result = shape[mode] == 1
    for extent in shape:
        result |= extent == 0
    return result


@contextmanager
def _explaining_errors() -> Iterator[None]:
    """Explain a Python exception that run-time control flow has caused."""
    try:
        yield
    except Exception as error:
        name = re.search(r"variable '(\w+)'", str(error)) if isinstance(error, NameError) else None
        if name and (reason := current().undefined_variables.get(name[1])):
            subject = "the returned value" if name[1] == RESULT else f"`{name[1]}`"
            raise TraceError(
                f"{subject} has no value here: {reason}",
                fix=GIVE_A_VALUE,
                where=last_user_line(error),
            ) from None
        raise
