"""C functions, and Python objects that are adapted to arguments."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import cute
from tests.helpers import compile_kernel, refused

DEVICE_CODE = """
target triple = "nvptx64-nvidia-cuda"
define float @scaled(ptr %at, i32 %factor) {
  %x = load float, ptr %at
  %wide = sitofp i32 %factor to float
  %product = fmul float %x, %wide
  ret float %product
}
"""


def test_host_code_calls_c():
    scale = cute.ffi(
        name="ldexp",
        params_types=[cute.Float64, cute.Int32],
        return_type=cute.Float64,
        source="libm.so.6",
    )
    clear = cute.ffi(name="memset", params_types=[cute.Pointer, cute.Int32, cute.Uint64])

    @cute.jit
    def host(x, n):
        clear(x.iterator + 1, 0, 8)
        return scale(x[0], -n)

    x = np.full(4, 12, np.float32)
    assert host(x, 3) == 1.5 and x.tolist() == [12, 0, 0, 12]


@pytest.fixture
def linked(tmp_path):
    (file := tmp_path / 'my "code".ll').write_text(DEVICE_CODE)
    scaled = cute.ffi(
        name="scaled",
        params_types=[cute.Pointer, cute.Int32],
        return_type=cute.Float32,
        source=file,
    )
    root = cute.ffi(name="__nv_cbrtf", params_types=[cute.Float32], return_type=cute.Float32)

    def body(x):
        shared = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, 1)
        shared[0] = root(x[1])
        x[0], x[1] = scaled(x.iterator, -2), scaled(shared.iterator, 5)

    return file, lambda: compile_kernel(body, torch.zeros(2), block=1)


def test_a_kernel_links_bitcode(linked):
    compiled = linked[1]()
    assert compiled.cubin and ".extern .func" not in compiled.ptx
    with refused(cute.TraceError, "the CPU cannot run __nv_cbrtf", at="root("):
        compiled(torch.zeros(2))


@pytest.mark.gpu
def test_linked_code_runs(linked):
    linked[1]()(x := torch.tensor([4.0, 27.0]).cuda())
    assert x.tolist() == pytest.approx([-8, 15])


def test_a_file_that_cannot_be_linked(linked):
    file, compile = linked
    file.write_text("no module")
    with pytest.raises(cute.ToolchainError):
        compile().ptx  # noqa: B018
    file.unlink()
    with refused(cute.ArgumentError, "no file", at="scaled("):
        compile().ptx  # noqa: B018


def test_mistakes():
    with refused(cute.ArgumentError, "no C function can be 'a b'"):
        cute.ffi(name="a b")
    with refused(cute.ArgumentError, "takes 0 arguments"):
        cute.jit(lambda: cute.ffi(name="getpid")(1))()
    with refused(cute.ArgumentError, "cannot find the C function no_such_thing"):
        cute.jit(lambda: cute.ffi(name="no_such_thing")())()


def test_an_adapter_runs_at_every_call():
    @dataclass
    class Scaled:
        data: np.ndarray
        factor: float

    class Special(Scaled):
        pass

    cute.register_jit_arg_adapter(Scaled)(lambda x: {"data": x.data, "factor": x.factor})

    @cute.jit
    def first(xs):
        return xs[0]["data"][0] * xs[0]["factor"]

    compiled = cute.compile(first, [Scaled(np.ones(2), 1.0)])
    for function in (first, compiled):
        assert [function([Special(np.full(3, n * 1.0), 2.5)]) for n in (2, 4)] == [5, 10]
    with refused(cute.ArgumentError, "Scaled"):
        compiled([3])


def test_a_kernels_functions_must_exist_and_not_clash():
    def declare(name, *types):
        return cute.ffi(name=name, params_types=types, return_type=cute.Float32)

    def missing(x):
        x[0] = declare("cbrtf", cute.Float32)(x[0])

    def clashing(x):
        x[0] = declare("__nv_cbrtf", cute.Float32)(x[0]) + declare("__nv_cbrtf")()

    for body, phrase in [(missing, "defines cbrtf"), (clashing, "two signatures")]:
        with refused(cute.ArgumentError, phrase, at="x[0] = declare"):
            compile_kernel(body, torch.zeros(1)).ptx  # noqa: B018
