"""Seeded random layouts, and layouts as plain lists of their values."""

import random
from itertools import islice

import cute


def values(layout):
    return [layout(index) for index in range(cute.size(layout))]


def _shape(rng, depth):
    if depth == 0 or rng.random() < 0.55:
        return rng.choice([1, 2, 2, 3, 4, 4, 5, 6, 8])
    return tuple(_shape(rng, depth - 1) for _ in range(rng.randint(1, 3)))


def _layouts(seed, most, strides):
    rng = random.Random(seed)
    while True:
        shape = tuple(_shape(rng, 1) for _ in range(rng.randint(1, 3)))
        if cute.size(shape) <= most:
            yield cute.make_layout(shape, stride=cute.unflatten(strides(rng, shape), shape))


def _any_strides(rng, shape):
    return [rng.choice([0, 1, 1, 2, 3, 4, 6, 8, 12, 16, 24]) for _ in cute.flatten_to_tuple(shape)]


def _nested_strides(gaps):
    def strides(rng, shape):
        extents = cute.flatten_to_tuple(shape)
        result, step = {}, 1
        for position in rng.sample(range(len(extents)), len(extents)):
            step *= rng.choice(gaps)
            result[position], step = step, step * extents[position]
        return [result[position] for position in range(len(extents))]

    return strides


def arbitrary(seed, count, most=200):
    return list(islice(_layouts(seed, most, _any_strides), count))


def injective(seed, count, most=200):
    """Each stride is a multiple of all that the smaller ones cover."""
    return list(islice(_layouts(seed, most, _nested_strides([1, 1, 2, 3])), count))


def compact(seed, count, most=200):
    return list(islice(_layouts(seed, most, _nested_strides([1])), count))
