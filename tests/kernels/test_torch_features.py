"""The library's operators under PyTorch's own features, beside PyTorch's operators."""

import os

import pytest
import torch
from torch.nn import functional as F

import cute
from cute import kernels
from tests.helpers import refused

pytestmark = pytest.mark.slow
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda a, b: kernels.attention(a, a, b),
            lambda a, b: F.scaled_dot_product_attention(a, a, b),
        ),
        (kernels.gemm, torch.matmul),
    ],
)
def test_autocast(ours, theirs):
    wide = torch.randn(1, 2, 16, 16)
    for other in (torch.randn(1, 2, 16, 16), torch.randn(1, 2, 16, 16, dtype=BF16)):
        with torch.autocast("cpu", BF16):
            torch.testing.assert_close(ours(wide, other), theirs(wide, other), atol=0.05, rtol=0.05)


def test_autocast_after_a_cached_call_and_under_compile():
    x, weight = torch.randn(8, 16), torch.randn(16, 16)
    compiled = torch.compile(kernels.linear, fullgraph=True, backend="aot_eager")
    assert kernels.linear(x, weight).dtype == compiled(x, weight).dtype == torch.float32
    with torch.autocast("cpu", BF16):
        assert kernels.linear(x, weight).dtype == compiled(x, weight).dtype == BF16


def mlp(linear, norm, gated, weight, x):
    return gated(linear(norm(x, weight[0]), weight), x).sum()


def ours(weight, x):
    return mlp(kernels.linear, kernels.rmsnorm, kernels.swiglu, weight, x)


def theirs(weight, x):
    return mlp(
        F.linear, lambda x, w: F.rms_norm(x, (16,), w, 1e-6), lambda g, u: F.silu(g) * u, weight, x
    )


def test_per_sample_gradients():
    weight, x = torch.randn(16, 16), torch.randn(8, 3, 16)
    found = [torch.vmap(torch.func.grad(f, (0, 1)), (None, 1))(weight, x) for f in (ours, theirs)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gated_linear", "linear_cross_entropy"])
def test_a_second_derivative_is_refused_and_not_zero(name):
    """These save results of their own for the backward pass."""
    x, weight = torch.randn(2, 16, 16, dtype=torch.bfloat16).unbind()
    last = weight if name == "gated_linear" else torch.arange(16)

    def loss(x):
        return getattr(kernels, name)(x, weight, last).sum()

    with refused(cute.ArgumentError):
        torch.autograd.functional.hvp(loss, x, x)
    with refused(cute.ArgumentError):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(x)
    (wanted,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], wanted)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x.detach()[None])[0], wanted)


def test_jacobian():
    x = torch.randn(5)
    found = [torch.func.jacrev(f)(x) for f in (kernels.softmax, lambda x: x.softmax(0))]
    torch.testing.assert_close(*found)


def test_flops_on_meta_tensors():
    from torch.utils.flop_counter import FlopCounterMode

    weight, x = (torch.empty(n, 16, device="meta", requires_grad=True) for n in (16, 8))
    for function in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            function(weight, x).backward()
        assert counter.get_total_flops() == 3 * 2 * 8 * 16 * 16


def test_the_profiler_names_a_repeated_call():
    kernels.softmax(x := torch.randn(5))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kernels.softmax(x)
    assert "cute::softmax" in [each.name for each in profile.events()]


def test_export_with_a_symbolic_window():
    class Model(torch.nn.Module):
        def forward(self, q):
            return kernels.attention(q, q, q, window=q.shape[2] // 2)

    short, long = (torch.randn(1, 2, n, 16, dtype=BF16) for n in (16, 40))
    shapes = [{2: torch.export.Dim("length", min=4, max=64)}]
    program = torch.export.export(Model(), (short,), dynamic_shapes=shapes)
    assert torch.equal(program.module()(long), Model()(long))


def tensor_parallel_rank(rank, store):
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def block(x, gain, gate, up, down):
        normed = kernels.rmsnorm(x, gain)
        hidden = kernels.swiglu(kernels.linear(normed, gate), kernels.linear(normed, up))
        return kernels.linear(hidden, down), normed

    def fused(x, gate, up, down):
        hidden = kernels.gated_linear(x, gate, up)
        return kernels.linear(hidden, down), hidden

    def attend(q, k):
        return (kernels.attention(q, k, k, causal=True),)

    weights = [torch.randn(16), *torch.randn(3, 16, 16) / 4]
    heads = [torch.randn(1, n, 16, 16, dtype=BF16) for n in (4, 2)]
    cases = [
        (block, [torch.randn(2, 8, 16), *weights], [Shard(1), Replicate(), *map(Shard, (0, 0, 1))]),
        (
            fused,
            list(torch.randn(4, 32, 32, dtype=BF16) / 4),
            [Replicate(), *map(Shard, (0, 0, 1))],
        ),
        (attend, heads, [Shard(1)] * 2),
    ]
    for function, inputs, placements in cases:
        whole = [x.clone().requires_grad_() for x in inputs]
        parts = [distribute_tensor(x, mesh, [p]) for x, p in zip(whole, placements, strict=True)]
        wanted, found = function(*whole), function(*parts)
        assert found[-1].placements == (Shard(1),)
        wanted += torch.autograd.grad(wanted[0].square().sum(), whole)
        found += torch.autograd.grad(found[0].full_tensor().square().sum(), parts)
        tolerance = 0.02 if function is fused else 1e-4  # Its partial sums are rounded to 16 bits.
        for part, exact in zip(found, wanted, strict=True):
            assert (part.full_tensor() - exact).norm() <= tolerance * exact.norm()
    dist.barrier()  # Or one rank may close its connections while the other still uses them.
    dist.destroy_process_group()


def test_tensor_parallelism_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(tensor_parallel_rank, (tmp_path / "store",), nprocs=2)
