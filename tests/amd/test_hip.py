"""The host function and bundles, against a HIP library that prints its calls."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tvm_ffi

import cute
from cute.kernels import variants
from cute.runtime import dlpack, hip
from tests.amd.support import needs_toolchain
from tests.export.support import c_program, needs_cc, python, run
from tests.fake_gpu import OnGpu
from tests.helpers import fake, refused

pytestmark = [needs_toolchain, needs_cc]


class OnAmd(OnGpu):
    def __dlpack_device__(self):
        return dlpack.ROCM, self.device


def array(device=0):
    return OnAmd(np.zeros(64, np.float32), device)


@cute.kernel
def fill_kernel(value, x):
    cute.utils.SmemAllocator().allocate_tensor(cute.Float32, 256)
    x[cute.arch.thread_idx()[0]] = value


@cute.jit
def fill(x, value: cute.Float32, blocks: cute.Int32, options: cute.Constexpr = ()):
    fill_kernel(value, x).launch(grid=blocks, block=64, **dict(options))


def for_fake_tensors(arch="gfx942"):
    return cute.compile[cute.GPUArch(arch)](fill, fake((64,), cute.Float32, align=4), 1.0, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made, source = tmp_path_factory.mktemp("hip"), Path(__file__).with_name("fake_libamdhip64.c")
    run("cc", "-shared", "-fPIC", source, "-o", made / "libamdhip64.so.6")
    return made


@pytest.fixture
def calls(folder, monkeypatch, capfd):
    """Gives the lines that HIP has printed since it was last asked."""
    library = ctypes.CDLL(str(folder / "libamdhip64.so.6"))
    monkeypatch.setattr(hip, "library", lambda: library)
    yield lambda: capfd.readouterr().out.splitlines()
    hip.device.cache_clear()
    variants.clear_caches()


def test_each_device_gets_its_own_module_and_stream(calls):
    function = cute.compile(fill, array(), 1.0, 1)
    assert function.arch == "gfx942"
    with tvm_ffi.use_raw_stream(tvm_ffi.device("rocm", 1), 77):
        for device, value in enumerate([0, 1, 1, 0]):
            function(array(value), device + 0.5, 3)
    assert calls() == [
        "load on GPU 0",
        "GPU 0: 3 x 64, 0 bytes, stream 0, value 0.5",
        "load on GPU 1",
        "GPU 1: 3 x 64, 0 bytes, stream 77, value 1.5",
        "GPU 1: 3 x 64, 0 bytes, stream 77, value 2.5",
        "GPU 0: 3 x 64, 0 bytes, stream 0, value 3.5",
    ]
    function(array(1), 0.0, 1)
    assert hip.current_device() == 0


def test_a_launch_asks_only_for_the_lds_that_the_kernel_does_not_declare(calls):
    fill(array(), 1.0, 2, (("smem", 4096),))
    assert calls()[-1] == "GPU 0: 2 x 64, 3072 bytes, stream 0, value 1"
    fill(array(), 1.0, 2, (("cooperative", True),))
    assert calls()[-1] == "2 cooperative blocks"


def test_a_call_without_torch_tensors_uses_the_stream_of_torch_for_rocm(calls, monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_stream=lambda at: SimpleNamespace(cuda_stream=50 + at)
    )
    function = cute.compile(fill, array(), 1.0, 1)
    torch = SimpleNamespace(cuda=cuda, version=SimpleNamespace(hip="6.3"))
    monkeypatch.setitem(sys.modules, "torch", torch)
    function(array(1), 1.0, 1)
    assert calls()[-1] == "GPU 1: 1 x 64, 0 bytes, stream 51, value 1"


def test_failures_are_reported_and_leave_hip_as_it_was(calls, monkeypatch):
    function = for_fake_tensors()
    with refused(cute.LaunchError, "under 2^32"):
        function(array(), 1.0, 2**26)
    with refused(cute.DriverError, "select the GPU", "error 101"):
        function(array(2), 1.0, 1)
    monkeypatch.setenv("FAKE_STATUS", "719")
    with refused(cute.DriverError, "launch fill_kernel_0: made-up failure (error 719)"):
        function(array(1), 1.0, 1)
    assert (hip.current_device(), hip.library().hipGetLastError()) == (0, 0)


def test_the_arrays_and_the_target_must_be_of_one_vendor(calls, monkeypatch):
    with refused(cute.ArchitectureError, "sm_90a", "on an AMD GPU"):
        for_fake_tensors("sm_90a")(array(), 1.0, 1)
    with refused(cute.ArchitectureError, "gfx942", "on a CUDA GPU"):
        for_fake_tensors()(OnGpu(np.zeros(64, np.float32)), 1.0, 1)
    monkeypatch.setenv("FAKE_GFX", "90")
    with refused(cute.ArchitectureError, "gfx90a"):
        cute.compile(fill, array(), 1.0, 1)


def test_the_library_plans_for_the_gpu_of_its_arrays(calls):
    assert variants.machine_of((dlpack.ROCM, 1)) == variants.Machine("gfx942", 304)


def test_benchmark_times_the_stream_with_events(calls):
    given = cute.testing.JitArguments(array(1), 1.0, 7)
    assert cute.testing.benchmark(for_fake_tensors(), kernel_arguments=given) == pytest.approx(
        7, 1e-3
    )


@pytest.mark.slow
def test_the_tuner_times_candidates_on_the_gpu(calls, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_TUNING_DIR", str(tmp_path))

    @cute.autotune({"blocks": [900, 500]})
    @cute.jit
    def tuned(x, value: cute.Float32, blocks: cute.Constexpr):
        fill_kernel(value, x).launch(grid=blocks, block=64)

    tuned(array(1), 1.0)
    assert calls()[-1] == "GPU 1: 500 x 64, 0 bytes, stream 0, value 1"


_CALLER = """
#include <stdio.h>
#include "fill.h"
int main(void) {
  static float x[64];
  if (fill_launch(x, 2.5, 3, (void *)9)) puts(fill_last_error());
}
"""


def test_a_bundle_runs_from_python_and_from_c(calls, folder, tmp_path):
    cute.export.save(for_fake_tensors(), tmp_path, "fill")
    assert {"fill.hsaco", "fill.s"} < {each.name for each in tmp_path.iterdir()}
    manifest = cute.export.load(tmp_path, "fill").manifest
    plan = manifest["architectures"]["gfx942"]
    asked = plan["steps"][int(plan["launches"][0]["shared_bytes"].removeprefix("%"))]
    assert (manifest["device"], asked) == ("rocm", ["sub", 32, 1024, 1024])

    program = c_program(tmp_path, _CALLER, "fill.o")
    said = run(program, LD_LIBRARY_PATH=folder)
    assert said == "load on GPU 0\nGPU 0: 3 x 64, 0 bytes, stream 9, value 2.5\n"
    assert "for gfx942, but GPU 0 is gfx95" in run(program, LD_LIBRARY_PATH=folder, FAKE_GFX=95)

    script = "import cute, numpy as np\nfrom tests.fake_gpu import OnGpu\n"
    script += "OnGpu.__dlpack_device__ = lambda self: (10, 1)\n"
    script += "cute.export.load(sys.argv[1], 'fill')(OnGpu(np.zeros(64, np.float32)), 1.5, 2)"
    said = python(script, tmp_path, LD_LIBRARY_PATH=folder)
    assert said == "load on GPU 1\nGPU 1: 2 x 64, 0 bytes, stream 0, value 1.5\n"


def test_a_bundle_is_for_one_vendor(tmp_path):
    with refused(cute.ArgumentError, "both cuda and rocm"):
        cute.export.save([for_fake_tensors(), for_fake_tensors("sm_80")], tmp_path, "fill")
    with refused(cute.ArgumentError, 'for "rocm"'):
        cute.export.save(for_fake_tensors(), tmp_path, "fill", device="cuda")
