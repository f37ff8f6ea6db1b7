import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tvm_ffi

import cute
from cute.runtime import from_dlpack, streams
from cute.testing import JitArguments, assert_, benchmark, convert, get_workspace_count
from tests.fake_gpu import OnGpu
from tests.helpers import refused
from tests.language.case import launching


@cute.kernel
def count_call(x):
    x[0] += 1


@pytest.fixture
def counter():
    """A new one for each test, because compiled code stays linked to the driver that it met."""
    return cute.jit(lambda x, stream=None: count_call(x).launch(stream=stream))


class Stream:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


@pytest.fixture
def fake(gpu, monkeypatch):
    """The fake driver's streams must not reach a real GPU through torch."""
    monkeypatch.setattr(streams, "_torch_cuda", lambda: None)
    yield gpu
    assert not gpu.alive and not gpu.contexts


@pytest.mark.parametrize("use_cuda_graphs", [False, True])
def test_workspaces_rotate_through_the_warm_up_and_the_timed_calls(
    counter, device, use_cuda_graphs
):
    arrays = list(torch.zeros(3, 1, device=device))
    made = (JitArguments(x=array) for array in arrays[1:])
    microseconds = benchmark(
        counter,
        warmup_iterations=2,
        iterations=6,
        kernel_arguments=JitArguments(arrays[0]),
        workspace_generator=made.__next__,
        workspace_count=3,
        use_cuda_graphs=use_cuda_graphs,
    )
    assert [array.item() for array in arrays] == [3, 3, 2] and microseconds > 0


def test_the_cpu_is_timed_by_the_clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)

    def work(x):
        clock.now += 0.25

    assert benchmark(work, kernel_arguments=JitArguments(np.zeros(1))) == 250_000


@pytest.mark.gpu
@pytest.mark.parametrize("use_cuda_graphs", [False, True])
@pytest.mark.parametrize("how", ["default", "current", "named", "argument"])
def test_the_gpu_is_timed_on_the_stream_that_works(how, use_cuda_graphs):
    @cute.kernel
    def slow(x):
        for i in range(100_000):
            x[i % cute.size(x)] += 1

    @cute.jit
    def host(x, stream=None):
        slow(x).launch(stream=stream)

    x, side = torch.zeros(3, device="cuda"), torch.cuda.Stream()
    arguments = JitArguments(x, *[side] * (how == "argument"))
    host(*arguments.args)
    torch.cuda.synchronize()
    start = time.perf_counter()
    host(*arguments.args)
    torch.cuda.synchronize()
    expected = (time.perf_counter() - start) * 1e6
    with torch.cuda.stream(side if how == "current" else None):
        found = benchmark(
            host,
            warmup_iterations=1,
            iterations=5,
            stream=side if how == "named" else None,
            kernel_arguments=arguments,
            use_cuda_graphs=use_cuda_graphs,
        )
    assert expected / 3 < found < expected * 3 and x.sum().item() == 800_000


@pytest.mark.parametrize("use_cuda_graphs", [False, True])
@pytest.mark.parametrize("how", ["default", "current", "named", "argument"])
def test_events_are_recorded_on_the_stream_of_the_launches(counter, fake, how, use_cuda_graphs):
    arguments = [OnGpu(np.zeros(1), device=1), *[Stream(77)] * (how == "argument")]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 77 if how == "current" else 0):
        microseconds = benchmark(
            counter,
            iterations=20,
            stream=Stream(77) if how == "named" else None,
            kernel_arguments=JitArguments(*arguments),
            use_cuda_graphs=use_cuda_graphs,
        )
    assert microseconds == pytest.approx(fake.LAUNCH_MICROSECONDS) and len(fake.launches) == 30
    ((device, stream),) = {(launch.device, launch.stream) for launch in fake.launches}
    is_its_own = use_cuda_graphs and how in ("default", "current")
    assert device == 1 and (stream >= 1000 if is_its_own else stream == 77 * (how != "default"))


