"""A failed assertion on a GPU ends the CUDA context, so it is tested in another process."""

import subprocess
import sys

PROGRAM = """
import torch
from cute import kernels
torch.set_default_device("cuda")
{setup}
for index in (1, 2):
    {call}
    torch.cuda.synchronize()
    print("passed", index, flush=True)
"""


def assert_traps(setup, call):
    """`call` must succeed while the variable `index` is 1, and trap when it is 2."""
    command = [sys.executable, "-c", PROGRAM.format(setup=setup, call=call)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert "passed 1" in run.stdout and "passed 2" not in run.stdout, run.stdout + run.stderr
    assert "CUDA" in run.stderr
