"""Misusing a run-time Python float gives the same hints as misusing any other number."""

import numpy as np
import pytest

import cute


@pytest.mark.parametrize("misuse", [lambda x: np.sqrt(x), lambda x: x[0], lambda x: len(x)])
def test_misusing_a_float_argument_gives_a_fix(misuse):
    with pytest.raises(cute.CuteError, match="Fix:"):
        cute.jit(misuse)(4.0)
