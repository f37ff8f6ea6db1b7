"""Runs random tile kernels, and compares all the memory that they are given with NumPy's.

python -m tests.fuzz.tiles --count 1000 --seed 0
python -m tests.fuzz.tiles --device cuda --jobs 16 --seconds 120
python -m tests.fuzz.tiles --device loops --count 1000
python -m tests.fuzz.tiles --target gfx942 --count 300

`cpu` is the executor, under the checker. `loops` is the CPU's own code for pure tile kernels.
"""

import argparse
import itertools
import math
import re
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import cute
from cute import tile
from cute.isa.target import Feature, named
from cute.runtime.dlpack import NAMES
from tests.fuzz import tile_model, workers
from tests.fuzz.semantics import run_cell
from tests.fuzz.tile_chains import Chain
from tests.fuzz.tile_extents import AnyExtents, AnyExtentsWithPrimitives
from tests.fuzz.tile_formats import WithFormats
from tests.fuzz.tile_model import LIMITS, STORAGE
from tests.fuzz.tile_primitives import WithPrimitives
from tests.fuzz.tile_programs import Program
from tests.fuzz.tile_roles import ROLE_REFUSALS, with_roles

ASSEMBLE_EVERY = 8
"""On the CPU, one program in so many is also compiled to a binary."""

CHAIN_EVERY, PRIMITIVES_EVERY, ANY_EXTENTS_EVERY, FORMATS_EVERY, ROLES_EVERY = 5, 7, 11, 6, 13

DOCUMENTED_REFUSALS = (
    "shared memory has no room",
    "registers in each thread",
    "bytes of shared memory, but a block",
    *ROLE_REFUSALS,
)

PATHS = {
    "wgmma": r'mma_atom<"wgmma',
    "overlapped wgmma": r'isa\.wgmma_wait"\(\) [<{]*pending = [1-9]',
    "alternating warpgroups": r"isa\.barrier_arrive",
    "tcgen05": r"isa\.tcgen05_mma",
    "A in tensor memory": r'access_shape = "16x128b"',
    "sparse MMA": r'mma_atom<"sparse',
    "im2col": r"im2col = true",
    "mma.sync": r'mma_atom<"mma',
    "MFMA": r'mma_atom<"mfma',
    "interleaved MFMAs": r"_repeats=[2-9]",
    "buffer load": r"isa\.buffer_load",
    "TMA load": r"isa\.tma_load",
    "TMA store": r"isa\.tma_store",
    "cp.async": r'isa\.cp_async"',
    "ldmatrix": r"isa\.ldmatrix",
    "stmatrix": r"isa\.stmatrix",
    "shuffle": r"isa\.shuffle",
}
"""What a run counts, to show that the programs reach each of the compiler's methods."""


class Result(NamedTuple):
    outcome: str
    problem: str = ""
    paths: tuple = ()


def program_for(seed, device, target=None):
    kind = Chain if seed % CHAIN_EVERY == CHAIN_EVERY - 1 else Program
    kind = WithPrimitives if seed % PRIMITIVES_EVERY == PRIMITIVES_EVERY - 1 else kind
    if seed % ANY_EXTENTS_EVERY >= ANY_EXTENTS_EVERY - 2:
        kind = AnyExtents if seed % 2 else AnyExtentsWithPrimitives
    kind = WithFormats if kind is Program and seed % FORMATS_EVERY == 2 else kind
    program = kind(seed, is_pure=device == "loops", target=target)
    program.role_seed = seed if seed % ROLES_EVERY == ROLES_EVERY - 1 else None
    return program


def source_of(program):
    has_roles = program.role_seed is not None and program.threads in (128, 256)
    return with_roles(program.source(), program.role_seed) if has_roles else program.source()


def expected(program, buffers):
    copies, block = [each.copy() for each in buffers], [0, 0, 0]
    kernel = run_cell(program.source(), "<model>", tile_model.namespace(program.threads, block))[
        "kernel"
    ]
    views = [each.view(copy) for each, copy in zip(program.arguments, copies, strict=True)]
    for block[0], block[1] in itertools.product(*map(range, program.grid)):
        kernel(*views)
    return copies


def _passed(argument, buffer):
    view = buffer.as_strided(argument.shape, argument.strides, argument.offset)
    if argument.form != "static":
        return view
    return cute.runtime.from_dlpack(view, assumed_align=math.gcd(view.data_ptr(), 16))


def _fp8_types(program):
    """The types that stand for fp8 on a target that has others. Values are exact in both."""
    is_fnuz = named(program.target).has(Feature.FNUZ_FP8)
    return {"Float8E4M3FN": "Float8E4M3FNUZ", "Float8E5M2": "Float8E5M2FNUZ"} if is_fnuz else {}


