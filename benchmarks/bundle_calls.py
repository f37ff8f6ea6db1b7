"""The host's time for a call through a bundle of 16 variants, against `torch.add`.

python benchmarks/bundle_calls.py
"""

import tempfile
import time
from functools import partial
from statistics import median

import torch

import cute

DTYPES = (cute.Float16, cute.BFloat16, cute.Int32, cute.Float32)
ALIGNMENTS = (32, 16, 8, 4)
CALLS, ROUNDS = 500, 21


@cute.kernel
def add_kernel(x, y, z):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < cute.size(z):
        z[i] = x[i] + y[i]


@cute.jit
def add(x, y, z):
    add_kernel(x, y, z).launch(grid=cute.ceil_div(cute.size(z), 256), block=256)


def bundle(out_idx):
    n, fake = cute.sym_int(), cute.runtime.make_fake_compact_tensor
    variants = [
        cute.compile(add, *[fake(dtype, (n,), assumed_align=alignment)] * 3, out_idx=out_idx)
        for dtype in DTYPES
        for alignment in ALIGNMENTS
    ]
    with tempfile.TemporaryDirectory() as folder:
        cute.export.save(variants, folder, "add")
        return cute.export.load(folder, "add")


def microseconds(call):
    torch.cuda.synchronize()  # A full launch queue would make the host wait.
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    writing, allocating = bundle(None), bundle("z")
    # Float32 that is aligned to only 4 bytes is the last variant that a call tries.
    x, y, z = (torch.randn(257, device="cuda")[1:] for _ in range(3))
    writing(x, y, z)
    assert torch.equal(z, x + y) and torch.equal(allocating(x, y), z)
    calls = {
        "torch.add(x, y, out=z)": partial(torch.add, x, y, out=z),
        "bundle.tvm_ffi(x, y, z)": partial(writing.tvm_ffi, x, y, z),
        "bundle(x, y, z)": partial(writing, x, y, z),
        "torch.add(x, y)": partial(torch.add, x, y),
        "bundle(x, y)": partial(allocating, x, y),
    }
    rounds = [[microseconds(each) for each in calls.values()] for _ in range(ROUNDS)]
    for name, samples in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:26}{median(samples):6.2f} us")


if __name__ == "__main__":
    main()
