"""The stream and the device of a call, CUDA graphs, and calls that must leave CUDA alone."""

import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.frontend import tracing
from cute.runtime import driver, make_ptr, streams
from cute.utils import hardware
from tests.export.support import needs_cc
from tests.fake_gpu import OnGpu


@cute.kernel
def increment_kernel(x):
    x[0] += 1.0


@cute.jit
def increment(pointer):
    increment_kernel(cute.make_tensor(pointer, cute.make_layout(1))).launch()


@cute.kernel
def ones_kernel(x):
    tile.store(x, tile.full((32,), 1.0, cute.Float32), 0)


@pytest.fixture
def torch_stream(gpu, monkeypatch):
    """Makes torch's current stream 70 on GPU 0, and 71 on GPU 1."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=70 + index)
    )


def test_a_call_with_no_torch_tensor_uses_torchs_stream(gpu, torch_stream):
    pointer, array = make_ptr(cute.Float32, 4096), np.zeros(4, np.float32)
    idle = cute.kernel(lambda: None)
    for function, arguments, stream in [
        (cute.jit(increment.__wrapped__), [pointer], 70),
        (cute.jit(lambda: idle().launch()), [], 70),
        (cute.jit(lambda x: increment_kernel(x).launch()), [OnGpu(array, 1)], 71),
    ]:
        for each in (function, cute.compile(function, *arguments)):
            gpu.launches.clear()
            each(*arguments), each(*arguments)
            assert [launch.stream for launch in gpu.launches] == [stream] * 2
    assert streams.of_tvm_ffi(0) == 0


def test_pointers_follow_the_current_gpu_and_a_stream_that_tvm_ffi_was_given(gpu, torch_stream):
    compiled = cute.compile(increment, pointer := make_ptr(cute.Float32, 4096))
    with streams.for_tvm_ffi(0, 5):
        compiled(pointer)
    with driver.using_device(1):
        compiled(pointer)
    assert [(each.device, each.stream) for each in gpu.launches] == [(0, 5), (1, 71)]


def test_pointers_follow_cupys_stream(gpu, monkeypatch):
    cuda = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=9))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    cute.compile(increment, pointer := make_ptr(cute.Float32, 4096))(pointer)
    assert gpu.launches[0].stream == 9


@needs_cc
def test_a_loaded_function_of_pointers_uses_torchs_stream(gpu, torch_stream, tmp_path):
    cute.export.save(
        cute.compile(increment, pointer := make_ptr(cute.Float32, 4096)), tmp_path, "f"
    )
    loaded, seen = cute.export.load(tmp_path, "f"), []
    loaded.tvm_ffi = lambda _: seen.append(streams.of_tvm_ffi(0))  # It would find the real driver.
    loaded(pointer)
    assert seen == [70]


def test_a_call_with_cpu_arrays_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: pytest.fail("CUDA was started"))

    @cute.jit
    def host(x):
        ones_kernel(x).launch(block=32, persistent=True)
        return cute.utils.HardwareInfo().get_max_active_clusters(2)

    assert host(x := np.zeros(32, np.float32)) == 66 and x.all()


def test_a_persistent_launch_fills_the_gpu_of_its_arrays(gpu, monkeypatch):
    monkeypatch.setattr(driver, "device", cache(lambda index: driver.Device("", 90, 10 + index, 1)))
    host = cute.jit(lambda x: ones_kernel(x).launch(grid=1 << 20, block=1024, persistent=True))
    host(OnGpu(np.zeros(32, np.float32), 1))
    assert gpu.launches[0].grid[0] % 11 == 0


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["jit", "compiled", "loaded"])
def test_a_graph_captures_a_call_with_only_pointers(way, tmp_path):
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    pointer = make_ptr(cute.Float32, x.data_ptr())
    function = cute.jit(increment.__wrapped__) if way == "jit" else cute.compile(increment, pointer)
    if way == "loaded":
        cute.export.save(function, tmp_path, "increment")
        function = cute.export.load(tmp_path, "increment")
    with torch.cuda.graph(graph):
        function(pointer), function(pointer)
    assert x.item() == 0
    graph.replay(), graph.replay()
    assert x.item() == 4


def test_a_compile_relaxes_the_capture_mode_and_restores_it(monkeypatch):
    class Driver:
        mode = 0

        def cuThreadExchangeStreamCaptureMode(self, given):
            self.mode, given._obj.value = given._obj.value, self.mode
            return 0

    cuda, seen, original = Driver(), [], tracing.trace
    driver.version()
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(driver, "_without_starting", lambda: cuda)
    monkeypatch.setattr(
        tracing, "trace", lambda *a, **k: seen.append(cuda.mode) or original(*a, **k)
    )
    assert cute.jit(lambda x: x[0] + 1)(np.ones(1)) == 2
    assert seen == [2] and cuda.mode == 0


@pytest.mark.gpu
def test_garbage_that_a_compile_frees_does_not_break_a_capture(monkeypatch):
    x, (old, graph) = torch.zeros(1, device="cuda"), (torch.cuda.CUDAGraph() for _ in range(2))
    with torch.cuda.graph(old):
        x += 100
    garbage, original, old = [old], tracing.trace, None
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(tracing, "trace", lambda *a, **k: garbage.clear() or original(*a, **k))
    with torch.cuda.graph(graph):
        cute.jit(increment.__wrapped__)(make_ptr(cute.Float32, x.data_ptr()))
    graph.replay()
    assert x.item() == 1 and not garbage


@pytest.mark.gpu
def test_the_hardware_can_be_first_asked_about_during_a_capture():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    driver.device.cache_clear(), hardware._active_clusters.cache_clear()
    x, graph = torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()

    @cute.jit
    def host(x):
        ones_kernel(x).launch(grid=2, block=32, cluster=2, persistent=True)

    with torch.cuda.graph(graph):
        x.zero_()
        assert cute.utils.HardwareInfo().get_max_active_clusters(4) > 0
        host(x)
    assert not x.any()
    graph.replay()
    assert x.all()


@pytest.mark.gpu
def test_repeated_calls_on_a_gpu_bump_versions_and_refuse_freed_storage():
    x = torch.zeros(4096, device="cuda")[1024:1028]
    host = cute.jit(lambda x: increment_kernel(x).launch())
    functions = host, cute.compile(host, x)
    for function in functions * 2:
        function(x)
    assert (x._version, x[0].item()) == (4, 4)
    x.untyped_storage().resize_(0)
    for function in functions:
        with pytest.raises(cute.ArgumentError, match="has no memory"):
            function(x)
