"""Small kernels for vectors, reductions, bits and packed types."""

import operator
from functools import reduce

import torch

import cute
from cute import arch, utils
from tests.language.case import TORCH_TYPES, Case, bare, case, distinct, launching, whole_numbers

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NIBBLE_VALUES = {
    cute.Uint4: torch.arange(16),
    cute.Int4: (torch.arange(16) ^ 8) - 8,
    cute.Float4E2M1FN: FP4_VALUES,
}


def every_byte():
    return (torch.arange(256) * 37 % 256).to(torch.uint8).reshape(-1, 8)


def nibbles_of(bytes):
    return torch.stack([bytes & 15, bytes >> 4], -1).flatten(-2).long()


@case(
    source=[*NIBBLE_VALUES, cute.Int8, cute.Uint8],
    target=[cute.Float16, cute.BFloat16, cute.Float32],
)
def packed_conversion(source, target):
    @cute.kernel
    def convert(src, dst):
        row = arch.thread_idx()[0]
        dst[row, None] = cute.recast_tensor(src, source)[row, None].load().to(target)

    src = every_byte()
    values = (
        NIBBLE_VALUES[source][nibbles_of(src)]
        if source.width == 4
        else src.view(TORCH_TYPES[source])
    )
    return Case(launching(convert, 32), [src], values.to(TORCH_TYPES[target]))


