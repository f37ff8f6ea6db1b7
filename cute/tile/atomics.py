"""Atomic updates of a tile's elements in memory."""

from __future__ import annotations

from typing import Any, Protocol

from cute.arch.atomics import check_choice
from cute.core.numeric import Float, Scalar
from cute.core.tensor import Tensor
from cute.errors import ArgumentError
from cute.isa.instructions import ATOMIC_TYPES, CHOICES
from cute.tile.memory import Bounds, Coordinates, Mask, SharedTile, store_operands
from cute.tile.values import Tile, as_tile, check_tile, is_scalar, make

_TYPES = (*ATOMIC_TYPES, "i16", "u16")
_BITWISE = ("and", "or", "xor")
_DOCSTRING = """Atomically replace each element of a region with {}.

    Args:
        target: A tensor or a `SharedTile` of 16-, 32- or 64-bit elements.
        x: A tile or a scalar.
        at: The coordinates of the region's first element, or tiles of indices, as for `store`.
        shape: The region's extents; by default, those of `x`.
        mask: Elements where it is false are left alone.
        end: Where the tensor is taken to end, as for `load`.
        sem: "relaxed" by default. With "release", all of the block's earlier accesses come before
            the update. With "acquire", all its later ones come after it. "acq_rel" is both.
        scope: Whom it is atomic for: "cta", "cluster", "gpu" (the default) or "sys".

    Returns:
        The old values, with 0 for elements that are masked or outside `target`.

    Raises:
        ArgumentError: If the element type has no such atomic, or an option is unknown.
    """


class _Atomic(Protocol):
    def __call__(
        self,
        target: Tensor | SharedTile,
        x: Tile | SharedTile | Scalar,
        at: Coordinates = None,
        shape: Bounds = None,
        *,
        mask: Mask = None,
        end: Bounds = None,
        sem: str | None = None,
        scope: str | None = None,
    ) -> Tile | Any: ...


def _update(
    function: str, where: tuple[Any, ...], sem: str | None, scope: str | None, expected: Any = None
) -> Any:
    dtype: Any = getattr(where[0], "element_type", None)
    name = getattr(dtype, "short_name", None)
    if name and (name not in _TYPES or (function in _BITWISE and issubclass(dtype, Float))):
        kinds = "integers" if function in _BITWISE else "integers or floats"
        raise ArgumentError(
            f"there is no atomic_{function} for {dtype}", fix=f"use {kinds} of 16, 32 or 64 bits."
        )
    dimensions, arguments = store_operands(*where)
    if function == "cas":
        expected = expected if is_scalar(expected) else check_tile(expected, "`expected`")
        arguments["expected"] = as_tile(expected, dtype, dimensions)
    arguments["sem"] = check_choice(sem, "`sem`", "", CHOICES["order"]).removeprefix("relaxed")
    arguments["scope"] = check_choice(scope, "`scope`", "", CHOICES["scope"]).removeprefix("gpu")
    return make("atomic", dtype, dimensions, **arguments, function=function).or_scalar()


def _atomic(function: str, meaning: str) -> _Atomic:
    def atomic(
        target: Tensor | SharedTile,
        x: Tile | SharedTile | Scalar,
        at: Coordinates = None,
        shape: Bounds = None,
        *,
        mask: Mask = None,
        end: Bounds = None,
        sem: str | None = None,
        scope: str | None = None,
    ) -> Tile | Any:
        return _update(function, (target, x, at, shape, mask, end), sem, scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{function}"
    atomic.__doc__ = _DOCSTRING.format(meaning)
    return atomic


atomic_add = _atomic("add", "its sum with that of `x`")
atomic_max = _atomic("max", "the greater of it and that of `x`. NaNs propagate")
atomic_min = _atomic("min", "the lesser of it and that of `x`. NaNs propagate")
atomic_and = _atomic("and", "its bitwise AND with that of `x`")
atomic_or = _atomic("or", "its bitwise OR with that of `x`")
atomic_xor = _atomic("xor", "its bitwise XOR with that of `x`")
atomic_exch = _atomic("exch", "that of `x`")


def atomic_cas(
    target: Tensor | SharedTile,
    expected: Tile | Scalar,
    x: Tile | SharedTile | Scalar,
    at: Coordinates = None,
    shape: Bounds = None,
    *,
    mask: Mask = None,
    end: Bounds = None,
    sem: str | None = None,
    scope: str | None = None,
) -> Tile | Any:
    """Atomically write `x` to each element of a region that has the bits of `expected`.

    Args:
        target: A tensor or a `SharedTile` of 16-, 32- or 64-bit elements.
        expected: A tile or a scalar, which is broadcast to the region.
        x: A tile or a scalar.
        at: As for `atomic_add`.
        shape: As for `atomic_add`.
        mask: As for `atomic_add`.
        end: As for `atomic_add`.
        sem: As for `atomic_add`.
        scope: As for `atomic_add`.

    Returns:
        The old values, with 0 for elements that are masked or outside `target`.

    Raises:
        ArgumentError: If the element type has no atomics, or an option is unknown.
    """
    return _update("cas", (target, x, at, shape, mask, end), sem, scope, expected)
