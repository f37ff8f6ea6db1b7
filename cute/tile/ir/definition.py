"""What the compiler asks of a tile op. Each op answers in one class, in `cute/tile/ops`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cute.dialects.ir.definitions import OPS, OpDefinition
from cute.errors import ToolchainError
from cute.tile.ir.register_layout import CoordinateMap, RegisterLayout

if TYPE_CHECKING:
    from cute.tile.ir.graph import Node, Var
    from cute.tile.ir.padding import AxisGroup, Padding


class Priority(IntEnum):
    """How strong a reason an op has to want a register layout, from the strongest."""

    PINNED = 0
    PINNED_INPUT = 1
    ACCUMULATOR = 2
    ACCUMULATOR_INPUT = 3
    MMA_OPERAND = 4
    COALESCED = 5
    DEFAULT = 6
    REDUCED = 7


class Anchor(NamedTuple):
    """A register layout that an op wants for `var`. Layout inference propagates it from there.

    From `Priority.COALESCED` on, those with more `elements` come first: by default, those of `var`.
    """

    priority: Priority
    var: Var
    layout: RegisterLayout
    elements: int = 0


class TileOp:
    """The base class of op definitions. Its defaults suit an op that does nothing special.

    The arguments named `layouts`, `gpu` and `cpu` are the `LayoutAssignment` of infer-layouts, the
    `Emitter` of lower-to-cute, and the `BlockEmitter` of the CPU back end.
    """

    attribute_types: dict[str, type]

    # Memory effects. A tile operand that is in a buffer or a fragment counts as read.
    reads: tuple[str, ...] = ()
    """The operands that are tensors or pointers which it reads."""
    writes: tuple[str, ...] = ()
    """The operands that are tensors, pointers, buffers or fragments which it writes."""
    has_other_effects = False
    """Whether it must stay although it writes nothing and its results are unused."""
    overlaps_mma = False
    """Whether asynchronous MMAs may stay in flight while it runs."""

    def write_kind(self, node: Node, name: str) -> str:
        """How it writes an operand. Two accesses of one kind need no barrier between them.

        The exceptions are "write", and "fetch" for an atomic whose result is used.
        """
        return "write"

    def view(self, node: Node) -> CoordinateMap | None:
        """For a view: the map from its coordinates to those of its operand `x`."""
        return None

    # Padding
    def paddable_axes(self, node: Node) -> Iterable[AxisGroup] | None:
        """The axes of its tiles along which it accepts padding, in groups that have one extent.

        None prevents the padding of all its tiles.
        """
        return None

    def apply_padding(self, node: Node, padding: Padding) -> None:
        """Keep the padding out of memory and results. The types have their padded shapes by now.

        By default, views remove the padding along each axis that `paddable_axes` does not list.
        """
        padding.hide_from(node, but=self.paddable_axes(node) or ())

    # Layouts
    result_is_buffer = False
    """Whether its result is in shared memory, in row-major order."""

    def is_cheap(self, node: Node) -> bool:
        """Whether to `rematerialize` it for each reader, if that is done for its operands too."""
        return False

    def anchors(self, node: Node) -> Iterable[Anchor]:
        return ()

    def forward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        """The result's layout that needs no conversion, if an operand has `layout`."""
        return None

    def backward(self, node: Node, layout: RegisterLayout) -> RegisterLayout | None:
        """The operands' layout that needs no conversion, if the result has `layout`."""
        return None

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        """Once inference is over: choose what it has left open, and add any ops that this takes."""

    def operand_layout(self, node: Node, name: str) -> RegisterLayout | None:
        """The layout in which `lower` reads a tile operand. insert-conversions provides it.

        By default that is the op's `layout` attribute, or else the layout of its result.
        """
        found = node.get("layout") or (node.result.layout if node.results else None)
        return found if isinstance(found, RegisterLayout) else None

    # Lowering. Each rule emits thread-level code, and returns what its result has become.
    def rematerialize(self, node: Node, gpu: Any, layout: RegisterLayout, at: CoordinateMap) -> Any:
        """This thread's values of the view that `at` takes of the result, or one scalar for all."""
        raise _no_rule(node, "rematerializing")

    def lower(self, node: Node, gpu: Any) -> Any:
        raise _no_rule(node, "this target")

    def lower_on_cpu(self, node: Node, cpu: Any) -> Any:
        """Without this rule, a kernel that has the op runs on the executor instead of as loops."""
        raise _no_rule(node, "CPU loops")

    @property
    def runs_as_loops(self) -> bool:
        return type(self).lower_on_cpu is not TileOp.lower_on_cpu


class ReadsInCurrentLayout(TileOp):
    """An op that can read its operand `x` in any layout. It records which in `layout`."""

    def assign_layouts(self, node: Node, layouts: Any) -> None:
        node.named["layout"] = layouts.current(node["x"])


def _no_rule(node: Node, purpose: str) -> ToolchainError:
    return ToolchainError(
        f"`{node.name}` has no lowering rule for {purpose}",
        fix="if the module's text was edited, run the passes that replace this op.",
    )


FOREIGN = TileOp()
"""The definition of every op of another dialect."""
DEFINITIONS: dict[str, TileOp] = {}

_Definition = TypeVar("_Definition", bound=type[TileOp])


def define(
    name: str,
    operands: dict[str, str] | None = None,
    result: str | tuple[str, ...] | None = None,
    attributes: dict[str, type] | None = None,
    *,
    decisions: dict[str, type] | None = None,
    regions: int = 0,
    pure: bool = False,
) -> Callable[[_Definition], _Definition]:
    """Register a subclass of `TileOp`, and declare the op in IRDL.

    Args:
        name: The op's name, such as "tile.reduce".
        operands: The type constraint of each operand. `?` marks an optional one, `*` a list.
        result: The constraint of the result, or those of several.
        attributes: The Python type of each attribute that the op always has.
        decisions: The same for the attributes that passes may add.
        regions: How many regions it has. Each is one block that ends in `gpu.yield`.
        pure: Whether it has no effect but its results.
    """

    def register(kind: _Definition) -> _Definition:
        summary = (inspect.getdoc(kind) or "").partition("\n\n")[0].replace("\n", " ")
        OPS[name] = OpDefinition(
            summary, operands or {}, result, (*(attributes or ()),), pure, regions
        )
        DEFINITIONS[name] = definition = kind()
        definition.attribute_types = {**(attributes or {}), **(decisions or {})}
        return kind

    return register
