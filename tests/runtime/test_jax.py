"""Kernels inside `jax.jit`. JAX's threads make `fork` unsafe, so the tests run in a new process."""

import sys
from pathlib import Path

import pytest

from tests.export.support import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_jax(platform):
    tests = Path(__file__).with_name("jax_operators.py")
    run(sys.executable, "-m", "pytest", "-q", tests, cwd=ROOT, JAX_PLATFORMS=platform)
