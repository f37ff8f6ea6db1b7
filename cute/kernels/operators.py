"""Calling one of the library's functions with the arrays of any framework."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cute
from cute.dialects.ir.builder import is_building
from cute.executor import is_checking
from cute.kernels import torch_operators
from cute.kernels.arrays import VECTOR_BYTES, Result, as_returned
from cute.kernels.repeats import Repeat, Repeats, picker
from cute.kernels.variants import on_forget
from cute.runtime import autograd, dlpack, outputs
from cute.runtime.dlpack import Array
from cute.runtime.overlap import may_overlap, repeats_elements

Launch = Callable[..., object]
_MOST_PLANS = 1024


def _kind(new: Any, like: Any) -> tuple[Any, Any, Any]:
    """What allocates such a tensor again. PyTorch is slow to parse a keyword."""
    return tuple(new.shape), new.stride(), {} if new.dtype == like.dtype else {"dtype": new.dtype}


class Operator:
    """A function of arrays and hashable options, all passed by position.

    `schema` is PyTorch's, as in ``"(Tensor x, Tensor? bias, float eps) -> Tensor"``. An argument
    that is written is a ``Tensor(a!)``; such an operator returns ``()``. Arrays are checked to be
    on one device, and a written one to share no memory.

    The two functions get an `Array` in place of each array, and are not called again for like ones.

    - ``results(*arguments)`` checks types and shapes, and lists what to allocate. Under
      `torch.compile` extents may be symbolic, and strides and addresses mean nothing.
    - ``plan(*arguments, *results)`` returns the function to call with the real ones, or None if
      there is nothing to do. An address is given only modulo 16 bytes. That function may have a
      method ``on_tensors(arguments)``, which offers a quicker one for just the torch tensors.

    `backward` and `setup_context` are as for `torch.library.register_autograd`. PyTorch knows the
    operator as ``torch.ops.cute.<name>``.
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
    ) -> None:
        parameters = re.findall(r"(\S+) (\w+)[,)]", schema.partition("->")[0][1:])
        self.name, self._results, self._plan = name, results, plan
        self._names = [name for _, name in parameters]
        self._arrays = [at for at, (kind, _) in enumerate(parameters) if kind.startswith("Tensor")]
        self._optional = {at for at in self._arrays if "?" in parameters[at][0]}
        self._written = [at for at in self._arrays if "!" in parameters[at][0]]
        self._has_backward = backward is not None
        self._planned = lru_cache(_MOST_PLANS)(self._make_plan)
        # Those that PyTorch need not see, and those that it passes on.
        self._direct, self._dispatched = (
            Repeats(self._arrays, is_written=bool(self._written)) for _ in range(2)
        )
        for each in (self._planned.cache_clear, self._direct.clear, self._dispatched.clear):
            on_forget(each)
        written = [self._names[at] for at in self._written]
        torch_operators.DEFINITIONS[name] = torch_operators.Definition(
            schema, written, self._run_for_torch, results, backward, setup_context
        )

    def __call__(self, *arguments: Any) -> Any:
        """Returns the one result, a tuple of them, or None."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(arguments[self._arrays[0]], torch.Tensor):
            return self._run(arguments)[0]
        is_traced = (
            torch.compiler.is_compiling()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_tracing()
        )
        if not is_traced and torch.autograd.forward_ad._current_level < 0:
            repeat, tensors, _ = self._direct.find(arguments)
            if repeat and not is_building():
                return repeat(arguments, tensors)
        if not (self._concerns_torch(torch, arguments) or is_traced):
            return self._run_and_keep(torch, arguments, self._direct)
        for at in self._given_arrays(arguments):
            if not isinstance(arguments[at], torch.Tensor):
                raise cute.ArgumentError(
                    f"`{self._names[at]}` is a {type(arguments[at]).__name__}, "
                    "but PyTorch differentiates or traces this call",
                    fix="pass a torch tensor.",
                )
        return torch_operators.call(self.name, arguments)

    def _given_arrays(self, arguments: Sequence[Any]) -> list[int]:
        """Their positions. None in place of a required one counts, so that it is refused."""
        return [at for at in self._arrays if arguments[at] is not None or at not in self._optional]

    def _concerns_torch(self, torch: Any, arguments: Sequence[Any]) -> bool:
        """Whether autograd or a subclass of tensors has to see the call, or it is on `meta`."""
        is_watched = False
        autograd.refuse_tangents(self.name, self._names, arguments)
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
                is_watched = True
            elif array.is_meta or (
                type(array) is not torch.Tensor and type(array) is not torch.nn.Parameter
            ):
                is_watched = True
        return is_watched

    def _run_for_torch(self, *arguments: Any) -> Any:
        repeat, tensors, _ = self._dispatched.find(arguments)
        if repeat and not is_building():
            return repeat(arguments, tensors)
        return self._run_and_keep(sys.modules["torch"], arguments, self._dispatched)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, Launch | None, list[Any]]:
        """What the call returns, its plan, and the arrays that it made."""
        launch, results = self._checked_plan(arguments)
        made = [result.allocate(arguments[self._arrays[0]]) for result in results]
        if launch:
            launch(*arguments, *map(outputs.writable, made))
        for at in self._written:
            if dlpack.framework_of(arguments[at]) == "torch":
                # So that autograd refuses to use a value that it saved before.
                sys.modules["torch"].autograd.graph.increment_version(arguments[at])
        return as_returned(made), launch, made

    def _run_and_keep(self, torch: Any, arguments: Sequence[Any], repeats: Repeats) -> Any:
        returned, launch, made = self._run(arguments)
        if all(isinstance(arguments[at], torch.Tensor) for at in self._given_arrays(arguments)):
            repeats.add(torch, arguments, self._repeat(torch, arguments, launch, made))
        return returned

    def _repeat(
        self, torch: Any, first: Sequence[Any], launch: Launch | None, made: list[Any]
    ) -> Repeat:
        kinds = [_kind(each, first[self._arrays[0]]) for each in made]
        written, touch = picker(self._written), torch._C._increment_version
        on_tensors: Any = getattr(launch, "on_tensors", lambda _: None)((*first, *made))

        def repeat(arguments: Sequence[Any], tensors: Sequence[Any]) -> Any:
            made = []
            for shape, strides, options in kinds:
                made.append(tensors[0].new_empty_strided(shape, strides, **options))
            if on_tensors:
                on_tensors(*tensors, *made)
            elif launch:
                launch(*arguments, *made)
            return as_returned(made) if made else touch(written(arguments))

        def write(arguments: Sequence[Any], tensors: Sequence[Any]) -> None:
            on_tensors(*tensors)
            touch(written(arguments))

        return write if on_tensors and not made else repeat

    def _checked_plan(self, arguments: Sequence[Any]) -> tuple[Launch | None, Sequence[Result]]:
        if is_building():
            raise cute.TraceError(
                f"{self.name} is called while a function is traced",
                fix="call it from plain Python, before or after the jit function.",
            )
        arrays = {
            at: dlpack.describe(arguments[at], f"`{self._names[at]}`")
            for at in self._given_arrays(arguments)
        }
        self._check_places(arrays)
        described = list(arguments)
        for at, array in arrays.items():
            described[at] = array._replace(address=array.address % VECTOR_BYTES)
        return self._planned(is_checking(), *described)

    def _check_places(self, arrays: dict[int, Array]) -> None:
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

    def _make_plan(self, _: bool, *described: Any) -> tuple[Launch | None, Sequence[Result]]:
        """Checked calls on the CPU have plans of their own: those that a GPU would follow."""
        results, device = self._results(*described), described[self._arrays[0]].device
        return self._plan(*described, *(result.described(device) for result in results)), results
