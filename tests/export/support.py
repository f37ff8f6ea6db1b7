import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cute

ROOT = Path(__file__).resolve().parents[2]
PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
EXAMPLE = ROOT / "examples/export"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@cute.kernel
def fill_kernel(x, value):
    i = cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]
    if i < cute.size(x):
        x[i] = value


@cute.jit
def fill(x, value: cute.Float32 = 1.0, width: cute.Constexpr = 1):
    assert value >= 0, 'not "negative" %s */'
    fill_kernel(x, value * width).launch(grid=cute.ceil_div(cute.size(x), 32), block=32)


def for_gpus(*archs):
    x = cute.runtime.make_fake_compact_tensor(cute.Float32, (cute.sym_int(),))
    return [cute.compile[cute.GPUArch(arch)](fill, x) for arch in archs]


def run(*command, cwd=None, **variables):
    environment = os.environ | {"PYTHONPATH": PATH} | {k: str(v) for k, v in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(script, *arguments, **options):
    """Without torch, which TVM-FFI would take seconds to import."""
    script = f"import sys; sys.modules['torch'] = None\n{script}"
    return run(sys.executable, "-c", script, *arguments, **options)


def c_program(folder, source, *flags):
    (folder / "program.c").write_text(source)
    command = "cc", "-Wall", "-Werror", "program.c", *flags, "-lm", "-ldl", "-lpthread"
    run(*command, "-o", "program", cwd=folder)
    return folder / "program"


def fake_driver(folder):
    """A folder for LD_LIBRARY_PATH."""
    source = Path(__file__).with_name("fake_libcuda.c")
    run("cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1")
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
