"""The types and ops of the `cute`, `isa` and `tile` dialects, and the IRDL that registers them.

The `tile` dialect's ops are defined in `cute.tile.ops`, which adds them to `OPS`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from cute.isa.instructions import INSTRUCTIONS


@dataclass(frozen=True)
class OpDefinition:
    """Operands and the result name a constraint. ``?`` marks an optional one, ``*`` a list."""

    summary: str
    operands: dict[str, str] = field(default_factory=dict)
    result: str | tuple[str, ...] | None = None
    attributes: tuple[str, ...] = ()
    pure: bool = False
    regions: int = 0

    @property
    def results(self) -> tuple[str, ...]:
        return (self.result,) if isinstance(self.result, str) else self.result or ()

    @staticmethod
    def groups(values: Sequence[Any], places: Collection[str]) -> list[Sequence[Any]]:
        """The values in each of some optional places, which are filled from the first."""
        return [values[at : at + 1] for at in range(len(places))]

    @cached_property
    def required_operands(self) -> int:
        return sum(kind[-1] not in "?*" for kind in self.operands.values())

    @cached_property
    def has_segments(self) -> bool:
        return len(self.operands) - self.required_operands > 1


TYPES = {
    "layout": {"text": "string"},
    "coord": {"text": "string"},
    "ptr": {"element": "string", "space": "string", "alignment": "number", "swizzle": "string"},
    "matrix_desc": {"format": "string"},
    "tensor": {"iterator": "iterator", "layout": "layout"},
    "tensor_map": {"box": "string", "row_bytes": "number"},
    "stream": {},
    "copy_atom": {"instruction": "string", "element": "string"},
    "tiled_copy": {"atom": "copy_atom", "layout_tv": "string", "tiler": "string"},
    "mma_atom": {"instruction": "string"},
    "tiled_mma": {"atom": "mma_atom", "atom_layout": "string", "permutation": "string"},
}

_TILE = {"element": "string", "shape": "string"}
TILE_TYPES = {
    **dict.fromkeys(("value", "shared"), _TILE),
    **dict.fromkeys(("registers", "fragment", "buffer"), _TILE | {"layout": "string"}),
    **{name: {} for name in ("pipeline", "state")},
}

GRID_AXES = "tile.grid_axes"
ROLES = "cute.roles"
"""A lowered tile kernel's attribute, with the name of each warp's role."""
OVERLAP_REFUSAL = (
    "a pipelined loop loads ahead from a tensor that overlaps one which the kernel writes"
)
STAGES, SWIZZLE, MULTIPROCESSORS = "tile.stages", "tile.swizzle", "tile.multiprocessors"
"""The attribute of a pipelined loop, and the two of a kernel whose blocks have a schedule."""
OVERLAP, ALTERNATE = "tile.overlap", "tile.alternate"
"""The attributes of a pipelined loop whose wgmmas overlap its other work."""
UNLISTED = "cute.unlisted"
"""On a loop that the compiler adds for a rare case, which reports leave out."""
PURE = "tile.pure"
"""The attribute of a kernel that uses only tiles and scalars, never individual threads."""

# All the values of a list must have one type, so run-time leaves come in a list for each width.
_LEAVES = {"narrow": "i32*", "wide": "i64*"}

_CUTE = {
    "make_layout": OpDefinition(
        "The layout that its type describes, with an operand for each `?`.",
        _LEAVES,
        "layout",
        pure=True,
    ),
    "make_coord": OpDefinition(
        "The coordinate that its type describes, with an operand for each `?`.",
        _LEAVES,
        "coord",
        pure=True,
    ),
    "leaf": OpDefinition(
        "One run-time leaf of a layout or a coordinate.",
        {"of": "leaves"},
        "integer",
        ("index",),
        pure=True,
    ),
    "make_tensor": OpDefinition(
        "An iterator seen through a layout.",
        {"iterator": "iterator", "layout": "layout"},
        "tensor",
        pure=True,
    ),
    "iterator_of": OpDefinition(
        "Where a tensor starts.", {"tensor": "tensor"}, "iterator", pure=True
    ),
    "layout_of": OpDefinition("A tensor's layout.", {"tensor": "tensor"}, "layout", pure=True),
    "alloc_rmem": OpDefinition(
        "Storage for `count` elements in a thread's registers.", {}, "ptr", ("count",)
    ),
    "alloc_smem": OpDefinition(
        "Storage for `count` elements in shared memory, from the byte `start`.",
        {},
        "ptr",
        ("start", "count"),
    ),
    "offset": OpDefinition(
        "A pointer or a descriptor, moved by some steps.",
        {"base": "address", "steps": "integer"},
        "address",
        pure=True,
    ),
    "cast_ptr": OpDefinition(
        "The same address, as a pointer of another type.", {"pointer": "ptr"}, "ptr", pure=True
    ),
    "ptr_to_int": OpDefinition("A pointer's address.", {"pointer": "ptr"}, "integer", pure=True),
    "stream_to_int": OpDefinition("A stream's handle.", {"stream": "stream"}, "i64", pure=True),
    "int_to_ptr": OpDefinition(
        "A pointer to an address.", {"address": "integer"}, "ptr", pure=True
    ),
    "load": OpDefinition("Read one element.", {"pointer": "ptr"}, "any"),
    "store": OpDefinition("Write one element.", {"pointer": "ptr", "value": "any"}),
    "load_vector": OpDefinition(
        "Read a whole tensor, with the widest safe accesses.", {"tensor": "tensor"}, "vector"
    ),
    "store_vector": OpDefinition(
        "Write a whole tensor, with the widest safe accesses.",
        {"tensor": "tensor", "values": "vector"},
    ),
    "make_tensor_map": OpDefinition(
        "Encode a tensor's TMA descriptor, in host code. `rows` replaces its box's second extent.",
        {"tensor": "tensor", "rows": "i32?"},
        "tensor_map",
    ),
    "make_matrix_desc": OpDefinition(
        "The descriptor by which an MMA reads a tile of shared memory.",
        {"pointer": "ptr"},
        "matrix_desc",
        pure=True,
    ),
    "make_copy_atom": OpDefinition(
        "The copy that its type describes, with its run-time state.",
        {"map": "tensor_map?", "barrier": "ptr?", "blocks": "i16?", "policy": "i64?"},
        "any_copy",
        pure=True,
    ),
    "make_mma_atom": OpDefinition(
        "The MMA that its type describes, with its run-time state.",
        {"accumulate": "i1", "fields": "i32*"},
        "any_mma",
        pure=True,
    ),
    "copy": OpDefinition(
        "Copy a thread's partition with an atom.",
        {"atom": "any_copy", "src": "tensor", "dst": "tensor", "pred": "tensor?"},
    ),
    "gemm": OpDefinition(
        "Multiply a thread's fragments with an atom: `d = a @ b.T + c`.",
        {"atom": "any_mma", **dict.fromkeys("dabc", "tensor")},
    ),
    "encode_float": OpDefinition(
        "Round floats to the 8- or 4-bit type `element`.",
        {"values": "any"},
        "any",
        ("element",),
        pure=True,
    ),
    "decode_float": OpDefinition(
        "Read floats of the 8- or 4-bit type `element`.",
        {"values": "any"},
        "any",
        ("element",),
        pure=True,
    ),
    "widen": OpDefinition(
        "Convert whole words of the packed type `element` to 16-bit floats.",
        {"values": "vector"},
        "vector",
        ("element",),
        pure=True,
    ),
    "call": OpDefinition(
        "Call a C function.", {"words": "i64*"}, "any", ("symbol", "source", "types")
    ),
    "fence_stage": OpDefinition(
        "A proxy fence, if threads may have read what TMA loads under these mbarriers.",
        {"barriers": "smem"},
    ),
    "print": OpDefinition("Print a line.", {"values": "i64*"}, None, ("format",)),
    "require": OpDefinition(
        "Fail with `error` unless the condition holds.",
        {"condition": "i1", "values": "i64*"},
        None,
        ("error", "message"),
    ),
}

OPS = {f"cute.{name}": definition for name, definition in _CUTE.items()} | {
    f"isa.{name}": OpDefinition(each.summary, each.operands, each.result, each.modifiers, each.pure)
    for name, each in INSTRUCTIONS.items()
}

UNIONS = {
    "address": ("ptr", "matrix_desc"),
    "iterator": ("ptr", "matrix_desc", "coord"),
    "tile": ("value", "shared", "registers", "fragment", "buffer"),
    "leaves": ("layout", "coord"),
    "any_copy": ("copy_atom", "tiled_copy"),
    "any_mma": ("mma_atom", "tiled_mma"),
    # Instructions take addresses both before lowering and after it.
    "smem": ("ptr", "i32"),
    "tmem": ("ptr", "i32"),
    "gmem": ("ptr", "global_ptr"),
    "rmem": ("ptr", "llvm_ptr"),
    "memory": ("ptr", "i32", "global_ptr", "llvm_ptr"),
    "map": ("tensor_map", "llvm_ptr"),
}
_ALL_TYPES = TYPES | TILE_TYPES
_CONSTRAINTS = {
    "any": "irdl.any",
    "string": 'irdl.base "#builtin.string"',
    "number": 'irdl.base "#builtin.integer"',
    "integer": 'irdl.base "!builtin.integer"',
    "vector": 'irdl.base "!builtin.vector"',
    "llvm_ptr": "irdl.is !llvm.ptr",
    "global_ptr": "irdl.is !llvm.ptr<1>",
    **{name: f"irdl.is {name}" for name in ("i1", "i16", "i32", "i64", "f32")},
}


def _constraint(name: str, kind: str, dialect: str) -> str:
    if kind in TYPES and dialect == "tile":  # It is loaded later, so it cannot name their symbols.
        return f'irdl.base "!cute.{kind}"'
    if kind not in _ALL_TYPES:
        return _CONSTRAINTS[kind]
    parameters = ", ".join(f"%{name}_{parameter}" for parameter in _ALL_TYPES[kind])
    # Not `irdl.base`, on which `irdl.any_of` aborts.
    return f"irdl.parametric @{'tile' if kind in TILE_TYPES else 'cute'}::@{kind}<{parameters}>"


@cache
def _declare(name: str, kind: str, dialect: str) -> str:
    """Each use gets a variable of its own: IRDL gives a shared variable a single type."""
    members = UNIONS.get(kind, (kind,))
    # Only one member of a union can match, so they may share the variables of their parameters.
    types = TILE_TYPES if dialect == "tile" else TYPES
    free = dict.fromkeys(each for member in members for each in types.get(member, ()))
    text = "".join(f"%{name}_{parameter} = irdl.any\n" for parameter in free)
    if kind not in UNIONS:
        return f"{text}%{name} = {_constraint(name, kind, dialect)}\n"
    text += "".join(f"%{name}.{each} = {_constraint(name, each, dialect)}\n" for each in members)
    return f"{text}%{name} = irdl.any_of({', '.join(f'%{name}.{each}' for each in members)})\n"


def _group(clause: str, entries: dict[str, str], dialect: str) -> str:
    arity = {"?": "optional ", "*": "variadic "}
    constraints = "".join(_declare(x, kind.rstrip("?*"), dialect) for x, kind in entries.items())
    uses = ", ".join(f"{name}: {arity.get(kind[-1], '')}%{name}" for name, kind in entries.items())
    return f"{constraints}irdl.{clause}({uses})\n" if entries else ""


def _operation(name: str, op: OpDefinition, dialect: str) -> str:
    results = {f"result{at or ''}": kind for at, kind in enumerate(op.results)}
    body = _group("operands", op.operands, dialect) + _group("results", results, dialect)
    if op.attributes:
        body += "".join(_declare(attribute, "any", dialect) for attribute in op.attributes)
        body += f"irdl.attributes {{{', '.join(f'{_quoted(a)} = %{a}' for a in op.attributes)}}}\n"
    if regions := [f"region{at}" for at in range(op.regions)]:
        body += "".join(f"%{each} = irdl.region with size 1\n" for each in regions)
        body += f"irdl.regions({', '.join(f'{each}: %{each}' for each in regions)})\n"
    return f"irdl.operation @{name} {{\n{body}}}\n"


def _quoted(name: str) -> str:
    return f'"{name}"'


@cache
def irdl_text(dialect: str, ops: int) -> str:
    """`ops` is the total number of ops, so that the cached text is rebuilt when one is added."""
    types = {"cute": TYPES, "tile": TILE_TYPES}.get(dialect, {})
    body = "".join(
        f"irdl.type @{name} {{\n{_group('parameters', of, dialect)}}}\n"
        for name, of in types.items()
    )
    for full_name, op in OPS.items():
        if full_name.startswith(f"{dialect}."):
            body += _operation(full_name.removeprefix(f"{dialect}."), op, dialect)
    return f"irdl.dialect @{dialect} {{\n{body}}}\n"
