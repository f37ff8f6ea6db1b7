"""The dialect's types as Python values. All that is static about a value is in its type.

A run-time leaf of a layout appears as ``?``, with its width and divisibility: ``?{i64 div=8}``.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from mlir import ir

from cute.core import leaves, tuples
from cute.core.basis import ScaledBasis, basis_value
from cute.core.facts import Facts
from cute.core.layout import Layout, unchecked_layout
from cute.core.notation import parse
from cute.core.numeric import DTYPES, DType, Float, Integer, TFloat32
from cute.core.numeric.python_ints import PythonInt
from cute.core.swizzle import ComposedLayout, Static, Swizzle
from cute.core.tensor import AddressSpace, PointerType
from cute.core.tuples import Tree, pretty_str
from cute.errors import LayoutError
from cute.isa.copy import CopyRecord
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.shared_tiles import MatrixFormat
from cute.isa.nvidia.tma import TensorMapType
from cute.isa.record import parse_record


@dataclass(frozen=True)
class ScalarType(Static):
    dtype: DType
    facts: Facts | None = None
    python_int: PythonInt | None = None


@dataclass(frozen=True)
class VectorType(Static):
    dtype: DType
    shape: Tree


@dataclass(frozen=True)
class LayoutType(Static):
    text: str


@dataclass(frozen=True)
class CoordType(Static):
    text: str


@dataclass(frozen=True)
class TensorType(Static):
    iterator: PointerType | MatrixFormat | CoordType
    layout: LayoutType


@dataclass(frozen=True)
class TileType(Static):
    """An array that a whole block holds: a value, or a place in shared memory."""

    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape)) or 'scalar'} tile of {self.dtype}"


class SharedTileType(TileType):
    pass


@dataclass(frozen=True)
class PackedTileType(TileType):
    """A tile of 4-bit elements. In the dialect it is `bytes` that hold pairs along `axis`."""

    axis: int

    @property
    def bytes(self) -> TileType:
        shape = (x // 2 if at == self.axis else x for at, x in enumerate(self.shape))
        return TileType(DTYPES["u8"], tuple(shape))

    def __str__(self) -> str:
        return f"{super().__str__()}, packed along axis {self.axis}"


@dataclass(frozen=True)
class StreamType(Static):
    pass


@dataclass(frozen=True)
class BuiltinType(Static):
    """An MLIR builtin type that has no class here, such as an LLVM struct."""

    text: str


@dataclass(frozen=True)
class CopyType(Static):
    """A copy atom; with `tiling`, the text of a tiled copy's TV layout and tiler."""

    record: CopyRecord
    dtype: DType
    tiling: tuple[str, ...] = ()


@dataclass(frozen=True)
class MmaType(Static):
    """An MMA atom; with `tiling`, the text of a tiled MMA's atom layout and permutation."""

    record: MmaRecord
    tiling: tuple[str, ...] = ()


@cache
def register_text(dtype: DType, lanes: int | None = None) -> str:
    """The builtin type of a scalar or vector. Types without arithmetic are held as integers."""
    is_float = issubclass(dtype, Float) and dtype.has_arithmetic
    scalar = "f32" if dtype is TFloat32 else dtype.short_name if is_float else f"i{dtype.width}"
    return scalar if lanes is None else f"vector<{lanes}x{scalar}>"


def _dialect_text(name: str, *parameters: object) -> str:
    def shown(parameter: object) -> str:
        return f'"{parameter}"' if isinstance(parameter, str) else text_of(parameter)

    return f"!cute.{name}<{', '.join(map(shown, parameters))}>"


@lru_cache(maxsize=1024)
def _pointer_text(kind: PointerType) -> str:
    swizzle = str(kind.swizzle or "")
    return _dialect_text("ptr", kind.dtype.short_name, kind.space.name, kind.alignment, swizzle)


def text_of(kind: Any) -> str:
    match kind:
        case PointerType():
            return _pointer_text(kind)
        case LayoutType():
            return f'!cute.layout<"{kind.text}">'
        case TensorType():
            return f"!cute.tensor<{text_of(kind.iterator)}, {text_of(kind.layout)}>"
        case CoordType():
            return f'!cute.coord<"{kind.text}">'
        case int():
            return str(kind)
        case ScalarType(dtype):
            return register_text(dtype)
        case VectorType(dtype, shape):
            return register_text(dtype, tuples.product(shape))
        case MatrixFormat():
            return _dialect_text("matrix_desc", str(kind))
        case TensorMapType(box, row_bytes, corners=corners) if corners:
            return _dialect_text(
                "tensor_map", f"{pretty_str(box)} {pretty_str(corners)}", row_bytes
            )
        case TensorMapType(box, row_bytes, atom, packing):
            form = "" if kind == TensorMapType(box, row_bytes) else f" {atom} {packing}".rstrip()
            return _dialect_text("tensor_map", pretty_str(box) + form, row_bytes)
        case CopyType(record, dtype, ()):
            return _dialect_text("copy_atom", str(record), dtype.short_name)
        case CopyType(record, dtype, tiling):
            return _dialect_text("tiled_copy", CopyType(record, dtype), *tiling)
        case MmaType(record, ()):
            return _dialect_text("mma_atom", str(record))
        case MmaType(record, tiling):
            return _dialect_text("tiled_mma", MmaType(record), *tiling)
        case StreamType():
            return "!cute.stream"
        case PackedTileType():
            return text_of(kind.bytes)
        case TileType(dtype, shape):
            name = "shared" if isinstance(kind, SharedTileType) else "value"
            return f'!tile.{name}<"{dtype.short_name}", "{pretty_str(shape)}">'
        case BuiltinType(text):
            return text
    raise TypeError(f"{kind!r} is not a type of the dialect")


