"""Calling one of the library's functions with the arrays of any framework."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cute
from cute.dialects.ir.builder import is_building
from cute.executor import is_checking
from cute.kernels import recording, torch_operators
from cute.kernels.arrays import VECTOR_BYTES, Result, as_returned
from cute.kernels.call_cache import ANY_ROWS, CachedCall, CallCache, allocator, picker
from cute.kernels.torch_rules import RULES, Rules
from cute.kernels.variants import on_clear
from cute.runtime import autograd, dlpack, driver, outputs
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch
from cute.runtime.overlap import may_overlap, repeats_elements

Launch = Callable[..., object]
_MAX_PLANS = 1024


def check_torch_tensors(function: str, **arrays: Any) -> None:
    """For a function that also calls PyTorch's operators. A bias may be None."""
    if any(isinstance(each, recording.Placeholder) for each in arrays.values()):
        raise cute.ArgumentError(
            f"{function} also calls PyTorch's operators, so it cannot be compiled by itself",
            fix="use torch.compile or torch.export.",
        )
    for name, array in arrays.items():
        is_optional = array is None and name.endswith("bias")
        if not is_optional and not hasattr(array, "requires_grad"):
            raise cute.ArgumentError(
                f"`{name}` is a {type(array).__name__}, but {function} takes only torch tensors",
                fix="pass `torch.from_dlpack(array)`.",
            )


