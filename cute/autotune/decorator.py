"""`autotune`, and finding the winner for a call: in this process, on disk, or by a search."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from hashlib import sha256
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from cute.autotune import devices, progress, storage
from cute.autotune.candidates import Candidate, trace_without_effects
from cute.autotune.reference import Reference
from cute.autotune.report import Report
from cute.autotune.search import search
from cute.autotune.space import configs_of, untuned_signature
from cute.autotune.tolerance import Tolerance
from cute.compiler.call_cache import CachedCallable, CallCache
from cute.compiler.compiled import CompiledFunction
from cute.compiler.decorators import MAX_SPECIALIZATIONS, Call, JitFunction
from cute.core.numeric import Numeric, python_number
from cute.dialects.ir.builder import is_building
from cute.errors import ArgumentError, TraceError
from cute.frontend import pickling
from cute.frontend.dependencies.guards import Guards
from cute.frontend.dependencies.observation import Observation, TraceCache
from cute.runtime.arguments import FakeStream, TensorArgument
from cute.tracebacks import entry_point

if TYPE_CHECKING:
    from cute.compiler.typed import Converting, Jit, P, R


class _Settings(NamedTuple):
    reference: Callable[..., Any] | None
    key: Callable[..., Any] | None
    tolerance: Tolerance
    executor: Executor | None


class _Traced(NamedTuple):
    """The candidates for one signature, with the winner of each problem seen so far.

    Unless it `runs_as_traced`, a call goes through the jit function with the winner's values, which
    then changes Python's state as it would without tuning.
    """

    candidates: list[Candidate]
    code: str
    winners: dict[str, tuple[Report, CompiledFunction]]
    runs_as_traced: bool


def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(function.func if isinstance(function, partial) else function)
    except (OSError, TypeError):
        return str(getattr(function, "__qualname__", type(function).__qualname__))


def _plain(value: Any) -> Any:
    """The key as plain numbers and strings, which print the same in every process."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if value is None or type(value) is str:
        return value
    if (number := python_number(value.value if isinstance(value, Numeric) else value)) is None:
        raise ArgumentError(
            f"the tuning key holds {value!r:.100}",
            fix="make `key` return numbers and strings, or a tuple of them.",
        )
    return number


