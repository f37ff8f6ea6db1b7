"""The canonicalize pass."""

from __future__ import annotations

from cute.dialects.ir.definitions import OPS
from cute.errors import TraceError
from cute.tile.analysis import views
from cute.tile.analysis.effects import has_effects
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.slices import copy_host_value, is_host_check, stages_of
from cute.tile.analysis.uniformity import UNIFORM_WRITES, divergent_values, uniform_writes
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, erase, erase_unused, redefine, remove_carried
from cute.tile.ir.graph import Kernel, Node, Var


def canonicalize(kernel: Kernel, backend: TileBackend) -> None:
    """Check that all threads reach each tile op together, and simplify the traced program."""
    divergent = divergent_values(kernel)
    if any(node.is_tile_op for node in kernel.ops()):
        for write in uniform_writes(kernel, divergent):
            named = dict(zip(OPS[write.name].operands, write.operands, strict=False))
            redefine(write, UNIFORM_WRITES[write.name], **named)
    simplify_carried_tiles(kernel)
    for node in kernel.ops("tile.alloc_shared"):
        _forward_loads(node.result)
        kernel.reindex()
    erase_unused(kernel, _is_erasable)
    for node in reversed(kernel.ops("tile.alloc_shared")):
        kernel.reindex()
        if node.result.users and all(user.name == "tile.store" for user in node.result.users):
            erase(*node.result.users)
            erase_unused(kernel, _is_erasable)
    for node in filter(_is_widened_again, kernel.ops("tile.pointwise")):
        node.named["keep_narrow"] = True
    _hoist_host_checks(kernel)


def _is_erasable(node: Node) -> bool:
    return node.is_tile_op and not has_effects(node)


def simplify_carried_tiles(kernel: Kernel) -> None:
    """Tracing carries each variable that a loop or branch assigns, even if nothing reads it."""
    carried = (each for node in kernel.ops() for each in node.carries.values())
    unread = {each for each in carried if each.targets[0].is_tile}

    def is_read(var: Var) -> bool:
        uses = ((user, at) for user in var.users for at, x in enumerate(user.operands) if x is var)
        return any(user.carries.get(at) not in unread for user, at in uses)

    while found := {each for each in unread if any(map(is_read, each.targets))}:
        unread -= found
    remove_carried(unread)
    for node in kernel.ops():
        if node.blocks and any(each.type.startswith("!tile.shared") for each in node.results):
            node.set_location()
            raise TraceError(
                "which shared tile a variable stands for is decided at run time",
                fix="give one tile.shared a mode for the choice, and pick from that with `at`.",
            )


def _is_static_slice(load: Node) -> bool:
    region = MemoryRegion(load)
    if region.is_masked_or_gathered or -1 in region.axes:
        return False
    bounds = zip(region.starts, region.tile.shape, region.memory.shape, strict=True)
    return all(type(start) is int and 0 <= start <= end - size for start, size, end in bounds)


def _stores_loaded_tile(node: Node) -> bool:
    if node.name != "tile.store" or not MemoryRegion(node).is_whole:
        return False
    return node["x"].node.name == "tile.load" and not node["x"].node["memory"].is_tile


def _forward_loads(memory: Var) -> None:
    """Turn the loads from a user's shared tile into views, so that they need no registers.

    A view is of the tile itself, if that does not change while the view is read. If the tile only
    passes on a load that would go to shared memory anyway, the view is of that load.
    """
    writes = [user for user in memory.users if user.name != "tile.load"]
    for load in [x for x in memory.users if x.name == "tile.load" and _is_static_slice(x)]:
        var = load.result
        view = {"starts": MemoryRegion(load).starts, "steps": (1,) * len(var.shape)}
        nearby = [top for write in writes if (top := write.ancestor_in(var.block))]
        latest = next((top for top in reversed(nearby) if top.position < load.position), None)
        is_operand = any(reader.name == "tile.gemm" for reader in views.readers(var))
        if latest and _stores_loaded_tile(latest) and (stages_of(load) > 1 or is_operand):
            redefine(load, "tile.slice", x=latest["x"], **view)
        elif any(load.position < top.position <= views.last_use(var).position for top in nearby):
            made = InsertionPoint.before(load).add("tile.slice", var.kind, x=memory, **view)
            redefine(load, "tile.pointwise", function="convert", a=made.result)
        else:
            redefine(load, "tile.slice", x=memory, **view)


def _widens(node: Node) -> bool:
    is_conversion = node.name == "tile.pointwise" and node["function"] == "convert"
    return is_conversion and node.result.dtype.width > node["a"].dtype.width


def _is_widened_again(node: Node) -> bool:
    """Whether it repeats a conversion that was made before a reduction."""
    if not _widens(node):
        return False
    first = min(each.position for each in node["a"].users if _widens(each))
    between = (x for x in node.result.block.nodes if first < x.position < node.position)
    return first < node.position and any(x.name == "tile.reduce" for x in between)


def _hoist_host_checks(kernel: Kernel) -> None:
    """The host makes a check for the kernel only if every thread is sure to reach it."""
    checks = list(filter(is_host_check, kernel.body.nodes))
    start = InsertionPoint.before(next(x for x in kernel.body.nodes if x not in checks))
    copies: dict[Var, Var] = {}
    for check in checks:
        check.operands = [copy_host_value(each, start, copies) for each in check.operands]
        start.put(check)
