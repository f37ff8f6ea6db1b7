"""A traced function, and the ways of calling it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import is_not
from typing import TYPE_CHECKING, Any, NoReturn

from cute.compiler.program import Program, Runner
from cute.compiler.torch_calls import fast_path
from cute.core.numeric import Uint64
from cute.core.swizzle import Static
from cute.dialects.ir.builder import is_building
from cute.dialects.ir.types import ScalarType, StreamType, TensorType
from cute.errors import ArchitectureError, CuteError, TraceError
from cute.executor import is_checking
from cute.frontend.parameters import Parameter, Passed, native_arguments, passed_in
from cute.frontend.pickling import PicklingError
from cute.frontend.tracing import Trace
from cute.isa.target import Feature
from cute.runtime import calling, dlpack, driver, outputs, streams, unloading
from cute.runtime.arguments import HostPointer
from cute.runtime.outputs import Output
from cute.runtime.signatures import Signatures
from cute.tracebacks import entry_point, hide_our_frames

if TYPE_CHECKING:
    from cute.explain import Report


def _unwrapped(arguments: Sequence[Any]) -> list[Any]:
    """Each result of `from_dlpack` gives way to its array. A fake tensor stays, to be refused."""
    return [x if (array := outputs.unwrapped(x)) is None else array for x in arguments]


def _device_type_of(arguments: Any) -> int | None:
    """The device type of the arrays, if they all agree. A raw pointer counts as on a GPU."""
    kinds = {dlpack.device_type_of(each) for each in _unwrapped(arguments) if dlpack.is_array(each)}
    kinds |= {each.device_type() for each in arguments if isinstance(each, HostPointer)}
    return kinds.pop() if len(kinds) == 1 and kinds <= dlpack.DEVICE_NAMES.keys() else None


class CompiledFunction(Static):
    """What `cute.compile` returns.

    Call it with the run-time arguments. The compile-time ones may be passed again (all or none),
    and are then checked. Results that `out_idx` names are left out, and returned.
    """

    def __init__(
        self,
        name: str,
        program: Program,
        device_type: int,
        signature: inspect.Signature,
        parameters: dict[str, Parameter],
        left_out: set[str],
        results: Sequence[Output] = (),
    ) -> None:
        self.__name__, self._program, self._outputs = name, program, results
        self._device_type, self._hosts = device_type, dict[Runner, Any]()
        self._passed = [each for parameter in parameters.values() for each in passed_in(parameter)]
        self._names = [each.name for each in self._passed]
        allocated = {self._names[output.position] for output in results}
        given = [each for each in signature.parameters.values() if each.name not in allocated]
        kept = [each for each in given if each.name not in left_out]
        self._parameters = parameters
        short, full = (signature.replace(parameters=each) for each in (kept, given))
        self._signatures = Signatures(f"the compiled {name}", short, full)
        is_flat = all(isinstance(parameters[each.name], Passed) for each in kept)
        is_flat &= self._signatures.is_unambiguous(len(kept))
        self._flat_count = (
            len(kept) if is_flat and len(kept) + len(results) == len(self._names) else -1
        )
        self._is_array = [isinstance(each.kind, TensorType) for each in self._passed]
        trace = program.trace
        scalars = [each.kind.dtype for each in self._passed if isinstance(each.kind, ScalarType)]
        self._converts_nothing = trace.result is None and Uint64 not in (trace.returns, *scalars)
        # A call with this many arguments goes straight to `_fast`, which is for `_device_type`.
        self._fast_count = -1
        self._fast: Any = None
        self.variants: dict[Any, CompiledFunction | None] = {}
        """The specialized code that plain calls have used, by their alignment; None for this code.

        :meta private:
        """

    @property
    def arch(self) -> str:
        """The architecture that the kernels are for."""
        return self._program.target.name

    @property
    def mlir(self) -> str:
        """The whole program in the `cute` dialect. ``cute opt`` turns this text into `ptx`."""
        return self._program.mlir

    @property
    def tile_mlir(self) -> str:
        """The program as it was traced, before the `tile` dialect was lowered to give `mlir`."""
        return self._program.trace.mlir

    @property
    def assembly(self) -> str:
        """The assembly of all the kernels: PTX for an NVIDIA target, and AMDGCN for an AMD one."""
        return self._program.assembly

    @property
    def binary(self) -> bytes:
        """The machine code of all the kernels: a CUBIN, or an AMD code object."""
        return self._program.binary.code

    def _for_nvidia(self, name: str, instead: str) -> Program:
        if not self._program.target.has(Feature.PTX):
            raise ArchitectureError(
                f"a function that is compiled for {self.arch} has no `{name}`",
                fix=f"use `{instead}`, which every target has.",
            )
        return self._program

    @property
    def ptx(self) -> str:
        """The `assembly`, for an NVIDIA target."""
        return self._for_nvidia("ptx", "assembly").assembly

    @property
    def cubin(self) -> bytes:
        """The `binary`, for an NVIDIA target."""
        return self._for_nvidia("cubin", "binary").binary.code

    @property
    def ptxas_report(self) -> str:
        """What ptxas says of each kernel's registers, stack frame and spills."""
        return self._for_nvidia("ptxas_report", "explain()").binary.report

    @entry_point
    def explain(self) -> Report:
        """Report each kernel's resources, and what its memory accesses and MMAs cost, line by line.

        It needs no GPU. Sizes, strides and integers are those that `compile` was given.

        Returns:
            The report, which prints as text.
        """
        from cute.explain.kernels import explain

        report = self._program.binary.report if self._program.trace.has_kernels else ""
        examples = [each.example for each in self._passed]
        return explain(
            self.__name__, self.tile_mlir, self.mlir, self._program.target, report, examples
        )

    @property
    def tvm_ffi(self) -> Any:
        """The host function, as a `tvm_ffi.Function`. Tuples among its arguments are flattened.

        It is for the kind of device of the last call, or else of the arguments of `compile`. It
        takes the results of `out_idx` as arguments. Whether pure tile kernels are checked on the
        CPU is settled when this is read. It sees only addresses and layouts, so it bumps no version
        counter of torch's, and finds torch's stream only if an argument is a torch tensor.
        """
        return self._function(self._device_type)

    def _function(self, device_type: int) -> Any:
        if (known := self._hosts.get(runner := self._program.runner_for(device_type))) is None:
            return self._hosts.setdefault(runner, self._program.host_function(runner))
        return known

    def _host(self, device_type: int) -> Any:
        """A callable that stays valid for later calls, with or without the checker."""
        if device_type == dlpack.CPU and self._program.has_pure_kernels:
            return self._as_checked_or_not
        return self._function(device_type)

    def _as_checked_or_not(self, *arguments: Any) -> Any:
        known = self._hosts.get((dlpack.CPU, not is_checking()))  # type: ignore[call-overload]
        return (known or self._function(dlpack.CPU))(*arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) == self._fast_count and not kwargs and not is_building():
                try:
                    return self._fast(*args)
                except calling.ARGUMENT_ERRORS as error:
                    is_same_device = _device_type_of(args) in (None, self._device_type)
                    if is_same_device and not any(map(dlpack.is_scalar_with_dlpack, args)):
                        raise calling.as_cute_error(error) from None
                    # The arguments were refused as they are, so nothing has run.
            return self._call(args, kwargs)
        except CuteError as error:  # A decorator would slow each call.
            hide_our_frames(error)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_building():
            raise TraceError(
                f"the compiled {self.__name__} is called while a function is traced",
                fix="call the @cute.jit function itself, which is then inlined.",
            )
        arguments = self._flatten(args, kwargs)
        if not self._outputs:
            result = self.run(*arguments)
            if self._fast_count != self._flat_count:
                self._choose_fast_path(arguments)
            return result
        made = outputs.allocate(self._outputs, arguments, self._names)
        self.run(*arguments)
        return made

    def _choose_fast_path(self, arguments: Sequence[Any]) -> None:
        if self._is_direct(arrays := _unwrapped(arguments)):
            run, is_wrapped = self.runner_for(arrays), any(map(is_not, arrays, arguments))
            self._fast = (lambda *given: run(*_unwrapped(given))) if is_wrapped else run
            self._fast_count = self._flat_count

    def _is_direct(self, arguments: Sequence[Any]) -> bool:
        """Whether TVM-FFI takes these arguments as they are, and gives the result as it is."""
        for array in compress(arguments, self._is_array):
            if dlpack.framework_of(array) != "torch":
                return False
        return self._converts_nothing

    def _written_inputs(self) -> set[int]:
        return {*self._program.written} - {output.position for output in self._outputs}

    def run(self, *arguments: Any) -> Any:
        """Call the host function with its own, flat arguments.

        :meta private:
        """
        device_type = _device_type_of(arguments) or self._device_type
        function, trace = self._host(device_type), self._program.trace
        if device_type != self._device_type:
            self._device_type, self._fast_count = device_type, -1
        result = calling.call(
            function,
            arguments,
            self._names,
            self._written_inputs,
            needs_stream=self._program.uses_current_stream(device_type),
            bumps_versions=not self._program.options.is_library_kernel,
        )
        if unloading.retired and device_type == dlpack.CUDA:
            unloading.unload_retired(self._streams_of(arguments))
        if trace.returns is None:
            return (
                deepcopy(trace.result) if type(trace.result) in (list, dict, set) else trace.result
            )
        return result % 2**64 if trace.returns is Uint64 else result  # TVM-FFI has only int64.

    def _streams_of(self, arguments: Sequence[Any]) -> Iterator[int]:
        """The streams that a call on a GPU may have launched on."""
        device = driver.current_device()
        for each, argument in zip(self._passed, arguments, strict=True):
            if isinstance(each.kind, StreamType):
                yield streams.handle_of(getattr(argument, "value", argument) or 0)
            elif isinstance(each.kind, TensorType):
                device = outputs.unwrapped(argument).__dlpack_device__()[1]
        yield from (streams.of_frameworks(device), streams.of_tvm_ffi(device))

    def unload(self) -> None:
        """Let go of the loaded machine code. A later call loads it again.

        :meta private:
        """
        self._fast_count = -1
        self._hosts.clear()
        self._fast = self.run

    def runner_for(self, arguments: Sequence[Any], *, as_now: bool = False) -> Callable[..., Any]:
        """`run`, or a faster equivalent for arrays of the same classes and device.

        With `as_now`, the result keeps the current choice of whether the checker runs.

        :meta private:
        """
        if not self._is_direct(arguments):
            return self.run
        device_type, program = _device_type_of(arguments) or self._device_type, self._program
        host: Callable[..., Any] = (self._function if as_now else self._host)(device_type)
        if not any(self._is_array):
            needs_stream = program.uses_current_stream(device_type)
            return partial(calling.call_without_arrays, host) if needs_stream else host
        if (
            program.options.is_library_kernel
        ):  # An `Operator` checks its tensors and tells autograd.
            return host
        return fast_path(host, self.run, self._is_array, program.written)

    def _flat(self, given: dict[str, Any]) -> list[Any]:
        return [
            x for n, value in given.items() for x in native_arguments(self._parameters[n], n, value)
        ]

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The native arguments, with None for each result."""
        if len(args) == self._flat_count and not kwargs:
            arguments = list(args)
        else:
            arguments = self._signatures.flatten(args, kwargs, self._flat)
        for position in sorted(output.position for output in self._outputs):
            arguments.insert(position, None)
        return arguments

    def with_trace(self, trace: Trace) -> CompiledFunction:
        """The same machine code, for another trace of the same module.

        :meta private:
        """
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _program=copy(self._program))
        clone._program.trace = trace
        return clone

    def specialized_as(self, text: str) -> CompiledFunction:
        """The same function, compiled from a module that is specialized for aligned arguments.

        :meta private:
        """
        return self._with(Program(self._program.trace, self._program.options, specialized=text))

    def with_module(self, text: str) -> CompiledFunction:
        """A function with the same parameters, compiled from another module.

        :meta private:
        """
        return self._with(Program(replace(self._program.trace, mlir=text), self._program.options))

    def _with(self, program: Program) -> CompiledFunction:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _program=program, _hosts={}, _fast_count=-1, variants={})
        return clone

    def __copy__(self) -> CompiledFunction:
        return self

    def __deepcopy__(self, memo: object) -> CompiledFunction:
        return self

    def __reduce__(self) -> NoReturn:
        raise PicklingError(
            f"the compiled {self.__name__} cannot be pickled, as it holds loaded machine code",
            fix="pickle the @cute.jit function, or write this one to files with cute.export.save.",
        )

    def __repr__(self) -> str:
        names = ", ".join(self._signatures.short.parameters)
        return f"<compiled {self.__name__}({names}) for {self.arch}>"
