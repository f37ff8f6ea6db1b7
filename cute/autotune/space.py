"""The configurations to try, from what the user wrote."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from cute.errors import ArgumentError
from cute.frontend.traceable import Traceable
from cute.typing import Constexpr

_FORMS = 'write [{"tile": 64}, {"tile": 128}], or {"tile": [64, 128]} for every combination.'


def _is_series(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def configs_of(candidates: Any) -> list[dict[str, Any]]:
    if isinstance(candidates, Mapping) and all(map(_is_series, candidates.values())):
        found = [dict(zip(candidates, x, strict=True)) for x in product(*candidates.values())]
    else:
        found = list(candidates) if _is_series(candidates) else []
    if not any(found) or not all(isinstance(each, Mapping) for each in found):
        raise ArgumentError(f"{candidates!r:.200} gives no candidates to tune", fix=_FORMS)
    return [dict(each) for each in found]


def untuned_signature(function: Traceable, configs: Sequence[dict[str, Any]]) -> inspect.Signature:
    """The function's signature without the parameters that the candidates set."""
    parameters = function.signature.parameters
    tuned = dict.fromkeys(name for config in configs for name in config)
    for name in tuned:
        each = parameters.get(name)
        if each is None or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ArgumentError(
                f"a candidate sets {name!r}, which is not a parameter of {function.__name__}",
                fix=f"use names among {', '.join(parameters)}.",
            )
        if each.annotation is not Constexpr:
            raise ArgumentError(
                f"the tuned parameter `{name}` of {function.__name__} is not a compile-time value",
                fix=f"annotate it: `{name}: cute.Constexpr`.",
            )
        for config in configs:
            if name not in config and each.default is each.empty:
                raise ArgumentError(
                    f"the candidate {config} lacks `{name}`, which others set",
                    fix="set it there too, or give the parameter a default.",
                )
    kept = [each for name, each in parameters.items() if name not in tuned]
    return function.signature.replace(parameters=kept)
