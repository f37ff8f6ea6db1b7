"""The functions of `cute.kernels` against NumPy. With no GPU they run under the checker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import cute
from cute import kernels
from cute.cli.self_test.checks import Check, Machine, compare, from_gpu, random, to_gpu
from cute.core.numeric import DTYPES
from cute.isa.target import Feature

_TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5, "int64": 0}
"""By the type of the result."""
_FP8_FEATURES = {"e4m3": Feature.FP8, "e4m3fnuz": Feature.FNUZ_FP8}


def _run(
    machine: Machine, function: Callable[..., Any], reference: Callable[..., Any], *arrays: Any
) -> str:
    if machine.has_gpu:
        found = from_gpu(function(*map(to_gpu, arrays)))
    else:
        with cute.testing.checked():
            found = function(*arrays)
    exact = reference(*(x if x.dtype.kind == "i" else x.astype(np.float64) for x in arrays))
    sides = f"{'GPU' if machine.has_gpu else 'model'} and NumPy"
    return compare(found, exact, _TOLERANCES[found.dtype.name], sides)


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _gemm(machine: Machine, name: str, n: int) -> str:
    """On a GPU, there are enough tiles to keep every multiprocessor busy."""
    m, k = (2600, 1040) if machine.has_gpu else (200, 144)
    a, b = random((m, k), DTYPES[name]), random((n, k), DTYPES[name], seed=1)
    return _run(machine, lambda a, b: kernels.gemm(a, b.T), lambda a, b: a @ b.T, a, b)


def _attention(machine: Machine, head_dim: int, causal: bool) -> str:
    length = 1100 if machine.has_gpu else 150

    def reference(q: Any, k: Any, v: Any) -> Any:
        is_seen = np.tri(length, dtype=bool) | (not causal)
        return _softmax(np.where(is_seen, q @ k.mT * head_dim**-0.5, -np.inf)) @ v

    arrays = [random((1, 2, length, head_dim), cute.Float16, seed) for seed in range(3)]
    return _run(machine, partial(kernels.attention, causal=causal), reference, *arrays)


def _mla_decode(machine: Machine) -> str:
    pages = 24 if machine.has_gpu else 3

    def reference(q: Any, cache: Any, table: Any, lengths: Any) -> Any:
        keys = [cache[row].reshape(-1, 576)[:n] for row, n in zip(table, lengths, strict=True)]
        pairs = zip(q, keys, strict=True)
        return np.array([_softmax(x @ k.T * 576**-0.5) @ k[:, :512] for x, k in pairs])

    q, cache = random((2, 64, 576), cute.BFloat16), random((2 * pages, 64, 576), cute.BFloat16, 1)
    table = np.random.default_rng(0).permutation(2 * pages).astype(np.int32).reshape(2, pages)
    lengths = np.array([64 * pages - 7, 50], np.int32)
    return _run(machine, kernels.mla_decode, reference, q, cache, table, lengths)


_ROW_REFERENCES: dict[str, Callable[[Any], Any]] = {
    "softmax": _softmax,
    "rmsnorm": lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
    "layernorm": lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1)[:, None] + 1e-5),
    "argmax": lambda x: x.argmax(-1),
    "transpose": lambda x: x.T,
}


def _rows(machine: Machine, name: str, width: int) -> str:
    x = random((300 if machine.has_gpu else 3, width), cute.Float32)
    return _run(machine, getattr(kernels, name), _ROW_REFERENCES[name], x)


def checks(machine: Machine) -> Iterator[Check]:
    n = 2056 if machine.has_gpu else 136
    fp8 = [name for name, feature in _FP8_FEATURES.items() if machine.target.has(feature)]
    for name in ("bf16", "f16", "f32", *fp8):
        yield Check(f"gemm of {name}", _gemm, (name, n), name == "bf16")
    yield Check("gemm with an odd N", _gemm, ("f16", 77))
    for head_dim, causal in ((64, True), (128, False), (128, True), (256, False)):
        name = f"{'causal ' * causal}attention, head dim {head_dim}"
        yield Check(name, _attention, (head_dim, causal), head_dim == 64)
    yield Check("mla_decode", _mla_decode)
    for name in _ROW_REFERENCES:
        yield Check(name, _rows, (name, 1000), name == "softmax")
    yield Check("softmax of long rows", _rows, ("softmax", 100_000))
