"""The instructions that a kernel can execute. Each is one op of the `isa` dialect.

Those listed here exist on every target, and mean there what the PTX in their summary means. On a
target without clusters, a block is its own cluster. Each vendor's package adds its own instructions
with `register`.

An operand's kind may end in ``?`` (optional) or ``*`` (any number). Registers that an instruction
takes as a group are one vector. Modifiers are compile-time attributes.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from cute.core.numeric import DTYPES
from cute.isa.target import Feature


@dataclass(frozen=True)
class Instruction:
    """`summary` is for the manual. A `pure` one's result depends only on its own thread.

    `defaults` has the values of the modifiers that may be left out.
    """

    summary: str
    operands: dict[str, str] = field(default_factory=dict)
    result: str | None = None
    modifiers: tuple[str, ...] = ()
    needs: Feature | None = None
    pure: bool = False
    defaults: dict[str, bool | int | str] = field(default_factory=dict)


_ORDERED = ("element", "order", "scope")

WORD_TYPES = ("i32", "u32", "i64", "u64")
ATOMIC_TYPES = (*WORD_TYPES, "f16", "bf16", "f32", "f64")

CHOICES: dict[str, tuple[str, ...]] = {
    "register": (
        *(f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
        *(
            f"{name}.{axis}"
            for name in ("cluster.ctaid", "clusterid", "nclusterid")
            for axis in "xyz"
        ),
        "cluster.ctarank",
        "laneid",
        "dynamic_smem_size",
    ),
    "mode": ("idx", "up", "down", "bfly"),
    "question": ("ballot", "any", "all", "uni"),
    "function": ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh"),
    "operation": ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"),
    "order": ("relaxed", "acquire", "release", "acq_rel"),
    "scope": ("cta", "cluster", "gpu", "sys"),
    "element": tuple(DTYPES),
}
"""What the modifiers of these names can be."""

INSTRUCTIONS = {
    "special_register": Instruction(
        "Read a register such as `%tid.x`.", result="i32", modifiers=("register",), pure=True
    ),
    "shared_array": Instruction(
        "The address of an array in shared memory.",
        result="i32",
        modifiers=("start", "count", "element"),
    ),
    "trap": Instruction(
        "End the kernel with an error.", {"values": "i64*"}, None, ("error", "message")
    ),
    "print": Instruction("Print a line.", {"values": "i64*"}, None, ("format",)),
    "call": Instruction(
        "Call a C function.", {"words": "i64*"}, "any", ("symbol", "source", "types")
    ),
    # Numbers
    "approximate": Instruction(
        "`ex2.approx` and its like.", {"x": "f32"}, "f32", ("function",), pure=True
    ),
    "permute_bytes": Instruction(
        "`prmt`", dict.fromkeys(("low", "high", "selector"), "i32"), "i32", pure=True
    ),
    "logic": Instruction("`lop3`", dict.fromkeys("abc", "i32"), "i32", ("table",), pure=True),
    "hidden_zero": Instruction("A 0 that ptxas cannot fold.", result="i32"),
    # Memory that other threads use at the same time
    "atomic": Instruction(
        "`atom`",
        {"address": "memory", "value": "any", "expected": "any?"},
        "any",
        ("operation", *_ORDERED),
    ),
    "atomic_load": Instruction(
        "`ld` with an order and a scope.", {"address": "memory"}, "any", _ORDERED
    ),
    "atomic_store": Instruction(
        "`st` with an order and a scope.", {"address": "memory", "value": "any"}, None, _ORDERED
    ),
    "fence": Instruction("`fence.acq_rel`", modifiers=("scope",)),
    # Threads of a warp and a block. A mask, like a ballot, has one bit for each lane of the
    # target's warp: it is an i32 or an i64. With 64 lanes, a shuffle's lane and the two fields of
    # its clamp (at bits 0 and 8) have six bits instead of five.
    "sync_warp": Instruction("`bar.warp.sync`", {"mask": "integer"}),
    "shuffle": Instruction(
        "`shfl.sync`",
        {"value": "i32", "lane": "i32", "clamp": "i32", "mask": "integer"},
        "i32",
        ("mode",),
    ),
    "vote": Instruction(
        "`vote.sync`", {"predicate": "i1", "mask": "integer"}, "integer", ("question",)
    ),
    "sleep": Instruction("`nanosleep`", {"nanoseconds": "i32"}),
    # Without `Feature.NAMED_BARRIERS`, the name is 0 and the whole block takes part.
    "barrier_sync": Instruction("`bar.sync`", {"name": "i32", "threads": "i32?"}),
}


def register(feature: Feature, **instructions: Instruction) -> None:
    """Add instructions that only the targets with `feature` have."""
    INSTRUCTIONS.update({name: replace(each, needs=feature) for name, each in instructions.items()})
