"""What programs do around their kernels. test_run.py runs this with the alias, on the CPU."""

import gc
import subprocess
import time

import cuda.bindings.driver as cuda
import cutlass
import cutlass.torch as helpers
import pytest
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_ptr
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.helpers import refused


@cute.kernel
def add_kernel(x, amount):
    x[cute.arch.thread_idx()[0]] += amount


@cute.jit
def add(x, amount=1.0, stream=None):
    add_kernel(x, amount).launch(block=cute.size(x), stream=stream)


def test_a_move_between_devices_is_a_copy():
    here = torch.zeros(4)
    there = here.cuda()
    assert there.cuda() is there and there.to("cuda") is there and here.cpu() is here
    assert (there + 1).is_cuda and torch.ones(1, device=there.device).is_cuda
    add(there, 1.0, cuda.CUstream(torch.cuda.Stream().cuda_stream))
    back = there.to("cpu")
    add(there, 1.0, helpers.current_stream())
    assert [x.sum().item() for x in (here, back, there)] == [0, 4, 8]
    assert not back.is_cuda and not here.copy_(there).is_cuda


def test_the_cpu_stands_for_a_hopper():
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    assert cutlass.CUDA_VERSION.major >= 13 and cutlass.dtype("BFloat16") is cutlass.BFloat16
    start, end = torch.cuda.Event(), torch.cuda.Event()
    start.record(), time.sleep(0.01), end.record()
    assert start.elapsed_time(end) >= 10
    with refused(cute.DriverError, "graph"):
        torch.cuda.CUDAGraph()


class Buffer:
    def __init__(self, pointer, count):
        self.pointer, self.count = pointer, count

    def __c_pointers__(self):
        return self.pointer.__c_pointers__()

    def __new_from_mlir_values__(self, values):
        return Buffer(self.pointer.__new_from_mlir_values__(values), self.count)


@cute.jit
def add_to_buffer(buffer):
    add(cute.make_tensor(buffer.pointer, buffer.count))


def buffer_of(x, count):
    return Buffer(make_ptr(cutlass.Float32, x.data_ptr()), count)


def test_an_object_passes_its_pointers_and_compiles_the_rest_in():
    x, y = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    compiled = cute.compile(add_to_buffer, buffer_of(x, 2))
    compiled(buffer_of(y, 2))
    add_to_buffer(buffer_of(x, 1)), add_to_buffer(buffer_of(x, 3))
    assert (x.tolist(), y.tolist()) == ([2, 1, 1, 0], [1, 1, 0, 0])
    with refused(cute.ArgumentError, "compile-time value"):
        compiled(buffer_of(y, 3))


def test_a_raw_pointer_reaches_only_live_memory_of_the_gpu():
    many = [torch.zeros(2, device="cuda") for _ in range(300)]
    add_to_buffer(buffer_of(many[-1], 2))
    assert many[-1].tolist() == [1, 1]
    stale, here = Buffer(from_dlpack(many[1]).iterator, 2), torch.zeros(2)
    add_to_buffer(stale)  # Unlike data_ptr(), this does not keep the memory alive.
    with refused(cute.MemoryAccessError):
        add_to_buffer(buffer_of(many[0], 3))
    many.clear()
    gc.collect()
    for buffer in (stale, buffer_of(here, 2)):
        with refused(cute.MemoryAccessError):
            add_to_buffer(buffer)


@pytest.mark.parametrize("name", ["Float16", "Uint8", "Float8E4M3FN", "Float4E2M1FN", "Int4"])
def test_a_tensor_like_a_matrix_holds_its_values(name):
    dtype = cutlass.dtype(name)
    matrix = helpers.matrix(2, 8, 6, True, dtype)
    assert matrix.shape == (8, 6, 2) and matrix.stride() == (1, 8, 48)
    assert len(matrix.float().unique()) == 4
    tensor, _ = helpers.cute_tensor_like(matrix, dtype, is_dynamic_layout=True, assumed_align=16)
    assert tensor.element_type is dtype and tensor.leading_dim == 0
    cute.testing.convert(tensor, result := torch.empty(8, 6, 2))
    assert torch.equal(result, matrix.float())


