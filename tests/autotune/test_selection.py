"""The decorator: which candidate wins, what is refused, and how calls find the winner."""

import ctypes
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cute
from cute.autotune import TunedFunction, devices
from cute.runtime import from_dlpack
from tests.autotune.support import THREADS, arrays, double, tuned, twice, verdicts
from tests.fake_gpu import OnGpu
from tests.helpers import fake, refused


def test_the_fastest_right_candidate_wins():
    function = tuned("dawdles", "works", "errs", "hoards", "strays", "misindexes")
    x, y = arrays()
    with pytest.warns(UserWarning, match=r"(?s)1 wrong, as with how='errs'.*1 failed"):
        function(x, y)
    report = function.tune(x, y)
    assert np.array_equal(y, 2 * x) and report.best == {"how": "works"}
    assert verdicts(report) == [None, None, "wrong", "unfit", "failed", "failed"]
    lines = str(report).splitlines()
    assert lines[0] == "On the CPU:" and lines[1].endswith("us  how='works'")
    assert "y[0] is 3.0, but the reference gives 2.0" in lines[3]
    assert "400,000 bytes" in lines[4] and "out of bounds" in lines[5] and "support.py" in lines[6]


def test_one_error_gives_each_kind_of_failure():
    candidates = [{"threads": 33}, {"threads": 2048}, {"how": "hoards"}, {"how": "errs"}]
    function = cute.autotune(candidates, reference=twice)(double)
    x, y = arrays()
    phrases = "whole warps", "LaunchError", "shared memory", "100 of 100 elements differ"
    with refused(cute.ArgumentError, *phrases, at="function(x, y)"):
        function(x, y)
    assert not y.any()


