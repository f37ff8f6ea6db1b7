"""Each instruction gets the same random operands on the CPU and on a GPU."""

import operator

import pytest
import torch

import cute
from cute import arch
from tests.language.case import CASES, TORCH_TYPES, launching, make_case

pytestmark = pytest.mark.gpu
COUNT, WIDTH = 1 << 16, 4
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
NUMBERS = [dtype for dtype in TORCH_TYPES if dtype is not cute.TFloat32]
MOVES = (
    "tiled_copy",
    "cp_async",
    "bulk",
    "packed",
    "bit_tricks",
    "ldmatrix",
    "stmatrix",
    "tma",
    "shuffles",
    "votes",
    "atomics",
    "blocks_share",
)
PRODUCTS = ("fma", "mma_sync", "wgmma")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_bits(shape, dtype):
    """Every pattern is as likely as any other: subnormals, infinities and NaNs too."""
    size = torch.empty((), dtype=dtype).element_size()
    return torch.randint(256, (*shape, size), dtype=torch.uint8).view(dtype).reshape(shape)


def operands(dtype):
    """Random bits; then ordinary numbers, and some halfway between two of a narrower type."""
    bits = random_bits((3, COUNT), TORCH_TYPES[dtype])
    if dtype.width <= 16:
        bits[0] = torch.arange(COUNT).to(BITS[dtype.width // 8]).view(bits.dtype)
    elif issubclass(dtype, cute.Float):
        bits[1] = torch.randn(COUNT, dtype=torch.float64) * 2.0 ** torch.randint(-30, 30, (COUNT,))
    if dtype.width > 16:
        whole, places = bits.view(BITS[dtype.width // 8]), torch.randint(dtype.width, (COUNT,))
        whole[2] = (whole[1] >> places << places) + torch.randint(-1, 2, (COUNT,))
    return bits.reshape(-1, WIDTH)


def bits_of(x):
    return x.view(BITS[x.element_size()])


def on_both(function, dtype, *inputs):
    """The results of the model and of the hardware for a function of vectors."""

    @cute.kernel
    def apply(*arrays):
        row = arch.block_idx()[0] * 256 + arch.thread_idx()[0]
        arrays[-1][row, None].store(function(*(each[row, None].load() for each in arrays[:-1])))

    host, results = launching(apply, 256, grid=len(inputs[0]) // 256), []
    for device in ("cpu", "cuda"):
        results.append(torch.empty(inputs[0].shape, dtype=TORCH_TYPES[dtype], device=device))
        host(*(cute.runtime.from_dlpack(x.to(device)) for x in (*inputs, results[-1])))
    return results[0], results[1].cpu()


def assert_same(model, hardware, *inputs):
    """Bit for bit, but for which NaN a NaN is."""
    differs = bits_of(model) != bits_of(hardware)
    if model.is_floating_point():
        differs &= ~(model.double().isnan() & hardware.double().isnan())
    assert not differs.any(), [bits_of(x)[differs][:4].tolist() for x in (*inputs, model, hardware)]


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(MOVES)])
def test_movement(name):
    case = make_case(name)
    inputs = [torch.empty_like(x).copy_(random_bits(x.shape, x.dtype)) for x in case.inputs]
    model, hardware = (case.run(device, inputs) for device in ("cpu", "cuda"))
    if "reduces" in name:
        assert_same(model, hardware, *inputs)
    else:
        assert torch.equal(bits_of(model), bits_of(hardware))


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_conversions(source):
    x = operands(source)
    for target in NUMBERS:
        assert_same(*on_both(lambda x, target=target: x.to(target), target, x), x)


@pytest.mark.parametrize("dtype", [each for each in NUMBERS if each.has_arithmetic], ids=str)
def test_arithmetic(dtype):
    names = ["add", "sub", "mul", "floordiv", "mod"]
    names += ["truediv"] if issubclass(dtype, cute.Float) else ["and_", "xor", "lshift", "rshift"]
    a, b = operands(dtype), operands(dtype).roll(1, 1).flip(0)
    for name in names:
        assert_same(*on_both(getattr(operator, name), dtype, a, b), a, b)


@pytest.mark.parametrize(
    "dtype",
    [cute.Float16, cute.BFloat16, cute.Float32, cute.Float64, cute.Uint32, cute.Uint64],
    ids=str,
)
@pytest.mark.parametrize("space", ["global", "shared"])
def test_atomic_arithmetic(dtype, space):
    @cute.kernel
    def update(a, b, dst):
        thread = arch.thread_idx()[0]
        i = arch.block_idx()[0] * 256 + thread
        shared = cute.utils.SmemAllocator().allocate_tensor(dtype, 256)
        place, at = (dst, i) if space == "global" else (shared, thread)
        place[at] = a[i]
        arch.atomic_add(place.iterator + at, b[i])
        if not issubclass(dtype, cute.Float):
            arch.atomic_max(place.iterator + at, a[i])
            arch.atomic_min(place.iterator + at, b[i])
        dst[i] = place[at]

    a, b = (operands(dtype).flatten() for _ in range(2))
    for x in (a, b):  # Some pairs are both subnormal.
        bits_of(x)[:256] &= 2 ** (dtype.width - 8) - 1 - 2 ** (dtype.width - 1)
    model, hardware = torch.empty_like(a), torch.empty_like(a).cuda()
    host = launching(update, 256, grid=len(a) // 256)
    host(a, b, model)
    host(a.cuda(), b.cuda(), hardware)
    assert_same(model, hardware.cpu(), a, b)


def product_bound(operand, total):
    """How far the two may differ, as a share of the sum of the products' magnitudes."""
    if total in (torch.float16, torch.bfloat16):
        return 2 * torch.finfo(total).eps
    if total == torch.float32:
        return 2.0**-11 if operand.itemsize == 1 else 2.0**-20
    return 0


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(PRODUCTS)])
def test_products(name):
    case = make_case(name)
    a, b = (
        torch.randn(x.shape).to(x.dtype) if x.is_floating_point() else random_bits(x.shape, x.dtype)
        for x in case.inputs
    )
    model, hardware = (case.run(device, [a, b]).double() for device in ("cpu", "cuda"))
    error = ((model - hardware).abs() / (a.double().abs() @ b.double().abs().T)).max()
    print(f"{name}: {error:.1e}")
    assert error <= product_bound(a.dtype, case.expected.dtype)


@pytest.mark.parametrize("fastmath", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize("name", sorted({*cute.math.__all__} - {"atan2", "copysign", "fma"}))
def test_math(name, fastmath):
    x = operands(cute.Float32).clone()
    x[x.isfinite() & (x.abs() > 3)] %= 3
    model, hardware = on_both(lambda x: getattr(cute.math, name)(x, fastmath), cute.Float32, x)
    finite = model.isfinite()
    assert_same(model[~finite], hardware[~finite], x[~finite])
    error = ((model - hardware).abs() / model.abs().clamp(min=1))[finite].max()
    print(f"{name}, {fastmath=}: {error:.1e}")
    assert error <= (2.0**-10 if fastmath and name == "tanh" else 2.0**-20)


@pytest.mark.parametrize("dtype", [cute.Float4E2M1FN, cute.Int4], ids=str)
def test_conversions_to_4_bits(dtype):
    x = operands(cute.Float32)
    assert_same(*on_both(lambda x: x.to(dtype).to(cute.Float32), cute.Float32, x), x)
