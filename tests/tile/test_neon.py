"""The loops, compiled for aarch64 on any machine. They are read here, and not run."""

import platform
import re
import subprocess

import pytest
import torch

from cute import kernels, llvm_library
from cute.compiler.program import Program
from cute.dialects.targets.host.exported.variants import compile_variant
from cute.kernels import variants
from cute.runtime import objects
from tests.fuzz import tiles

LLC = llvm_library.installed().parents[1] / "bin/llc"
pytestmark = pytest.mark.skipif(not LLC.exists(), reason="LLVM's programs are not installed")


@pytest.fixture
def assembly(monkeypatch):
    """Calls run nothing. Each adds the code that an export would hold on aarch64."""
    for part in ("TargetInfo", "Target", "TargetMC"):
        objects.call_llvm(f"LLVMInitializeAArch64{part}")
    texts = []

    def host_function(program, runner):
        text, cpu = program.source_for(runner, is_portable=True)
        build = compile_variant("entry", text, program.target, runner.device_type, None, cpu)
        texts.append(subprocess.check_output([LLC, "-O1"], input=build.bitcode).decode())
        return lambda *_: None

    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(Program, "host_function", host_function)
    variants.clear_caches()
    yield texts
    variants.clear_caches()


CASES = {
    "softmax": (kernels.softmax, torch.float32, r"fmla\tv\d+\.4s"),
    "layernorm": (kernels.layernorm, torch.float16, r"fcvtl2?\tv\d+\.4s"),
    "rmsnorm": (kernels.rmsnorm, torch.bfloat16, r"shll2?\tv\d+\.4s"),
    "transpose": (kernels.transpose, torch.float32, r"(trn|zip)[12]\tv\d+\.4s"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_has_neon_instructions(assembly, name):
    function, dtype, instruction = CASES[name]
    function(torch.zeros(300, 300, dtype=dtype))
    (text,) = assembly
    assert re.search(instruction, text)
    assert not re.search(r"\tbl?\t(__|expf)", text), "a library is called for each element"


def test_a_gemm_keeps_its_accumulators_in_registers(assembly):
    kernels.gemm(*torch.zeros(2, 300, 300))
    loop = max(re.split(r"\n(?:\.LBB|// %bb)", assembly[0]), key=lambda x: x.count("\tfmla\tv"))
    assert loop.count("\tfmla\tv") == 2 * 24 and "[sp" not in loop


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_compiles(assembly, seed):
    program = tiles.program_for(seed, "loops")
    buffers = tiles.stored(program, tiles.inputs(program, seed), "cpu")
    compiled, arguments = tiles.compiled_for(program, buffers, None)
    compiled(*arguments)
    assert re.search(r"\bv\d+\.\d+[bhsd]", assembly[0])
