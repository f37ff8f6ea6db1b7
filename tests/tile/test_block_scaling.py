"""4-bit tiles, bitcasts between widths, and GEMMs with scale factors or batches."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers, run
from tests.tile.test_primitives import results  # noqa: F401

slow, gpu = pytest.mark.slow, pytest.mark.gpu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
VALUES = {
    cute.Float4E2M1FN: E2M1,
    cute.Int4: torch.tensor([*range(8), *range(-8, 0)]).float(),
    cute.Uint4: torch.arange(16.0),
}


def random_bytes(*shape, low=0, high=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator).to(torch.uint8)


def decoded(data, dtype=cute.Float4E2M1FN):
    return VALUES[dtype][torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]


@pytest.mark.parametrize("dtype", [pytest.param(x, marks=slow) for x in VALUES][1:] + [*VALUES][:1])
def test_nibbles_are_converted_and_rearranged(results, dtype):  # noqa: F811
    def function(data):
        x = data.bitcast(dtype)
        again = x.to(cute.Float32).to(dtype).bitcast(cute.Uint8)
        return x.to(cute.BFloat16), x.T[16:32].to(cute.Float32), x[:, 1::2].to(cute.Float16), again

    data = random_bytes(16, 32)
    x = decoded(data, dtype)
    expected = [x, x.T[16:32], x[:, 1::2], data]
    for found, wanted in zip(results(function, data, like=expected), expected, strict=True):
        assert torch.equal(found, wanted)


def test_a_bitcast_changes_one_extent(results):  # noqa: F811
    def function(x):
        return x.bitcast(cute.Uint8), x.bitcast(cute.Int64), x.bitcast(cute.Int32, 0)

    x = random_bytes(16, 64).view(torch.int16)
    expected = [x.view(torch.uint8), x.view(torch.int64), x.T.contiguous().view(torch.int32).T]
    for found, wanted in zip(results(function, x, like=expected), expected, strict=True):
        assert torch.equal(found, wanted)


@slow
def test_a_tensor_of_nibbles_is_loaded_carried_and_stored(checked):
    def kernel(source, target, wide):
        source, target = (cute.recast_tensor(x, cute.Int4) for x in (source, target))
        x = tile.zeros((8, 64), cute.Int4)
        for row in range(source.shape[0] // 8):
            x = tile.load(source, (row * 8, 32), (8, 64), fill=-3)
        tile.store(target, x, (0, 0))
        tile.store(wide, x.to(cute.Float32))

    data, copy, wide = random_bytes(16, 32), random_bytes(8, 32), torch.zeros(8, 64)
    run(kernel, data, copy, wide)
    expected = torch.cat([decoded(data, cute.Int4)[8:, 32:], torch.full((8, 32), -3.0)], 1)
    assert torch.equal(wide, expected)
    assert torch.equal(decoded(copy, cute.Int4), expected)


def test_batches_broadcast(results):  # noqa: F811
    def function(a, b, c):
        return tile.gemm(a, b, c), a @ b[0]

    a, b = numbers(2, 16, 32), numbers(2, 32, 16, seed=1)
    c = numbers(16, 16, dtype=torch.float32, seed=2)
    expected = [a.float() @ b.float() + c, a.float() @ b[0].float()]
    for found, wanted in zip(results(function, a, b, c, like=expected), expected, strict=True):
        assert torch.equal(found, wanted)


FORMATS = {
    "mxfp8": (cute.Float8E4M3FN, cute.Float8E8M0FNU, 32),
    "mxfp4": (cute.Float4E2M1FN, cute.Float8E8M0FNU, 32),
    "nvfp4": (cute.Float4E2M1FN, cute.Float8E4M3FN, 16),
    "fp8": (cute.Float8E4M3FN, cute.Float32, 128),
}


def quantized(name, rows, depth, height, seed):
    """The bytes of a matrix, its scale factors for `height` rows each, and its values."""
    dtype, scale, block = FORMATS[name]
    if dtype.width == 4:
        x = decoded(data := random_bytes(rows, depth // 2, seed=seed))
    else:
        x = numbers(rows, depth, dtype=torch.float32, seed=seed)
        data = x.to(torch.float8_e4m3fn).view(torch.uint8)
    codes = random_bytes(-(-rows // height), depth // block, high=4, seed=seed + 1)
    if scale is cute.Float8E8M0FNU:
        factors, stored = 2.0 ** (codes.float() - 1), codes + 126
    else:
        factors = stored = codes.float() / 2 + 0.5
        stored = (
            stored if scale is cute.Float32 else stored.to(torch.float8_e4m3fn).view(torch.uint8)
        )
    return data, stored, x * factors.repeat_interleave(block, 1).repeat_interleave(height, 0)[:rows]


def case(name, arch, opcode, n=64, threads=128, device="cpu", marks=slow):
    label = f"{name}-{arch}-{n}-{device}"
    return pytest.param(name, arch, opcode, n, threads, device, marks=marks, id=label)


@pytest.mark.parametrize(
    ("name", "arch", "opcode", "n", "threads", "device"),
    [
        case("mxfp4", "sm_100a", "kind::mxf4.block_scale"),
        case("mxfp8", "sm_100a", "kind::mxf8f6f4.block_scale", 256, 256),
        case("nvfp4", "sm_100a", "kind::mxf4nvf4.block_scale", 96),
        case("mxfp8", "sm_120a", "kind::mxf8f6f4.block_scale", 32),
        case("mxfp4", "sm_120a", "kind::mxf4.block_scale", 32),
        case("nvfp4", "sm_120a", "kind::mxf4nvf4.block_scale", 32),
        case("nvfp4", "sm_90a", "bf16.bf16", 32, 256),
        case("fp8", "sm_90a", "e4m3.e4m3", 128, 256),
        *(case(x, "sm_90a", "wgmma", 128, 256, "cuda", gpu) for x in FORMATS),
    ],
)
def test_a_block_scaled_gemm(checked, name, arch, opcode, n, threads, device):
    (dtype, scale, block), m, k = FORMATS[name], 128, 128
    height = n if name == "fp8" else 1

    def kernel(a, b, scale_a, scale_b, c):
        acc = tile.zeros((m, n))
        for step in tile.pipelined(a.shape[1] * 8 // dtype.width // k, stages=2):
            span, count = k * dtype.width // 8, k // block
            x = tile.load(a, (0, step * span), (m, span)).bitcast(dtype)
            y = tile.load(b, (0, step * span), (n, span)).bitcast(dtype)
            p = tile.load(scale_a, (0, step * count), (m, count)).bitcast(scale)
            q = tile.load(scale_b, (0, step * count), (n // height, count)).bitcast(scale)
            acc = tile.gemm(x, y.T, acc, scale_a=p, scale_b=q.T)
        tile.store(c, acc, (0, 0))

    a, scale_a, x = quantized(name, m - 8, 4 * k, 1, seed=0)
    b, scale_b, y = quantized(name, n, 4 * k, height, seed=2)
    c = torch.full((m - 8, n), torch.nan)
    function = run(kernel, a, b, scale_a, scale_b, c, arch=arch, block=threads, device=device)
    assert torch.equal(c, x @ y.T)
    assert opcode in function.ptx and function.binary
    assert instructions(function)["cp.async.bulk.tensor"]


@pytest.mark.parametrize("block", [pytest.param(2, marks=slow), 32])
def test_any_floats_scale_any_operand(results, block):  # noqa: F811
    def function(a, b, scale):
        return tile.gemm(a, b.bitcast(cute.Int4).T, scale_b=scale)

    a, b, scale = numbers(16, 64), random_bytes(16, 32), numbers(64 // block, 4, seed=1) / 4
    factors = scale.float().repeat_interleave(block, 0).repeat_interleave(4, 1)
    expected = a.float() @ (decoded(b, cute.Int4).T * factors)
    assert torch.equal(*results(function, a, b, scale, like=[expected]), expected)


def fp4(x):
    return tile.load(x, (0, 0), (16, 16)).bitcast(cute.Float4E2M1FN)


def as_nibbles(x):
    return cute.recast_tensor(x, cute.Int4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fp4(x) + 1, "no arithmetic"),
        (lambda x: tile.elementwise(abs, fp4(x)), "no arithmetic"),
        (lambda x: fp4(x)[:3, :3], "cannot be packed"),
        (lambda x: fp4(x)[:, :2].bitcast(cute.Int32), "whole number"),
        (lambda x: tile.load(as_nibbles(x), (0, 1), (4, 4)), "half of a byte"),
        (lambda x: tile.load(as_nibbles(x), (0, 0), (4, 4), mask=tile.iota(4) < 3), "half of a"),
        (lambda x: tile.gemm(fp4(x), fp4(x).T, scale_a=tile.zeros((16, 3))), "does not divide"),
        (lambda x: tile.gemm(fp4(x), fp4(x).T, scale_a=tile.iota(16)[:, None]), "must hold floats"),
        (lambda x: tile.zeros((2, 4, 4)) @ tile.zeros((3, 4, 4)), "cannot be combined"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    def kernel(x):
        mistake(x)

    with pytest.raises(cute.CuteError, match=message) as raised:
        compiled(kernel, random_bytes(16, 16))
    assert "test_block_scaling.py" in str(raised.value)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scale_factors_are_loaded_ahead_with_no_barrier(checked, dtype, device):
    def kernel(a, b, scale_a, scale_b, c):
        i, acc = cute.arch.block_idx()[0], tile.zeros((64, 256))
        for k in tile.pipelined(a.shape[1] // 128, stages=3):
            x = tile.load(a, (i * 64, k * 128), (64, 128))
            p, q = tile.load(scale_a, (i * 64, k), (64, 1)), tile.load(scale_b, (0, k), (2, 1))
            y = tile.load(b, (0, k * 128), (256, 128))
            acc = tile.gemm(x, y.T, acc, scale_a=p, scale_b=q.T)
        tile.store(c, acc, (i * 64, 0))

    a, scale_a, x = quantized("fp8", 250, 1024, 1, seed=0)
    b, scale_b, y = quantized("fp8", 256, 1024, 128, seed=2)
    arrays = [*(each.view(torch.float8_e4m3fn) for each in (a, b)), scale_a.to(dtype)]
    arrays += [scale_b.to(dtype), c := torch.zeros(250, 256)]
    options = {"grid": 4, "cluster": 2, "persistent": 2, "min_blocks_per_mp": 1}
    found = instructions(run(kernel, *arrays, device=device, **options))
    assert torch.equal(c, x @ y.T)
    assert bool(found["cp.async.mbarrier.arrive"]) == (dtype is torch.float32)
    assert not found["cp.async.wait_group"]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)]
)
def test_slices_of_dequantized_weights_share_one_wait(checked, device):
    def kernel(x, weights, scales, y):
        acc = tile.zeros((64, 32))
        for k in tile.pipelined(x.shape[1] // 256, stages=2):
            rows = tile.load(x, (0, k * 256), (32, 256))
            w = tile.load(weights, (0, k * 128), (64, 128)).bitcast(cute.Float4E2M1FN)
            factors = tile.load(scales, (0, k * 8), (64, 8)).bitcast(cute.Float8E8M0FNU)
            acc = tile.gemm(w, rows.T, acc, scale_a=factors)
        tile.store(y, acc, (0, 0))

    weights, scales, w = quantized("mxfp4", 64, 1024, 1, 0)
    x, y = numbers(32, 1024, dtype=torch.bfloat16), torch.zeros(64, 32)
    found = instructions(run(kernel, x, weights, scales, y, device=device))
    assert torch.equal(y, w @ x.float().T)
    assert (found["wgmma.commit_group"], found["wgmma.wait_group"]) == (2, 1)


def test_every_e8m0_code_becomes_its_bfloat16(results):  # noqa: F811
    codes = torch.arange(256).to(torch.uint8).repeat(8)
    expected = codes.view(torch.float8_e8m0fnu).to(torch.bfloat16)
    (found,) = results(
        lambda x: x.bitcast(cute.Float8E8M0FNU).to(cute.BFloat16), codes, like=[expected]
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)]
)
@pytest.mark.parametrize("steps", [0, 3])
def test_weights_on_the_right_are_dequantized_in_registers(checked, steps, device):
    def kernel(x, weights, scales, count, y):
        acc = tile.zeros((16, 64))
        for k in tile.pipelined(count[0], stages=2):
            rows = tile.load(x, (0, k * 128), (16, 128))
            w = tile.load(weights, (0, k * 64), (64, 64)).bitcast(cute.Float4E2M1FN)
            factors = tile.load(scales, (0, k * 4), (64, 4)).bitcast(cute.Float8E8M0FNU)
            acc = tile.gemm(rows, w.T, acc, scale_b=factors.T)
        tile.store(y, acc, (0, 0))

    x, (weights, scales, w) = (
        numbers(16, 512, dtype=torch.bfloat16),
        quantized("mxfp4", 64, 512, 1, 0),
    )
    y, count = torch.ones(16, 64), torch.full((4,), steps, dtype=torch.int32)
    found = instructions(run(kernel, x, weights, scales, count, y, device=device))
    assert torch.equal(y, x[:, : 128 * steps].float() @ w[:, : 128 * steps].T)
    assert found["mma.sync"]  # Its 16 rows have become the columns.
    assert not (found["wgmma"] or found["stmatrix"])
