"""Kernels in inline PTX around tcgen05, and the PTX ISA's encodings in NumPy."""

import re
from functools import cache

import numpy as np

import cute
from cute import arch
from cute.isa.nvidia.targets import TMEM_COLUMNS, TMEM_LANES

SHARED_BYTES = 1 << 15
B_START = 1 << 13
FIELDS = {"e4m3": (4, 3), "e5m2": (5, 2), "e2m3": (2, 3), "e3m2": (3, 2), "e2m1": (2, 1)}


def ptx(text, *operands, out=()):
    """`$0` is the first operand, and `@0` the first result."""
    text = re.sub(r"@(\d+)", r"{$w\1}", re.sub(r"\$(\d+)", r"{$r\1}", text))
    return arch.inline_ptx(text, write_only_types=out, read_only_args=operands)


def launcher(body, arguments, target="sm_100a", **launch):
    kernel = cute.kernel(body)
    host = cute.jit(lambda *given: kernel(*given).launch(**{"block": 128, **launch}))
    return cute.compile[cute.GPUArch(target)](host, *arguments)


def run(body, *arguments, **options):
    compiled = launcher(body, arguments, **options)
    compiled(*arguments)
    return compiled


def registers(mark, first, count):
    return "{" + ", ".join(f"{mark}{first + index}" for index in range(count)) + "}"


def load(address, count=1, form="32x32b.x1", offset=""):
    text = f"tcgen05.ld.sync.aligned.{form}.b32 {registers('@', 0, count)}, [$0]{offset};"
    found = ptx(text, cute.Int32(address), out=[cute.Uint32] * count)
    return found if count > 1 else (found,)


def store(address, words, form="32x32b.x1", offset=""):
    text = f"tcgen05.st.sync.aligned.{form}.b32 [$0]{offset}, {registers('$', 1, len(words))};"
    ptx(text, cute.Int32(address), *map(cute.Uint32, words))


def wait(what):
    ptx(f"tcgen05.wait::{what}.sync.aligned;")


def alloc(slot, columns, group=1):
    text = f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [$0], {columns};"
    ptx(text, slot)


