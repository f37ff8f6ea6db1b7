"""The fast path for calling a loaded bundle with ordinary torch tensors.

A compiled function checks its tensors in native code that the compiler builds. `load` has no
compiler, so it generates a Python function without loops instead. Only positions go into its text.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

from cute.runtime.outputs import TORCH_CPU_ALIGNMENT

_MAX_SHAPES = 1024
# Native code refuses a null address, but a slice of freed storage has another.
_IS_PLAIN = (
    "type({0}) in tensors and {0}.layout is strided and not {0}.is_neg() "
    "and (not {0}.storage_offset() or {0}.untyped_storage().data_ptr())"
)


class TorchCalls:
    """`call` takes `count` arguments. It returns the result; or `NotImplemented`, with nothing run,
    if they need the general path. `count` is -1 for a bundle that always does.

    `allocate` fills in the results among the flat arguments.
    """

    def __init__(
        self, function: Any, manifest: dict[str, Any], allocate: Callable[[list[Any]], Any]
    ) -> None:
        signature = manifest["signature"]
        self._function, self._allocate = function, allocate
        self._arguments, self._outputs = signature["arguments"], signature["outputs"]
        self._results = [int(each["position"]) for each in self._outputs]
        self._given = [at for at in range(len(self._arguments)) if at not in self._results]
        self._tensors = [at for at in self._given if self._arguments[at]["kind"] == "tensor"]
        self._allocations: dict[Hashable, list[tuple[Any, ...]]] = {}
        others = [self._arguments[at] for at in self._given if at not in self._tensors]
        results = [x for each in manifest.get("variants", [signature]) for x in each["outputs"]]
        suits = (
            self._tensors
            and all(each["kind"] == "scalar" and each["dtype"] != "u64" for each in others)
            and (signature["result"], signature["constant_result"]) == (None, "None")
            and all(each["alignment"] <= TORCH_CPU_ALIGNMENT for each in results)
        )
        self.count = len(self._given) if suits else -1
        self.call: Callable[..., Any] = self._generate

    def _source(self) -> str:
        def listed(positions: Any) -> str:
            return "".join(f"x{at}, " for at in positions)

        tests = [_IS_PLAIN.format(f"x{at}") for at in self._tensors]
        tests += [f"type(x{at}) in numbers" for at in self._given if at not in self._tensors]
        lines, like = [f"if not ({' and '.join(tests)}): return NotImplemented"], self._tensors[0]
        if self._results:
            key = "".join(f"x{at}.dtype, x{at}.shape, x{at}.stride(), " for at in self._tensors)
            lines.append(f"key = {key}x{like}.is_cuda")
            lines.append(f"known = allocations.get(key) or learn(key, {listed(self._given)})")
        for index, at in enumerate(self._results):
            lines.append(f"shape, strides, dtype = known[{index}]")
            new = f"x{like}.new_empty_strided(shape, strides"  # A keyword is slow to parse.
            lines.append(f"x{at} = {new}, dtype=dtype) if dtype else {new})")
        lines.append(f"function({listed(range(len(self._arguments)))})")
        if written := [at for at in self._tensors if self._arguments[at]["written"]]:
            lines.append(f"bump_versions(({listed(written)}))")
        pairs = zip(self._results, self._outputs, strict=True)
        returned = [f"x{at}" for at, each in pairs if not each.get("is_workspace")]
        lines.append(f"return {', '.join(returned)}")
        return "\n    ".join([f"def call({listed(self._given)}):", *lines])

    def _generate(self, *_: Any) -> Any:
        """`call`, until torch has been imported."""
        if torch := sys.modules.get("torch"):
            names = {
                "__name__": __name__,
                "tensors": (torch.Tensor, torch.nn.Parameter),
                "strided": torch.strided,
                "numbers": (float, int, bool),
                "function": self._function,
                "bump_versions": torch._C._increment_version,
                "allocations": self._allocations,
                "learn": self._learn,
            }
            exec(compile(self._source(), "<cute>", "exec"), names)
            self.call = names["call"]
        return NotImplemented

    def _learn(self, key: Hashable, *given: Any) -> list[tuple[Any, ...]]:
        """Each result's shape and strides, and its dtype unless that is the first tensor's."""
        flat = list(
            map(dict(zip(self._given, given, strict=True)).get, range(len(self._arguments)))
        )
        self._allocate(flat)
        if len(self._allocations) >= _MAX_SHAPES:
            self._allocations.clear()
        made: list[Any] = [flat[at] for at in (self._tensors[0], *self._results)]
        usual = made[0].dtype
        known = [(tuple(x.shape), x.stride(), x.dtype != usual and x.dtype) for x in made[1:]]
        return self._allocations.setdefault(key, known)
