"""The types and ops of the `tile`, `cute` and `isa` dialects, and the IRDL that registers them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, cached_property

from cute.isa.instructions import INSTRUCTIONS


@dataclass(frozen=True)
class OpDefinition:
    """Operands and the result name a constraint. ``?`` marks an optional one, ``*`` a list."""

    summary: str
    operands: dict[str, str] = field(default_factory=dict)
    result: str | None = None
    attributes: tuple[str, ...] = ()
    pure: bool = False

    @cached_property
    def has_segments(self) -> bool:
        return sum(kind[-1] in "?*" for kind in self.operands.values()) > 1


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

TILE_TYPES = {name: {"element": "string", "shape": "string"} for name in ("value", "shared")}

GRID_AXES = "tile.grid_axes"
STAGES, SWIZZLE, MULTIPROCESSORS = "tile.stages", "tile.swizzle", "tile.multiprocessors"
"""The attribute of a pipelined loop, and the two of a kernel whose blocks have a schedule."""
OVERLAP, ALTERNATE = "tile.overlap", "tile.alternate"
"""The attributes of a pipelined loop whose wgmmas are to run beside its other work."""
UNLISTED = "cute.unlisted"
"""On a loop that the compiler adds for a rare case, which reports leave out."""
PURE = "tile.pure"
"""The attribute of a kernel that has tiles, and says nothing about its threads."""

# All the values of a list must have one type, so run-time leaves come in a list for each width.
_LEAVES = {"narrow": "i32*", "wide": "i64*"}

_CUTE = {
    "make_layout": OpDefinition(
        "The layout that its type spells, with an operand for each `?`.",
        _LEAVES,
        "layout",
        pure=True,
    ),
    "make_coord": OpDefinition(
        "The coordinate that its type spells, with an operand for each `?`.",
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
        "Room for `count` elements in a thread's registers.", {}, "ptr", ("count",)
    ),
    "alloc_smem": OpDefinition(
        "Room for `count` elements in shared memory, from the byte `start`.",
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
        "Encode a tensor's TMA descriptor, in host code.", {"tensor": "tensor"}, "tensor_map"
    ),
    "make_matrix_desc": OpDefinition(
        "The descriptor by which wgmma reads a tile of shared memory.",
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
        {"accumulate": "i1"},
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

_PART = {"memory": "tile_memory", "at": "coord", "indices": "value*", "mask": "value?"}
"""Where a tile lies in a tensor. `axes` has, for each of the tensor's modes, the tile's axis along
it or -1; `gathered` lists the modes whose coordinates are `indices`."""
_PLACING = ("axes", "gathered")
_X = {"x": "value"}

_TILE = {
    "full": OpDefinition("A scalar in every element.", {"scalar": "any"}, "value", pure=True),
    "iota": OpDefinition("0, 1, 2, ...", {}, "value", pure=True),
    "pointwise": OpDefinition(
        "Apply `function` to each element.",
        {"a": "value", "b": "value?", "c": "value?"},
        "value",
        ("function",),
        pure=True,
    ),
    "broadcast": OpDefinition("Repeat the axes of extent 1.", _X, "value", pure=True),
    "reshape": OpDefinition("The same elements under another shape.", _X, "value", pure=True),
    "transpose": OpDefinition("The axes in another order.", _X, "value", ("order",), pure=True),
    "slice": OpDefinition(
        "Evenly spaced elements along each axis.", _X, "value", ("starts", "steps"), pure=True
    ),
    "reduce": OpDefinition(
        "Combine the elements along `axis` by `function`.",
        _X,
        "value",
        ("function", "axis"),
        pure=True,
    ),
    "item": OpDefinition("The only element, as a scalar.", _X, "any", pure=True),
    "gemm": OpDefinition(
        "`a @ b + acc`; `split` may say how the warps share it.",
        dict.fromkeys(("a", "b", "acc"), "value"),
        "value",
        ("split",),
        pure=True,
    ),
    "alloc_shared": OpDefinition("An array in shared memory.", {}, "shared"),
    "load": OpDefinition(
        "Read a tile, with `fill` for what is outside or masked.",
        {**_PART, "fill": "any?"},
        "value",
        (*_PLACING, "evict_first"),
    ),
    "store": OpDefinition(
        "Write a tile, but for what is outside or masked.",
        {**_PART, **_X},
        None,
        (*_PLACING, "evict_first"),
    ),
    "atomic": OpDefinition(
        "Combine a tile with memory, and give what was there.",
        {**_PART, **_X},
        "value",
        (*_PLACING, "function"),
    ),
    "all_gather": OpDefinition("The tile of each block of the cluster.", _X, "value"),
    "pin": OpDefinition(
        "The same tile, held in a given thread-value layout.", _X, "value", ("layout",), pure=True
    ),
    "to_threads": OpDefinition(
        "This thread's values of a tile.", _X, "vector", ("layout",), pure=True
    ),
    "from_threads": OpDefinition(
        "The tile of each thread's values.", {"values": "vector"}, "value", ("layout",), pure=True
    ),
    "print": OpDefinition("Print a tile, once for each block.", _X, None, ("label",)),
}

OPS = {f"tile.{name}": definition for name, definition in _TILE.items()}
OPS |= {f"cute.{name}": definition for name, definition in _CUTE.items()} | {
    f"isa.{name}": OpDefinition(each.summary, each.operands, each.result, each.modifiers, each.pure)
    for name, each in INSTRUCTIONS.items()
}

UNIONS = {
    "address": ("ptr", "matrix_desc"),
    "iterator": ("ptr", "matrix_desc", "coord"),
    "tile_memory": ("tensor", "shared"),
    "leaves": ("layout", "coord"),
    "any_copy": ("copy_atom", "tiled_copy"),
    "any_mma": ("mma_atom", "tiled_mma"),
    # Instructions take addresses both before lowering and after it.
    "smem": ("ptr", "i32"),
    "gmem": ("ptr", "global_ptr"),
    "rmem": ("ptr", "llvm_ptr"),
    "memory": ("ptr", "i32", "global_ptr", "llvm_ptr"),
    "map": ("tensor_map", "llvm_ptr"),
}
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


def _declare(name: str, kind: str) -> str:
    """Each use gets a variable of its own: IRDL gives a shared variable a single type."""
    dialect, types = ("tile", TILE_TYPES) if kind in TILE_TYPES else ("cute", TYPES)
    if kind in types:  # Not `irdl.base`, on which `irdl.any_of` aborts.
        parameters = [f"%{name}_{parameter}" for parameter in types[kind]]
        free = "".join(f"{parameter} = irdl.any\n" for parameter in parameters)
        return f"{free}%{name} = irdl.parametric @{dialect}::@{kind}<{', '.join(parameters)}>\n"
    if kind not in UNIONS:
        return f"%{name} = {_CONSTRAINTS[kind]}\n"
    members = "".join(_declare(f"{name}_{member}", member) for member in UNIONS[kind])
    options = ", ".join(f"%{name}_{member}" for member in UNIONS[kind])
    return f"{members}%{name} = irdl.any_of({options})\n"


def _group(clause: str, entries: dict[str, str]) -> str:
    arity = {"?": "optional ", "*": "variadic "}
    constraints = "".join(_declare(name, kind.rstrip("?*")) for name, kind in entries.items())
    uses = ", ".join(f"{name}: {arity.get(kind[-1], '')}%{name}" for name, kind in entries.items())
    return f"{constraints}irdl.{clause}({uses})\n" if entries else ""


def _operation(name: str, op: OpDefinition) -> str:
    body = _group("operands", op.operands)
    body += _group("results", {"result": op.result} if op.result else {})
    if op.attributes:
        body += "".join(_declare(attribute, "any") for attribute in op.attributes)
        body += f"irdl.attributes {{{', '.join(f'{_quoted(a)} = %{a}' for a in op.attributes)}}}\n"
    return f"irdl.operation @{name} {{\n{body}}}\n"


def _quoted(name: str) -> str:
    return f'"{name}"'


@cache
def irdl_text() -> str:
    bodies = {
        dialect: "".join(
            f"irdl.type @{name} {{\n{_group('parameters', of)}}}\n" for name, of in types.items()
        )
        for dialect, types in {"cute": TYPES, "isa": {}, "tile": TILE_TYPES}.items()
    }
    for full_name, op in OPS.items():
        dialect, name = full_name.split(".")
        bodies[dialect] += _operation(name, op)
    return "".join(f"irdl.dialect @{name} {{\n{body}}}\n" for name, body in bodies.items())
