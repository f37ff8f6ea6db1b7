"""`jit` and `kernel`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from inspect import BoundArguments, Signature
from inspect import Parameter as Declared
from typing import TYPE_CHECKING, Any, NoReturn, overload

from cute.compiler import results
from cute.compiler.call_cache import CachedCallable, CallCache
from cute.compiler.compiled import CompiledFunction
from cute.compiler.launcher import KernelLauncher
from cute.compiler.options import Options
from cute.compiler.program import Program, Runner
from cute.compiler.stored_traces import checks_of, stored_trace
from cute.compiler.variants import Variant
from cute.core.numeric import Integer
from cute.dialects.ir.builder import Builder, is_building
from cute.dialects.ir.stage import collector_paused
from cute.dialects.targets.backend import backend_for
from cute.errors import ArgumentError, LaunchError
from cute.frontend import argument_changes, tracing
from cute.frontend.dependencies.digest import PortableFingerprint
from cute.frontend.dependencies.fingerprint import Fingerprint
from cute.frontend.dependencies.guards import Guards
from cute.frontend.dependencies.observation import Observation, TraceCache
from cute.frontend.parameters import (
    Adapted,
    Constant,
    Group,
    Parameter,
    Passed,
    classify_all,
    count_adapters,
    passed_in,
    state_of_constant,
)
from cute.frontend.traceable import Traceable
from cute.isa.cpu import cpu_target
from cute.isa.target import Target
from cute.runtime import dlpack, gpus, versions
from cute.runtime.arguments import FakeStream, HostPointer, TensorArgument
from cute.runtime.cache import cached, max_bytes
from cute.tracebacks import entry_point
from cute.typing import Constexpr
from cute.utils.hardware import tracing_for

if TYPE_CHECKING:
    from cute.compiler.typed import Jit, Kernel, P, R

MAX_SPECIALIZATIONS = 256
"""How many specializations of one function a process keeps."""


def _mark_pure_kernels(builder: Builder) -> None:
    if any(name.startswith("tile.") for name in builder.built):
        from cute.tile.backends.cpu.purity import mark_pure_kernels  # It imports NumPy.

        mark_pure_kernels(builder)


class Call:
    """A jit function with the arguments of one call."""

    def __init__(self, function: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.bound = function, function.bind(args, kwargs)
        with function.conventions.applied():
            self.parameters = classify_all(self.bound)
        self.passed = [
            each for parameter in self.parameters.values() for each in passed_in(parameter)
        ]
        self.device = _common_device(self.passed)

    def fingerprint(
        self, *others: tuple[str, Any], kind: type[Fingerprint] = Fingerprint
    ) -> Fingerprint:
        """Fingerprint the argument types, and the state that the call and `others` can reach."""
        constants: dict[str, list[Any]] = {name: [] for name in self.parameters}

        def outline(parameter: Parameter, found: list[Any]) -> Hashable:
            if isinstance(parameter, Group):
                if not isinstance(parameter, Adapted):
                    found.append(parameter.container)  # Its methods may read anything.
                members = parameter.members.items()
                return parameter.container, *((k, outline(m, found)) for k, m in members)
            if isinstance(parameter, Constant):
                found.append(parameter.value)
                return None
            return parameter.kind, getattr(parameter.example, "order", None)

        symbols = [
            s
            for each in self.passed
            if isinstance(each.example, TensorArgument)
            for s in each.example.layout.shape
        ]
        sharing = tuple(map(symbols.index, symbols))
        kinds = tuple(map(outline, self.parameters.values(), constants.values()))
        named = tuple((name, x) for name, found in constants.items() for x in found)
        state = kind(self.function, (*named, *others), (kinds, sharing, self.device))
        state.guards.add(count_adapters)
        return state

    def _target(self) -> Target:
        device = self.device or gpus.current()
        return gpus.target_of(device) if device and device[0] != dlpack.CPU else cpu_target()

    def _has_memory(self) -> bool:
        return any(isinstance(p.example, TensorArgument | HostPointer) for p in self.passed)

    def _device_type(self, trace: tracing.Trace, target: Target) -> int:
        """Where the function will likely run. With no array to go by, on a GPU if there is one."""
        if self.device:
            return self.device[0]
        if self._has_memory():
            on_gpu = HostPointer.device_type() != dlpack.CPU
        else:
            on_gpu = trace.has_kernels and gpus.current() is not None
        return backend_for(target).device_type if on_gpu else dlpack.CPU

    def trace(self, options: Options) -> tracing.Trace:
        target = options.target or self._target()

        def trace() -> tracing.Trace:
            checks = not options.is_library_kernel
            # With a named architecture, CPU arrays are only examples of those on a GPU.
            with tracing_for(None if options.target else self.device):
                return tracing.trace(
                    self.function,
                    self.parameters,
                    target,
                    options.settings,
                    checks_overflow=checks,
                    annotate=_mark_pure_kernels,
                )

        if not max_bytes() or (options.is_library_kernel and options.trace_key is None):
            return trace()
        key: list[Any] = [versions.of_compiler(), options.trace_key, target.name, options.settings]
        if options.trace_key is None:
            key += [cpu_target().name, checks_of(self.passed)]
            return stored_trace(trace, partial(self.fingerprint, kind=PortableFingerprint), key)
        return tracing.Trace(cached("trace", key, lambda: trace().mlir.encode()).decode(), True)

    @collector_paused()
    def compile(
        self,
        options: Options,
        trace: tracing.Trace | None = None,
        *,
        has_object: bool = False,
        out_idx: Any = None,
        is_lazy: bool = False,
    ) -> CompiledFunction:
        """If it `is_lazy`, tiles are lowered on first use, which may be of a `Variant` instead."""
        target = options.target or self._target()
        signature = self.function.signature
        visible = list(signature.parameters.values())[has_object:]
        allocated = results.names_of(out_idx, [each.name for each in visible], self.parameters)
        outputs, trace = results.plan(allocated, self.passed), trace or self.trace(options)
        if outputs and (trace.returns or trace.result is not None):
            raise ArgumentError(
                f"{self.function.__name__} returns a value of its own, besides its out_idx",
                fix="write that to a tensor too, and return nothing.",
            )
        # A None argument stays in the signature, as it usually stands for an optional tensor.
        left_out = {
            each.name
            for each in visible
            if isinstance(self.parameters[each.name], Constant)
            and (each.annotation is Constexpr or self.bound.arguments[each.name] is not None)
        }
        # Keep no array alive. No call repeats a method's object, so it needs no fingerprint.
        owner = next(iter(self.parameters)) if has_object else None
        parameters = {
            name: each if name == owner and isinstance(each, Constant) else _without_arrays(each)
            for name, each in self.parameters.items()
        }
        name, signature = self.function.__name__, signature.replace(parameters=visible)
        device_type = self._device_type(trace, target)
        for_gpu = bool(options.target) or (self._has_memory() and device_type != dlpack.CPU)
        program = Program(trace, replace(options, target=target), exports_for_gpu=for_gpu)
        if not (is_lazy or options.is_library_kernel):  # Report oversized tiles now.
            gpu = Runner(program.backend.device_type)
            program.source_for(gpu if for_gpu else program.runner_for(device_type))
        return CompiledFunction(
            name,
            program,
            device_type,
            signature,
            parameters,
            left_out,
            outputs,
        )

    def run(self, compiled: CompiledFunction) -> tuple[Any, Variant]:
        """Run the variant of `compiled` that suits the arguments. Return the result and that."""
        variant = Variant(compiled, self.passed)
        argument_changes.apply(compiled._program.trace.argument_changes, self.bound.arguments)
        return variant.compiled.run(*(each.example for each in self.passed)), variant


def _without_arrays(parameter: Parameter) -> Parameter:
    if isinstance(parameter, Group):
        members = {key: _without_arrays(each) for key, each in parameter.members.items()}
        return replace(parameter, members=members)
    if isinstance(parameter, Constant):
        return replace(parameter, compiled_as=state_of_constant(parameter.value))
    example = parameter.example  # `explain` needs only its numbers.
    numbers = example if isinstance(example, Integer) else getattr(example, "description", None)
    if isinstance(example, TensorArgument):
        parameter = replace(parameter, shape=tuple(example.layout.shape), order=example.order or ())
    return replace(parameter, example=numbers)


def _common_device(passed: list[Passed]) -> tuple[int, int] | None:
    """The device of the arrays. Fake tensors and raw pointers are on whichever GPU the rest are."""
    places = [
        (each.name, getattr(getattr(each.example, "description", None), "device", None))
        for each in passed
        if isinstance(each.example, TensorArgument | HostPointer)
    ]
    name, device = next(((n, d) for n, d in places if d), ("", None))
    for other, elsewhere in places:
        if device and (elsewhere or (HostPointer.device_type(), device[1])) != device:
            raise ArgumentError(
                f"argument `{name}` is on {dlpack.name_of(device)}, "
                f"but `{other}` is on {dlpack.name_of(elsewhere) if elsewhere else 'a GPU'}",
                fix="move all the tensors to one device.",
            )
    return device


class JitFunction(CachedCallable, Traceable):
    _hint = "compile it: `cute.compile(f, *arguments)` has `.ptx`, `.cubin` and the rest."

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._compiled = TraceCache[CompiledFunction](MAX_SPECIALIZATIONS)
        self._by_module: dict[Hashable, CompiledFunction] = {}
        self._call_cache = CallCache()

    @entry_point
    def _call_slow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_building():
            return self.trace_body(self.bind_scalars(args, kwargs))
        call, compiled, guards = self.specialize(args, kwargs)
        result, variant = call.run(compiled)
        if guards:
            self._call_cache.add(self.signature, args, kwargs, call.parameters, variant, guards)
        return result

    def specialize(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, CompiledFunction, Guards | None]:
        """The call, and what `compiled_for` gives for it. Nothing is run.

        :meta private:
        """
        call = Call(self, args, kwargs)
        for each in call.passed:
            if isinstance(each.example, FakeStream):
                raise ArgumentError(
                    f"`{each.name}` is a fake stream", fix="use it with cute.compile."
                )
        return call, *self.compiled_for(call)

    def compiled_for(self, call: Call) -> tuple[CompiledFunction, Guards | None]:
        """The code for this call; and, if later calls can reuse it, the guards that say when.

        :meta private:
        """
        observation = Observation(call.fingerprint)
        if compiled := self._compiled.find(observation.state):
            return compiled, observation.state.guards
        with observation.tracing():
            trace = call.trace(Options())
        compiled = self._compile_once(call, trace)
        if not observation.is_reusable:
            return compiled, None
        if self._compiled.add(observation, compiled):
            self._call_cache.clear()
        return compiled, observation.state.guards

    def _compile_once(self, call: Call, trace: tracing.Trace) -> CompiledFunction:
        """Traces that give the same module share their machine code."""
        linked = tuple(map(versions.of_file, filter(os.path.isfile, trace.linked)))
        key = trace.mlir, linked, call.device, call._target().name, trace.result is None
        if earlier := self._by_module.get(key):
            return earlier.with_trace(trace)
        compiled = self._by_module[key] = call.compile(Options(), trace, is_lazy=True)
        for oldest in list(self._by_module)[:-MAX_SPECIALIZATIONS]:
            self._by_module.pop(oldest, None)
        return compiled


class _LaunchingFunction(JitFunction):
    """The jit function that launches `kernel` with these options, for a launch from plain Python.

    It takes the grid and the stream, which are run-time values, and then the kernel's arguments.
    """

    def __init__(self, kernel: KernelFunction, options: dict[str, Any]) -> None:
        super().__init__(kernel.__wrapped__)
        self.conventions, self._kernel, self._options = kernel.conventions, kernel, options
        self.launch_options = repr(options)  # Public attributes are part of a stored trace's key.

    @property
    def signature(self) -> Signature:
        own, added = self._kernel.signature.parameters, []
        for name in ("grid", "stream"):
            while name in own:
                name += "_"
            added.append(Declared(name, Declared.POSITIONAL_ONLY))
        return Signature([*added, *own.values()])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundArguments:
        self._kernel.bind(args[2:], kwargs)  # An error then lists only the kernel's parameters.
        return super().bind(args, kwargs)

    def trace_body(self, bound: BoundArguments) -> None:
        grid, stream, *args = bound.args
        self._kernel(*args, **bound.kwargs).launch(grid=grid, stream=stream, **self._options)


class _PythonLauncher(KernelLauncher):
    """What a kernel returns to plain Python. Its launch is the call of a jit function."""

    kernel: KernelFunction
    _is_launched = False

    def __init__(self, kernel: KernelFunction, args: tuple[Any, ...], kwargs: Any) -> None:
        self.kernel, self._args, self._kwargs = kernel, args, kwargs

    def launch(self, *, grid: Any = 1, block: Any = 1, stream: Any = None, **options: Any) -> None:
        self._is_launched, known = True, self.kernel._launching
        key = block if type(block) is int and not options else repr((block, options))
        if (function := known.get(key)) is None:
            constants = deepcopy({"block": block, **options})
            function = known[key] = _LaunchingFunction(self.kernel, constants)
            for oldest in list(known)[:-MAX_SPECIALIZATIONS]:
                known.pop(oldest, None)
        function(grid, stream, *self._args, **self._kwargs)

    def __del__(self) -> None:
        if not self._is_launched:
            name = self.kernel.__name__
            text = f"the kernel {name} is called but never launched; add `.launch(grid=, block=)`"
            warnings.warn(text, RuntimeWarning, stacklevel=2)


class KernelFunction(Traceable):
    _hint = (
        "write `kernel(*arguments).launch(grid=..., block=...)` in a @cute.jit function; "
        "`cute.compile` of that function has the `.ptx`."
    )

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._launching: dict[int | str, _LaunchingFunction] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> KernelLauncher:
        return (KernelLauncher if is_building() else _PythonLauncher)(self, args, kwargs)

    def __getitem__(self, grid: Any) -> NoReturn:
        """This is how Triton and Numba launch."""
        raise LaunchError(
            f"the kernel {self.__name__} takes no grid in brackets",
            fix=f"write {self.__name__}(...).launch(grid=..., block=...).",
        )


@overload
def jit(function: Callable[P, R]) -> Jit[P, R]: ...
@overload
def jit(function: None = None) -> Callable[[Callable[P, R]], Jit[P, R]]: ...
def jit(function: Callable[..., Any] | None = None) -> Any:
    """Mark a function as traced, so that its `if`, `for` and `while` may take run-time values.

    Called from Python, it is compiled for its arguments and run on the host, where it can launch
    kernels. Called from another traced function or a kernel, it is inlined there.

    Args:
        function: A plain Python function. ``@cute.jit()`` means the same as ``@cute.jit``.

    Returns:
        A callable with the parameters of `function`. It caches what it compiles.

    Raises:
        ArgumentError: If `function` is a generator, a coroutine or not a plain function.

    Example:
        >>> @cute.jit
        ... def relu(x):
        ...     for i in range(cute.size(x)):
        ...         x[i] = max(x[i], 0)
        >>> relu(x := np.array([-1, 2]))
        >>> x
        array([0, 2])
    """
    return JitFunction if function is None else JitFunction(function)


@overload
def kernel(function: Callable[P, None]) -> Kernel[P]: ...
@overload
def kernel(function: None = None) -> Callable[[Callable[P, None]], Kernel[P]]: ...
def kernel(function: Callable[..., Any] | None = None) -> Any:
    """Mark a function as a GPU kernel, which ``f(*arguments).launch(...)`` runs.

    That works in a jit function, and in plain Python. There it compiles and caches as a jit call
    does: the grid and the stream are run-time values, and the launch's other options are constants.

    Args:
        function: A plain Python function, which every thread runs. It returns nothing.

    Returns:
        A callable with the parameters of `function`, which returns a `KernelLauncher`.

    Raises:
        ArgumentError: If `function` is a generator, a coroutine or not a plain function.

    Example:
        >>> @cute.kernel
        ... def square(x):
        ...     x[cute.arch.thread_idx()[0]] **= 2
        >>> square(x := np.arange(4)).launch(grid=1, block=4)
        >>> x
        array([0, 1, 4, 9])
    """
    return KernelFunction if function is None else KernelFunction(function)
