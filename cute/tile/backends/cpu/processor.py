"""What the loops need to know of a processor."""

from __future__ import annotations

import platform
from typing import Any, NamedTuple

from cute.core.numeric import Int32
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import attribute_of, current
from cute.dialects.ir.control import only_if
from cute.dialects.targets import native as c
from cute.runtime import cpus, objects
from cute.runtime.cpus import Caches

_FMA_XSAVE_AVX_F16C = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29
_AVX2_BMI = 1 << 5 | 1 << 3 | 1 << 8
_YMM_STATE = 0b110


class Processor(NamedTuple):
    """`name` is LLVM's, where the code is not for the processor that its module is built for.

    It can load and store some lanes of a vector if they have `masked_bytes` or more. `dot_products`
    are LLVM's names of its features for those. If it `streams`, it has non-temporal stores.
    """

    vector_bytes: int
    registers: int
    masked_bytes: int = 16
    name: str = ""
    dot_products: frozenset[str] = frozenset()
    caches: Caches = Caches()
    streams: bool = False
    has_fast_l3: bool = False
    has_amx: bool = False

    @property
    def near_bytes(self) -> int:
        """The size of a tensor that stays in a cache from which prefetching gains nothing."""
        return self.caches.l3 // 4 if self.has_fast_l3 else self.caches.l2 // 2


_SSE2 = Processor(16, 16, streams=True)
_AVX2 = Processor(32, 16, 4, "x86-64-v3", streams=True)


def this_machine() -> Processor:
    family, name, *features = objects.processor().split()
    if family == "aarch64":
        found = Processor(16, 32)
    elif cpus.is_limited_to_avx2() and "+avx512f" in features:
        found = _AVX2
    elif "+avx512f" in features:
        masked_bytes = 1 if "+avx512bw" in features else 4
        dot_products = frozenset(x for x in ("avx512bf16", "avx512vnni") if f"+{x}" in features)
        found = Processor(64, 32, masked_bytes, dot_products=dot_products, streams=True)
        found = found._replace(has_amx=cpus.enable_amx())
    else:
        found = _AVX2._replace(name="") if "+avx" in features else _SSE2
    # Zen's L3 is beside its cores. A Xeon's is spread over a mesh, and has a far longer latency.
    return found._replace(caches=cpus.caches(), has_fast_l3=name.startswith("znver"))


def of_this_family() -> list[Processor]:
    """The processors that an export is compiled for: the family's baseline, then better ones."""
    if platform.machine() == "aarch64":
        return [Processor(16, 32)]
    return [_SSE2, _AVX2]


def has_better_vectors() -> Any:
    """Emit the test for x86-64-v3, by the features that distinguish it. `cpuid` is slow."""
    _, _, features, _ = _registers("cpuid", 1)
    is_saved = c.array([0], Int32)
    with only_if(features & _FMA_XSAVE_AVX_F16C == _FMA_XSAVE_AVX_F16C):
        c.store(is_saved, _registers("xgetbv", 0)[0])
    _, more, _, _ = _registers("cpuid", 7)
    return (c.load(is_saved, Int32) & _YMM_STATE == _YMM_STATE) & (more & _AVX2_BMI == _AVX2_BMI)


def _registers(instruction: str, eax: int) -> list[Any]:
    builder, given = current(), [value_of(each, Int32) for each in (eax, 0)]
    made = builder.value(
        "llvm.inline_asm",
        "!llvm.struct<(i32, i32, i32, i32)>",
        *given,
        asm_string=attribute_of(instruction),
        constraints=attribute_of("={ax},={bx},={cx},={dx},{ax},{cx}"),
        has_side_effects="unit",
    )
    positions = (f"array<i64: {index}>" for index in range(4))
    return [
        scalar(builder.value("llvm.extractvalue", "i32", made, position=x), Int32)
        for x in positions
    ]