def test_invalid_input_is_refused():
    with refused(cute.ArgumentError, "another width"):
        from_dlpack(torch.zeros(4)).element_type = cutlass.Float16
    with refused(cute.ArgumentError, "does not go with"):
        helpers.matrix(1, 2, 2, True, cutlass.Int8, init_config=helpers.ScalarInitConfig(1))


def test_a_fake_torch_tensor_can_be_compiled_for():
    with FakeTensorMode():
        compiled = cute.compile(add, from_dlpack(torch.empty(3)).mark_layout_dynamic())
    compiled(x := torch.zeros(5))
    assert x.tolist() == [1] * 5


def test_benchmark_takes_a_tag_for_the_profiler():
    options = {"kernel_arguments": cutlass.testing.JitArguments(1e-3), "nvtx_tag": "sleep"}
    assert cutlass.testing.benchmark(time.sleep, iterations=1, **options) >= 1000


def test_tuning_skips_refused_configurations_and_finds_the_fastest():
    def prepare(pause):
        if pause is None:
            raise cutlass.testing.CantImplementError
        return lambda: time.sleep(pause)

    quick = {"warmup_iterations": 0, "iterations": 1}
    assert cutlass.testing.tune(prepare, {"pause": [0.1, None, 0]}, **quick) == {"pause": 0}
    with refused(cute.ArgumentError, "no choice"):
        cutlass.testing.tune(prepare, {"pause": [None]})

    @cutlass.testing.autotune_jit({"amount": [2.0]}, ["n"], **quick)
    @cute.jit
    def tuned(x, n, amount: cutlass.Constexpr = 1.0):
        add(x, amount)

    x, totals = torch.zeros(1), []
    for n in (1, 1, 2):
        tuned(x, n), totals.append(x.item())
    assert totals == [4, 6, 10]
    cute.compile(tuned, x, 1, amount=5.0)(x, 1)
    assert x.item() == 15


def test_an_exported_object_links_and_loads(tmp_path):
    x = torch.zeros(4, device="cuda")
    compiled = cute.compile(add, x, 1.0)
    compiled.export_to_c(tmp_path / "a.o", function_name="plus")
    subprocess.run(["cc", "-shared", "-o", "a.so", "a.o"], cwd=tmp_path, check=True)
    cute.runtime.load_module(tmp_path / "a.so", enable_tvm_ffi=True).plus(x, 3.0)
    assert x.tolist() == [3] * 4
    with refused(cute.ArgumentError, "no header"):
        compiled.export_to_c(tmp_path, file_name="a")


def test_an_array_that_is_put_on_the_gpu_is_copied():
    here = torch.zeros(4).numpy()
    add(there := torch.as_tensor(here, device="cuda"))
    assert (here.sum(), there.sum().item()) == (0, 4)


def test_the_default_device_can_be_the_gpu():
    with torch.device("cuda"):
        assert torch.zeros(1).is_cuda and not torch.zeros(1, device="cpu").is_cuda
    torch.set_default_device("cuda")
    try:
        assert torch.ones(1).is_cuda
    finally:
        torch.set_default_device(None)
    assert not torch.ones(1).is_cuda and torch.zeros(1, device="cuda").is_cuda
    assert torch.cuda.is_bf16_supported()


def test_options_of_decorators_calls_and_launches(capsys):
    @cute.jit(preprocessor=True)
    def host(x):
        print("traced")
        add_kernel(x, 1.0).launch(block=1, max_number_threads=[1, 1, 1], preferred_smem_carveout=50)

    x = torch.zeros(1, device="cuda")
    for no_cache in (False, False, True):
        host(x, no_cache=no_cache)
    assert x.item() == 3 and capsys.readouterr().out.count("traced") == 2
    assert ".entry" in cute.compile(host, x).__ptx__
    with refused(cutlass.DSLRuntimeError, "always rewritten"):
        cute.jit(preprocessor=False)
