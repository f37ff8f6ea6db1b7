"""Which tiles live in shared memory, and in what arrangement. The others are in registers."""

from __future__ import annotations

from collections import defaultdict
from math import gcd

from cute.dialects.ir.definitions import STAGES
from cute.dialects.ir.types import TileType, text_of
from cute.errors import TraceError
from cute.isa.nvidia.shared_tiles import UNIT
from cute.tile.planning import graph, views
from cute.tile.planning.arrangement import PATTERN_ROWS, Arrangement
from cute.tile.planning.graph import Block, Node, Var
from cute.tile.planning.memory import TRANSFERS, Part
from cute.tile.planning.products import Product


def stages_of(node: Node) -> int:
    """Those of the innermost pipelined loop around it."""
    return int(next(filter(None, (each.attribute(STAGES) for each in node.outwards())), 1))


def last_use(var: Var) -> Node:
    """The last op of a tile's own block that reads it, itself or in its blocks."""
    found = (user.within(var.block) for user in views.readers(var))
    return max(filter(None, found), key=lambda node: node.position, default=var.node)


def is_widened_again(node: Node) -> bool:
    """Whether it repeats a conversion that a reduction has taken, to save registers meanwhile."""

    def widens(each: Node) -> bool:
        is_conversion = each.name == "tile.pointwise" and each["function"] == "convert"
        return is_conversion and each.result.dtype.width > each["a"].dtype.width

    if not (widens(node) and node.block):
        return False
    first = min(each.position for each in node["a"].users if widens(each))
    return any(
        x.name == "tile.reduce" and first < x.position < node.position for x in node.block.nodes
    )


def _insert(block: Block, at: int, name: str, like: Node, kind: TileType, **named: object) -> Var:
    node = Node(name, None, like.location, block, named=named)
    node.results = [Var(text_of(kind), node, block)]
    block.nodes.insert(at, node)
    return node.result


def is_whole(transfer: Node) -> bool:
    part = Part(transfer)
    return (
        not part.is_selective and part.tile.shape == part.memory.shape and set(part.starts) == {0}
    )


def _is_slice(load: Node) -> bool:
    part = Part(load)
    return (
        not part.is_selective
        and -1 not in part.axes
        and all(
            type(start) is int and 0 <= start <= whole - extent
            for start, extent, whole in zip(
                part.starts, part.tile.shape, part.memory.shape, strict=True
            )
        )
    )


def _resolve_shared_loads(memory: Var) -> None:
    """Read a `tile.shared` in place where it does not change, and skip it where it only relays a
    load that would go to shared memory anyway."""
    writes = [user for user in memory.users if user.name != "tile.load"]
    for load in [user for user in memory.users if user.name == "tile.load" and _is_slice(user)]:
        block, result = load.result.block, load.result
        nearby = [(top, write) for write in writes if (top := write.within(block))]
        top, latest = next(
            ((t, w) for t, w in nearby[::-1] if t.position < load.position), (None, None)
        )
        named = {"x": memory, "starts": Part(load).starts, "steps": (1,) * len(result.shape)}
        if (
            latest
            and latest is top
            and latest.name == "tile.store"
            and is_whole(latest)
            and latest["x"].node.name == "tile.load"
            and not latest["x"].node["memory"].is_tile
            and (stages_of(load) > 1 or any(x.name == "tile.gemm" for x in views.readers(result)))
        ):
            load.name, load.named = "tile.slice", {**named, "x": latest["x"]}
        elif any(load.position < top.position <= last_use(result).position for top, _ in nearby):
            view = _insert(block, block.nodes.index(load), "tile.slice", load, result.kind, **named)
            load.name, load.named = "tile.pointwise", {"function": "convert", "a": view}
        else:
            load.name, load.named = "tile.slice", named


def _drop_unused(root: Node) -> None:
    for node in list(root.inner())[::-1]:
        if node.name == "tile.store" and node["memory"].is_tile:
            is_unused = all(user.name == "tile.store" for user in node["memory"].users)
        else:
            is_unused = (
                node.is_tile_op
                and node.name not in ("tile.atomic", "tile.store", "tile.print")
                and not node.result.users
            )
        if is_unused and node.block:
            node.block.nodes.remove(node)
            for operand in node.operands:
                operand.users.remove(node)


def check_shared_tiles(root: Node) -> None:
    for node in root.inner():
        if any(each.type.startswith("!tile.shared") for each in node.results) and node.blocks:
            node.blame()
            raise TraceError(
                "which shared tile a variable stands for is decided at run time",
                fix="give one tile.shared a mode for the choice, and pick from that with `at`.",
            )


