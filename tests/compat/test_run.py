"""The alias changes classes for the whole process, so all that uses it runs in a child."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def run(folder, text, *arguments, flags=()):
    (script := folder / "script.py").write_text(text)
    return python("-m", "cute", "run", *flags, script, *arguments)


def test_with_the_alias():
    start = "import cute, pytest; cute.compat.install(cpu=True); exit(pytest.main())"
    done = python("-c", start, "-q", "-p", "no:cacheprovider", *sorted(HERE.glob("aliased_*.py")))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_blackwell_primitives():
    start = "import cute, pytest; cute.compat.install(cpu=True); exit(pytest.main())"
    done = python("-c", start, "-q", "-p", "no:cacheprovider", HERE / "blackwell_primitives.py")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_script_has_its_arguments_neighbours_and_exit_code(tmp_path):
    (tmp_path / "cute/mine").mkdir(parents=True)
    (tmp_path / "cute/mine/part.py").write_text("CODE = 7")
    text = "import sys, cutlass\nfrom cute.mine.part import CODE\n"
    done = run(tmp_path, text + "print(__name__, sys.argv[1:]); sys.exit(CODE)", "--cpu", "-h")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--cpu', '-h']\n")


def test_a_scripts_error_has_only_its_own_frames(tmp_path):
    done = run(tmp_path, "open('/no/such/file')")
    assert done.returncode == 1 and done.stderr.count("  File ") == 1
    assert "script.py" in done.stderr and "FileNotFoundError" in done.stderr


def test_a_missing_script():
    done = python("-m", "cute", "run", "absent.py")
    assert done.returncode == 1 and "there is no file absent.py" in done.stderr


def test_check_finds_a_race(tmp_path):
    text = """
import cutlass, cutlass.cute as cute
@cute.kernel
def kernel():
    cutlass.utils.SmemAllocator().allocate_tensor(cutlass.Int32, 1)[0] = cute.arch.thread_idx()[0]
@cute.jit
def host():
    kernel().launch(block=64)
host()
"""
    assert "RaceError" in run(tmp_path, text, flags=["--check"]).stderr


def test_another_cutlass_is_refused():
    done = python("-c", "import sys, cute; sys.modules['cutlass.x'] = sys; cute.compat.install()")
    assert "already imported as `cutlass.x`" in done.stderr


@pytest.mark.slow
def test_a_script_stays_main_and_its_children_have_the_alias(tmp_path):
    text = """
import atexit, multiprocessing, pickle, sys, cutlass
from concurrent.futures import ProcessPoolExecutor
def width():
    return cutlass.Int8.width
if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(width).result(), sys.argv[1:])
    atexit.register(lambda: print(pickle.loads(pickle.dumps(width))()))
"""
    done = run(tmp_path, text, "--", "x")
    assert done.stdout == "8 ['--', 'x']\n8\n", done.stderr


@pytest.mark.slow
def test_a_module_and_a_folder(tmp_path):
    (tmp_path / "__main__.py").write_text("import cutlass; exit(3)")
    assert python("-m", "cute", "run", tmp_path).returncode == 3
    assert python("-m", "cute", "run", "-m", "timeit", "-n1", "import cutlass").returncode == 0


@pytest.mark.slow
def test_a_subprocess_has_the_alias(tmp_path):
    text = """
import subprocess, sys
child = "from cutlass.cute.arch import WARP_SIZE; print(WARP_SIZE)"
subprocess.run([sys.executable, "-c", child], check=True)
"""
    done = run(tmp_path, text)
    assert done.stdout == "32\n", done.stderr


def test_installing_changes_no_class():
    text = """
import cute
kinds = [base for x in (cute.Int32, cute.Tensor, cute.TensorSSA, cute.range) for base in x.__mro__]
before = [dict(vars(kind)) for kind in kinds]
cute.compat.install()
assert before == [dict(vars(kind)) for kind in kinds]
"""
    done = python("-c", text)
    assert done.returncode == 0, done.stderr
