"""Which values can differ between the threads of a block. All must agree about each tile op."""

from __future__ import annotations

from collections.abc import Iterator

from cute.dialects.ir.context import line_of
from cute.errors import TraceError
from cute.isa.copy import VectorCopy
from cute.tile.ir.graph import Kernel, Node, Var

UNIFORM_WRITES = {
    "cute.store": "tile.store_scalar",
    "cute.store_vector": "tile.store_vector",
    "cute.copy": "tile.copy_vector",
}
"""The tile op that stands for each thread-level write, where all threads would make it alike."""

_LOADS = ("cute.load", "cute.load_vector")
_FIX = (
    "tile.from_threads makes a tile of each thread's own values, and cute.where chooses by element."
)


def _is_per_thread(var: Var) -> bool:
    """Of the operands and results of a tile op, vectors are each thread's own."""
    return var.type.startswith("vector")


def _is_in_registers(var: Var) -> bool:
    return '"rmem"' in var.type


def _diverges_by_itself(node: Node, uniform_loads: set[Node]) -> bool:
    if node.name == "isa.special_register":
        return bool(node.attribute("register").startswith(("tid.", "laneid")))
    if node.name in _LOADS:
        return _is_in_registers(node.operands[0]) and node not in uniform_loads
    if node.is_tile_op:
        return any(map(_is_per_thread, node.results))
    return not (node.is_pure or node.blocks or node.name.startswith("cute.alloc"))


def divergent_values(kernel: Kernel) -> set[Var]:
    """A tile op that depends on one of them is refused."""
    return _divergent_values(kernel, set())


def _divergent_values(kernel: Kernel, uniform_loads: set[Node]) -> set[Var]:
    causes: dict[Var, Node] = {}
    sources = (node for node in kernel.ops() if _diverges_by_itself(node, uniform_loads))
    pending = [(x, node) for node in sources for x in node.results]
    while pending:
        var, cause = pending.pop()
        if var in causes:
            continue
        causes[var] = cause
        for user in var.users:
            if user.is_tile_op and not _is_per_thread(var):
                _refuse(user, "a scalar that it takes", cause)
            for outer in user.ancestors():
                if outer.has_function and var.node.position < outer.position:
                    _refuse(outer, "a scalar that its function uses", cause)
            carried = [each for at, each in user.carries.items() if user.operands[at] is var]
            steered = user.block.owner if user.name == "scf.condition" and user.block else user
            if steered.blocks and var in steered.controls():
                _check_no_tiles(steered, cause)
                carried += steered.blocks[-1].nodes[-1].carries.values()
                pending += [(x, cause) for x in steered.blocks[0].arguments]
            elif not user.blocks and not user.is_tile_op:
                pending += [(x, cause) for x in user.results]
            pending += [(x, cause) for each in carried for x in each.targets]
    return set(causes)


def _destination(node: Node) -> Var | None:
    """What a store, or a copy by plain loads and stores, writes. None for any other op."""
    if node.name == "cute.copy":
        return node.operands[2] if isinstance(node.operands[0].kind.record, VectorCopy) else None
    return node.operands[0] if node.name in UNIFORM_WRITES else None


def _allocations_of(var: Var) -> set[Node]:
    """The ops that make the register tensors which `var` may point into."""
    pending, seen, found = [var], {var}, set()
    while pending:
        var = pending.pop()
        given = var.carried.given if var.carried else var.node.operands
        if not (inputs := set(filter(_is_in_registers, given))):
            found.add(var.node)
        pending += inputs - seen
        seen |= inputs
    return found


def _is_uniform(node: Node, divergent: set[Var]) -> bool:
    controls = (x for outer in node.ancestors() for x in outer.controls())
    return divergent.isdisjoint([*node.operands, *controls])


def uniform_writes(kernel: Kernel, divergent: set[Var]) -> Iterator[Node]:
    """The thread-level writes to memory that every thread would make alike.

    `divergent` takes all that is read from register tensors to differ between threads. Here a
    register tensor differs only once something that differs may have been written to it.
    """
    owners = {
        var: _allocations_of(var)
        for node in kernel.ops()
        for var in node.operands
        if _is_in_registers(var)
    }
    differing = {x for made in owners.values() for x in made if x.name != "cute.alloc_rmem"}
    while owners:
        uniform = {var for var, made in owners.items() if differing.isdisjoint(made)}
        loads = {node for node in kernel.ops(*_LOADS) if node.operands[0] in uniform}
        divergent = _divergent_values(kernel, loads) | (owners.keys() - uniform)
        found = {x for var in uniform if _may_diverge(var, divergent) for x in owners[var]}
        if not found:
            break
        differing |= found
    for node in kernel.ops(*UNIFORM_WRITES):
        written = _destination(node)
        if written and not _is_in_registers(written) and _is_uniform(node, divergent):
            yield node


def _may_diverge(registers: Var, divergent: set[Var]) -> bool:
    """Whether an op may write, through `registers`, something that differs between threads."""
    for user in registers.users:
        if written := _destination(user):
            if written is registers and not _is_uniform(user, divergent):
                return True
        elif user.name == "cute.ptr_to_int" or not (
            user.is_pure or user.carries or user.name in _LOADS
        ):
            return True
    return False


def _check_no_tiles(construct: Node, cause: Node) -> None:
    for node in construct.walk():
        if node.is_tile_op:
            _refuse(node, "whether it is reached", cause)
    if any(result.is_tile for result in construct.results):
        _refuse(construct, "which tile is chosen", cause)


def _refuse(node: Node, what: str, cause: Node) -> None:
    node.set_location()
    subject = f"the op that makes {node.result}" if node.results and node.result.is_tile else "this"
    raise TraceError(
        f"the whole block must run {subject} together, but {what} differs from thread to thread\n"
        f"That comes from {line_of(cause.location)}.",
        fix=_FIX,
    )