def simplify(root: Node) -> None:
    graph.drop_unread_tiles(root)
    check_shared_tiles(root)
    for node in [each for each in root.inner() if each.name == "tile.alloc_shared"]:
        _resolve_shared_loads(node.result)
        graph.index(root)
    _drop_unused(root)
    graph.index(root)


def _is_loaded(var: Var) -> bool:
    return var.node.name == "tile.load" and Part(var.node).is_global and bool(var.shape)


def _is_direct(store: Node) -> bool:
    """Whether it fills a `tile.shared`, for later reads, with a load that has no other use."""
    x, memory = store["x"], store["memory"]
    is_loaded_here = _is_loaded(x) and x.node.block is store.block
    if not (memory.is_tile and is_loaded_here and x.users == [store]):
        return False
    part, nodes = Part(x.node), x.block.nodes
    between = nodes[nodes.index(x.node) + 1 : nodes.index(store)]
    return (
        is_whole(store)
        and last_use(memory) is not store
        and not part.is_selective
        and part.axis == _contiguous_axis(memory)
        and all(each is memory.node or (each.is_pure and not each.is_tile_op) for each in between)
    )


def _contiguous_axis(var: Var) -> int:
    axis = Part(var.node).axis if _is_loaded(var) else var.node.named.get("axis")
    return len(var.shape) - 1 if axis is None else axis


def _chooses_addresses(root: Node) -> set[Var]:
    """The tiles from which indices and masks are computed."""
    transfers = (node for node in root.inner() if node.name in TRANSFERS)
    pending, found = [x for node in transfers for x in (*node["indices"], node["mask"]) if x], set()
    while pending:
        if (var := pending.pop()).is_tile and var not in found and not var.channel:
            found.add(var)
            pending += var.node.operands
    return found


class Placement:
    """`units` has the tiles in shared memory, each with a number that its panels must divide."""

    def __init__(self, root: Node) -> None:
        self.units: dict[Var, int] = defaultdict(int)
        addressing = _chooses_addresses(root)
        for node in root.inner():
            is_early = node.name == "tile.load" and stages_of(node) > 1 and _is_loaded(node.result)
            if node.name == "tile.alloc_shared" or (is_early and node.result not in addressing):
                self.units[node.result] = 0

    def _stage(self, var: Var, depth_axis: int) -> Var:
        """A copy in shared memory, made as soon as the tile is, so not again in an inner loop."""
        block, node = var.block, var.node
        at = block.nodes.index(node) + 1 if node.block is block else 0
        return _insert(block, at, "tile.stage", node, var.kind, x=var, axis=depth_axis)

    def _serves(self, var: Var, depth_axis: int, product: Product) -> bool:
        """Whether the instruction can read an operand where a load or the user puts it."""
        root = views.root_of(var)
        if not (_is_loaded(root) or root in self.units):
            return False
        if product.record and not product.is_wgmma:
            return True
        if (window := views.window_of(var)) is None or not product.record:
            return window is not None
        axis, item = _contiguous_axis(root), var.dtype.memory_bits // 8
        is_aligned = root.shape[axis] * item % UNIT == root.shape[1 - axis] % PATTERN_ROWS == 0
        return is_aligned and (item == 2 or window.axes[depth_axis] == axis)

    def place_operands(self, gemm: Node, product: Product) -> None:
        for role, depth_axis in {"a": 1, "b": 0}.items():
            if not self._serves(gemm[role], depth_axis, product):
                if role == "a" and product.record:
                    continue  # Tensor cores take A from registers too.
                gemm.named[role] = self._stage(gemm[role], depth_axis)
            root, window = views.root_of(gemm[role]), views.window_of(gemm[role])
            gemm.named[f"{role}_is_shared"], unit = True, 0
            if window:
                unit = window.starts[axis := _contiguous_axis(root)]
                if product.is_wgmma and product.record and window.axes[depth_axis] != axis:
                    unit = gcd(unit, product.record.shape[1 - depth_axis])
            self.units[root] = gcd(self.units[root], unit)

    def direct_loads(self, root: Node) -> set[Var]:
        """Those that a store makes itself, past the registers."""
        stores = (node for node in root.inner() if node.name == "tile.store")
        return {node["x"] for node in stores if node["x"] not in self.units and _is_direct(node)}

    def arrangements(self) -> dict[Var, Arrangement]:
        return {
            var: Arrangement.for_hardware(
                var.shape, var.dtype.memory_bits // 8, _contiguous_axis(var), unit
            )
            for var, unit in self.units.items()
        }
