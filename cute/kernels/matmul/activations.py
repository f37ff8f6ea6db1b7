"""The activations of the epilogue. PyTorch's operators take no functions, so each has a name."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from threading import Lock
from typing import Any

import cute
from cute import tile
from cute.compiler.call_cache import hidden_from_dynamo
from cute.compiler.decorators import MAX_SPECIALIZATIONS, Call
from cute.compiler.options import Options
from cute.core.swizzle import Static
from cute.frontend.dependencies.fingerprint import Fingerprint
from cute.frontend.dependencies.observation import Observation, TraceCache
from cute.isa.nvidia.targets import DEFAULT
from cute.tile import Tile
from cute.tracebacks import entry_point

_CUBIC, _SLOPE = 0.044715, 2 * math.sqrt(2 / math.pi)


def _sigmoid(x: Tile) -> Any:
    """Two approximate instructions, each good to about 22 bits."""
    return cute.rsqrt(1 + cute.exp(-x, fastmath=True), fastmath=True) ** 2


def _normal_cdf(x: Tile) -> Any:
    return 0.5 + 0.5 * cute.erf(x * math.sqrt(0.5))


def _approximate_normal_cdf(x: Tile) -> Any:
    return _sigmoid(x * (_SLOPE + _SLOPE * _CUBIC * x * x))


def _gelu_tanh_derivative(x: Tile) -> Any:
    gate = _approximate_normal_cdf(x)
    return gate + x * gate * (1 - gate) * (_SLOPE + 3 * _SLOPE * _CUBIC * x * x)


def _gelu_derivative(x: Tile) -> Any:
    return _normal_cdf(x) + x * cute.exp(-0.5 * x * x, fastmath=True) * (2 * math.pi) ** -0.5


WITH_DERIVATIVES: dict[str, tuple[Callable[[Tile], Any], Callable[[Tile], Any]]] = {
    "relu": (lambda x: tile.maximum(x, 0), lambda x: x > 0),
    "gelu": (lambda x: x * _normal_cdf(x), _gelu_derivative),
    "gelu_tanh": (lambda x: x * _approximate_normal_cdf(x), _gelu_tanh_derivative),
    "silu": (lambda x: x * _sigmoid(x), lambda x: (s := _sigmoid(x)) * (1 + x * (1 - s))),
    "sigmoid": (_sigmoid, lambda x: (s := _sigmoid(x)) * (1 - s)),
    "tanh": (cute.tanh, lambda x: 1 - cute.tanh(x) ** 2),
}


@dataclass(frozen=True)
class Activation:
    name: str
    function: Callable[[Tile], Any] = field(repr=False, compare=False)
    is_built_in: bool = True

    def __call__(self, x: Tile) -> Tile:
        y = self.function(x)
        if not isinstance(y, Tile) or y.shape != x.shape:
            raise cute.ArgumentError(
                f"the activation is given the {x!r}, and returns {y!r:.80}",
                fix="compute each element from its own, with operators, cute.math and cute.where.",
            )
        return y.to(cute.Float32)


_BY_NAME = {
    name + mark: Activation(name + mark, function)
    for name, functions in WITH_DERIVATIVES.items()
    for mark, function in zip(("", "'"), functions, strict=True)
}
_names_by_state = TraceCache[str](4 * MAX_SPECIALIZATIONS)
_names_by_module: dict[str, str] = {}
_latest: dict[str, Callable[[Tile], Any]] = {}
"""The function that was last given each name. An earlier one may since have changed its code."""
_registered: dict[str, Callable[[Tile], Any]] = {}
_names_lock = Lock()


def register_activation(function: Callable[[Tile], Any]) -> str:
    """Give a custom activation a name, so that `torch.compile` can trace a call that uses it.

    The function itself would break the graph. Register it once, outside what is compiled.

    Args:
        function: A function that maps each element of a tile.

    Returns:
        A name to pass as `activation` in place of `function`.

    Raises:
        ArgumentError: If `function` is not callable.
    """
    if not callable(function):
        raise cute.ArgumentError(
            f"{function!r:.80} is not a function", fix="pass a function that maps a tile to a tile."
        )
    with _names_lock:
        _registered[name := f"registered function {len(_registered)}"] = function
    return name


def derivative_of(name: str) -> str | None:
    """The name of the derivative, if it is known."""
    return f"{name}'" if name in WITH_DERIVATIVES else None


def name_of(activation: Any) -> str | None:
    if callable(activation):
        # Dynamo guards only on a function's code, and would keep a name that had gone stale.
        name: str = hidden_from_dynamo(_current_name)(activation)
        return name
    if activation is None or (
        isinstance(activation, str)
        and (activation in WITH_DERIVATIVES or activation in _registered)
    ):
        return activation
    raise cute.ArgumentError(
        f"there is no activation {activation!r:.80}",
        fix=f"pass a function of a tile, or one of {', '.join(WITH_DERIVATIVES)}.",
    )


@cute.kernel
def _apply_to_a_tile(activation: Activation, x: cute.Tensor) -> None:
    tile.store(x, activation(tile.load(x, (0, 0), (64, 64))), (0, 0))


@cute.jit
def _probe(activation: cute.Constexpr[Activation], x: cute.Tensor) -> None:
    _apply_to_a_tile(activation, x).launch(block=128)


class _Observed(Static):
    """Applies an activation some `times`, and observes the last.

    That is done inside the kernel, as its launch undoes what the activation changes.
    """

    def __init__(self, function: Callable[[Tile], Any], times: int) -> None:
        self.__wrapped__, self._times = function, times

    def __call__(self, x: Tile) -> Any:
        for _ in range(self._times):
            self.observation = Observation(partial(Fingerprint, self.__wrapped__))
            with self.observation.tracing():
                result = self.__wrapped__(x)
        return result


def _trace_alone(function: Callable[[Tile], Any], times: int) -> tuple[str, Observation]:
    """The module of a kernel that only applies `function`, and what that did to Python's state."""
    x = cute.runtime.make_fake_compact_tensor(cute.Float32, (64, 64))
    observed = _Observed(function, times)
    call = Call(_probe, (Activation("", observed), x), {})
    return call.trace(Options(target=DEFAULT)).mlir, observed.observation


