"""A case is a small kernel with its inputs and its result."""

from dataclasses import dataclass
from itertools import product

import pytest
import torch

import cute
from cute.isa.target import named
from cute.runtime import from_dlpack

TORCH_TYPES = {
    cute.Float16: torch.float16,
    cute.BFloat16: torch.bfloat16,
    cute.Float32: torch.float32,
    cute.TFloat32: torch.float32,
    cute.Float64: torch.float64,
    cute.Float8E4M3FN: torch.float8_e4m3fn,
    cute.Float8E5M2: torch.float8_e5m2,
    cute.Int8: torch.int8,
    cute.Uint8: torch.uint8,
    cute.Int16: torch.int16,
    cute.Int32: torch.int32,
    cute.Uint32: torch.uint32,
    cute.Int64: torch.int64,
    cute.Uint64: torch.uint64,
}


def aligned(array):
    return from_dlpack(array, assumed_align=16)


def bare(array):
    return array


@dataclass
class Case:
    """`function` takes `inputs`, then an output, which must come to equal `expected` exactly."""

    function: object
    inputs: list
    expected: torch.Tensor
    wrap: object = aligned

    def run(self, device, inputs=None):
        output = torch.zeros_like(self.expected, device=device)
        given = [array.to(device) for array in inputs or self.inputs]
        self.function(*map(self.wrap, (*given, output)))
        return output.cpu()


CASES = {}


def case(needs="sm_80", **grid):
    """Register a case for each combination of the values in `grid`."""

    def register(make):
        for values in product(*grid.values()):
            name = "-".join([make.__name__, *map(str, values)]).replace(" ", "")
            CASES[name] = (needs, lambda values=values: make(*values))

    return register


def make_case(name):
    """The case, or a skip if the GPU lacks its instructions."""
    needs, make = CASES[name]
    here, wanted = map(named, (cute.utils.HardwareInfo().get_arch(), needs))
    if here.generation < wanted.generation or (needs.endswith("a") and here != wanted):
        pytest.skip(f"needs {needs}")
    return make()


def whole_numbers(shape, dtype, seed=0, low=-3, high=4):
    """Small enough that sums of products are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    low = 0 if dtype is cute.Uint8 else low
    return torch.randint(low, high, shape, generator=generator).to(TORCH_TYPES[dtype])


def distinct(shape, dtype=torch.int16):
    return torch.arange(1, cute.size(shape) + 1).reshape(shape).to(dtype)


def launching(kernel, threads, **options):
    @cute.jit
    def host(*arguments):
        kernel(*arguments).launch(block=threads, **options)

    return host
