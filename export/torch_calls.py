"""The fast path for calling a loaded bundle with ordinary torch tensors.

A compiled function checks its tensors in native code that the compiler builds. `load` has no
compiler, so this does the same in as few lines of Python as it can.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

from cute.runtime import calling
from cute.runtime.outputs import TORCH_CPU_ALIGNMENT

_MAX_SHAPES = 1024
_NUMBERS = (float, int, bool)


class TorchCalls:
    """`allocate` fills in the results among the flat arguments. `call` needs `suits` to be true."""

    def __init__(
        self, function: Any, manifest: dict[str, Any], allocate: Callable[[list[Any]], Any]
    ) -> None:
        signature = manifest["signature"]
        self._function, self._allocate = function, allocate
        self._results = [each["position"] for each in signature["outputs"]]
        self._returned = [x["position"] for x in signature["outputs"] if not x.get("is_workspace")]
        given = [x for at, x in enumerate(signature["arguments"]) if at not in self._results]
        self._tensors = [at for at, each in enumerate(given) if each["kind"] == "tensor"]
        self._numbers = [at for at, each in enumerate(given) if each["kind"] == "scalar"]
        self._written = [at for at in self._tensors if given[at]["written"]]
        self._allocations: dict[Hashable, list[tuple[Any, ...]]] = {}
        self._classes: tuple[type, ...] = ()
        self.count = len(given)
        results = [x for each in manifest.get("variants", [signature]) for x in each["outputs"]]
        self.suits = (
            0 < len(self._tensors) == self.count - len(self._numbers)
            and all(given[at]["dtype"] != "u64" for at in self._numbers)
            and (signature["result"], signature["constant_result"]) == (None, "None")
            and all(each["alignment"] <= TORCH_CPU_ALIGNMENT for each in results)
        )

    def call(self, args: tuple[Any, ...]) -> Any:
        """The result; or `NotImplemented`, with nothing run, if the general path is needed."""
        for at in self._tensors:
            if type(x := args[at]) not in self._classes:
                if not self._classes and (torch := sys.modules.get("torch")):
                    self._bump_versions = torch._C._increment_version
                    self._classes = torch.Tensor, torch.nn.Parameter
                return NotImplemented
            try:  # Native code refuses a null address, which a slice of freed storage lacks.
                if x.is_neg() or (x.storage_offset() and not x.untyped_storage().data_ptr()):
                    return NotImplemented
            except RuntimeError:  # It is sparse.
                return NotImplemented
        for at in self._numbers:
            if type(args[at]) not in _NUMBERS:
                return NotImplemented
        try:
            made = self._call_with_results(args) if self._results else self._function(*args)
        except calling.ARGUMENT_ERRORS as error:
            raise calling.as_cute_error(error) from None
        if self._written:
            self._bump_versions([args[at] for at in self._written])
        return made

    def _call_with_results(self, args: tuple[Any, ...]) -> Any:
        like, flat = args[self._tensors[0]], list(args)
        key = [like.is_cuda]
        for at in self._tensors:
            key += (x := args[at]).dtype, x.shape, x.stride()
        if allocations := self._allocations.get(known := tuple(key)):
            for at, shape, strides, options in allocations:
                flat.insert(at, like.new_empty_strided(shape, strides, **options))
        else:
            for at in sorted(self._results):
                flat.insert(at, None)
            self._allocate(flat)
            if len(self._allocations) >= _MAX_SHAPES:
                self._allocations.clear()
            self._allocations[known] = [
                # PyTorch is slow to parse a keyword.
                (
                    at,
                    tuple(x.shape),
                    x.stride(),
                    {} if x.dtype == like.dtype else {"dtype": x.dtype},
                )
                for at, x in enumerate(flat)
                if at in self._results
            ]
        self._function(*flat)
        if len(self._returned) == 1:
            return flat[self._returned[0]]
        return tuple(flat[at] for at in self._returned) or None
