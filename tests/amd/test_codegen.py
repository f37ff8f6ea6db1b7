"""What kernels become for gfx942. The code is read here, and not run."""

import multiprocessing
import struct
import sys

import pytest

import cute
from cute import arch, llvm_library
from cute.cli import main
from cute.dialects.ir.builder import current
from cute.dialects.targets.amd import toolkit
from cute.dialects.targets.amd.instructions import RULES
from cute.isa.amd.instructions import MFMA_OPCODES
from cute.isa.instructions import INSTRUCTIONS
from cute.isa.target import named
from tests.amd.support import needs_device_libraries, needs_toolchain, usages
from tests.export.support import python
from tests.helpers import compile_kernel, fake, refused

pytestmark = needs_toolchain


def compiled(body, dtype=cute.Float32, **launch):
    return compile_kernel(body, fake((4096,), dtype), arch="gfx942", **launch)


def fill(x):
    x[arch.thread_idx()[0]] = 1


def test_every_instruction_of_the_target_has_a_rule():
    target = named("gfx942")
    assert RULES.keys() == {name for name, each in INSTRUCTIONS.items() if target.has(each.needs)}


def test_the_binary_is_a_code_object_of_version_5():
    function = compiled(fill)
    abi, version, kind, machine = struct.unpack_from("<7xBB7xHH", function.binary)
    assert (abi, version, kind, machine) == (64, 3, 3, 224)  # HSA, V5, ET_DYN and EM_AMDGPU.
    assert "amdgcn-amd-amdhsa--gfx942" in function.assembly
    with refused(cute.ArchitectureError, "`assembly`"):
        _ = function.ptx


def test_nvidia_targets_have_the_same_names():
    function = compile_kernel(fill, fake((4096,)))
    assert (function.assembly, function.binary) == (function.ptx, function.cubin)


def test_warp_block_and_memory_instructions():
    def kernel(x):
        thread, shared = (
            arch.thread_idx()[0],
            cute.utils.SmemAllocator().allocate_tensor(cute.Int32, 128),
        )
        shared[thread] = arch.warp_reduction_sum(x[thread]) + arch.shuffle_sync(x[thread], 5)
        arch.sync_threads()
        value = arch.atomic_max(shared.iterator + x[0], thread) + arch.prmt(x[1], x[2], x[3])
        arch.fence_acq_rel_gpu()
        arch.nanosleep(sleep_time=100)
        value += arch.popc(arch.vote_ballot_sync(value > 0)).to(cute.Int32)
        arch.atomic_cas(x.iterator, cmp=arch.grid_dim()[1], val=value, sem="acq_rel")
        assert value != arch.get_dyn_smem_size()

    function = compiled(kernel, cute.Int32)
    wanted = "ds_bpermute_b32 v_readlane_b32 s_barrier ds_max_rtn_i32 v_perm_b32 buffer_wbl2"
    wanted += " s_sleep s_bcnt1_i32_b64 global_atomic_cmpswap s_trap"
    assert [name for name in wanted.split() if name not in function.assembly] == []
    assert usages(function)[0]["group_segment_fixed_size"] == 512


def test_every_mfma_selects_its_instruction():
    def kernel(x):
        for opcode in MFMA_OPCODES.values():
            counts = opcode.inputs_per_lane, opcode.inputs_per_lane, opcode.outputs_per_lane
            a, b, c = (
                cute.make_tensor(cute.recast_ptr(x.iterator, dtype=dtype), count)
                for dtype, count in zip((opcode.a, opcode.b, opcode.c), counts, strict=True)
            )
            given = {"a": a.load().value, "b": b.load().value, "c": (addend := c.load()).value}
            made = current().emit("isa.mfma", addend.value.type, opcode=opcode.name, **given)
            c.store(cute.TensorSSA(made, addend.type))

    assembly = compiled(kernel, block=64).assembly
    assert [name for name in MFMA_OPCODES if f"v_mfma_{name} " not in assembly] == []


def test_fnuz_and_fast_math_use_instructions():
    def kernel(x):
        x[0] = x[1].to(cute.Float8E4M3FNUZ).to(cute.Float32) + x[2].to(cute.Float8E5M2FNUZ).to(
            cute.Float32
        )
        x[3] = cute.tanh(x[4], fastmath=True) + cute.sin(x[5], fastmath=True) + cute.log(x[6])

    wanted = "v_cvt_pk_fp8_f32 v_cvt_pk_bf8_f32 v_cvt_f32_fp8 v_cvt_f32_bf8 v_exp_f32 v_sin_f32"
    assembly = compiled(kernel).assembly
    assert [name for name in wanted.split() if name not in assembly] == []


