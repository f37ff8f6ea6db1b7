"""Whatever is claimed of partly known integers holds for every value of their unknown parts."""

from itertools import product

import numpy as np
import pytest

from cute.explain import lanes
from cute.explain.lanes import Lanes

BITS, SHAPE = 16, (2, 32)
NAMES = ["add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr", "min", "lt", "eq"]


def drawn(random, bits=BITS):
    """What is known of a value, and one value that it could be."""
    shape = [(1, 1), (2, 1), SHAPE][random.integers(3)]
    low, high = [(0, 6), (0, 200), (-64, 64), (-16, -15)][random.integers(4)]
    values = lanes.wrapped(random.integers(low, high, shape), bits)
    step = int(random.choice([0, 0, 1, 8, 256])) % (1 << bits)
    lost = random.random(SHAPE) < random.choice([0, 0, 0, 0.2])
    real = values + step * random.integers(0, 4, (2, 1)) + lost * random.integers(0, 9, SHAPE)
    known = Lanes(values, step, lost, frozenset(["x"] * bool(step or lost.any())))
    return known, lanes.wrapped(real, bits)


def holds(known, real, bits):
    error = np.broadcast_to((real - known.values) % (1 << bits), SHAPE)
    kept = ~np.broadcast_to(known.lost, SHAPE)
    is_shared = all(len(set(row[keep])) <= 1 for row, keep in zip(error, kept, strict=True))
    return is_shared and not (error[kept] % (known.step or 1 << bits)).any()


@pytest.mark.parametrize("name", NAMES)
def test_arithmetic_claims_only_what_is_true(name):
    random, kept = np.random.default_rng(0), 0
    for bits, is_signed, _ in product((1, BITS), (True, False), range(100)):
        (a, x), (b, y) = drawn(random, bits), drawn(random, bits)
        if name in ("shl", "shr") and not 0 <= y.min() <= y.max() < bits:
            continue
        found = lanes.apply(name, a, b, bits, is_signed=is_signed)
        real = lanes.apply(name, Lanes(x), Lanes(y), bits, is_signed=is_signed).values
        assert holds(found, real, 1 if name in lanes.COMPARISONS else bits), (a, b, bits)
        kept += not found.lost.all()
    assert kept > 30


def test_choosing_claims_only_what_is_true():
    random = np.random.default_rng(0)
    for _ in range(600):
        (c, taken), (a, x), (b, y) = drawn(random, 1), drawn(random), drawn(random)
        assert holds(lanes.choose(c, a, b), np.where(taken, x, y), BITS), (c, a, b)