def _current_name(function: Callable[[Tile], Any]) -> str:
    """A function gets another name, and so another binary, when it traces to other code."""
    name = _names_by_state.find(Fingerprint(function)) or _name_by_tracing(function)
    _latest[name] = function
    return name


@entry_point
def _name_by_tracing(function: Callable[[Tile], Any]) -> str:
    """Each GEMM kernel traces it again, several times, so every trace must give the same code."""
    module, observation = _trace_alone(function, times=1)
    if not observation.is_reusable:  # It may only have filled a cache, or read a large array.
        again = _trace_alone(function, times=2)[1]
        if again.has_changed or again.consumes or _trace_alone(function, times=1)[0] != module:
            raise cute.TraceError(
                "the activation changes each time that it is traced, as it does if it reads a "
                "counter, an iterator, a random generator or a clock",
                fix="compute that value before the call, and let the activation only read it.",
            )
    with _names_lock:
        name = _names_by_module.setdefault(module, f"function {len(_names_by_module)}")
        _BY_NAME[name] = Activation(name, lambda x: _latest[name](x), is_built_in=False)
        if observation.is_reusable:
            _names_by_state.add(observation, name)
    return name


def planned(name: str | None, plan: Callable[[Activation | None], Callable[..., Any]]) -> Any:
    """The result of `plan` for an activation. A registered one is looked up again at each call."""
    if name is None or name not in _registered:
        return plan(None if name is None else _BY_NAME[name])
    function, launch_for = _registered[name], cache(lambda now: plan(_BY_NAME[now]))
    return lambda *given: launch_for(_current_name(function))(*given)
