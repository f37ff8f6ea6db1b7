import subprocess
import sys

import pytest
import torch

import cute
from cute.cli import main
from tests.helpers import fake, refused
from tests.language.case import launching


@cute.kernel
def multiply_add_kernel(x):
    assert x[3] >= 0, "100% {positive}"
    x[0] = x[0] * x[1] + x[2]


multiply_add = launching(multiply_add_kernel, 1)
X = fake((4,), cute.Float32)


def compiled_with(*options, **keywords):
    return cute.compile[options](multiply_add, X, **keywords)


def test_opt_level():
    plain, unoptimised = compiled_with(), compiled_with(cute.OptLevel(0))
    assert plain.cubin == compiled_with(cute.OptLevel(3)).cubin != unoptimised.cubin


def test_ptxas_options():
    assert "-dlcm" not in compiled_with().cubin.decode("latin-1")
    assert "-dlcm" in compiled_with(cute.PtxasOptions("-dlcm=cg")).cubin.decode("latin-1")
    with refused(cute.ToolchainError, "; touch x"):
        compiled_with(cute.PtxasOptions("'--nothing; touch x'")).cubin  # noqa: B018


def test_line_info():
    assert ".loc" not in compiled_with().ptx
    compiled = compiled_with(cute.GenerateLineInfo)
    assert "test_options.py" in compiled.ptx and " 16 12\n" in compiled.ptx
    assert b".debug_line" in compiled.cubin


def test_assertions():
    ptx = [
        compiled_with(*each).ptx
        for each in ([cute.EnableAssertions(False)], [], [cute.EnableAssertions])
    ]
    assert [("trap;" in each, "vprintf" in each) for each in ptx] == [(0, 0), (1, 0), (1, 1)]


@pytest.mark.gpu
def test_a_failed_assertion_prints_on_a_gpu():
    script = (
        f"from {__name__} import *; "
        "compiled_with(cute.EnableAssertions)(-torch.ones(4).cuda()); torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "100% {positive}" in done.stdout
    assert "test_options.py:15: thread (0,0,0) of block (0,0,0)" in done.stdout


def test_without_contraction_each_step_rounds(device):
    compiled = compiled_with(cute.ContractFMA(False))
    assert "fma" in compiled_with().ptx and "mul.rn" in compiled.ptx
    compiled(x := torch.tensor([1 + 2**-13, 1 - 2**-13, -1, 0], device=device))
    assert x[0] == 0


def test_files_are_kept(tmp_path):
    folder = tmp_path / "my files"
    compiled = compiled_with(
        options=f"--keep-ptx --keep-cubin --dump-dir '{folder}' --gpu-arch sm_80"
    )
    assert (folder / "host.sm_80.ptx").read_text() == compiled.ptx
    assert (folder / "host.sm_80.cubin").read_bytes() == compiled.cubin
    with refused(cute.ArgumentError, "cannot write"):
        compiled_with(cute.KeepPTX, cute.DumpDir(folder / "host.sm_80.ptx"))


def test_flags_mean_what_the_objects_do_and_the_module_keeps_them(tmp_path):
    objects = cute.OptLevel(1), cute.GenerateLineInfo(), cute.ContractFMA(False), cute.EnableTVMFFI
    flags = "--opt-level=1 --generate-line-info --no-contract-fma --enable-tvm-ffi"
    compiled, file = compiled_with(options=f"{flags} --ptxas-options -v"), tmp_path / "in.mlir"
    assert compiled.ptx == compiled_with(*objects).ptx != compiled_with().ptx
    file.write_text(compiled.mlir)
    assert main(["opt", str(file), "--arch", compiled.arch, "-o", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out").read_text() == compiled.ptx


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--opt-level 7", "OptLevel('7')"),
        ("--keep", "--keep-ptx"),
        ("'", "quotes"),
        (["-v"], "str"),
    ],
)
def test_bad_flags(options, phrase):
    with refused(cute.ArgumentError, phrase):
        compiled_with(options=options)


def test_a_parameter_may_be_called_options():
    assert cute.compile(cute.jit(lambda options: options + 1), options=1)(2) == 3