@pytest.mark.slow
@needs_device_libraries
@pytest.mark.parametrize("dtype", [cute.Float16, cute.BFloat16, cute.Float32, cute.Float64])
def test_every_math_function_links(dtype):
    def kernel(x):
        for at, name in enumerate(cute.math.__all__):
            count = {"atan2": 2, "copysign": 2, "fma": 3}.get(name, 1)
            x[at] = getattr(cute.math, name)(*(x[100 + at + i] for i in range(count)))
        x[50] = x[51] ** x[52] + x[53] % x[54] + x[55] // x[56]

    assert usages(compiled(kernel, dtype))[0]["vgpr_count"] > 0


@needs_device_libraries
def test_printf_asks_for_the_hostcall_buffer():
    def kernel(x):
        cute.printf("eight: " + "{} " * 8, *(x[i] for i in range(8)))

    binary = compiled(kernel).binary
    assert b"eight: %f" in binary and b"hidden_hostcall_buffer" in binary


def test_a_missing_device_library_names_the_line(monkeypatch, tmp_path):
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", str(tmp_path))

    def kernel(x):
        x[0] = cute.erf(x[1])

    with refused(cute.ToolchainError, "ocml.bc", at="cute.erf"):
        _ = compiled(kernel).binary


def test_a_missing_linker_or_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with refused(cute.ToolchainError, "ld.lld 15"):
        toolkit.find_linker()
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    with refused(cute.ToolchainError, "opencute[amd]"):
        _ = compiled(fill).assembly


def test_the_linker_does_not_load_libraries_from_ld_library_path(monkeypatch, tmp_path):
    (tmp_path / "libstdc++.so.6").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    assert compiled(fill).binary.startswith(b"\x7fELF")


def test_a_users_function_is_linked(tmp_path):
    (file := tmp_path / "triple.ll").write_text(
        "define float @triple(float %x) {\n  %y = fmul float %x, 3.0\n  ret float %y\n}"
    )

    def calling(name, source):
        function = cute.ffi(
            name=name, params_types=[cute.Float32], return_type=cute.Float32, source=source
        )

        def kernel(x):
            x[0] = function(x[1])

        return compiled(kernel)

    assert "0x40400000" in calling("triple", str(file)).assembly
    with refused(cute.ArgumentError, "nothing that is linked defines __nv_sinf"):
        _ = calling("__nv_sinf", None).assembly


def _raw_nvvm(x):
    current().value("nvvm.read.ptx.sreg.clock", "i32")


@pytest.mark.parametrize(
    "body",
    [
        lambda x: arch.inline_ptx("membar.gl;"),
        lambda x: arch.cp_async_commit_group(),
        lambda x: arch.cluster_wait(),
        lambda x: arch.barrier(barrier_id=1, number_of_threads=64),
        lambda x: arch.warp_redux_sync(cute.Int32(x[0]), "add"),
        lambda x: arch.griddepcontrol_wait(),
        _raw_nvvm,
    ],
)
def test_an_nvidia_instruction_is_refused_at_its_line(body):
    with refused(cute.ArchitectureError, "the target is gfx942"):
        _ = compiled(body).assembly


def test_options_and_opt(tmp_path, capfd):
    host, x = cute.jit(lambda x: cute.kernel(fill)(x).launch(block=64)), fake((64,))
    flags = f"--gpu-arch gfx942 --opt-level 0 --generate-line-info --dump-dir {tmp_path}"
    function = cute.compile(host, x, options=f"{flags} --keep-ptx --keep-cubin")
    assert "test_codegen.py" in function.assembly
    assert next(tmp_path.glob("*.gfx942.hsaco")).read_bytes() == function.binary
    assert next(tmp_path.glob("*.gfx942.s")).read_text() == function.assembly
    (file := tmp_path / "module.mlir").write_text(function.mlir)
    assert main(["opt", str(file), "--arch", "gfx942"]) == 0
    assert capfd.readouterr().out == function.assembly


def _size_of_binary():
    return len(compiled(fill, block=192).binary)


def test_a_pools_worker_can_compile(monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(_size_of_binary) == _size_of_binary()


_BESIDE_ANOTHER_LLVM = """
import ctypes, numpy as np, cute
other = lambda: ctypes.CDLL(sys.argv[1])
other() if sys.argv[2] == "before" else None
x = np.zeros(1, np.float32)
cute.jit(lambda x: cute.kernel(lambda x: cute.arch.store(x.iterator, 2.0))(x).launch())(x)
other()
print(x[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_another_llvm_with_the_same_unique_symbols_can_be_loaded(tmp_path, when):
    """A renamed copy of our own stands for ROCm's."""
    image = llvm_library.installed().read_bytes().replace(b"\0libLLVM.so\0", b"\0libROCM.so\0")
    (other := tmp_path / "libROCM.so").write_bytes(image)
    (script := tmp_path / "script.py").write_text(f"import sys\n{_BESIDE_ANOTHER_LLVM}")
    running = f"import runpy; runpy.run_path({str(script)!r})"
    assert python(running, other, when, ROCM_PATH=tmp_path) == "2.0\n"
    other.unlink()