def compiled_for(program, buffers, target):
    names = {name: getattr(cute, name) for name in LIMITS}
    names |= {name: getattr(cute, other) for name, other in _fp8_types(program).items()}
    names |= {"cute": cute, "tile": tile, "__name__": __name__}
    host = run_cell(source_of(program), "<program>", names)["host"]
    arguments = list(map(_passed, program.arguments, buffers))
    compiler = cute.compile[cute.GPUArch(target)] if target else cute.compile
    return compiler(host, *arguments), arguments


def _target(program, device):
    """The program's own, or else the most similar that the GPU runs."""
    if device != "cuda":
        return program.target if device == "cpu" else None
    own = "sm_{}{}".format(*torch.cuda.get_device_capability())
    return program.target if program.target[:5] == own else own


def _difference(program, buffers, wanted):
    for argument, buffer, right in zip(program.arguments, buffers, wanted, strict=True):
        got = buffer.cpu().double().numpy()
        if wrong := np.count_nonzero(got != right):
            positions = np.argwhere(argument.view(got) != argument.view(right))
            if not len(positions):
                return f"{wrong} elements outside {argument.name} have changed"
            at = tuple(positions[0].tolist())
            found = f"{argument.view(got)[at]}, not {argument.view(right)[at]}"
            return f"{argument.name}{list(at)} is {found}; {wrong} elements differ"
    return None


def inputs(program, seed):
    random = np.random.default_rng(seed)
    return [each.buffer(random) for each in program.arguments]


def stored(program, buffers, device):
    storage = STORAGE | {k: NAMES[getattr(cute, x)] for k, x in _fp8_types(program).items()}
    dtypes = (getattr(torch, storage[each.dtype]) for each in program.arguments)
    return [torch.tensor(x).to(dtype).to(device) for x, dtype in zip(buffers, dtypes, strict=True)]


def run(seed, device="cpu", target=None, *, assembles=True):
    program, paths = program_for(seed, device, target), ()
    wanted = expected(program, given := inputs(program, seed))
    try:
        buffers = stored(program, given, "cuda" if device == "cuda" else "cpu")
        compiled, arguments = compiled_for(program, buffers, _target(program, device))
        if device == "loops":
            paths = ("loops" if compiled._program.has_pure_kernels else "executor",)
            compiled(*arguments)
        else:
            paths = tuple(name for name, mark in PATHS.items() if re.search(mark, compiled.mlir))
            with cute.testing.checked():
                compiled(*arguments)
            assert seed % ASSEMBLE_EVERY or not assembles or compiled.binary
        problem = _difference(program, buffers, wanted)
    except Exception as error:
        if isinstance(error, cute.CuteError) and any(x in str(error) for x in DOCUMENTED_REFUSALS):
            return Result("refused")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        problem = f"{type(error).__name__} in {frame.name}: {error}"
    return Result("failed", problem, paths) if problem else Result("agreed", "", paths)


def listing(seed, device, target=None):
    program = program_for(seed, device, target)
    return "\n".join(
        [f"# for {program.target}", *(f"# {x}" for x in program.arguments), source_of(program)]
    )


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    paths: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def add(self, seed, result):
        self.outcomes[result.outcome] += 1
        self.paths.update(result.paths)
        if result.problem:
            self.failures.append(f"--seed {seed}: {result.problem}")


def check(seeds, device="cpu", target=None):
    report = Report()
    for seed in seeds:
        report.add(seed, run(seed, device, target))
    return report


def _run_alone(options, seed):
    torch.set_num_threads(1)
    return run(seed, options.device, options.target, assembles=not options.no_binaries)


def _in_workers(seeds, options):
    def spoils(result):  # After a fault, a process cannot use the GPU again.
        return options.device == "cuda" and "Error" in result.problem

    limits = {name: getattr(options, name) for name in ("jobs", "seconds", "patience")}
    for seed, result in workers.results(
        partial(_run_alone, options), seeds, spoils=spoils, **limits
    ):
        if isinstance(result, ChildProcessError):
            result = Result("failed", str(result))
        yield seed, result or Result("cut short")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, help="by default 1, or no limit with --seconds")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--device", choices=("cpu", "cuda", "loops"), default="cpu")
    parser.add_argument("--target", help="for every program; by default each has an NVIDIA one")
    parser.add_argument("--no-binaries", action="store_true", help="need no GPU's toolchain")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run programs")
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to stop")
    parser.add_argument("--patience", type=float, default=60, help="the seconds that mean a hang")
    options = parser.parse_args()
    count = options.count or (1 if options.seconds == math.inf else sys.maxsize // 2)
    report = Report()
    for seed, result in _in_workers(range(options.seed, options.seed + count), options):
        report.add(seed, result)
        if result.problem:  # Only the first in full, to keep a long run's output short.
            is_first = len(report.failures) == 1
            failure = report.failures[-1]
            print(
                f"{listing(seed, options.device, options.target)}\n{failure}"
                if is_first
                else failure.splitlines()[0][:200],
                flush=True,
            )
    print(f"paths: {dict(report.paths.most_common())}\n{dict(report.outcomes)}")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
