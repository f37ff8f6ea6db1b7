"""The program that `make lint` type-checks is also right when it runs."""

import numpy as np

from tests.typed_program import softmax_of_product


def test_the_typed_program_runs():
    a, b = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
    weights = np.exp(a @ b.T)
    expected = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(softmax_of_product(a, b), expected, atol=1e-5)
