"""The native host function, against a driver that only records what it is asked."""

import ctypes
import sys

import numpy as np
import pytest
import tvm_ffi

import cute
from cute.kernels.thread_gemms import Access, Variant, compile_variant
from cute.runtime import driver, from_dlpack, make_fake_stream, make_fake_tensor
from tests.fake_gpu import OnGpu
from tests.helpers import compile_kernel, fake, refused


@cute.kernel
def scale(x, factor):
    x[cute.arch.block_idx()[0]] *= factor


def make_host():
    @cute.jit
    def host(x, factor: cute.Float32 = 2.0):
        scale(x, factor).launch(grid=cute.size(x), block=(8, 4))

    return host


def array(*shape, dtype=np.float32, device=0):
    buffer = np.zeros(cute.size(shape) + 64, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return OnGpu(buffer[start : start + cute.size(shape)].reshape(shape), device)


def test_a_launch_gets_its_sizes_and_parameters(gpu):
    kinds = (ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32, ctypes.c_int64, ctypes.c_float)
    gpu.read_parameters = lambda at: [
        kind.from_address(at[i]).value for i, kind in enumerate(kinds)
    ]
    x, host = array(6, 20), make_host()
    host(OnGpu(x.array[:, :8]), 1.5)
    host(array(3, 5))
    first, second = gpu.launches
    assert (first.name, first.grid, first.block) == ("scale_0", (48, 1, 1), (8, 4, 1))
    assert first.parameters == [x.array.ctypes.data, 6, 8, 20, 1.5]
    assert second.parameters[1:] == [3, 5, 5, 2.0]
    assert gpu.loads == 1


def test_an_empty_grid_launches_nothing(gpu):
    host = make_host()
    host(array(0))
    host(array(1))
    assert [launch.grid for launch in gpu.launches] == [(1, 1, 1)]


@pytest.mark.parametrize("current", [[], [0], [1]])
def test_the_tensors_device_is_current_only_during_the_call(gpu, current):
    gpu.contexts[:] = current
    make_host()(array(4, device=1))
    assert (gpu.launches[0].device, gpu.contexts) == (1, current)


def test_a_driver_failure_is_explained_and_restores_the_context(gpu):
    gpu.launch_status = 719
    with refused(cute.DriverError, "launch scale_0", "made-up failure", "719"):
        make_host()(array(4, device=1))
    assert gpu.contexts == []


def test_streams(gpu):
    @cute.jit
    def host(x, stream):
        scale(x, 2.0).launch(stream=stream)

    x, stream = array(4), type("Stream", (), {"__cuda_stream__": lambda self: (0, 0x70)})()
    cute.compile(host, x, make_fake_stream())(x, stream)
    host(x, stream)
    implicit = cute.compile(host, x, make_fake_stream(use_tvm_ffi_env_stream=True))
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), 0x90):
        implicit.tvm_ffi(tvm_ffi.from_dlpack(x))
    implicit(x)
    assert [launch.stream for launch in gpu.launches] == [0x70, 0x70, 0x90, 0]


@pytest.mark.parametrize(
    ("argument", "kind", "phrases"),
    [
        (lambda: 3, cute.ArgumentError, ["`x` of host must be a tensor"]),
        (lambda: array(4, 8, dtype=np.int16), cute.ArgumentError, ["Float32, but holds Int16"]),
        (lambda: array(32), cute.ArgumentError, ["2 dimensions, but has 1"]),
        (lambda: array(5, 8), cute.ArgumentError, ["(4,8):(8,1), but has (5,8):(8,1)"]),
        (lambda: OnGpu(array(4, 20).array[:, :8]), cute.ArgumentError, ["has (4,8):(20,1)"]),
        (lambda: OnGpu(array(33).array[1:].reshape(4, 8)), cute.AlignmentError, ["4 bytes past"]),
    ],
)
def test_a_wrong_tensor_is_refused_on_every_call(gpu, argument, kind, phrases):
    compiled = cute.compile(make_host(), from_dlpack(array(4, 8), assumed_align=16))
    for _ in range(2):
        with refused(kind, *phrases, at="compiled("):
            compiled(argument(), 1.0)
    assert not gpu.launches


def test_the_arrays_decide_where_a_function_runs(gpu):
    compiled = compile_kernel(lambda a, b: b.fill(1), *[fake((4,), cute.Float32)] * 2, block=1)
    a, b = array(4), array(4)
    compiled(a, b)
    assert (len(gpu.launches), b.array.sum()) == (1, 0)
    compiled(a.array, b.array)
    assert (len(gpu.launches), b.array.sum()) == (1, 4)
    with refused(cute.ArgumentError, "CUDA GPU", "CPU", at="compiled("):
        compiled(a, b.array)


def test_wrong_scalars_and_counts_are_refused(gpu):
    compiled = compile_kernel(lambda n: None, cute.Int16(1))
    with refused(cute.ArgumentError, "70000", "Int16"):
        compiled(70000)
    with refused(cute.ArgumentError, "must be an integer"):
        compiled(1.5)
    with refused(cute.ArgumentError):
        compiled(1 << 70)
    with refused(cute.ArgumentError, "takes 1 arguments", "given 2"):
        compiled.tvm_ffi(1, 2)


