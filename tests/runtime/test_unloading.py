"""When a CUBIN is unloaded, and which drivers can load one."""

import gc

import numpy as np
import pytest

import cute
from cute.runtime import driver, streams, unloading
from tests.export.support import fill
from tests.fake_gpu import OnGpu
from tests.helpers import refused

X = OnGpu(np.zeros(4, np.float32))


@pytest.fixture
def other(gpu):
    """A function whose calls are the occasions for unloading."""
    gc.collect()
    unloading.retired.clear()
    return cute.compile(fill, X)


def test_a_freed_function_is_unloaded_by_a_later_call(gpu, other):
    function = cute.compile(fill, X)
    native = function.tvm_ffi
    function(X)
    del function
    gc.collect()
    other(X)
    assert (gpu.loads, gpu.unloads) == (2, 0)
    del native
    other(X)
    assert gpu.unloads == 1 and not unloading.retired and not gpu.contexts


def test_a_graph_keeps_its_cubin_and_a_capture_is_not_disturbed(gpu, other):
    captured, plain = cute.compile(fill, X), cute.compile(fill, X)
    plain(X)
    plain.unload()
    with streams.using(0, 5), streams.captured(5, lambda: captured(X)):
        assert gpu.unloads == 0
        captured.unload()
        other(X)
        assert gpu.unloads == 1
    other(X)
    assert gpu.unloads == 2


def test_a_driver_that_is_too_old_says_so_at_the_first_call(gpu, monkeypatch):
    gpu.version = 12080
    monkeypatch.setenv("CUTE_CUDA_VERSION", "13")
    with refused(cute.DriverError, "too old", "CUDA 12.8", "CUTE_CUDA_VERSION=12"):
        cute.compile(fill, X)(X)
    monkeypatch.setenv("CUTE_CUDA_VERSION", "11")
    with refused(cute.ToolchainError, "12 or 13"):
        cute.compile(fill, X)(X)
    assert not gpu.loads


def test_a_driver_for_cuda_12_gets_code_from_its_ptxas(gpu, monkeypatch):
    gpu.version = 12020
    monkeypatch.setattr(driver, "version", lambda: gpu.version)
    cute.compile(fill, X)(X)
    assert len(gpu.launches) == 1


@pytest.mark.gpu
def test_a_real_graph_outlives_its_function():
    import torch

    x, other = torch.zeros(100, device="cuda"), cute.jit(fill.__wrapped__)
    function = cute.compile(fill, x, 1.0, 3)
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function(x, 2.0)
    del function
    gc.collect()
    other(x)
    assert unloading.retired
    graph.replay()
    assert x.sum() == 600
