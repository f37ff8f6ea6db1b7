import re
from collections import Counter

import torch

import cute
from cute import tile

TARGETS = ["sm_80", "sm_90a"]


def numbers(*shape, dtype=torch.float16, seed=0):
    """Small enough that sums of products are exact."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def compiled(body, *arrays, arch="sm_90a", aligned=True, **launch):
    kernel = cute.kernel(body)

    @cute.jit
    def host(*given):
        kernel(*(map(tile.aligned, given) if aligned else given)).launch(**{"block": 128, **launch})

    return cute.compile[cute.GPUArch(arch)](host, *arrays)


def run(body, *arrays, device="cpu", arch="sm_90a", **options):
    """Updates `arrays`. A GPU runs its own target, or as near to Ampere's as it can."""
    if device == "cuda":
        own = cute.utils.HardwareInfo().get_arch()
        arch = own if arch == "sm_90a" else own.removesuffix("a")
    moved = [each.to(device) for each in arrays]
    function = compiled(body, *moved, arch=arch, **options)
    function(*moved)
    for each, result in zip(arrays, moved, strict=True):
        each.copy_(result)
    return function


def instructions(function):
    """How often the PTX has each opcode, and each with its first few modifiers."""
    found = re.findall(r"^\s*(?:@!?%\w+ )?([a-z][\w.:]+)[ \t;]", function.ptx, re.MULTILINE)
    parts = (each.split(".") for each in found)
    return Counter(".".join(words[:end]) for words in parts for end in range(1, len(words) + 1))
