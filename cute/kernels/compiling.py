"""`compile`: a library function as one compiled function, by tracing its recorded launches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import starmap
from math import gcd, prod
from operator import mul
from typing import Any

import cute
from cute.compiler.decorators import Call
from cute.compiler.options import Options
from cute.core import leaves, numeric
from cute.core.layout import unchecked_layout
from cute.core.leaves import SymInt
from cute.core.numeric.python_ints import PythonInt, marked
from cute.dialects.ir.arithmetic import value_of
from cute.frontend.parameters import Passed, substitute
from cute.isa.target import named
from cute.kernels import recording, variants
from cute.kernels.arrays import VECTOR_BYTES, Result
from cute.kernels.realignment import compile_copy
from cute.kernels.recording import Placeholder, Recording, Size
from cute.runtime import arguments, dlpack, driver
from cute.runtime.arguments import TensorArgument
from cute.runtime.dlpack import Array
from cute.tracebacks import entry_point


def _stated(value: Any, name: str) -> TensorArgument:
    """A real array states its exact layout, and its alignment."""
    if isinstance(value, TensorArgument):
        return value
    array = dlpack.describe(value, f"`{name}`")
    return arguments.wrap(None, array, gcd(array.address, VECTOR_BYTES))


def _described(tensor: TensorArgument, device: tuple[int, int]) -> Array:
    shape, strides = (
        [Size(leaf) if isinstance(leaf, SymInt) else leaf for leaf in each]
        for each in (tensor.shape, tensor.stride)
    )
    for position, mode in enumerate(tensor.order or ()):
        strides[mode] = prod(shape[each] for each in (tensor.order or ())[:position])
    address = tensor.iterator.type.alignment % VECTOR_BYTES
    return Array(tensor.element_type, tuple(shape), tuple(strides), address, device)


def _fake(array: Array) -> TensorArgument:
    """For an array that a plan allocates, which has no gaps."""
    modes = range(len(array.shape))[::-1]
    if not Placeholder(array).is_row_major:
        modes = sorted(modes, key=lambda mode: int(array.strides[mode]))  # type: ignore[assignment]
    shape = [
        reduce(mul, (*x.symbols, *[x.factor] * (x.factor > 1))) if isinstance(x, Size) else x
        for x in array.shape
    ]
    ranks = [modes.index(mode) for mode in range(len(shape))]
    return arguments.make_fake_compact_tensor(
        array.dtype, shape, stride_order=ranks, assumed_align=VECTOR_BYTES
    )


def _as_run_time(value: Any, dtype: Any, divisor: int = 1) -> Any:
    """Hide a constant's value, so that a kernel is traced as it is for the library's own calls."""
    facts = dtype.limits._replace(divisor=divisor)
    return marked(dtype(value_of(dtype(value), dtype).with_facts(facts)), PythonInt(dtype))


def _as_passed(parameter: Passed, value: Any) -> Any:
    """`value`, with the type that the plan wanted its jit function compiled for."""
    wanted = parameter.example
    if not isinstance(wanted, TensorArgument):
        return type(wanted)(value)
    if value.element_type is not wanted.element_type:
        value = cute.recast_tensor(value, wanted.element_type)

    def leaf(actual: Any, stated: Any) -> Any:
        if not isinstance(stated, SymInt):
            return stated
        if not isinstance(actual, int):
            numeric.require(
                actual <= stated.dtype.limits.high,
                cute.ArgumentError,
                "the size {} does not fit in 32 bits",
                actual,
                fix="split the call.",
            )
        return _as_run_time(actual, stated.dtype, stated.divisibility)

    shape = tuple(
        leaves.natural(leaf(*pair)) for pair in zip(value.shape, wanted.shape, strict=True)
    )
    # As in a host function, a mode of extent 1 gets the stride 0, which has every divisor.
    steps = (0 if leaves.same(x, 1) else y for x, y in zip(value.shape, value.stride, strict=True))
    return cute.Tensor(
        value.iterator, unchecked_layout(shape, tuple(map(leaf, steps, wanted.stride)))
    )


class _Replay:
    """The body of the compiled function. It is given a traced tensor for each of `tensors`."""

    def __init__(self, recorded: Recording, tensors: dict[Placeholder, TensorArgument]) -> None:
        self._recorded, self._tensors = recorded, tensors

    def _size(self, size: Size | int) -> Any:
        if not isinstance(size, Size):
            return size
        return size.factor * prod(self._symbols[each.key] for each in size.symbols)

    def _check_sizes(self) -> None:
        """Refuse the sizes for which the plan may not hold."""
        extents = (x for each in self._tensors.values() for x in each.shape)
        for key in dict.fromkeys(x.key for x in extents if isinstance(x, SymInt)):
            message, fix = "a symbolic extent is 0", "skip the call for an empty array."
            numeric.require(self._symbols[key] > 0, cute.ArgumentError, message, fix=fix)
        for size, limit in self._recorded.limits:
            message, fix = "the size {} is over the operator's limit of {}", "split the call."
            value = self._size(size)
            numeric.require(value <= limit, cute.ArgumentError, message, value, limit, fix=fix)

    def _value(self, argument: Any) -> Any:
        if not isinstance(argument, Placeholder):
            return self._size(argument)
        start, (_, shape, strides, *_) = self._starts[argument.base or argument], argument.described
        layout = unchecked_layout(tuple(map(self._size, shape)), tuple(map(self._size, strides)))
        return cute.Tensor(start + argument.offset if argument.offset else start, layout)

    def __call__(self, *traced: cute.Tensor) -> None:
        self._starts = {each: x.iterator for each, x in zip(self._tensors, traced, strict=True)}
        self._symbols: dict[object, Any] = {}
        for stated, tensor in zip(self._tensors.values(), traced, strict=True):
            pairs = zip(stated.shape + stated.stride, tensor.shape + tensor.stride, strict=True)
            self._symbols |= {x.key: cute.Int64(y) for x, y in pairs if isinstance(x, SymInt)}
        self._check_sizes()
        for call, given in self._recorded.launches:
            pairs = zip(call.passed, map(self._value, given), strict=True)
            values = starmap(_as_passed, pairs)
            by_name = {name: substitute(each, values) for name, each in call.parameters.items()}
            bound = inspect.BoundArguments(call.function.signature, by_name)
            call.function(*bound.args, **bound.kwargs)


def _as_result(returned: Placeholder, recorded: Recording) -> Placeholder:
    """What is all of an allocation is allocated in its place. Any other view is copied."""
    base = returned.base
    if base is None or (
        base in recorded.allocated
        and returned.is_row_major
        and prod(base.shape) == prod(returned.shape)
    ):
        return returned
    new = Result(returned.described.dtype, returned.shape).allocate(returned)
    source, target = (each[None, None] if each.ndim < 2 else each for each in (returned, new))
    accesses = tuple(variants.access_of(x.described, whole_vectors=True) for x in (source, target))
    copy = compile_copy(recorded.machine.arch, source.described.dtype, source.ndim, accesses)
    copy(source, target)
    return new


def _jit_function(name: str, parameters: Sequence[str], body: _Replay) -> Any:
    def function(*tensors: cute.Tensor) -> None:
        body(*tensors)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(each, kind) for each in parameters])
    vars(function).update(__signature__=signature)
    function.__name__ = name
    return cute.jit(function)


def _machine(arch: str | None, device: tuple[int, int] | None) -> tuple[variants.Machine, bool]:
    """What to plan for, and whether that is the CPU."""
    if arch == "cpu" or (not arch and device and device[0] == dlpack.CPU):
        return variants.machine_of((dlpack.CPU, 0)), True
    here = variants.machine_of((dlpack.CPU, 0))._replace(runs_loops=False)
    if device and device[0] != dlpack.CPU:
        here = variants.machine_of(device)
    elif driver.has_gpu():
        here = variants.machine_of((dlpack.CUDA, driver.current_device()))
    target = named(arch or here.arch)
    is_here = target.name == here.arch
    return here if is_here else variants.Machine(target.name, target.multiprocessors), False


def _map_arrays(replace: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    if isinstance(value, TensorArgument) or dlpack.is_array(value):
        return replace(name, value)
    if not isinstance(value, tuple | list):
        return value
    fields = getattr(value, "_fields", range(len(value)))
    items = [_map_arrays(replace, f"{name}_{key}", x) for key, x in zip(fields, value, strict=True)]
    return getattr(value, "_make", type(value))(items)


@entry_point
def compile(
    function: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any
) -> cute.CompiledFunction:
    """Compile a function of `cute.kernels` for stated tensors, to explain it or to export it.

    Args:
        function: One of the library's functions, or a Python function that only calls those.
        *args: Its arguments. A fake tensor or an array states the type, shape, strides and
            alignment of a tensor. Every other argument is compiled in. An extent may be a `sym_int`
            if the choice of kernels does not depend on it, as for the rows of `softmax`. It must
            then be at least 1 in each call.
        arch: An architecture such as "sm_90a", or "cpu". By default it is that of the arrays, or
            else of the current GPU, or else "sm_90a".
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A function of the tensors alone, in the order of their parameters. It allocates the results
        and any workspace, and returns the results. It has no derivative.

    Raises:
        ArgumentError: The function refuses these arguments, or needs the value of a `sym_int`.

    Example:
        >>> shape, fake = (cute.sym_int(), 4096), cute.runtime.make_fake_compact_tensor
        >>> x = fake(cute.BFloat16, shape, stride_order=(1, 0), assumed_align=16)
        >>> cute.kernels.compile(cute.kernels.softmax, x, arch="sm_90a")
        <compiled softmax(x) for sm_90a>
    """
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise cute.ArgumentError(
            f"cannot compile {function!r:.100}: {error}",
            fix="pass a function of cute.kernels, and then its arguments.",
        ) from None
    stated: dict[str, TensorArgument] = {}
    for name, value in bound.arguments.items():
        _map_arrays(lambda key, x: stated.setdefault(key, _stated(x, key)), name, value)
    device = next((each.description.device for each in stated.values() if each.description), None)
    machine, is_cpu = _machine(arch, device)
    place = (dlpack.CPU if is_cpu else dlpack.CUDA, 0)
    inputs = {name: Placeholder(_described(each, place)) for name, each in stated.items()}
    for name, value in bound.arguments.items():
        bound.arguments[name] = _map_arrays(lambda key, _: inputs[key], name, value)
    token = recording.active.set(recorded := Recording(machine))
    try:
        returned = function(*bound.args, **bound.kwargs)
        items = returned if isinstance(returned, tuple | list) else [returned]
        arrays = [x for x in items if isinstance(x, Placeholder) and x not in inputs.values()]
        results = {x.base or x: x for x in (_as_result(each, recorded) for each in arrays)}
    finally:
        recording.active.reset(token)

    workspace = {each: each for each in recorded.allocated if each not in results}
    tensors = {inputs[name]: each for name, each in stated.items()}
    tensors |= {base: _fake(each.described) for base, each in (results | workspace).items()}
    made = [f"result{at}" for at in range(len(results))]
    made += [f"workspace{at}" for at in range(len(workspace))]
    name = getattr(function, "__name__", "operator")
    jit = _jit_function(name, [*stated, *made], _Replay(recorded, tensors))
    fakes = [TensorArgument(x.iterator, x.layout) for x in tensors.values()]
    for fake, original in zip(fakes, tensors.values(), strict=True):
        fake._set(order=original.order)
    call = Call(jit, tuple(fakes), {})
    call.device = place if is_cpu else None
    compiled = call.compile(Options(None if is_cpu else machine.target), out_idx=made)
    compiled._outputs = [
        each._replace(is_workspace=at >= len(results)) for at, each in enumerate(compiled._outputs)
    ]
    return compiled
