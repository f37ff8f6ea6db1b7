"""Runs the tests in stored_traces.py in a process of their own.

No trace is stored while this package holds code from outside it, which other tests may leave there.
"""

import subprocess
import sys
from pathlib import Path

import pytest


def test_stored_traces_in_a_new_process(pytestconfig):
    tests = Path(__file__).with_name("stored_traces.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests)]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_our_own_modules_hold_no_code_from_outside():
    """Otherwise importing one of them would stop every trace from being stored."""
    program = (
        "import cute.jax, cute.kernels, cute.pytorch, cute.transformers, cute.cli\n"
        "from cute.frontend.dependencies.patches import has_foreign_code\n"
        "raise SystemExit(has_foreign_code())"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
