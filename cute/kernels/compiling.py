"""`compile`: a library function as one compiled function, by tracing its recorded launches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from functools import reduce
from itertools import accumulate, starmap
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
from cute.kernels.arrays import VECTOR_BYTES, Result, order_of
from cute.kernels.realignment import compile_copy
from cute.kernels.recording import Placeholder, Recording, Size
from cute.runtime import arguments, dlpack, gpus
from cute.runtime.arguments import TensorArgument
from cute.runtime.dlpack import Array
from cute.tracebacks import entry_point

_SCRATCH_ALIGNMENT = 256


def _stated(value: Any, name: str) -> TensorArgument:
    """A real array states its exact layout, and its alignment."""
    if isinstance(value, TensorArgument):
        return value
    array = dlpack.describe(value, f"`{name}`")
    return arguments.wrap(None, array, gcd(array.address, VECTOR_BYTES))


def _described(tensor: TensorArgument, device: tuple[int, int]) -> Array:
    shape: list[Any]
    strides: list[Any]
    shape, strides = (
        [Size(leaf) if isinstance(leaf, SymInt) else leaf for leaf in each]
        for each in (tensor.shape, tensor.stride)
    )
    for position, mode in enumerate(tensor.order or ()):
        strides[mode] = prod(shape[each] for each in (tensor.order or ())[:position])
    address = tensor.iterator.type.alignment % VECTOR_BYTES
    return Array(tensor.element_type, tuple(shape), tuple(strides), address, device)


def _symbolic(size: Size | int) -> Any:
    if not isinstance(size, Size):
        return size
    return reduce(mul, (*size.symbols, *[size.factor] * (size.factor > 1)))


def _stride_order(array: Array) -> list[int]:
    """For each mode of a compact array, its rank from the fastest."""
    order = order_of(array) or range(len(array.shape))
    return [len(order) - 1 - order.index(mode) for mode in range(len(order))]


def _fake_result(array: Array) -> TensorArgument:
    return arguments.make_fake_compact_tensor(
        array.dtype,
        list(map(_symbolic, array.shape)),
        stride_order=_stride_order(array),
        assumed_align=VECTOR_BYTES,
    )


def _fake_workspace(size: Any) -> TensorArgument:
    return arguments.make_fake_compact_tensor(cute.Uint8, (size,), assumed_align=VECTOR_BYTES)


def _offsets(scratch: Sequence[Placeholder], evaluate: Callable[[Any], Any]) -> list[Any]:
    """Where each array starts in the workspace, in bytes, and then where the last one ends."""
    bits = (evaluate(prod(x.shape) * x.described.dtype.memory_bits) for x in scratch)
    blocks = ((each + 8 * _SCRATCH_ALIGNMENT - 1) // (8 * _SCRATCH_ALIGNMENT) for each in bits)
    return [each * _SCRATCH_ALIGNMENT for each in accumulate(blocks, initial=0)]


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
    """The body of the compiled function.

    It is given a traced tensor for each of `tensors`, and then a workspace if there is `scratch`.
    """

    def __init__(self, recorded: Recording, tensors: dict[Placeholder, TensorArgument]) -> None:
        self._recorded, self._tensors = recorded, tensors
        self.scratch = [each for each in recorded.allocated if each not in tensors]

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

    def _divide(self, workspace: cute.Tensor) -> None:
        *offsets, needed = _offsets(self.scratch, self._size)
        message, fix = "the workspace has {} bytes, but needs {}", "pass a larger one."
        size = workspace.shape[0]
        numeric.require(size >= needed, cute.ArgumentError, message, size, needed, fix=fix)
        for each, offset in zip(self.scratch, offsets, strict=True):
            start = workspace.iterator + offset
            self._starts[each] = cute.recast_ptr(start, dtype=each.described.dtype)

    def _value(self, argument: Any) -> Any:
        if not isinstance(argument, Placeholder):
            return self._size(argument)
        start, (_, shape, strides, *_) = self._starts[argument.base or argument], argument.described
        layout = unchecked_layout(tuple(map(self._size, shape)), tuple(map(self._size, strides)))
        return cute.Tensor(start + argument.offset if argument.offset else start, layout)

    def __call__(self, *traced: cute.Tensor) -> None:
        self._starts = {each: x.iterator for each, x in zip(self._tensors, traced, strict=False)}
        self._symbols: dict[object, Any] = {}
        for stated, tensor in zip(self._tensors.values(), traced, strict=False):
            pairs = zip(stated.shape + stated.stride, tensor.shape + tensor.stride, strict=True)
            self._symbols |= {x.key: cute.Int64(y) for x, y in pairs if isinstance(x, SymInt)}
        self._check_sizes()
        if self.scratch:
            self._divide(traced[-1])
        for call, given in self._recorded.launches:
            pairs = zip(call.passed, map(self._value, given), strict=True)
            values = starmap(_as_passed, pairs)
            by_name = {name: substitute(each, values) for name, each in call.parameters.items()}
            bound = inspect.BoundArguments(call.function.signature, by_name)
            call.function(*bound.args, **bound.kwargs)


def _as_result(
    returned: Placeholder, recorded: Recording, earlier: Container[Placeholder]
) -> Placeholder:
    """What is all of an allocation is allocated in its place, once. Anything else is copied."""
    base = returned.base or returned
    is_whole = base is returned or (
        returned.is_row_major and prod(base.shape) == prod(returned.shape)
    )
    if is_whole and base in recorded.allocated and base not in earlier:
        return returned
    new: Placeholder = Result(returned.described.dtype, returned.shape).allocate(returned)
    source, target = (each[None, None] if each.ndim < 2 else each for each in (returned, new))
    accesses: Any = tuple(
        variants.access_of(x.described, whole_vectors=True) for x in (source, target)
    )
    copy = compile_copy(recorded.machine.arch, (source.described.dtype,) * 2, source.ndim, accesses)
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
    if gpu := device if device and device[0] != dlpack.CPU else gpus.current():
        here = variants.machine_of(gpu)
    target = named(arch or here.arch)
    is_here = target.name == here.arch
    return here if is_here else variants.Machine(target.name, target.multiprocessors), False


def _map_arrays(replace: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    if isinstance(value, TensorArgument | Placeholder) or dlpack.is_array(value):
        return replace(name, value)
    if isinstance(value, dict):
        return dict(zip(value, _map_arrays(replace, name, list(value.values())), strict=True))
    if not isinstance(value, tuple | list):
        return value
    fields = getattr(value, "_fields", range(len(value)))
    items = [_map_arrays(replace, f"{name}_{key}", x) for key, x in zip(fields, value, strict=True)]
    return getattr(value, "_make", type(value))(items)


def _arrays_in(name: str, value: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    _map_arrays(lambda *named: found.append(named), name, value)
    return found


def _compile(
    name: str,
    inputs: list[str],
    recorded: Recording,
    tensors: dict[Placeholder, TensorArgument],
    cpu: tuple[int, int] | None,
) -> cute.CompiledFunction:
    """`tensors` has the `inputs`, and then the results."""
    replay, fakes = _Replay(recorded, tensors), list(map(_without_array, tensors.values()))
    made = [f"result{at}" for at in range(len(tensors) - len(inputs))]
    made += ["workspace"] * bool(replay.scratch)
    jit = _jit_function(name, [*inputs, *made], replay)

    def call_with(workspace_size: Any) -> Call:
        call = Call(jit, (*fakes, *[_fake_workspace(workspace_size)] * bool(replay.scratch)), {})
        call.device = cpu
        return call

    # The code takes any workspace that is large enough, and a call allocates the least.
    options = Options(None if cpu else recorded.machine.target)
    trace = call_with(cute.sym_int64()).trace(options)
    least = _offsets(replay.scratch, _symbolic)[-1]
    compiled = call_with(least).compile(options, trace, out_idx=made)
    if replay.scratch:
        *results, workspace = compiled._outputs
        compiled._outputs = [*results, workspace._replace(is_workspace=True)]
    return compiled


def _without_array(tensor: TensorArgument) -> TensorArgument:
    fake = TensorArgument(tensor.iterator, tensor.layout)
    fake._set(order=tensor.order)
    return fake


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
        and any workspace, and returns the results: one, or a flat tuple, without any that is an
        argument. It has no derivative.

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
        for key, array in _arrays_in(name, value):
            if key in stated:
                raise cute.ArgumentError(
                    f"two tensors would have the name `{key}`", fix="rename a parameter."
                )
            stated[key] = _stated(array, key)
    device = next((each.description.device for each in stated.values() if each.description), None)
    machine, is_cpu = _machine(arch, device)
    place = (dlpack.CPU if is_cpu else dlpack.CUDA, 0)
    inputs = {name: Placeholder(_described(each, place)) for name, each in stated.items()}
    for name, value in bound.arguments.items():
        bound.arguments[name] = _map_arrays(lambda key, _: inputs[key], name, value)
    results: dict[Placeholder, Placeholder] = {}
    token = recording.active.set(recorded := Recording(machine))
    try:
        returned = function(*bound.args, **bound.kwargs)
        for _, each in _arrays_in("result", returned):
            if isinstance(each, Placeholder) and each not in inputs.values():
                result = _as_result(each, recorded, results)
                results[result.base or result] = result
    finally:
        recording.active.reset(token)

    tensors = {inputs[name]: each for name, each in stated.items()}
    tensors |= {base: _fake_result(each.described) for base, each in results.items()}
    name = getattr(function, "__name__", "operator")
    return _compile(name, list(stated), recorded, tensors, place if is_cpu else None)
