"""Keeping the trace of a user's function on disk, so that a later process need not make it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from cute.core.leaves import SymInt
from cute.core.numeric import DTYPES
from cute.frontend.dependencies.digest import PortableFingerprint
from cute.frontend.dependencies.fingerprint import is_equivalent
from cute.frontend.parameters import Passed
from cute.frontend.tracing import Trace
from cute.runtime import cache
from cute.runtime.arguments import TensorArgument

_KIND = "trace"


def checks_of(passed: Iterable[Passed]) -> list[Any]:
    """What decides the checks on the arguments, beyond their types."""
    numbers: dict[object, int] = {}

    def described(extent: Any) -> Any:
        if not isinstance(extent, SymInt):
            return extent
        number = numbers.setdefault(extent.key, len(numbers))
        return number, extent.symbol, [*map(described, extent.formula or ())]

    tensors = (each for each in passed if isinstance(each.example, TensorArgument))
    return [(x.name, x.example.stride_width, [*map(described, x.example.shape)]) for x in tensors]


def stored_trace(
    trace: Callable[[], Trace], take_fingerprint: Callable[[], Any], key: list[Any]
) -> Trace:
    """What `trace` gives, from disk if it can be. `key` has the options that it is made with.

    A trace is stored only if all that it does is to make a module: it returns no Python value, and
    changes none of Python's state.
    """
    before: PortableFingerprint = take_fingerprint()
    if (digest := before.digest()) is None:
        return trace()
    if stored := cache.load(_KIND, key := [*key, digest]):
        mlir, has_kernels, returns = json.loads(stored)
        return Trace(mlir, has_kernels, returns and DTYPES[returns])
    made = trace()
    returns = made.returns.short_name if made.returns else None
    is_plain = made.result is None and not (made.argument_changes or made.linked)
    is_plain &= made.is_repeatable and made.returns is DTYPES.get(returns or "")
    if is_plain and is_equivalent(before.key, take_fingerprint().key):
        cache.store(_KIND, key, json.dumps([made.mlir, made.has_kernels, returns]).encode())
    return made