def test_shared_and_divisible_extents_are_checked(gpu):
    n = cute.sym_int(divisibility=4)
    compiled = compile_kernel(
        lambda a, b: None, fake((n,), cute.Float32), fake((2, n), cute.Float32)
    )
    compiled(array(8), array(2, 8))
    with refused(cute.ArgumentError, "extent 12", "has 8"):
        compiled(array(8), array(2, 12))
    with refused(cute.ArgumentError, "?{div=4}", "has (6):(1)"):
        compiled(array(6), array(2, 6))
    with refused(cute.ArgumentError, "must be compact", "(2,8):(16,1)"):
        compiled(array(8), OnGpu(array(2, 16).array[:, :8]))
    with refused(cute.ArgumentError, "device 1", "device 0"):
        compiled(array(8), array(2, 8, device=1))
    assert len(gpu.launches) == 1


def test_the_stride_of_a_mode_of_extent_one_decides_nothing(gpu):
    wanted = make_fake_tensor(cute.Float32, (cute.sym_int(), 8), (cute.sym_int(divisibility=4), 1))
    compile_kernel(lambda a: None, wanted)(OnGpu(array(3, 9).array[:1, :8]))
    assert len(gpu.launches) == 1


@pytest.mark.parametrize(
    ("sizes", "phrase"),
    [
        ((1, 70000, 32, 0), "grid (2, 70000, 1)"),
        ((-1, 1, 32, 0), "grid (-2, 1, 1)"),
        ((1, 1, 2048, 0), "block (2048, 1, 1)"),
        ((1, 1, 32, 300000), "smem=300000"),
    ],
)
def test_run_time_launch_sizes_are_checked(gpu, sizes, phrase):
    @cute.jit
    def host(x, y, threads, smem):
        cute.kernel(lambda: None)().launch(grid=(2 * x, y), block=threads, smem=smem, cluster=2)

    with refused(cute.LaunchError, phrase):
        host(*sizes)


def test_a_kernels_checks_on_its_arguments_are_made_before_the_launch(gpu):
    def body(x, n):
        cute.zipped_divide(x, 8)
        if n > 5:
            assert n % 2 == 0, "100% {even} %s"
        if cute.arch.thread_idx()[0] > n:
            assert n < 0

    shape, stride = (cute.sym_int(), cute.sym_int()), (cute.sym_int(), 1)
    compiled = compile_kernel(body, make_fake_tensor(cute.Float32, shape, stride), 1)
    assert compiled.ptx.count("trap;") == 1
    compiled(array(16, 3), 3)
    compiled(array(4, 3), 6)
    with refused(cute.LayoutError, "composition of (6,3):(3,1)", "checked at"):
        compiled(array(6, 3), 6)
    with refused(cute.RunTimeCheckError, "100% {even} %s"):
        compiled(array(16, 3), 7)
    assert len(gpu.launches) == 2


def test_host_code_cannot_touch_gpu_memory(gpu):
    @cute.jit
    def peek(x):
        return x[0]

    with refused(cute.TraceError, "on the GPU", at="x[0]"):
        peek(array(4))


def test_gemm_derives_its_tma_descriptors(gpu):
    a, b, out = (array(*shape, dtype=np.float16) for shape in ((304, 72), (72, 520), (304, 520)))
    compile_variant(Variant("sm_90a", cute.Float16, True, (Access(1, 8),) * 3))(a, b, out, 132)
    addresses = [each.array.ctypes.data for each in (a, b, out)]
    assert gpu.tensor_maps == [
        (addresses[0], [72, 304], [144], [64, 128], 3),
        (addresses[1], [520, 72], [1040], [64, 32], 3),
        (addresses[2], [520, 304], [1040], [64, 64], 3),
    ]
    (launch,) = gpu.launches
    assert (launch.grid, launch.block) == ((2, 1, 6), (384, 1, 1))
    assert gpu.shared_limits == [(0, 232448)] and launch.shared > 48 * 1024


def test_a_native_call_runs_no_python():
    @cute.jit
    def twice(n):
        return 2 * n

    function, calls = cute.compile(twice, 1).tvm_ffi, []
    function(1)
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    try:
        result = function(21)
    finally:
        sys.setprofile(None)
    assert (result, calls) == (42, [])


@pytest.mark.skipif(driver.has_gpu(), reason="this machine has a driver")
def test_without_a_driver_compiling_works_and_calling_says_why_not():
    x = array(4)
    compiled = cute.compile(make_host(), x.array)
    assert compiled.arch == "sm_90a" and compiled.cubin
    with refused(cute.DriverError, "no CUDA driver", at="compiled(x)"):
        compiled(x)


def test_an_empty_grid_checks_nothing_of_its_kernel(gpu):
    @cute.kernel
    def first(x):
        assert x.shape[0] > 0

    cute.jit(lambda x: first(x).launch(grid=x.shape[0]))(array(0))
    assert not gpu.launches


def test_a_run_time_smem_size_is_not_truncated(gpu):
    with refused(cute.LaunchError, "smem"):
        cute.jit(lambda x, size: scale(x, 2.0).launch(smem=size))(array(4), 2**32 + 8)


@pytest.mark.parametrize(("blocks", "attributes"), [(8, []), (16, [(0, 1)])])
def test_a_kernel_opts_in_to_large_clusters_once(gpu, blocks, attributes):
    compiled = compile_kernel(lambda x: None, array(4), grid=16, cluster=blocks)
    compiled(array(4)), compiled(array(4))
    assert gpu.shared_limits == attributes


def test_the_shared_memory_limit_is_the_gpus_and_not_the_targets(gpu):
    gpu.shared_bytes = 99 * 1024
    compile_kernel(lambda x: None, array(4), arch="sm_80", smem=64 * 1024)(array(4))
    assert gpu.shared_limits == [(0, 99 * 1024)]


def test_an_error_that_the_driver_cannot_name(gpu):
    gpu.launch_status = 1234
    with refused(cute.DriverError, "unknown error (error 1234)"):
        make_host()(array(4))