def test_timing_a_function_of_no_arguments():
    calls = []
    assert benchmark(lambda: calls.append(1), warmup_iterations=1, iterations=2) >= 0
    assert len(calls) == 3


def test_mistakes_in_timing(counter, fake):
    x = OnGpu(np.zeros(1))
    one = {"kernel_arguments": JitArguments(x)}
    for phrase, options in {
        "iterations cannot be 0": {**one, "iterations": 0},
        "to make 2 sets": {**one, "workspace_count": 2},
        "expected a JitArguments": {"workspace_generator": lambda: (x,)},
        "0x5, 0x6": {"kernel_arguments": JitArguments(x, Stream(5)), "stream": 6},
        "is not a stream": {**one, "stream": "main"},
        "default stream": {**one, "stream": 0, "use_cuda_graphs": True},
        "GPUs [0, 1]": {"kernel_arguments": JitArguments(x, OnGpu(np.zeros(1), 1))},
    }.items():
        with refused(cute.ArgumentError, phrase):
            benchmark(counter, **options)
    with refused(cute.ArgumentError, "cannot time None"):
        benchmark(None, **one)
    with refused(cute.ArgumentError, "graph is empty"):
        benchmark(lambda x: counter(x, Stream(5)), **one, use_cuda_graphs=True)
    with pytest.raises(ZeroDivisionError):
        benchmark(lambda x: 1 / 0, **one, warmup_iterations=0, use_cuda_graphs=True)


def test_workspaces_fill_l2_three_times_but_none_is_unused(fake):
    assert [get_workspace_count(size, 10, 100) for size in (1, 2**18, 2**30)] == [110, 13, 1]
    with refused(cute.ArgumentError, "one_workspace_bytes cannot be 0"):
        get_workspace_count(0, 1, 1)


def test_assert():
    def plain_helper(value):
        assert_(value > 0, "x {0} must be positive")

    @cute.kernel
    def check(x):
        plain_helper(x[0])

    launching(check, 1)(np.ones(1))
    with refused(cute.RunTimeCheckError, "x {0} must be positive", at="assert_(value"):
        launching(check, 1)(np.zeros(1))
    with refused(cute.RunTimeCheckError, "x {0} must be positive"):
        plain_helper(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_convert(device, dtype):
    src = (torch.randn(7, 40, 3, device=device) * 20).clamp(-100, 100).permute(2, 0, 1)
    dst = torch.zeros(3, 7, 40, device=device).to(dtype)
    convert(from_dlpack(src), dst)
    assert torch.equal(dst.float(), src.to(dtype).float())


@pytest.mark.parametrize("shape", [(), (0, 3), (300,)])
def test_convert_at_the_edges(checked, shape):
    dst = np.zeros(shape, np.int32)
    convert(np.full(shape, 2.5), dst)
    assert np.array_equal(dst, np.full(shape, 2))


def test_convert_between_views_with_gaps(checked):
    src, dst = np.arange(-3, 9, dtype=np.int16).reshape(3, 4), np.zeros((6, 8), bool)
    convert(src[::-1], dst[::-2, ::2])
    assert np.array_equal(dst[1::2, ::2], src != 0) and dst.sum() == 11


def test_convert_to_four_bits_and_back(device):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6], device=device).repeat(60, 1)
    packed, back = torch.zeros(60, 5, dtype=torch.uint8, device=device), torch.zeros_like(values)
    convert(values, packed.view(torch.float4_e2m1fn_x2))
    assert packed.tolist() == [[0x10, 0x32, 0x54, 0x76, 0xF9]] * 60
    convert(packed.view(torch.float4_e2m1fn_x2), back)
    assert torch.equal(back, values)


def test_mistakes_in_converting():
    x = np.zeros((2, 3), np.float32)
    with refused(cute.ArgumentError, "(2, 3)", "(3, 2)"):
        convert(x, np.zeros((3, 2)))
    with refused(cute.ArgumentError, "shares memory"):
        convert(x, x.view(np.int32)[::-1])