@case(dtype=list(NIBBLE_VALUES))
def packed_elements_go_through_every_memory(dtype):
    """They are transposed in pairs of rows, one element at a time, in registers."""

    @cute.kernel
    def transpose(src, dst):
        src, dst = (cute.recast_tensor(x, dtype) for x in (src, dst))
        shared, row = utils.SmemAllocator().allocate_tensor(dtype, src.layout), arch.thread_idx()[0]
        cute.autovec_copy(src[row, None], shared[row, None])
        arch.sync_threads()
        registers = cute.make_rmem_tensor(16, dtype)
        registers.fill(0)
        for i in range(16):
            registers[i] = dtype(cute.Float32(shared[row // 16 * 16 + i, row % 16]))
        dst[row, None] = registers.load()

    src = every_byte()
    turned = nibbles_of(src).reshape(2, 16, 16).transpose(1, 2).reshape(32, 8, 2)
    return Case(launching(transpose, 32), [src], (turned[..., 0] | turned[..., 1] << 4).byte())


@case()
def packed_floats_round_to_even_and_saturate():
    @cute.kernel
    def convert(src, dst):
        dst.store(src.load().to(cute.Float4E2M1FN).to(cute.Float32))

    src = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, 99, -torch.inf, torch.nan])
    return Case(launching(convert, 1), [src], torch.tensor([0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6, -6, 6]))


@case(group=[1, 4, 32])
def shuffles_reduce_a_warp(group):
    @cute.kernel
    def reduce(src, dst):
        lane = arch.lane_idx()
        dst[lane, 0] = arch.warp_reduction_sum(src[lane, 0], threads_in_group=group)
        dst[lane, 1] = arch.warp_reduction_max(src[lane, 1], threads_in_group=group)
        both = arch.warp_reduction_max(src[lane, None].load() * 2, threads_in_group=group)
        dst[lane, 2] = both[0]

    src = whole_numbers((32, 2), cute.Int32, high=100)
    parts = src.reshape(-1, group, 2)
    rows = torch.stack([parts[..., 0].sum(1), parts[..., 1].amax(1), 2 * parts[..., 0].amax(1)], 1)
    return Case(launching(reduce, 32), [src], rows.repeat_interleave(group, 0).int())


@case()
def shuffles_in_one_instruction():
    kinds = {"add": sum, "min": min, "max": max}
    kinds |= {
        name: lambda x, name=name: reduce(getattr(operator, f"__{name}__"), x)
        for name in ("and", "or", "xor")
    }

    @cute.kernel
    def combine(src, dst):
        lane = arch.lane_idx()
        for row, kind in enumerate(kinds):
            dst[row, lane] = arch.warp_redux_sync(src[lane], kind, 0xFF << lane // 8 * 8)

    src = whole_numbers((32,), cute.Int32, low=-50, high=50)
    rows = [[how(part) for part in src.reshape(4, 8).tolist()] for how in kinds.values()]
    return Case(launching(combine, 32), [src], torch.tensor(rows).repeat_interleave(8, 1).int())


@case()
def bit_tricks():
    @cute.kernel
    def compute(src, dst):
        i = arch.thread_idx()[0]
        a, b, c = src[i, None].load()
        results = arch.popc(a), arch.clz(a), arch.mul_hi(a, b), arch.mul_wide(a, b)
        results = (*results, arch.lop3(a, b, c, (0xF0 ^ 0xCC) & ~0xAA))
        for column, result in enumerate(
            (*results, arch.mul_hi(cute.Uint32(a), cute.Uint32(b)), cute.Uint32(arch.prmt(a, b, c)))
        ):
            dst[i, column] = result

    def expected(a, b, c):
        x, y = a % 2**32, b % 2**32
        bytes = (x | y << 32).to_bytes(8, "little")
        choices = [c >> 4 * i & 15 for i in range(4)]
        picked = [bytes[n] if n < 8 else 255 * (bytes[n - 8] > 127) for n in choices]
        return [
            x.bit_count(),
            32 - x.bit_length(),
            a * b >> 32,
            a * b,
            (a ^ b) & ~c,
            x * y >> 32,
            int.from_bytes(picked, "little"),
        ]

    src = whole_numbers((64, 3), cute.Int32, low=-(2**31), high=2**31)
    src[:32, 0] >>= torch.arange(32)
    return Case(
        launching(compute, 64), [src], torch.tensor([expected(*row) for row in src.tolist()])
    )


@case(divisor=[1, 2, 3, 7, 1000, 2**30 + 1, 2**31 - 1])
def fast_division(divisor):
    @cute.kernel
    def divide(src, dst, by):
        i = arch.thread_idx()[0]
        dst[i, 0], dst[i, 1] = divmod(src[i], by)
        dst[i, 2] = i // by + i % by

    @cute.jit
    def host(src, by, dst):
        divide(src, dst, cute.fast_divmod_create_divisor(cute.Int32(by.shape[0]))).launch(block=256)

    src = whole_numbers((256,), cute.Int32, low=-(2**31), high=2**31)
    src[:8] = torch.tensor(
        [0, -1, 2**31 - 1, -(2**31), divisor, divisor - 1, -divisor, 1 - divisor]
    )
    rows = [[*divmod(x, divisor), sum(divmod(i, divisor))] for i, x in enumerate(src.tolist())]
    return Case(host, [src, torch.empty(divisor, 0)], torch.tensor(rows).int(), bare)


@case(dtype=[cute.Float32, cute.BFloat16, cute.Int32])
def vectors_broadcast_and_reduce(dtype):
    @cute.kernel
    def compute(src, dst):
        x, op = src.load(), cute.ReductionOp
        rows = x.reduce(op.MAX, -9, (None, 1)).reshape((4, 1))
        columns = x.reduce(op.ADD, x[0, None], (1, None)).reshape((1, 6))
        whole = x.reduce(op.MIN, 9, 0) + x[None, 0].reduce(op.MUL, 2, 0)
        flags = cute.any_(x > 2) + 2 * cute.all_(x > 2) + 4 * cute.all_(x > -9)
        dst.store(cute.where(x > 0, rows, columns) + rows * columns + whole + dtype(flags))

    x = whole_numbers((4, 6), dtype)
    rows, columns = x.amax(1, True), x.sum(0, True, dtype=x.dtype) + x[0]
    expected = torch.where(x > 0, rows, columns) + rows * columns + x.min() + 2 * x[:, 0].prod() + 5
    return Case(launching(compute, 1), [x], expected.to(x.dtype))


@case()
def extremes_and_nan():
    @cute.kernel
    def compute(src, dst):
        dst[0], dst[1] = arch.fmax(src[0], src[1]), arch.fmin(src[1], src[2])
        largest = src.load().reduce(cute.ReductionOp.MAX, 0.0, 0)
        dst[2] = largest != largest
        dst[3] = arch.rcp_approx(src[0]) + arch.exp2(src[2])

    return Case(
        launching(compute, 1), [torch.tensor([4, torch.nan, 3])], torch.tensor([4, 3, 1, 8.25])
    )


@case("sm_90", dtype=[cute.Float16, cute.BFloat16])
def histogram_of_halves(dtype):
    @cute.kernel
    def count(src, dst):
        arch.nanosleep(sleep_time=10)
        arch.atomic_add(dst.iterator + src[arch.thread_idx()[0]], 0.5)

    src = whole_numbers((128,), cute.Int32, low=0, high=5)
    return Case(launching(count, 128), [src], (src.bincount() / 2).to(TORCH_TYPES[dtype]))


@case("sm_90")
def a_dependent_launch():
    @cute.kernel
    def step(src, dst):
        arch.griddepcontrol_launch_dependents()
        arch.griddepcontrol_wait()
        dst[arch.thread_idx()[0]] += src[arch.thread_idx()[0]]

    @cute.jit
    def host(src, dst):
        for _ in range(50):
            step(src, dst).launch(block=64, use_pdl=True)

    src = distinct((64,), torch.int32)
    return Case(host, [src], 50 * src)
