"""What a manifest says of a call is what the host function asks of the driver."""

import ctypes
import json
import runpy
from itertools import product

import numpy as np
import pytest

import cute
from cute.export import save
from tests.dialects.test_host_function import array
from tests.export.support import EXAMPLE
from tests.helpers import fake

plan = runpy.run_path(str(EXAMPLE / "launch_plan.py"))["plan"]


def described(compiled, folder):
    manifest = json.loads(save(compiled, folder, "f", shared_library=False).read_text())
    return manifest["architectures"][compiled.arch]


def as_argument(x):
    if isinstance(x, np.float64):
        return {"value": int(x.view(np.int64))}
    if isinstance(x, float):
        return {"value": int(np.float32(x).view(np.int32))}
    if isinstance(x, int):
        return {"value": x}
    strides = [stride // x.array.itemsize for stride in x.array.strides]
    return {"data": x.array.ctypes.data, "shape": x.array.shape, "strides": strides}


def compare(gpu, compiled, architecture, *arguments):
    """Returns how many launches there are."""
    launches = plan(architecture, list(map(as_argument, arguments)))
    remaining = iter(launches)
    gpu.launches.clear(), gpu.tensor_maps.clear()
    gpu.read_parameters = lambda table: [
        ctypes.string_at(table[index], each["bytes"])
        for index, each in enumerate(next(remaining)["parameters"])
        if "bytes" in each
    ]
    compiled(*arguments)
    maps = [p["tensor_map"] for each in launches for p in each["parameters"] if "tensor_map" in p]
    fields = "address", "extents", "strides", "box", "swizzle"
    assert not launches or gpu.tensor_maps == [tuple(map(each.get, fields)) for each in maps]
    for planned, made in zip(launches, gpu.launches, strict=True):
        sizes = [planned[key] for key in ("kernel", "grid", "block", "shared_bytes")]
        assert sizes == [made.name, list(made.grid), list(made.block), made.shared]
        assert made.parameters == [
            each["value"].to_bytes(each["bytes"], "little", signed=True)
            for each in planned["parameters"]
            if "bytes" in each
        ]
    return len(launches)


def test_the_gemms(gpu, tmp_path):
    for compiled in runpy.run_path(str(EXAMPLE / "gemm.py"))["for_gpu"]():
        architecture = described(compiled, tmp_path)
        for m, n, k in [(300, 264, 136), (1, 8, 8), (5000, 2048, 8), (0, 8, 8)]:
            operands = [array(*shape, dtype=np.float16) for shape in ((m, k), (k, n), (m, n))]
            assert compare(gpu, compiled, architecture, *operands, 132) == (m > 0)
        for wrong, phrase in [((4, 16), "has the extent"), ((4, 12), "must have the layout")]:
            operands = [array(*shape, dtype=np.float16) for shape in (wrong, (8, 8), (4, 8))]
            with pytest.raises(ValueError, match=phrase):
                plan(architecture, list(map(as_argument, [*operands, 132])))


def test_arithmetic_and_branches(gpu, tmp_path):
    @cute.kernel
    def body(*values):
        assert values[0] != 12345, "unlucky"

    @cute.jit
    def host(x, a, b, scale):
        wide, unsigned = cute.Int64(a) * b, cute.Uint32(a)
        values = [a + b, a * b, a // b, a % b, wide >> 3, a << b, a >> b, min(a, b), a ^ ~b, a < b]
        values += [unsigned // 7, unsigned >> 1, unsigned > 5, cute.Uint64(unsigned), cute.Int8(a)]
        values += [a if b > 2 else -a, scale if a > 0 else -1.5, x.iterator + b % 4]
        body(*values).launch(grid=abs(a % 5))
        if a > b:
            body(a).launch(block=cute.size(x))
        else:
            body(b, x).launch(smem=b & 255)

    compiled = cute.compile[cute.GPUArch("sm_90a")](host, array(9), 1, 1, 1.0)
    architecture, numbers = described(compiled, tmp_path), (-(2**31), -9, -1, 3, 40, 2**31 - 1)
    counts = {
        compare(gpu, compiled, architecture, array(9), a, b, 0.1)
        for a, b in product(numbers, repeat=2)
    }
    assert counts == {1, 2}
    with pytest.raises(ValueError, match="unlucky"):
        plan(architecture, list(map(as_argument, [array(9), 12345, 1, 0.1])))


def test_a_python_float_is_rounded_as_the_host_function_rounds_it(gpu, tmp_path):
    kernel = cute.kernel(lambda *values: None)

    @cute.jit
    def host(x, scale):
        kernel(x, scale, 2.5 if cute.size(x) > 4 else 0.1).launch()
        kernel(cute.Float64(scale)).launch()

    compiled = cute.compile[cute.GPUArch("sm_90a")](host, x := array(9), 1.0)
    architecture = described(compiled, tmp_path)
    # Around each exponent at which a float32 becomes zero, subnormal or infinite: exact values,
    # ties to an even and to an odd neighbour, and the doubles on either side of a tie.
    exponents = [0, 1, *range(870, 900), 1023, 1150, 1151, 2046, 2047]
    ties = [bits << shift for bits in (1, 3) for shift in (28, 29, 40, 50)]
    fractions = [0, 1, 2**51, 2**52 - 1, *(tie + step for tie in ties for step in (-1, 0, 1))]
    for sign, exponent, fraction in product((0, 1), exponents, fractions):
        scale = np.uint64(sign << 63 | exponent << 52 | fraction).view(np.float64)
        assert compare(gpu, compiled, architecture, x, scale) == 2


def test_unrolled_loops_with_64_bit_counters(gpu, tmp_path):
    kernel = cute.kernel(lambda *values: None)

    @cute.jit
    def host(x, a):
        total = 2**31 - 2
        for i in cute.range(3, unroll_full=True):
            total += i if a > i else 5
            kernel(x, cute.Int64(total), cute.Int64(a) * i).launch(grid=i + 1)

    compiled = cute.compile[cute.GPUArch("sm_90a")](host, array(9), 1)
    architecture = described(compiled, tmp_path)
    for a in (-(2**31), 0, 2, 2**31 - 1):
        assert compare(gpu, compiled, architecture, array(9), a) == 3


def test_the_manifest_says_why_it_has_no_launch_plan(tmp_path):
    kernel = cute.kernel(lambda value: None)

    @cute.jit
    def looping(x, n):
        for i in range(n):
            kernel(i).launch()

    @cute.jit
    def halving(x, n):
        kernel(n * 0.5).launch()

    for host, reason in [(looping, "in a loop"), (halving, "arith.sitofp")]:
        architecture = described(cute.compile(host, fake((4,)), 1), tmp_path)
        assert reason in architecture["beyond"] and "launches" not in architecture
