"""`cute export`, `cute cache` and `cute doctor`."""

import json
import subprocess
import sys
import time

import pytest

from cute.cli import doctor, main
from cute.runtime import cache
from tests.export.support import PATH, fake_driver, needs_cc, python

MODULE = """
import cute

X = cute.runtime.make_fake_compact_tensor(cute.Float32, (8,))

@cute.kernel
def kernel(x):
    x[0] = 1

@cute.jit
def host(x=X):
    kernel(x).launch()

@cute.jit
def vague(x, n=1):
    pass

ready = cute.compile[cute.GPUArch("sm_86")](host)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_kernels", None)


@pytest.mark.parametrize(
    ("arguments", "file", "archs"),
    [
        ("my_kernels:host --arch sm_90a --arch sm_80", "host.json", ["sm_80", "sm_90a"]),
        ("./my_kernels.py:ready -o a/b --name f", "a/b/f.json", ["sm_86"]),
    ],
)
def test_export(module, capsys, arguments, file, archs):
    assert main(["export", *arguments.split(), "--no-shared-library"]) == 0
    assert capsys.readouterr().out == f"{file}\n"
    assert list(json.loads((module / file).read_text())["architectures"]) == archs


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("my_kernels", "names no function"),
        ("absent.inner:f", "no module absent.inner"),
        ("absent.py:f", "no file absent.py"),
        ("my_kernels:absent", "has no absent"),
        ("my_kernels:hots", "such as host, vague, ready."),
        ("my_kernels:kernel", "is a kernel"),
        ("my_kernels:vague", "vague for: (x)"),
        ("my_kernels:X", "cannot export"),
        ("my_kernels:ready --arch sm_80", "--arch is for"),
        ("my_kernels:ready --name a-b", "cannot be named"),
    ],
)
def test_export_explains_bad_input(module, capsys, arguments, phrase):
    assert main(["export", *arguments.split()]) == 1
    assert phrase in capsys.readouterr().err


def test_cache_lists_and_clears_only_its_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUTE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUTE_CACHE_MB", "100")
    for key, kind in enumerate(["ptx", "ptx", "cubin"]):
        cache.cached(kind, [key], lambda: bytes(2**19))
    (mine := cache.entries()[0].file.with_name("notes.txt")).touch()
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "cubin 1 entry, 0.50 MB ptx 2 entries, 1.00 MB in all 3 entries, 1.50 MB of 100" in said
    assert "Deleted 3 entries" in said and not cache.entries() and mine.exists()


@needs_cc
def test_doctor_lists_the_tools_and_the_gpus(tmp_path):
    gpus = {"LD_LIBRARY_PATH": fake_driver(tmp_path), "FAKE_GPU0": 90, "FAKE_GPU1": 75}
    said = python("import cute.cli; sys.exit(cute.cli.main(['doctor']))", **gpus)
    missing = {line[:12].strip() for line in said.splitlines() if "MISSING" in line}
    assert missing - {"AMD tools", "AMD GPUs"} == {"torch"}
    assert "bin/ptxas" in said and "CUDA 13.1" in said
    assert "0: Fake, sm_90, " in said and "1: Fake, sm_75 (not supported)" in said


def test_doctor_survives_what_is_missing_or_broken(tmp_path):
    (tmp_path / "mlir.py").write_text("import os; os.abort()")
    (tmp_path / "tvm_ffi.py").write_text("raise ImportError('half installed')")
    (tmp_path / "nvidia.py").touch()
    (tmp_path / "torch.py").touch()
    variables = {"PYTHONPATH": f"{tmp_path}:{PATH}", "PATH": "", "CUDA_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "cute", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "without TVM-FFI, MLIR" in done.stderr
    for phrase in (
        "half installed",
        "it crashed",
        "not checked",
        "Fix: pip install",
        "--force-reinstall xtc-mlir-python-bindings==",
    ):
        assert phrase in done.stdout


@pytest.mark.filterwarnings("ignore:.*fork")
def test_doctor_does_not_wait_for_a_driver_that_hangs(monkeypatch, capsys):
    probe = doctor.Probe("GPUs", lambda: time.sleep(60), "restart.", "running on a GPU")
    monkeypatch.setattr(doctor, "_PROBES", [probe])
    monkeypatch.setattr(doctor, "TIMEOUT_SECONDS", 0.1)
    assert main(["doctor"]) == 0
    assert "no answer in 0.1 s" in capsys.readouterr().out


@pytest.mark.slow
def test_a_file_that_imports_cutlass_is_told_a_fix_that_works(module):
    def explain(start):
        (module / "theirs.py").write_text(f"{start}\nimport cutlass\n{MODULE}")
        command = [sys.executable, "-m", "cute", "explain", "theirs.py:host"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert "call cute.compat.install() before" in explain("").stderr
    assert explain("import cute; cute.compat.install()").returncode == 0
