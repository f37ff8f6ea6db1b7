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
FLOATS = [cute.Float16, cute.BFloat16, cute.Float32, cute.Float64]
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


def special_values(dtype):
    """Zeros, ones and infinities of both signs, and NaNs with several payloads, as bits."""
    one, infinity = (dtype(x).bits for x in (1.0, float("inf")))
    sizes = [
        0,
        1,
        one,
        infinity,
        infinity + 1,
        infinity | infinity >> 1,
        2 ** (dtype.width - 1) - 1,
    ]
    sizes.append(sizes[-2] | 5 << dtype.mantissa_width - 4)
    bits = torch.tensor([x - sign for x in sizes for sign in (0, 2 ** (dtype.width - 1))])
    return bits.to(BITS[dtype.width // 8]).view(TORCH_TYPES[dtype])


def special_pairs(dtype):
    """Every pair of them, repeated to fill one block."""
    values = special_values(dtype)
    pairs = values.repeat_interleave(len(values)), values.repeat(len(values))
    return [x[:, None].repeat(1, WIDTH) for x in pairs]


def differences(label, model, hardware, *inputs, any_nan=False):
    """A line, in hexadecimal, for each distinct input for which the results' bits differ."""
    differs = bits_of(model) != bits_of(hardware)
    if any_nan:
        differs &= ~(model.isnan() & hardware.isnan())
    columns = [
        [f"{bits % 256 ** x.element_size():#x}" for bits in bits_of(x)[differs].tolist()]
        for x in (*inputs, model, hardware)
    ]
    rows = sorted(set(zip(*columns, strict=True)))
    return [f"{label} of {given}: model {ours}, hardware {real}" for *given, ours, real in rows]


def instruction(text, result):
    """A function of vectors that applies one PTX instruction to each element."""

    def apply(*vectors):
        names = ", ".join(["{$w0}", *(f"{{$r{at}}}" for at in range(len(vectors)))])
        found = cute.make_rmem_tensor(WIDTH, result)
        for at in range(WIDTH):
            operands = [x[at] for x in vectors]
            found[at] = arch.inline_ptx(
                f"{text} {names};", write_only_types=[result], read_only_args=operands
            )
        return found.load()

    return apply


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_min_and_max_of_zeros_and_nans(dtype):
    """No instruction fixes which NaN a `Float64` result is."""
    functions = {"fmin": arch.fmin, "fmax": arch.fmax}
    for name in ("min", "max"):
        for modifier in ("", ".NaN", ".xorsign.abs")[: 1 if dtype.width == 64 else 3]:
            text = f"{name}{modifier}.{dtype.short_name}"
            functions[text] = instruction(text, dtype)
        op = cute.ReductionOp(name)
        functions[str(op)] = lambda a, b, op=op: cute.full_like(a, a.reduce(op, b[0]))
    inputs, wrong = special_pairs(dtype), []
    for label, function in functions.items():
        results = on_both(function, dtype, *inputs)
        wrong += differences(label, *results, *inputs, any_nan=dtype.width == 64)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_conversions_of_nans(source):
    (x, _), name, wrong = special_pairs(source), source.short_name, []
    integers = {"s16": cute.Int16, "u32": cute.Uint32, "s32": cute.Int32}
    integers |= {"s64": cute.Int64, "u64": cute.Uint64}
    cases = {f"cvt.rzi.{ptx}.{name}": dtype for ptx, dtype in integers.items()}
    cases[f"cvt.rni.{name}.{name}"] = source
    for target in FLOATS:
        if target.width != source.width:
            rounding = ".rn" * (target.width < source.width)
            cases[f"cvt{rounding}.{target.short_name}.{name}"] = target
    if source is cute.Float32:
        cases |= {f"cvt.{how}.tf32.f32": source for how in ("rna", "rna.satfinite", "rn", "rz")}
        cases |= {"cvt.sat.f32.f32": source, "cvt.rn.relu.f16.f32": cute.Float16}
    for text, target in cases.items():
        results = on_both(instruction(text, target), target, x)
        any_nan = issubclass(target, cute.Float) and 64 in (source.width, target.width)
        wrong += differences(text, *results, x, any_nan=any_nan)
    for target in (*integers.values(), cute.Int8, cute.Uint8):
        model, hardware = on_both(lambda x, target=target: x.to(target), target, x)
        wrong += differences(f".to({target})", model, hardware, x)
        assert not bits_of(hardware)[x.isnan()].any(), target
    assert not wrong, "\n".join(wrong)


def product_bound(operand, total):
    """How far the two may differ, as a share of the sum of the products' magnitudes."""
    if total in (torch.float16, torch.bfloat16):
        return 2 * torch.finfo(total).eps
    if total == torch.float32:
        return 2.0**-11 if operand.itemsize == 1 else 2.0**-20
    return 0


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(PRODUCTS)])
def test_mmas(name):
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