class TunedFunction(CachedCallable):
    """What `cute.autotune` returns. Call it as the jit function, without the tuned parameters.

    `function` is that jit function, for a call or a `cute.compile` with values of your own.
    """

    _hint = "give its `.function` to `cute.compile`, with the values of `.tune(...).best`."

    def __init__(
        self, function: JitFunction, configs: list[dict[str, Any]], settings: _Settings
    ) -> None:
        if not isinstance(function, JitFunction):
            raise ArgumentError(
                f"{getattr(function, '__name__', function)!r:.100} is not a @cute.jit function",
                fix="put @cute.autotune(...) above the @cute.jit that launches the kernel.",
            )
        super().__init__(function)
        self.function, self._configs, self._settings = function, configs, settings
        self.__signature__ = untuned_signature(function, configs)
        values = {(name, id(x)): (name, x) for config in configs for name, x in config.items()}
        self._changeable = [x for x in values.values() if type(x[1]) not in (bool, int, str)]
        self._traced = TraceCache[_Traced](MAX_SPECIALIZATIONS)
        self._by_code: dict[Hashable, _Traced] = {}
        self._call_cache = CallCache(self._key if settings.key else None)
        self._tuning = threading.RLock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        bound: Any = partial(self, instance)
        bound.tune, bound.function = partial(self.tune, instance), self.function.__get__(instance)
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._settings._replace(executor=None)
        return pickling.reduced(self, type(self), self._configs, settings)

    @entry_point
    def tune(self, /, *args: Any, **kwargs: Any) -> Report:
        """Tune for these arguments, unless a result is already stored. No array is changed.

        Args:
            *args: The arguments of a call, without the tuned parameters.
            **kwargs: Its keyword arguments.

        Returns:
            The time of each candidate, or the reason why it was dropped.

        Raises:
            ArgumentError: If an array is fake, no candidate works, or most disagree and there is no
                `reference`.
            TraceError: If it is called while a function is traced.
        """
        return self._winner(self._bind(args, kwargs), self._key(args, kwargs))[0]

    def specialize(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, CompiledFunction, Guards | None]:
        """The call, the winner's code for it, and the guards under which later calls can reuse it.

        :meta private:
        """
        return self._specialize(self._bind(args, kwargs), self._key(args, kwargs))

    def _specialize(self, call: Call, key: Any) -> tuple[Call, CompiledFunction, Guards | None]:
        report, compiled, guards = self._winner(call, key)
        if compiled is None:
            winner = self._configured(self._untuned(call), self._configs[report._ranking()[0]])
            compiled, winner_guards = self.function.compiled_for(winner)
            if guards and winner_guards:
                guards.extend(winner_guards)
            else:
                guards = None
        return call, compiled, guards

    @entry_point
    def _call_slow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, key = self._bind(args, kwargs), self._key(args, kwargs)
        _, compiled, guards = self._specialize(call, key)
        result, variant = call.run(compiled)
        if guards:
            signature = self.__signature__
            self._call_cache.add(signature, args, kwargs, call.parameters, variant, guards, key)
        return result

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._settings.key:
            return None
        try:
            return _plain(self._settings.key(*args, **kwargs))
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # Its body raised this.
                raise
            raise ArgumentError(
                f"`key` cannot take the arguments of {self.__name__}: {error}",
                fix=f"give it the parameters ({', '.join(self.__signature__.parameters)}).",
            ) from None

    def _configured(self, arguments: Mapping[str, Any], config: Mapping[str, Any]) -> Call:
        parameters, given = self.function.signature.parameters, {**arguments, **config}
        bound = inspect.BoundArguments(self.function.signature, given)
        bound.arguments.update({n: x.default for n, x in parameters.items() if n not in given})
        return Call(self.function, bound.args, bound.kwargs)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call of the first candidate. All have the same run-time arguments."""
        name = self.__name__
        if is_building():
            raise TraceError(
                f"the tuned {name} is called while a function is traced, when nothing can be timed",
                fix=f"call `{name}.function` with values for its tuned parameters.",
            )
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"cannot call {name}: {error}",
                fix=f"pass ({', '.join(self.__signature__.parameters)}); "
                f"or call `{name}.function` to set the tuned parameters yourself.",
            ) from None
        bound.apply_defaults()
        call = self._configured(bound.arguments, self._configs[0])
        if call.device is None or any(_is_fake(each.example) for each in call.passed):
            raise ArgumentError(
                f"{name} is tuned by running it, so it needs real arrays",
                fix=f"pass arrays, and no fakes; then compile `{name}.function` with the winner.",
            )
        return call

    def _untuned(self, call: Call) -> dict[str, Any]:
        return {name: call.bound.arguments[name] for name in self.__signature__.parameters}

    def _trace(self, call: Call, observation: Observation) -> _Traced:
        """Trace every candidate, and leave Python's state as it was."""
        candidates, is_pure = [], True
        with progress.bar("Tracing", len(self._configs)) as advance:
            for config in self._configs:
                candidate, seen = trace_without_effects(
                    config, self._configured(self._untuned(call), config)
                )
                candidates.append(candidate)
                observation.guards.extend(seen.guards)
                observation.is_volatile |= seen.is_volatile
                is_pure &= seen.is_reusable and not candidate.has_effects
                advance()
        check = _source_of(self._settings.reference), *self._settings.tolerance
        code = sha256(ascii([*map(Candidate.digest, candidates), *check]).encode()).hexdigest()
        # Whatever state they were traced in, the same programs have the same winners.
        earlier = self._by_code.setdefault((code, call.device), _Traced(candidates, code, {}, True))
        for oldest in list(self._by_code)[:-MAX_SPECIALIZATIONS]:
            del self._by_code[oldest]
        is_first = earlier.candidates is candidates
        return earlier._replace(runs_as_traced=is_pure and is_first)

    def _winner(
        self, call: Call, key: Any
    ) -> tuple[Report, CompiledFunction | None, Guards | None]:
        """The report; the winner's code, unless it must be traced for this call; and the guards."""
        observation = Observation(partial(call.fingerprint, *self._changeable))
        problem = _problem(call, f"key {key!r}" if self._settings.key else None)
        traced = self._traced.find(observation.state)
        if not traced or problem not in traced.winners:
            with self._tuning:
                if (traced := traced or self._traced.find(observation.state)) is None:
                    traced = self._trace(call, observation)
                    if not observation.is_volatile and self._traced.add(observation, traced):
                        self._call_cache.clear()
                if problem not in traced.winners:
                    report = self._report(call, traced, problem)
                    winner = traced.candidates[report._ranking()[0]]
                    traced.winners[problem] = report, winner.compiled
        report, compiled = traced.winners[problem]
        guards = None if observation.is_volatile else observation.state.guards
        return report, compiled if traced.runs_as_traced else None, guards

    def _report(self, call: Call, traced: _Traced, problem: str) -> Report:
        assert call.device
        name, device = self.function.__wrapped__.__qualname__, devices.name_of(call.device)
        key = storage.Key(name, device, problem, traced.code)
        report = storage.load(key, self._configs)
        if report and traced.candidates[report._ranking()[0]].compiled:
            return report
        function, _, tolerance, executor = self._settings
        reference = Reference(function, self.__signature__, call) if function else None
        # A trial's outcome holds for this problem only, but the machine code is reused.
        candidates = [each.for_call(call) for each in traced.candidates]
        report, is_verified = search(call, candidates, reference, tolerance, executor)
        for each in filter(attrgetter("built"), candidates):
            each.builds[each.compiled] = each.built
        if is_verified:
            storage.save(key, report)
        return report


