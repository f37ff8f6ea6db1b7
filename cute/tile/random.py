"""Counter-based random numbers, by Philox4x32-10.

They use only operations that IEEE 754 rounds exactly, so every target gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, overload

from cute.core import numeric
from cute.core.numeric import Boolean, Float32, Int32, Integer, Uint32, Uint64
from cute.errors import ArgumentError
from cute.math import fma, sqrt
from cute.tile.values import Tile, is_scalar

_ROUNDS = 10
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_MANTISSA_BITS = 23
_ATANH = [2 / power for power in (1, 3, 5, 7, 9)]
_SINE = [(-1) ** n * (math.pi / 2) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)]
"""The Taylor series of ``2 atanh(x) / x`` and of ``sin(x pi / 2) / x``, in powers of ``x * x``."""


def _words(x: Any, role: str) -> tuple[Any, Any]:
    """The low and the high half of an integer, as 64 bits."""
    if type(number := numeric.python_number(x)) is int and -(2**63) <= number < 2**64:
        x = Uint64(number % 2**64)
    dtype = x.dtype if isinstance(x, Tile | numeric.Numeric) else Boolean
    if dtype is Boolean or not issubclass(dtype, Integer):
        raise ArgumentError(
            f"{role} must be of an integer type of up to 64 bits, not {x!r:.80}",
            fix="pass an integer or a tile of them, such as `start + tile.iota(n)`.",
        )
    return x.to(Uint32), (x.to(Uint64) >> 32).to(Uint32)


@overload
def philox(seed: Integer | int, offsets: Tile) -> tuple[Tile, Tile, Tile, Tile]: ...
@overload
def philox(
    seed: Integer | int, offsets: Integer | int
) -> tuple[Uint32, Uint32, Uint32, Uint32]: ...
def philox(seed: Integer | int, offsets: Tile | Integer | int) -> tuple[Any, Any, Any, Any]:
    """Compute four random 32-bit words for each offset, by Philox4x32-10.

    Args:
        seed: The key, a scalar of up to 64 bits.
        offsets: The counter: a tile of integers of up to 64 bits, or one integer.

    Returns:
        Four `Uint32` tiles with the shape of `offsets`, or four scalars.

    Raises:
        ArgumentError: If either is not an integer.
    """
    if not is_scalar(seed):
        raise ArgumentError(
            f"the seed must be a scalar, not {seed!r:.80}",
            fix="pass the seed first, and then the tile of offsets.",
        )
    key, words = _words(seed, "the seed"), (*_words(offsets, "`offsets`"), Uint32(0), Uint32(0))
    for _ in range(_ROUNDS):
        a, b = (x.to(Uint64) * Uint64(by) for x, by in zip(words[::2], _MULTIPLIERS, strict=True))
        words = (
            (b >> 32).to(Uint32) ^ words[1] ^ key[0],
            b.to(Uint32),
            (a >> 32).to(Uint32) ^ words[3] ^ key[1],
            a.to(Uint32),
        )
        key = key[0] + Uint32(_KEY_STEPS[0]), key[1] + Uint32(_KEY_STEPS[1])
    return words


@overload
def randint(seed: Integer | int, offsets: Tile) -> Tile: ...
@overload
def randint(seed: Integer | int, offsets: Integer | int) -> Uint32: ...
def randint(seed: Integer | int, offsets: Tile | Integer | int) -> Any:
    """Compute 32 random bits for each offset: the first word of `philox`.

    Args:
        seed: A scalar of up to 64 bits.
        offsets: A tile of integers, or one integer. Equal seeds and offsets give equal results.

    Returns:
        A `Uint32` tile with the shape of `offsets`, or a scalar.
    """
    return philox(seed, offsets)[0]


@overload
def rand(seed: Integer | int, offsets: Tile) -> Tile: ...
@overload
def rand(seed: Integer | int, offsets: Integer | int) -> Float32: ...
def rand(seed: Integer | int, offsets: Tile | Integer | int) -> Any:
    """Compute a uniform random number in [0, 1) for each offset, from the top 24 bits of `randint`.

    Args:
        seed: A scalar of up to 64 bits.
        offsets: A tile of integers, or one integer. Equal seeds and offsets give equal results.

    Returns:
        A `Float32` tile with the shape of `offsets`, or a scalar.

    Example:
        ::

            y = tile.where(tile.rand(seed, start + tile.iota(1024)) < p, 0, x / (1 - p))
    """
    return (randint(seed, offsets) >> 8).to(Float32) * Float32(2.0**-24)


def _odd_series(x: Any, terms: Sequence[float]) -> Any:
    square = x * x
    return x * reduce(lambda total, term: fma(square, total, term), map(Float32, terms[::-1]))


@overload
def randn(seed: Integer | int, offsets: Tile) -> Tile: ...
@overload
def randn(seed: Integer | int, offsets: Integer | int) -> Float32: ...
def randn(seed: Integer | int, offsets: Tile | Integer | int) -> Any:
    """Compute a standard normal random number for each offset, by the Box-Muller transform.

    Args:
        seed: A scalar of up to 64 bits.
        offsets: A tile of integers, or one integer. Equal seeds and offsets give equal results.

    Returns:
        A `Float32` tile with the shape of `offsets`, or a scalar.
    """
    first, second, _, _ = philox(seed, offsets)
    # The uniform number (first | 1) / 2^32 is 2^n m with m near 1, and log m is an atanh.
    least = Float32(0.5**0.5).bits
    bits = (first | 1).to(Float32).bitcast(Int32) - least
    m = ((bits & (1 << _MANTISSA_BITS) - 1) + least).bitcast(Float32)
    n = ((bits >> _MANTISSA_BITS) - 32).to(Float32)
    logarithm = fma(n, Float32(math.log(2)), _odd_series((m - 1) / (m + 1), _ATANH))
    angle = (second | 1).bitcast(Int32).to(Float32) * Float32(2.0**-31)
    return sqrt(logarithm * -2) * _odd_series(angle, _SINE)
