"""What libraries of kernels do with CuTe DSL. The alias cannot be undone, so it gets a process."""

import subprocess
import sys
from pathlib import Path


def test_library_idioms(device, pytestconfig):
    script = Path(__file__).with_name("library_idioms.py")
    command = [sys.executable, "-m", "cute", "run", *["--check"] * (device == "cpu"), script]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == script.read_text().count("\n@check\n")
