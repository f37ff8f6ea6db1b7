"""The arguments that the operators of all the attention functions share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cute
from cute.compiler.call_cache import hidden_from_dynamo
from cute.kernels.array_specs import Argument
from cute.kernels.fmha import checks, tracing
from cute.kernels.fmha.launching import Axes, Passed, elementwise_operand
from cute.kernels.fmha.rows import MAX_LENGTH
from cute.runtime import dlpack
from cute.runtime.dlpack import Array
from cute.runtime.optional_torch import torch

CAPTURED = [f"captured{at}" for at in range(tracing.MAX_ARRAYS)]
"""The arrays that `score_mod` and `mask_mod` read."""
PARAMETERS = (
    "SymInt before, SymInt after, bool aligns_ends, float? scale, float? softcap, "
    "float? v_scale, bool batch_invariant, bool deterministic, "
    "Tensor? sinks, Tensor? bias, Tensor? mask, "
    "float dropout, Tensor? seed, str? score_mod, str? mask_mod, "
    + ", ".join(f"Tensor? {name}" for name in CAPTURED)
)
_NO_FUNCTIONS = (None,) * (2 + len(CAPTURED))


class Given:
    """An operator's arguments as attributes. Each array is described by an `Array`."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.names, self.values = names[: len(values)], values

    def __getattr__(self, name: str) -> Any:
        return self.values[self.names.index(name)] if name in self.names else None

    def passed(
        self,
        name: str,
        describe: Callable[[Array], Argument] = elementwise_operand,
        axes: Axes | None = None,
    ) -> Any:
        """What stands for an array in a `Call`, or None if it is absent."""
        array = getattr(self, name)
        return array and Passed(self.names.index(name), describe(array), axes)


def _window_bounds(window: Any) -> tuple[int, int]:
    """How many keys before and after its own position a query sees."""
    if isinstance(window, tuple | list) and len(window) == 2:
        before, after = (
            MAX_LENGTH
            if x is None
            else checks.integer("window", x, 0, ", or None for all that side")
            for x in window
        )
        return before, after
    radius = checks.integer("window", window, 1, ", None, or a pair (before, after)") - 1
    return radius, radius


def _seed_array(seed: Any, like: Any) -> Any:
    """The seed as an array of one integer, on the device of `like`."""
    if dlpack.is_array(seed):
        return seed
    if seed is not None and (type(seed) is not int or not 0 <= seed < 2**63):
        raise cute.ArgumentError(
            f"`seed` cannot be {seed!r:.80}",
            fix="pass an int from 0 to 2**63 - 1, or an array of one integer.",
        )
    if torch is not None and isinstance(like, torch.Tensor):
        if seed is None:
            return torch.randint(2**62, (1,), device=like.device)
        return torch.full((1,), seed, dtype=torch.int64, device=like.device)
    array = np.array([np.random.randint(2**62) if seed is None else seed], np.int64)
    return sys.modules["cupy"].asarray(array) if dlpack.framework_of(like) == "cupy" else array


def shared(
    q: Any,
    causal: Any,
    scale: Any,
    align_ends: Any,
    window: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    *,
    bias: Any = None,
    mask: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    fp8_scales: tuple[Any, Any, Any] = (None, None, None),
    batch_invariant: Any = False,
    deterministic: Any = True,
) -> tuple[Any, ...]:
    """The values of `PARAMETERS`, from the options of a public function."""
    before, after = (MAX_LENGTH, MAX_LENGTH) if window is None else _window_bounds(window)
    scale, (q_scale, k_scale, v_scale) = checks.number("scale", scale), fp8_scales
    if q_scale is not None or k_scale is not None:
        scale = checks.scale_for(q, scale)
        for name, factor in (("q_scale", q_scale), ("k_scale", k_scale)):
            scale *= 1 if factor is None else checks.number(name, factor)
    dropout = checks.number("dropout", dropout) or 0.0
    functions = _NO_FUNCTIONS
    if score_mod is not None or mask_mod is not None:
        functions = hidden_from_dynamo(tracing.traced)(score_mod, mask_mod)
    return (
        before,
        0 if checks.flag("causal", causal) else after,
        checks.flag("align_ends", align_ends),
        scale,
        checks.number("softcap", softcap),
        checks.number("v_scale", v_scale),
        checks.flag("batch_invariant", batch_invariant),
        checks.flag("deterministic", deterministic),
        sinks,
        bias if bias is None else checks.with_four_modes(bias),
        mask if mask is None else checks.with_four_modes(mask),
        dropout,
        _seed_array(seed, q) if dropout else None,
        *functions,
    )
