"""Following views: ops that only say which element of another tile each element is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cute.tile.ir.editing import InsertionPoint, replace_operand
from cute.tile.ir.graph import Node, Var, position_of
from cute.tile.ir.register_layout import CoordinateMap, Coordinates, Shape, identity
from cute.tile.ir.types import BufferType

_ALIGNED_START = 32


def is_view(node: Node) -> bool:
    return node.definition.view(node) is not None


def root_of(var: Var) -> Var:
    """The tile that `var` is, or is a view of."""
    while is_view(var.node):
        var = var.node["x"]
    return var


def allocation_of(var: Var) -> Var:
    """As `root_of`, but from one stage of a buffer it goes on to the whole buffer."""
    root = root_of(var)
    return root.node["buffer"] if root.node.name == "tile.subview" else root


def stage_index(operand: Var) -> Var | None:
    """If it is a stage of a pipeline between warp roles, what the wait for that gave."""
    node = root_of(operand).node
    return node["index"] if node.name == "tile.subview" else None


def stage_views(index: Var) -> list[Var]:
    return [user.result for user in index.users if user.name == "tile.subview"]


def is_in_shared_memory(var: Var) -> bool:
    return var.is_tile and isinstance(root_of(var).kind, BufferType)


def has_no_storage(var: Var) -> bool:
    """After infer-layouts: whether it is a view, or a tile that is rematerialized."""
    return var.is_tile and var.layout is None


def is_rematerialized(var: Var) -> bool:
    """After infer-layouts: whether each reader computes the tile, in the layout that it needs."""
    return root_of(var).layout is None


@dataclass(frozen=True)
class ViewChain:
    """Several views as one map. It can be hashed, so what is derived from it can be cached."""

    maps: tuple[CoordinateMap, ...]

    def __call__(self, at: Coordinates) -> Coordinates:
        for each in self.maps:
            at = each(at)
        return at


def map_to_root(var: Var, first: CoordinateMap = identity) -> CoordinateMap:
    """Apply `first`, and then the views that lead from `var` to its root."""
    maps = [] if first is identity else [first]
    while found := var.node.definition.view(var.node):
        maps.append(found)
        var = var.node["x"]
    return ViewChain(tuple(maps)) if maps else identity


def same_view_of(view: Var, root: Var, at: InsertionPoint) -> Var:
    """Copy the views that lead from the root of `view` to `view`, so that they start at `root`."""
    chain, var = [], view
    while is_view(var.node):
        chain.append(var.node)
        var = var.node["x"]
    at.clone(reversed(chain), values := {var: root})
    return values[view]


def readers(var: Var) -> Iterator[Node]:
    """The ops that use a tile or a view of it, but for a copy that fills it."""
    pending = [var]
    while pending:
        for user in (top := pending.pop()).users:
            if is_view(user):
                pending.append(user.result)
            elif user.get("dst") is not top:
                yield user


def redirect_readers(old: Var, new: Var, among: Iterable[Node] | None = None) -> None:
    """Make the readers of `old` read `new`, which need be defined only just before the first."""
    for reader in dict.fromkeys(readers(old) if among is None else among):
        for operand in dict.fromkeys(reader.operands):
            if operand.is_tile and root_of(operand) is old:
                view = same_view_of(operand, new, InsertionPoint.before(reader))
                replace_operand(reader, operand, view)


def _uses_in_block(var: Var) -> list[Node]:
    return [top for each in readers(var) if (top := each.ancestor_in(var.block))]


def first_use(var: Var) -> Node:
    """The first op of a tile's own block that reads it, itself or in its regions."""
    return min(_uses_in_block(var), key=position_of, default=var.node)


def last_use(var: Var) -> Node:
    return max(_uses_in_block(var), key=position_of, default=var.node)


def operand_copies(var: Var) -> list[Var]:
    """The copies in registers that `tile.in_registers` makes of a tile for an MMA."""
    converted = (x.result for x in readers(var) if x.get("function") == "convert")
    copies = (each for each in converted if each.dtype is var.dtype)
    return [each for each in copies if any(x.name == "tile.mma" for x in readers(each))]


def unconverted(var: Var) -> Var:
    """The tile before any conversion of its layout."""
    while var.node.name == "tile.convert_layout":
        var = var.node["x"]
    return var


def is_zero(var: Var) -> bool:
    """Whether it is known to be a tile of zeros."""
    node = root_of(var).node
    if node.name != "tile.full" or node["scalar"].node.name != "arith.constant":
        return False
    return repr(node["scalar"].node.attribute("value")) in ("0", "0.0")


def varies(var: Var, axis: int) -> bool:
    """False if the tile is certain to be the same all along `axis`."""
    pending, seen = [var], {var}
    while pending:
        node = (top := pending.pop()).node
        if top.shape[axis] > 1 and node.name != "tile.full":
            if node.name not in ("tile.broadcast", "tile.pointwise", "tile.convert_layout"):
                return True
            pending += set(node.operands) - seen
            seen.update(node.operands)
    return False


class Window(NamedTuple):
    """A matrix as a part of the matrix `root`. Its axis i is `axes[i]` there, from `starts` on."""

    root: Var
    axes: Shape
    starts: Shape

    def source_of(self, at: Coordinates) -> Coordinates:
        return [start + at[axis] for start, axis in zip(self.starts, self.axes, strict=True)]


def window_of(var: Var) -> Window | None:
    """None unless the views only transpose the matrix and slice it at aligned places."""
    view = var.node
    if len(var.shape) != 2:
        return None
    if not is_view(view):
        return Window(var, (0, 1), (0, 0))
    if (inner := window_of(view["x"])) is None:
        return None
    if view.name == "tile.transpose":
        return inner._replace(axes=inner.axes[::-1])
    if view.name != "tile.slice":
        return inner if view.name == "tile.reshape" and view["x"].shape == var.shape else None
    if view["steps"] != (1, 1) or any(start % _ALIGNED_START for start in view["starts"]):
        return None
    return inner._replace(starts=tuple(inner.source_of(list(view["starts"]))))