@lru_cache(maxsize=4096)
def from_text(text: str) -> Any:
    """The inverse of `text_of` for the dialect's own types; None for a builtin one."""
    if not text.startswith(("!cute.", "!tile.")):
        return None
    name, _, inside = text.partition(".")[2].removesuffix(">").partition("<")
    # The bindings cannot read the parameters of an IRDL type, but can read them as an array.
    parameters = [
        from_text(str(each)) if isinstance(each, ir.TypeAttr) else each.value
        for each in ir.Attribute.parse(f"[{inside}]")
    ]
    match name, parameters:
        case "ptr", [element, space, alignment, swizzle]:
            swizzled = parse(swizzle) if swizzle else None
            return PointerType(DTYPES[element], AddressSpace[space], alignment, swizzled)
        case "value" | "shared", [element, shape]:
            return (TileType if name == "value" else SharedTileType)(DTYPES[element], parse(shape))
        case "matrix_desc", [record]:
            return parse_record(record)
        case "tensor_map", [described, row_bytes]:
            box, *form = described.split()
            if not form:
                return TensorMapType(parse(box), row_bytes)
            if form[0].startswith("("):
                return TensorMapType(parse(box), row_bytes, corners=parse(form[0]))
            return TensorMapType(parse(box), row_bytes, int(form[0]), "".join(form[1:]))
        case "copy_atom", [record, element]:
            return CopyType(parse_record(record), DTYPES[element])
        case "tiled_copy", [atom, *tiling]:
            return CopyType(atom.record, atom.dtype, tuple(tiling))
        case "mma_atom", [record]:
            return MmaType(parse_record(record))
        case "tiled_mma", [atom, *tiling]:
            return MmaType(atom.record, tuple(tiling))
    plain = {"layout": LayoutType, "coord": CoordType, "tensor": TensorType, "stream": StreamType}
    return plain[name](*parameters)


def _trees(x: Any) -> Tree:
    """The tuples that hold the leaves of a layout, a swizzled layout or a coordinate."""
    if isinstance(x, Layout):
        return x.shape, x.stride
    if not isinstance(x, ComposedLayout):
        return x
    if not isinstance(x.inner, Swizzle) or not isinstance(x.outer, Layout):
        raise LayoutError(
            f"a tensor with the layout {x} can only be indexed element by element",
            fix="use a plain layout, or one with a single swizzle.",
        )
    return x.offset, x.outer.shape, x.outer.stride


def run_time_leaves(x: Any) -> list[Any]:
    """The leaves of a layout or coordinate that its type leaves open, in the order they print."""
    found = (leaf for leaf in tuples.flatten_to_tuple(_trees(x)) if type(leaf) is not int)
    return [leaf for leaf in map(basis_value, found) if not tuples.is_static_leaf(leaf)]


@lru_cache(maxsize=4096)
def pattern_of(kind: LayoutType | CoordType) -> Any:
    """The layout or coordinate that a type describes, with a `SymInt` for each open leaf."""
    return parse(kind.text)


def filled(kind: LayoutType | CoordType, values: list[Any]) -> Any:
    """The layout or coordinate of type `kind` whose open leaves are the run-time `values`."""
    pattern, remaining = pattern_of(kind), iter(values)
    if not values:
        return pattern

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, ScaledBasis):
            return ScaledBasis(fill(leaf.value), leaf.path)
        if not isinstance(leaf, leaves.SymInt):
            return leaf
        dtype: type[Integer] = leaf.dtype
        return dtype(next(remaining).with_facts(dtype.limits._replace(divisor=leaf.divisibility)))

    trees = tuples.transform_leaf(fill, _trees(pattern))
    if isinstance(kind, CoordType):
        return trees
    layout = unchecked_layout(tuples.transform_leaf(leaves.natural, trees[-2]), trees[-1])
    return (
        layout if isinstance(pattern, Layout) else ComposedLayout(pattern.inner, trees[0], layout)
    )
