"""The results of `jit` and `kernel` as a type checker sees them. Nothing imports this at run time.

A call converts its arguments: an array becomes a `Tensor`, and a Python number an `Int32`. No type
can say that of a `ParamSpec`, so the overloads below let the leading positional arguments have any
type. Missing arguments, and the names and types of keyword arguments, are still reported.
"""

from __future__ import annotations

from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

from cute.compiler.decorators import JitFunction, KernelFunction
from cute.compiler.launcher import KernelLauncher

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R", covariant=True)

if TYPE_CHECKING:

    class Tunable(Protocol):
        """No type can leave the tuned parameters out of `P`, so a call may have fewer arguments."""

        def tune(self, /, *args: Any, **kwargs: Any) -> Any: ...

    class Converting(Generic[P, R]):
        """A function of the parameters `P` that converts its positional arguments."""

        @overload
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Rest], R],
            a: Any,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Any, Rest], R],
            a: Any,
            b: Any,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Any, Any, Rest], R],
            a: Any,
            b: Any,
            c: Any,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Any, Any, Any, Rest], R],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Any, Any, Any, Any, Rest], R],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Any, Any, Any, Any, Any, Rest], R],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            f: Any,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> R: ...
        @overload
        def __call__(
            self: Converting[Concatenate[Any, Any, Any, Any, Any, Any, Any, Rest], R],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            f: Any,
            g: Any,
            /,
            *args: Any,
            **kwargs: Any,
        ) -> R: ...
        @overload
        def __call__(self: Tunable, /, *args: Any) -> R: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

        @overload
        def __get__(self, instance: None, owner: type | None = None) -> Self: ...
        @overload
        def __get__(
            self: Converting[Concatenate[Any, Rest], R], instance: object, owner: type | None = None
        ) -> Converting[Rest, R]: ...
        def __get__(self, instance: object, owner: type | None = None) -> Any: ...

    class Jit(Converting[P, R], JitFunction):
        """A jit function with the parameters `P`, which returns `R`."""

    class Kernel(Converting[P, KernelLauncher], KernelFunction):
        """A kernel with the parameters `P`."""