class Operator:
    """A function of arrays and hashable options, all passed by position.

    `schema` is PyTorch's, as in ``"(Tensor x, Tensor? bias, float eps) -> Tensor"``. An argument
    that is written is a ``Tensor(a!)``; such an operator returns ``()``. Arrays are checked to be
    on one device, and a written one to share no memory.

    The two functions get an `Array` in place of each array, and are cached on those descriptions.

    - ``results(*arguments)`` checks types and shapes, and lists what to allocate. Under
      `torch.compile` extents may be symbolic, and strides and addresses mean nothing.
    - ``plan(*arguments, *results)`` returns the function to call with the real ones, or None if
      there is nothing to do. An address is given only modulo 16 bytes. That function may have a
      method ``on_tensors(arguments)``, which returns a faster function of only the torch tensors.
      If it has `takes_any_rows`, it also serves calls in which the results, and the matrices that
      `rows` names, have another number of rows.
      Likewise, it may have a `growth`, which is a `call_cache.Growth`.

    `backward` and `setup_context` are as for `torch.library.register_autograd`. PyTorch knows the
    operator as ``torch.ops.cute.<name>``. Its entry in `torch_rules.RULES` is optional.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        results: Callable[..., Sequence[Result]],
        plan: Callable[..., Launch | None],
        *,
        backward: Callable[..., Any] | None = None,
        setup_context: Callable[..., None] | None = None,
        rows: Sequence[str] = (),
    ) -> None:
        parameters = re.findall(r"(\S+) (\w+)[,)]", schema.partition("->")[0][1:])
        self.name, self._results, self._plan = name, results, plan
        self._names = [name for _, name in parameters]
        self._arrays = [at for at, (kind, _) in enumerate(parameters) if kind.startswith("Tensor")]
        self._optional = {at for at in self._arrays if "?" in parameters[at][0]}
        self._written = [at for at in self._arrays if "!" in parameters[at][0]]
        self._rows = [self._names.index(each) for each in rows]
        self._has_backward = backward is not None
        self._narrowed = [self._names.index(each) for each in RULES.get(name, Rules()).narrowed]
        self._autograd_apply: Any = None
        self._planned = lru_cache(_MAX_PLANS)(self._make_plan)
        # One cache for calls that bypass PyTorch's dispatcher, and one for those that come from it.
        self._direct, self._dispatched = (
            CallCache(self._arrays, is_written=bool(self._written)) for _ in range(2)
        )
        for each in (self._planned.cache_clear, self._direct.clear, self._dispatched.clear):
            on_clear(each)
        written = [self._names[at] for at in self._written]
        torch_operators.DEFINITIONS[name] = torch_operators.Definition(
            schema, self._names, written, self._run_for_torch, results, backward, setup_context
        )

    def __call__(self, *arguments: Any) -> Any:
        """Returns the one result, a tuple of them, or None."""
        if torch is None or not isinstance(arguments[self._arrays[0]], torch.Tensor):
            return self._run(arguments)[0]
        if self._narrowed and torch._C._is_any_autocast_enabled():
            arguments = torch_operators.autocast(arguments, self._narrowed)
        is_compiling = torch.compiler.is_compiling()
        is_transformed = not is_compiling and torch._C._are_functorch_transforms_active()
        is_traced = (
            is_compiling
            or is_transformed
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_tracing()
            or (torch.autograd.profiler._is_profiler_enabled and self._are_tensors(arguments))
        )
        if not is_traced and torch.autograd.forward_ad._current_level < 0:
            cached, tensors, _ = self._direct.find(arguments)
            if cached and not is_building():
                return cached(arguments, tensors)
        autograd.refuse_tangents(self.name, self._names, arguments)
        if is_transformed and not self._written:
            return torch_operators.transformable_function(self.name).apply(*arguments)
        needs_gradient, is_special = self._inspect(arguments)
        if not (needs_gradient or is_special or is_traced):
            return self._run_and_cache(arguments, self._direct)
        for at in self._given_arrays(arguments):
            if not isinstance(arguments[at], torch.Tensor):
                raise cute.ArgumentError(
                    f"`{self._names[at]}` is a {type(arguments[at]).__name__}, "
                    "but PyTorch differentiates or traces this call",
                    fix="pass a torch tensor.",
                )
        if is_special or is_traced:
            return torch_operators.call(self.name, arguments)
        return self._differentiate_and_cache(arguments)

    def _differentiate_and_cache(self, arguments: Sequence[Any]) -> Any:
        if self._autograd_apply is None:
            self._autograd_apply = torch_operators.autograd_apply(self.name, self._run_for_torch)
        apply = self._autograd_apply
        returned = apply(*arguments)
        self._direct.add(arguments, lambda given, _: apply(*given), self._open_rows(arguments))
        return returned

    def _open_rows(self, arguments: Sequence[Any]) -> Sequence[int]:
        return self._rows if self._rows and len(arguments[self._rows[0]]) in ANY_ROWS else ()

    def _are_tensors(self, arguments: Sequence[Any]) -> bool:
        return all(isinstance(arguments[at], torch.Tensor) for at in self._given_arrays(arguments))

    def _given_arrays(self, arguments: Sequence[Any]) -> list[int]:
        """The positions of the array arguments.

        A required one that is None counts, to be refused.
        """
        return [at for at in self._arrays if arguments[at] is not None or at not in self._optional]

    def _inspect(self, arguments: Sequence[Any]) -> tuple[bool, bool]:
        """Whether a tensor needs a gradient, and whether one is of a subclass or on `meta`."""
        needs_gradient = is_special = False
        for at in self._arrays:
            if (array := arguments[at]) is None or not isinstance(array, torch.Tensor):
                continue
            if array.requires_grad and torch.is_grad_enabled():
                if not self._has_backward:
                    raise cute.ArgumentError(
                        f"`{self._names[at]}` requires a gradient, "
                        f"but {self.name} has no backward pass",
                        fix="call it under torch.no_grad(), or pass `.detach()`.",
                    )
                needs_gradient = True
            if array.is_meta or (
                type(array) is not torch.Tensor and type(array) is not torch.nn.Parameter
            ):
                is_special = True
        return needs_gradient, is_special

    def _run_for_torch(self, *arguments: Any) -> Any:
        cached, tensors, _ = self._dispatched.find(arguments)
        if cached and not is_building():
            return cached(arguments, tensors)
        return self._run_and_cache(arguments, self._dispatched)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, Launch | None, list[Any]]:
        """What the call returns, its plan, and the arrays that it allocated."""
        launch, results = self._checked_plan(arguments)
        allocated = [result.allocate(arguments[self._arrays[0]]) for result in results]
        if launch:
            launch(*arguments, *map(outputs.writable, allocated))
        for at in self._written:
            if dlpack.framework_of(arguments[at]) == "torch":
                # So that autograd refuses to use a value that it saved before.
                torch.autograd.graph.increment_version(arguments[at])
        return as_returned(allocated), launch, allocated

    def _run_and_cache(self, arguments: Sequence[Any], cache: CallCache) -> Any:
        returned, launch, allocated = self._run(arguments)
        if self._are_tensors(arguments):
            rows = self._open_rows(arguments) if getattr(launch, "takes_any_rows", False) else ()
            cached = self._cached_call(arguments, launch, allocated, bool(rows))
            cache.add(arguments, cached, rows, getattr(launch, "growth", None))
        return returned

    def _cached_call(
        self,
        first: Sequence[Any],
        launch: Launch | None,
        allocated: list[Any],
        takes_any_rows: bool,
    ) -> CachedCall:
        like = first[self._arrays[0]]
        allocators = [allocator(each, like, takes_any_rows) for each in allocated]
        written, bump_version = picker(self._written), torch._C._increment_version
        on_tensors: Any = getattr(launch, "on_tensors", lambda _: None)((*first, *allocated))

        def cached(arguments: Sequence[Any], tensors: Sequence[Any]) -> Any:
            allocated = [allocate(tensors[0]) for allocate in allocators]
            if on_tensors:
                on_tensors(*tensors, *allocated)
            elif launch:
                launch(*arguments, *allocated)
            return as_returned(allocated) if allocated else bump_version(written(arguments))

        def write(arguments: Sequence[Any], tensors: Sequence[Any]) -> None:
            on_tensors(*tensors)
            bump_version(written(arguments))

        def return_one(arguments: Sequence[Any], tensors: Sequence[Any]) -> Any:
            on_tensors(*tensors, result := allocators[0](tensors[0]))
            return result

        return {0: write, 1: return_one}.get(len(allocated), cached) if on_tensors else cached

    def _checked_plan(self, arguments: Sequence[Any]) -> tuple[Launch | None, Sequence[Result]]:
        if is_building():
            raise cute.TraceError(
                f"{self.name} is called while a function is traced",
                fix="call it from plain Python, before or after the jit function.",
            )
        if recording.active.get():
            return self._make_plan(False, *map(recording.described, arguments))
        arrays = {
            at: dlpack.describe(arguments[at], f"`{self._names[at]}`")
            for at in self._given_arrays(arguments)
        }
        self._check_devices_and_overlap(arrays)
        described = list(arguments)
        for at, array in arrays.items():
            described[at] = array._replace(address=array.address % VECTOR_BYTES)
        return self._planned(is_checking(), *described)

    def _check_devices_and_overlap(self, arrays: dict[int, Array]) -> None:
        names, first = self._names, self._arrays[0]
        for at, array in arrays.items():
            if array.device != arrays[first].device:
                raise cute.ArgumentError(
                    f"`{names[first]}` is on {dlpack.name_of(arrays[first].device)}, "
                    f"but `{names[at]}` is on {dlpack.name_of(array.device)}",
                    fix="put all the arrays on one device.",
                )
            if at in self._written and (
                repeats_elements(array)
                or any(may_overlap(array, each) for other, each in arrays.items() if other != at)
            ):
                raise cute.ArgumentError(
                    f"`{names[at]}`, with the strides {array.strides}, "
                    "shares memory with itself or with another argument",
                    fix="pass an array of its own.",
                )

    @driver.relaxed_capture()
    def _make_plan(self, _: bool, *described: Any) -> tuple[Launch | None, Sequence[Result]]:
        """The first argument is `is_checking()`: a checked call on the CPU follows a GPU's plan."""
        results, device = self._results(*described), described[self._arrays[0]].device
        return self._plan(*described, *(result.described(device) for result in results)), results
