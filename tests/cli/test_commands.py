import os
import re
import subprocess
import sys

import pytest

import cute
from cute.cli import main
from cute.kernels.thread_gemms import Access, Variant, compile_variant


def gemm(arch):
    return compile_variant(Variant(arch, cute.Float16, arch == "sm_90a", (Access(1, 8),) * 3))


@pytest.fixture(scope="module")
def hopper():
    return gemm("sm_90a")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_opt_gives_the_same_ptx_in_a_fresh_process(tmp_path, arch):
    compiled, file = gemm(arch), tmp_path / "my gemm.mlir"
    file.write_text(compiled.mlir, encoding="utf-8-sig", newline="\r\n")
    command = [sys.executable, "-m", "cute", "opt", file, "--arch", arch, "--emit", "ptx"]
    assert subprocess.check_output(command, text=True) == compiled.ptx


def test_the_dialect_shows_types_whole_ops_and_source_lines(hopper):
    for text in ("!cute.tensor<", "!cute.layout<", "!cute.tiled_mma<", "!cute.tiled_copy<"):
        assert text in hopper.mlir
    assert hopper.mlir.count('"cute.gemm"') == 1 and hopper.ptx.count("wgmma.mma_async") == 4
    assert "hopper_gemm.py" in hopper.mlir and "loc(unknown)" not in hopper.mlir


def test_opt_stops_where_it_is_asked(tmp_path, hopper):
    file, out = tmp_path / "in.mlir", tmp_path / "out"
    file.write_text(hopper.mlir)
    assert main(["opt", str(file), "--emit", "lowered", "-o", str(out)]) == 0
    assert '"isa.wgmma"' in out.read_text() and not re.search(r'[!"]cute\.', out.read_text())
    assert main(["opt", str(file), "--emit", "cubin", "-o", str(out)]) == 0
    assert out.read_bytes() == hopper.cubin


@pytest.mark.parametrize(
    ("edit", "arch", "phrase"),
    [
        (lambda text: text, "sm_80", "shared memory"),
        (lambda text: text, "sm_100a", "needs sm_90a"),
        (lambda text: text, "hopper", "'hopper' is not a supported"),
        (lambda text: text[: len(text) // 2], "sm_90a", "not a valid module"),
        (lambda text: text.replace("cute.gemm", "cute.gem"), "sm_90a", "cute.gem"),
        (lambda text: text.replace("n=256", "n=128"), "sm_90a", "not an operand of"),
        (lambda text: text.replace('"smem"', '"dram"'), "sm_90a", "dram"),
        (lambda text: "// gpu.func", "sm_90a", "no kernel"),
        (lambda text: "module {" * 50_000 + text + "}" * 50_000, "sm_90a", "gave up"),
    ],
)
def test_opt_explains_bad_input(tmp_path, capsys, hopper, edit, arch, phrase):
    file = tmp_path / "in.mlir"
    file.write_text(edit(hopper.mlir))
    assert main(["opt", str(file), "--arch", arch]) == 1
    assert phrase in capsys.readouterr().err


def test_opt_explains_a_cubin_as_its_input(tmp_path, capsys, hopper):
    (file := tmp_path / "gemm.cubin").write_bytes(hopper.cubin)
    assert main(["opt", str(file)]) == 1
    assert "gemm.cubin holds no kernel" in capsys.readouterr().err


def test_run_names_its_cpu_flag_when_there_is_no_gpu(tmp_path):
    (file := tmp_path / "script.py").write_text(
        "import cutlass; cutlass.cuda.initialize_cuda_context()"
    )
    command = [sys.executable, "-m", "cute", "run", file]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        "cute run --cpu"
        in subprocess.run(command, capture_output=True, text=True, env=hidden).stderr
    )


def test_demo(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "S<3,4,3>" in output and "CUBIN" in output and "relative error" in output


@pytest.mark.gpu
def test_demo_checks_and_times(capsys):
    assert main(["demo"]) == 0
    assert "TFLOP/s" in capsys.readouterr().out
