"""What a bundle does when it is called: from Python, through TVM-FFI, and from C."""

import platform
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi

import cute
from cute.export import load, save
from cute.runtime import driver, make_fake_stream
from tests.export.support import (
    EXAMPLE,
    ROOT,
    c_program,
    fake_driver,
    fill,
    for_gpus,
    needs_cc,
    python,
    run,
)
from tests.helpers import fake, refused

pytestmark = needs_cc


def zeros(size=40):
    return np.zeros(size, np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my bundles")
    for width in (48, 80):
        save(cute.compile(fill, zeros(), 1.0, width), folder, f"by{width}")
    save(for_gpus("sm_90a", "sm_80", "sm_86"), folder, "gpu")
    return fake_driver(folder)


@pytest.mark.slow
def test_two_builds_are_called_as_the_compiled_functions_are(folder):
    narrow, wide, x = load(folder, "by48"), load(folder, "by80"), zeros()
    for call, value in [
        (lambda: narrow(x), 48),
        (lambda: wide(x, 2), 160),
        (lambda: narrow(value=0.5, x=torch.from_numpy(x)), 24),
        (lambda: wide(x, 1.0, 80), 80),
    ]:
        assert call() is None and (x == value).all()
    with refused(cute.ArgumentError, "compiled as 80", "now 48", at="wide("):
        wide(x, 1.0, 48)
    with refused(cute.ArgumentError, "must hold Float32, but holds Float64"):
        wide(np.zeros(3))
    with refused(cute.ArgumentError, "read-only"):
        wide(np.frombuffer(bytes(16), np.float32))
    with refused(cute.ArgumentError, "(x, value)"):
        wide()
    with refused(cute.RunTimeCheckError, 'not "negative" %s */', "checked at support.py:"):
        wide(x, -1)


def test_threads_make_the_first_call_at_once(tmp_path):
    save(cute.compile(fill, zeros(), 1.0, 3), tmp_path, "f")
    arrays = [zeros(1000) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(load(tmp_path, "f"), arrays, range(8)))
    assert [set(each) for each in arrays] == [{3 * n} for n in range(8)]


@dataclass
class Scale:
    factor: float
    dtype: type


def test_groups_none_and_results(tmp_path):
    @cute.jit
    def total(pair, scale, bias=None, *, extra: cute.Uint64 = 7):
        return cute.Uint64(scale.dtype(pair[0] * scale.factor) + pair[1]["n"]) - extra

    compiled = cute.compile(total, (1, {"n": 2}), Scale(1.0, cute.Int32))
    loaded = load(save(compiled, tmp_path, "total").parent, "total")
    given = (4, {"n": 1}), Scale(2.5, cute.Int32)
    assert loaded(*given) == compiled(*given) == 4
    assert loaded(*given, None, extra=12) == compiled(*given, None, extra=12) == 2**64 - 1
    assert loaded(*given, extra=2**64 - 1) == 12
    with refused(cute.ArgumentError, "compiled as Int32"):
        loaded(given[0], Scale(2.5, cute.Int8))
    with refused(cute.ArgumentError, "members 0, 1"):
        loaded((4,), given[1])
    with refused(cute.ArgumentError, "compiled as None"):
        loaded(*given, zeros())


def test_outputs_are_allocated(tmp_path):
    @cute.jit
    def double(x, y):
        for i in range(cute.size(x)):
            y[i] = 2 * x[i]

    x, y = (cute.runtime.from_dlpack(zeros(3)) for _ in range(2))
    save(cute.compile(double, x, y, out_idx=[1]), tmp_path, "double")
    assert load(tmp_path, "double")(torch.arange(3.0)).tolist() == [0, 2, 4]


def test_a_pure_tile_kernel_is_exported_as_loops(tmp_path):
    softmax = runpy.run_path(str(ROOT / "examples/12_tile_softmax.py"))["softmax"]
    x, y = torch.randn(2, 3000, 100)
    save(cute.compile(softmax, x, y, 128), tmp_path, "softmax")
    load(tmp_path, "softmax")(x, y)
    torch.testing.assert_close(y, x.softmax(1))
    assert "launch_kernel" not in run("nm", tmp_path / "softmax.o")
    if platform.machine() == "x86_64":
        code = run("objdump", "-d", tmp_path / "softmax.o")
        assert "\tmulps" in code and "%ymm" in code and "%zmm" not in code


def test_host_code_finds_its_c_functions_when_it_runs(tmp_path):
    (tmp_path / "triple.c").write_text("double triple(double x) { return 3 * x; }")
    run("cc", "-shared", "-fPIC", "triple.c", "-o", "libtriple.so", cwd=tmp_path)
    types = {"params_types": [cute.Float64], "return_type": cute.Float64}
    triple = cute.ffi(name="triple", source=tmp_path / "libtriple.so", **types)
    save(cute.compile(cute.jit(lambda x: triple(x)), cute.Float64(1)), tmp_path, "f")
    assert str(tmp_path).encode() not in (tmp_path / "f.so").read_bytes()
    with refused(cute.ArgumentError, "libtriple.so", "LD_LIBRARY_PATH"):
        load(tmp_path, "f")(1.0)
    script = "import cute; print(cute.export.load('.', 'f')(1.5))"
    assert python(script, cwd=tmp_path, LD_LIBRARY_PATH=tmp_path) == "4.5\n"


def test_running_needs_neither_mlir_nor_this_package(folder):
    script = """if True:
        import sys, numpy as np, tvm_ffi
        x, function = np.zeros(5, np.float32), tvm_ffi.load_module("./by48.so")["by48"]
        function(x, 2.0)
        try:
            function(x)
        except RuntimeError as error:
            print(x[4], "cute" in sys.modules, str(error).splitlines()[0])
        sys.modules["mlir"] = sys.modules["llvm"] = None
        import cute
        cute.export.load(".", "by80")(x)
        print(x[4])
    """
    said = "96.0 False by48 takes 2 arguments (x, value), but was given 1\n80.0\n"
    assert python(script, cwd=folder) == said


def test_bundles_link_into_one_c_program(folder, tmp_path):
    source = """
        #include <stdio.h>
        #include "by48.h"
        #include "by80.h"
        #include "gpu.h"
        int main(void) {
            float x[40];
            if (by48_launch(x, 40, 1) || by80_launch(x, 39, 0.5)) return 1;
            printf("%g %g\\n", x[0], x[39]);
            if (!by48_launch(x, -1, 1) || !by80_launch(0, 1, 1)) return 1;
            printf("%.100s\\n%.56s\\n", by48_last_error(), by80_last_error());
            if (gpu_launch(x, 40, 1, (void *)7)) puts(gpu_last_error());
        }
    """
    objects = (folder / f"{name}.o" for name in ("by48", "by80", "gpu"))
    program = c_program(tmp_path, source, f"-I{folder}", *objects)
    said = run(program, LD_LIBRARY_PATH=folder, FAKE_GPU0=90)
    assert said.startswith("40 48\ncute.ArgumentError: argument `x` of fill must have the layout")
    assert "but has (-1):(1)" in said and "has no memory" in said
    assert said.endswith("sm_90 on GPU 0, 2 blocks, stream 7\n")
    for generation, phrase in [
        (80, "sm_80 on GPU 0"),
        (89, "sm_86 on GPU 0"),
        (100, "is for sm_80, sm_86, sm_90a, but GPU 0 is sm_100"),
        (0, "could not start: no device (error 100)"),
    ]:
        assert phrase in run(program, LD_LIBRARY_PATH=folder, FAKE_GPU0=generation)


def test_the_c_entry_takes_streams_and_gives_results(folder, tmp_path):
    @cute.jit
    def host(x, stream, int: cute.Int8, seed: cute.Uint64, *_):
        cute.kernel(lambda: None)().launch(grid=int, stream=stream)
        cute.kernel(lambda: None)().launch()
        return int * 0.5 * cute.Int32(seed >> 63)

    save(cute.compile(host, fake((2, 4)), make_fake_stream(), 1, 1, True), tmp_path, "f")
    source = """
        #include <stdio.h>
        #include "f.h"
        int main(void) {
            double half;
            if (f_launch((void *)16, (void *)9, 3, -1, 1, &half)) return 1;
            if (f_launch((void *)16, 0, 300, 0, 1, 0)) printf("%g %s", half, f_last_error());
        }
    """
    said = run(c_program(tmp_path, source, "f.o"), LD_LIBRARY_PATH=folder, FAKE_GPU0=90)
    assert "3 blocks, stream 9\nsm_90 on GPU 0, 1 blocks, stream 9\n1.5 " in said
    assert "is 300, which does not fit in Int8" in said


def test_each_tensors_gpu_gets_its_own_code_and_the_current_stream(folder):
    script = """if True:
        import os, cute, numpy as np, tvm_ffi
        from tests.fake_gpu import OnGpu
        function, x = cute.export.load(".", "gpu"), np.zeros(70, np.float32)
        function(OnGpu(x, 0))
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:1"), 5):
            function(OnGpu(x, 1))
    """
    said = python(script, cwd=folder, LD_LIBRARY_PATH=folder, FAKE_GPU0=80, FAKE_GPU1=90)
    assert said == "sm_80 on GPU 0, 3 blocks, stream 0\nsm_90 on GPU 1, 3 blocks, stream 5\n"


def test_the_wrong_gpu_is_refused_by_load(gpu, tmp_path):
    save(for_gpus("sm_80"), tmp_path, "f")
    with refused(cute.ArchitectureError, "is for sm_80", "has sm_90"):
        load(tmp_path, "f")


@pytest.mark.skipif(driver.has_gpu(), reason="this machine has a driver")
def test_without_a_driver_a_bundle_loads_and_a_call_says_why_not(folder):
    function = load(folder, "gpu")
    with refused(cute.DriverError, "CUDA driver", at="function("):
        function(zeros())


def test_a_call_from_c_through_tvm_ffi_needs_no_python(folder, tmp_path):
    source = """
        #include <stdio.h>
        #include <tvm/ffi/c_api.h>
        int __tvm_ffi_by48(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);
        int main(void) {
            float x[3] = {0};
            int64_t shape = 2;
            DLTensor tensor = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &shape, 0, sizeof *x};
            TVMFFIAny result = {0}, arguments[] = {
                {.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensor},
                {.type_index = kTVMFFIFloat, .v_float64 = 0.5}};
            TVMFFIObjectHandle function, error;
            if (TVMFFIFunctionCreate(0, __tvm_ffi_by48, 0, &function)) return 1;
            if (TVMFFIFunctionCall(function, arguments, 2, &result)) return 1;
            if (!TVMFFIFunctionCall(function, arguments, 1, &result)) return 1;
            TVMFFIErrorMoveFromRaised(&error);
            TVMFFIErrorCell *cell = (void *)((char *)error + sizeof(TVMFFIObject));
            printf("%g %g %g %s", x[0], x[1], x[2], cell->kind.data);
        }
    """
    home = Path(tvm_ffi.__file__).parent
    flags = f"-I{home}/include", folder / "by48.so", f"-L{home}/lib", "-ltvm_ffi"
    said = run(c_program(tmp_path, source, *flags), LD_LIBRARY_PATH=f"{folder}:{home}/lib")
    assert said == "0 24 24 cute.ArgumentError"


def build_and_run_the_example(function, folder):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
    if not cmake:
        pytest.skip("needs CMake")
    export = "export", f"{EXAMPLE}/gemm.py:{function}", "--name", "gemm", "-o", folder
    python("import cute.cli; sys.exit(cute.cli.main())", *export)
    run(cmake, "-S", EXAMPLE, "-B", folder / "build", f"-DBUNDLE={folder}")
    run(cmake, "--build", folder / "build")
    return run(folder / "build/run_gemm")


def test_the_c_example_on_the_cpu(tmp_path):
    assert "elements are right" in build_and_run_the_example("for_cpu", tmp_path)


@pytest.mark.gpu
def test_the_examples_on_a_gpu(tmp_path):
    assert "elements are right" in build_and_run_the_example("for_gpu", tmp_path)
    pytest.importorskip("cuda.bindings")
    said = run(sys.executable, EXAMPLE / "launch_cubin.py", tmp_path / "gemm.json")
    assert "elements are right" in said


@pytest.mark.gpu
def test_a_bundle_launches_on_torchs_current_stream(folder):
    x = torch.zeros(100, device="cuda")
    for function in (load(folder, "gpu"), tvm_ffi.load_module(folder / "gpu.so")["gpu"]):
        function(x, 1.0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function(x, 2.0)
        assert x.sum() == 100
        graph.replay()
        assert x.sum() == 200


def test_a_function_of_fake_tensors_can_be_exported_for_the_cpu(tmp_path):
    save(for_gpus("sm_90a"), tmp_path, "f", device="cpu")
    load(tmp_path, "f")(x := np.zeros(40, np.float32), 3)
    assert x.tolist() == [3] * 40
