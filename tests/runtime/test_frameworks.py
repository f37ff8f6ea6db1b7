"""Arrays of each framework, results that are allocated, and PyTorch's operators."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch

import cute
from cute import arch
from cute.kernels.thread_gemms import Access, Variant, compile_variant
from cute.runtime import make_fake_compact_tensor, make_fake_tensor
from tests.helpers import compile_kernel, fake, refused
from tests.language.case import launching

M, N = cute.sym_int(symbol="M"), cute.sym_int(symbol="N")


@cute.kernel
def scale_kernel(x, y, factor):
    i = arch.block_idx()[0] * 64 + arch.thread_idx()[0]
    if i < cute.size(x):
        y[i] = cute.Float32(x[i]) * factor


@cute.jit
def scale(x, y, factor=2.0):
    scale_kernel(x, y, factor).launch(grid=cute.ceil_div(cute.size(x), 64), block=64)


def any_strides(dtype=cute.Float32):
    return make_fake_tensor(dtype, (M, N), (cute.sym_int64(), cute.sym_int64()))


def scaled(dtype=cute.Float32, result=None):
    result = result or fake((M, N), dtype)
    return cute.compile(scale, any_strides(dtype), result, 1.0, out_idx=1)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16]
)
def test_numpy_views_of_every_kind(dtype):
    row = np.arange(4).astype(dtype)
    for x in (np.broadcast_to(row, (3, 4)), np.stack([row, row])[::-1, ::-1], row[1, ...]):
        scale(x, y := np.zeros(x.shape, dtype))
        assert np.array_equal(y.astype(float), 2 * x.astype(float))


def test_a_read_only_array_is_never_written():
    x = np.ones(4, np.float32)
    frozen = np.frombuffer(x.tobytes(), np.float32)
    for function in (scale, cute.compile(scale, x, x)):
        function(frozen, x.copy())
        function(x, x.copy())
        with refused(cute.ArgumentError, "`y` is a read-only numpy array"):
            function(x, frozen)
    assert frozen.tolist() == [1] * 4


def test_writes_are_followed_through_branches_loops_and_descriptors():
    def body(a, b, c, d, e):
        chosen = a if d[0] > 0 else b
        for _ in range(d[1]):
            chosen = cute.make_tensor(chosen.iterator + 4, a.layout)
        chosen[0] = c[0]
        arch.atomic_add(e.iterator, 1)

    assert compile_kernel(body, *[fake((4,), cute.Int32)] * 5)._program.written == [0, 1, 4]
    for name in ("sm_80", "sm_90a"):
        gemm = compile_variant(Variant(name, cute.Float16, name != "sm_80", (Access(1, 8),) * 3))
        assert gemm._program.written == [2]


def test_a_negated_view_is_refused_on_every_path():
    x, y = torch.ones(4), torch.zeros(4)
    for function in (scale, cute.compile(scale, x, y)):
        for _ in range(2):
            function(x, y, 1.0)
        with refused(cute.ArgumentError, "resolve_neg"):
            function(torch._neg_view(x), y, 1.0)


def test_results_take_their_extents_from_the_inputs(device):
    compiled = scaled()
    for shape in [(3, 5), (1, 70), (0, 2)]:
        x = torch.randn(shape[::-1], device=device).T
        y = compiled(x, factor=3.0)
        assert y.is_contiguous() and torch.equal(y, 3 * x)


def test_results_have_the_strides_and_alignment_that_were_promised():
    padded = make_fake_tensor(
        cute.BFloat16, (M, N), (1, cute.sym_int(divisibility=8)), assumed_align=256
    )
    y = scaled(cute.BFloat16, padded)(np.ones((3, 5), ml_dtypes.bfloat16))
    assert (y.strides, y.ctypes.data % 256, y.astype(float).sum()) == ((2, 16), 0, 30)


def test_several_results_by_name():
    @cute.jit
    def split(total, x, doubled):
        scale(x, doubled)
        scale_kernel(x[None, 0], total, 1.0).launch()

    one = make_fake_compact_tensor(cute.Float32, ())
    compiled = cute.compile(
        split, one, any_strides(), fake((M, N), cute.Float32), out_idx=[-1, "total"]
    )
    doubled, total = compiled(np.full((2, 2), 4, np.float32))
    assert (doubled.tolist(), total.shape, total.item()) == ([[8, 8], [8, 8]], (), 4)


@pytest.mark.parametrize(
    ("result", "out_idx", "phrase"),
    [
        (fake((M, cute.sym_int(symbol="K"))), 1, "no input fixes K, mode 1 of the result `y`"),
        (fake((M, N)), 2, "cannot name 'factor'"),
        (fake((M, N)), [1, -2], "each once"),
        (fake((M, N)), 3, "cannot name 3"),
        (fake((M, N)), [0, 1], "no input is an array"),
        (make_fake_tensor(cute.Float32, (M, N), (8, 1)), 1, "may overlap"),
    ],
)
def test_results_that_cannot_be_allocated(result, out_idx, phrase):
    with refused(cute.ArgumentError, phrase):
        cute.compile(scale, any_strides(), result, out_idx=out_idx)


def test_extents_of_one_name_are_one():
    x, y = (fake((cute.sym_int(symbol="rows"),), cute.Float32, align=4) for _ in range(2))
    with refused(cute.ArgumentError, "extent 3", "rows", "has 2"):
        cute.compile(scale, x, y)(np.ones(2, np.float32), np.ones(3, np.float32))


def test_a_dataclass_passes_field_by_field():
    @dataclass(frozen=True)
    class Job:
        x: np.ndarray
        factor: cute.Float64
        repeats: cute.Constexpr[int]
        bias: object = None

    @cute.jit
    def total(job):
        return sum([job.x[0] * job.factor] * job.repeats) + (job.bias or 0)

    compiled = cute.compile(total, Job(np.ones(1), 1, 3))
    assert compiled(Job(np.full(2, 2.0), 0.1, 3)) == total(Job(np.full(1, 2.0), 0.1, 3)) == 0.2 * 3
    with refused(cute.ArgumentError, "repeats", "compile-time value 3"):
        compiled(Job(np.ones(1), 1, 4))


@pytest.mark.slow
def test_jax_arrays_are_inputs(device):
    jax = pytest.importorskip("jax")
    x = jax.device_put(jax.numpy.ones((8, 8), "bfloat16"), jax.devices(device)[0])
    y, product = scaled(cute.BFloat16)(x), cute.kernels.gemm(x, x)
    assert isinstance(y, jax.Array) and (y.sum(), product[7, 7], x.sum()) == (128, 8, 64)
    with refused(cute.ArgumentError, "read-only jax array"):
        scale(x, y)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [cute.Float32, cute.BFloat16], ids=str)
def test_cupy_arrays_run_on_cupys_stream(dtype):
    cupy, compiled = pytest.importorskip("cupy"), scaled(dtype)
    x = cupy.asarray(np.ones((4, 4), cute.runtime.dlpack.numpy_dtype(dtype)))
    assert compiled(x[::-1]).get().astype(float).sum() == 32
    with cupy.cuda.Stream(non_blocking=True) as stream:
        scale(x, x)
        stream.begin_capture()
        scale(x, x)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
        assert x.get().astype(float).max() == 16


@pytest.mark.gpu
def test_a_graph_captures_each_kind_of_call():
    add_one = launching(cute.kernel(lambda x: x.__setitem__(0, x[0] + 1)), 1)
    x = torch.zeros(1, device="cuda")
    compiled, graph = cute.compile(add_one, x), torch.cuda.CUDAGraph()
    for function in (add_one, compiled) * 2:
        function(x)
    with torch.cuda.graph(graph):
        add_one(x)
        compiled(x)
    x.zero_()
    for _ in range(3):
        graph.replay()
    assert x.item() == 6


@pytest.fixture(scope="module")
def operator():
    def backward(ctx, gradient):
        assert len(ctx.saved_tensors) == 2
        return made(gradient, *ctx.scalars), None

    made = cute.pytorch.custom_op("tests::scale", scaled(), backward=backward)
    return made


def test_an_operator_is_traced_whole_and_differentiated(device, operator):
    def model(x):
        return (torch.ops.tests.scale(x.sin(), 3.0) ** 2).sum()

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for shape in [(3, 5), (7, 4)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        compiled(x).backward()
        assert torch.allclose(x.grad, 9 * (2 * x).sin(), atol=1e-5)
    torch.library.opcheck(operator, (x, 2.0))


def test_an_operator_declares_what_it_writes():
    x, y = torch.ones(4), torch.zeros(4)
    operator = cute.pytorch.custom_op("tests::scale_into", cute.compile(scale, x, y))
    torch.compile(lambda x, y: operator(x, y, 5.0), fullgraph=True, backend="aot_eager")(x, y)
    assert y.tolist() == [5] * 4
    torch.library.opcheck(operator, (x, y, 2.0))
    with refused(cute.ArgumentError, "backward pass but writes ['y']"):
        cute.pytorch.custom_op("tests::other", cute.compile(scale, x, y), backward=print)
    with refused(cute.ArgumentError, "cannot name an operator"):
        cute.pytorch.custom_op("my op", scaled())


def test_an_operator_has_the_functions_defaults():
    operator = cute.pytorch.custom_op("tests::doubled", scaled())
    assert operator(torch.ones(1, 2)).tolist() == [[2, 2]]


def test_a_direct_call_breaks_the_graph():
    def model(x):
        scale(x.sin(), y := torch.empty_like(x))
        return y + 1

    x = torch.randn(5)
    for _ in range(2):
        assert torch.allclose(torch.compile(model, backend="eager")(x), 2 * x.sin() + 1)


def test_autograd_learns_that_gemm_wrote_its_result():
    a, out = torch.ones(2, 8, 8, dtype=torch.bfloat16)
    for _ in range(2):
        loss = (a.clone().requires_grad_() * out).sum()
        cute.kernels.gemm(a, a, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_arrays_whose_memory_is_not_what_it_seems():
    whole = torch.ones(1 << 16)
    freed = whole[-4:]
    whole.untyped_storage().resize_(0)
    swapped = np.ones(4, np.dtype(ml_dtypes.bfloat16).newbyteorder(">"))
    for x, phrase in [(freed, "has no memory"), (swapped, "byte order")]:
        with refused(cute.ArgumentError, phrase):
            scale(x, x)


def test_torchs_results_are_aligned_as_promised():
    compiled = scaled(result=fake((M, N), cute.Float32, align=1024))
    results = [compiled(torch.ones(1, 3)) for _ in range(20)]
    assert all(y.data_ptr() % 1024 == 0 and y.sum() == 6 for y in results)