if TYPE_CHECKING:

    class Tuned(Converting[P, R], TunedFunction):
        """A tuned function as a type checker sees it."""

        def __init__(self, function: Jit[P, R]) -> None:
            self.function: Jit[P, R] = function


def _is_fake(value: Any) -> bool:
    is_tensor = isinstance(value, TensorArgument)
    return value.array is None if is_tensor else isinstance(value, FakeStream)


def _problem(call: Call, key: str | None) -> str:
    """Any candidate is right for empty arrays, so their winner must serve no others."""
    described = ((each.name, getattr(each.example, "description", None)) for each in call.passed)
    arrays = [(name, array) for name, array in described if array]
    if key:
        return "; ".join([key, *(f"{name} empty" for name, x in arrays if 0 in x.shape)])
    return "; ".join(f"{name} {x.dtype.short_name} {x.shape}:{x.strides}" for name, x in arrays)


def autotune(
    candidates: Iterable[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
    *,
    reference: Callable[..., Any] | None = None,
    key: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    executor: Executor | None = None,
) -> Callable[[Jit[P, R]], Tuned[P, R]]:
    """Choose the fastest values of a jit function's `Constexpr` parameters, for each GPU and shape.

    The first call compiles the candidates, checks and times them on copies of the arrays, stores
    the winner on disk, and runs that once. Later calls run the winner.

    Args:
        candidates: A list of dicts from parameter names to values, or a dict of lists for their
            product.
        reference: A function of the call's arguments, which returns or writes what the outputs
            should hold. Without one, the first candidate that runs counts as right, if most agree
            with it.
        key: A function of the call's arguments, which returns numbers or strings. Calls with equal
            keys share a winner. By default, calls with equal shapes, strides and types do.
        rtol: The relative tolerance of the check.
        atol: The absolute tolerance of the check.
        executor: Where the candidates are compiled; by default, in a process for each core.

    Returns:
        A decorator to put above ``@cute.jit``. It returns a `TunedFunction`.

    Raises:
        ArgumentError: If there are no candidates, or an option is not valid.

    Example:
        >>> @cute.kernel
        ... def double_kernel(x, size: cute.Constexpr):
        ...     start = cute.arch.block_idx()[0] * size
        ...     tile.store(x, 2 * tile.load(x, start, size), start)
        >>> @cute.autotune({"size": [256, 1024]}, reference=lambda x: 2 * x)
        ... @cute.jit
        ... def double(x, size: cute.Constexpr):
        ...     double_kernel(x, size).launch(grid=cute.ceil_div(cute.size(x), size), block=128)
        >>> double(x := np.arange(4))
        >>> x
        array([0, 2, 4, 6])
    """
    configs = configs_of(candidates)
    for name, function in {"reference": reference, "key": key}.items():
        if function is not None and not callable(function):
            raise ArgumentError(
                f"`{name}` is {function!r:.100}",
                fix="pass a function of the call's arguments, or leave it out.",
            )
    for name, limit in {"rtol": rtol, "atol": atol}.items():
        if limit is not None and not (isinstance(limit, Real) and limit >= 0):
            raise ArgumentError(f"`{name}` is {limit!r:.100}", fix="pass a number, 0 or more.")
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise ArgumentError(
            f"`executor` is {executor!r:.100}",
            fix="pass an instance of a concurrent.futures executor, or leave it out.",
        )
    settings = _Settings(reference, key, Tolerance(rtol, atol), executor)
    return cast("partial[Any]", partial(TunedFunction, configs=configs, settings=settings))