def test_mistakes_in_python_are_raised():
    with pytest.raises(NameError) as caught:
        tuned("works", "misspells")(*arrays())
    assert "how='misspells'" in caught.value.__notes__[-1]
    with pytest.raises(ZeroDivisionError):
        tuned("works", reference=lambda x, y: 1 // 0)(*arrays())


def test_each_shape_is_tuned_once_and_later_calls_hit_the_call_cache(searches, monkeypatch):
    function = tuned("works")
    for size in (100, 50, 100):
        function(*arrays(size))
    assert len(searches) == 2
    monkeypatch.setattr(TunedFunction, "_call_slow", None)
    x, y = arrays(50)
    function(x, y)
    assert np.array_equal(y, 2 * x)


def test_a_key_replaces_the_shapes(searches):
    function = tuned("works", key=lambda x, y: len(x) // 64)
    for size, count in {0: 1, 10: 2, 60: 2, 70: 3}.items():
        x, y = arrays(size)
        function(x, y=y)
        assert np.array_equal(y, 2 * x) and len(searches) == count
    with refused(cute.ArgumentError, "the tuning key holds"):
        tuned("works", key=lambda x, y: x)(x, y)
    with refused(cute.ArgumentError, "`key` cannot take", "(x, y)"):
        tuned("works", key=lambda x: len(x))(x, y)


def test_methods_wrapped_arrays_tuples_and_scalars(searches):
    class Affine:
        gain = 2

        @cute.autotune(
            {"step": [1, 2]},
            reference=lambda self, pair, shift: pair[0] * self.gain + shift,
            executor=THREADS,
        )
        @cute.jit
        def __call__(self, pair, step: cute.Constexpr, shift):
            for i in range(0, cute.size(pair[0]), step):
                for j in cute.range_constexpr(step):
                    pair[1][i + j] = pair[0][i + j] * self.gain + shift

    affine, x, y = Affine(), torch.arange(8.0), torch.zeros(8)
    pair = x, from_dlpack(y, assumed_align=32)
    for affine.gain, shift, count in [(2, 1.0, 1), (2, 5.0, 1), (3, 5.0, 2)]:
        affine(pair, shift)
        assert torch.equal(y, x * affine.gain + shift) and len(searches) == count
    assert verdicts(affine.__call__.tune(pair, shift=0.0)) == [None, None]


@pytest.mark.slow
def test_threads_share_one_search(searches):
    function, pairs = tuned("works"), [arrays() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(function, *zip(*pairs, strict=True)))
    assert len(searches) == 1 and all(np.array_equal(y, 2 * x) for x, y in pairs)


def test_an_interrupt_leaves_nothing_behind(folder, monkeypatch):
    def interrupted(self, run):
        run()
        raise KeyboardInterrupt

    function, (x, y) = tuned("adds"), arrays()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(devices.Cpu, "seconds", interrupted)
        function(x, y)
    assert not y.any() and not folder.exists()
    function(x, y)
    assert np.array_equal(y, 2 * x)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    stream.isatty = lambda: is_terminal
    tuned("works")(*arrays())
    assert "Timing" in stream.getvalue() if is_terminal else not stream.getvalue()


@pytest.mark.parametrize(
    ("candidates", "options", "phrase"),
    [
        ([], {}, "no candidates"),
        ({"how": "works"}, {}, "no candidates"),
        (double, {}, "no candidates"),
        ({"tile": [1]}, {}, "not a parameter of double"),
        ({"x": [1]}, {}, "x: cute.Constexpr"),
        ({"threads": [32]}, {"key": ["n"]}, "`key` is ['n']"),
        ({"threads": [32]}, {"rtol": float("nan")}, "`rtol` is nan"),
        ({"threads": [32]}, {"executor": ThreadPoolExecutor}, "an instance"),
    ],
)
def test_bad_settings(candidates, options, phrase):
    with refused(cute.ArgumentError, phrase, at="cute.autotune"):
        cute.autotune(candidates, **options)(double)


def test_bad_calls():
    function, (x, y) = tuned("works"), arrays()
    with refused(cute.ArgumentError, "not a @cute.jit"):
        cute.autotune({"y": [1]})(twice)
    with refused(cute.ArgumentError, "double.function"):
        function(x, y, how="works")
    with refused(cute.ArgumentError, "real arrays"):
        function(fake((4,)), fake((4,)))
    with refused(cute.ArgumentError, "nothing to check"):
        tuned("idles")(x, y)

    @cute.jit
    def outer(x, y):
        function(x, y)

    with refused(cute.TraceError, "double.function", at="function(x, y)"):
        outer(x, y)


def test_a_gpu_is_timed_by_its_events_with_a_cold_cache(gpu, monkeypatch):
    memory, flushes, capturing = {}, [], []

    def allocate(address, size):
        block = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(block)
        memory[address._obj.value] = block

    def copy(to, source, size, stream=None):
        ctypes.memmove(to.value, source.value, size.value)

    monkeypatch.setitem(sys.modules, "torch", None)
    vars(gpu.library).update(
        dict.fromkeys(["cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemcpyDtoDAsync_v2"], copy),
        cuMemAlloc_v2=allocate,
        cuMemFree_v2=lambda address: memory.pop(address.value),
        cuMemsetD8Async=lambda address, byte, size, stream: flushes.append(size.value),
        cuStreamIsCapturing=lambda stream, status: setattr(status._obj, "value", len(capturing)),
    )
    function = tuned("dawdles", "works", reference=None)
    report = function.tune(*(OnGpu(each, 1) for each in arrays()))
    assert (report.device, report.best) == ("Fake", {"how": "works"})
    assert [round(each.microseconds) for each in report.trials] == [1400, 7]
    assert len(flushes) >= 10 and min(flushes) > 2**20
    assert {each.device for each in gpu.launches} == {1}
    assert not (memory or gpu.alive or gpu.contexts)
    assert gpu.loads - gpu.unloads == 1 < gpu.loads  # Only the winner stays loaded.
    capturing.append(True)
    with refused(cute.ArgumentError, "before the capture"):
        function(*map(OnGpu, arrays(5)))


@pytest.mark.gpu
def test_on_a_gpu():
    function = tuned("dawdles", "works", "errs", "hoards", "strays", "skips", executor=None)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(1 << 18, device="cuda", dtype=torch.bfloat16)
        y = 2 * x
        with pytest.warns(UserWarning, match="3 wrong"):
            report = function.tune(x, y)
        assert verdicts(report) == [None, None, "wrong", "unfit", "wrong", "wrong"]
        assert report.best == {"how": "works"} and report.device == torch.cuda.get_device_name()
        assert 1 < report.trials[1].microseconds < 100
        tuned("adds", reference=lambda x, y: y + 2 * x)(x, y)
        assert torch.equal(y, 4 * x)