def dealloc(address, columns, group=1):
    ptx(f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 $0, {columns};", cute.Int32(address))


def commit(barrier, group=1):
    text = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster"
    ptx(text + (".b64 [$0];" if group == 1 else ".multicast::cluster.b64 [$0], 3;"), barrier)


@cache
def transformer(text, group=1, target="sm_100a"):
    """A function that runs `text` on images of each block's shared and tensor memory.

    `$0`, `$1` and `$2` are 64-bit operands, `$3` has 32 bits, and `p` is true.
    """

    def body(shared_image, tensor_image, operands):
        thread, block = arch.thread_idx()[0], arch.block_idx()[0]
        memory = cute.utils.SmemAllocator()
        shared = memory.allocate_tensor(cute.Uint32, SHARED_BYTES // 4, 1024)
        barrier, slot = (memory.allocate_tensor(cute.Int64, 1).iterator for _ in range(2))
        if thread < 32:
            alloc(slot, TMEM_COLUMNS, group)
        if thread == 0:
            arch.mbarrier_init(barrier, 1)
        for at in range(thread, SHARED_BYTES // 4, 128):
            shared[at] = shared_image[block, at]
        arch.fence_proxy("async.shared")
        arch.sync_threads()
        own = thread // 32 * 32 << 16
        for column in range(0, TMEM_COLUMNS, 4):
            words = [tensor_image[block, thread, column + at] for at in range(4)]
            store(own + column, words, "32x32b.x4")
        wait("st")
        arch.cluster_arrive()
        arch.cluster_wait()
        if thread == 0 and block == 0:
            given = operands[0], operands[1], operands[2], cute.Uint32(operands[3])
            ptx(f"{{ .reg .pred p; setp.eq.u32 p, 0, 0; {text}; }}", *given)
            commit(barrier, group)
        arch.mbarrier_wait(barrier, 0)
        for column in range(0, TMEM_COLUMNS, 4):
            for at, word in enumerate(load(own + column, 4, "32x32b.x4")):
                tensor_image[block, thread, column + at] = word
        arch.sync_threads()
        if thread < 32:
            dealloc(0, TMEM_COLUMNS, group)

    shared, tensor = blank_images(group)
    examples = shared.view(np.uint32), tensor, np.zeros(4, np.uint64)
    compiled = launcher(body, examples, target, grid=group, cluster=(group, 1, 1))

    def transform(shared, tensor, *operands):
        result = tensor.copy()
        compiled(shared.view(np.uint32), result, np.array(operands, np.uint64))
        return result

    return transform


def blank_images(group=1):
    """Bytes of 0xFF, so that a read of the wrong place gives a NaN."""
    shared = np.full((group, SHARED_BYTES), 0xFF, np.uint8)
    return shared, np.full((group, TMEM_LANES, TMEM_COLUMNS), 2**32 - 1, np.uint32)


def values_of(name):
    """The value of each bit pattern of a narrow float, as if none were a NaN or an infinity."""
    exponent_bits, mantissa_bits = FIELDS[name]
    exponent, mantissa = np.divmod(
        np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits
    )
    power = 2.0 ** (np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1))
    sizes = ((exponent > 0) + mantissa / 2**mantissa_bits) * power
    return np.concatenate([sizes, -sizes])


def random_elements(rng, name, shape):
    """Their bits, their values, and how many bits each has."""
    if name in FIELDS:
        table = values_of(name)
        bits = rng.choice(np.flatnonzero(abs(table) <= 28), shape)
        return bits, table[bits], 1 + sum(FIELDS[name])
    if name in ("s8", "u8"):
        bits = rng.integers(0, 256, shape)
        return bits, bits.astype(np.int8 if name == "s8" else np.uint8).astype(float), 8
    floats = rng.standard_normal(shape).astype(np.float32)
    if name == "f16":
        return floats.astype(np.float16).view(np.uint16), floats.astype(np.float16), 16
    bits = floats.view(np.uint32)
    if name == "bf16":
        return bits >> 16, (bits >> 16 << 16).view(np.float32), 16
    return bits, (bits >> 13 << 13).view(np.float32), 32


def packed(bits, width, size):
    """The last axis as a little-endian string of `width`-bit fields, padded to `size` bytes."""
    digits = bits.astype(np.uint64)[..., None] >> np.arange(width, dtype=np.uint64) & np.uint64(1)
    made = np.packbits(digits.reshape(*bits.shape[:-1], -1).astype(np.uint8), -1, bitorder="little")
    padding = [(0, 0)] * (made.ndim - 1) + [(0, size - made.shape[-1])]
    return np.pad(made, padding, constant_values=0xFF)


def lay_out(image, start, bits, width, per_unit, swizzle=128, is_mn_major=False):
    """Write a matrix in a canonical layout, and return its descriptor.

    `swizzle` is the bytes of a row: 16 for none, or "128/32" for 32-byte atoms.
    """
    lines = bits.T if is_mn_major else bits
    units = packed(lines.reshape(len(lines), -1, per_unit), width, 16)
    size, height = (128, 4) if swizzle == "128/32" else (swizzle, 8)
    down = height * size
    across = len(lines) // height * down
    for line, unit in np.ndindex(units.shape[:2]):
        at = start + line // height * down + line % height * size
        at += unit * 16 // size * across + unit * 16 % size
        at ^= (at >> 7) % 4 << 5 if swizzle == "128/32" else (at >> 7) % (size // 16) << 4
        image[at : at + 16] = units[line, unit]
    leading, stride = (down, across) if is_mn_major and size == 16 else (across, down)
    mode = {16: 0, "128/32": 1, 128: 2, 64: 4, 32: 6}[swizzle]
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | mode << 61


def instruction_descriptor(m, n, a=0, b=0, d=1, others=0):
    return d << 4 | a << 7 | b << 10 | n >> 3 << 17 | m >> 4 << 24 | others
