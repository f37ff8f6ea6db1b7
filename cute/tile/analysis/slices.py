"""Backward slices, and other questions about what a value is computed from or goes into."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from cute.tile.analysis.views import is_in_shared_memory
from cute.tile.ir.editing import InsertionPoint, Slice
from cute.tile.ir.graph import LOOPS, CarriedValue, Kernel, Node, Var, position_of

_MOST_REMATERIALIZED_OPS = 48


def backward_slice(
    roots: Iterable[Node | Var], inside: Node, given: Collection[Var] = frozenset()
) -> Slice:
    """The ops and carried values within `inside` that it takes to run `roots`, and those too.

    The values in `given` need not be computed.
    """
    found: Slice = set()
    pending: list[Node | CarriedValue | Var] = list(roots)
    while pending:
        item = pending.pop()
        if isinstance(item, Var):
            owner = item.block.owner
            is_inside = not inside.block or owner is inside or inside in owner.ancestors()
            if is_inside and item not in given:
                pending.append(item.carried or item.node)
        elif item is not inside and item not in found:
            found.add(item)
            if isinstance(item, CarriedValue):
                is_own = item.owner is inside
                pending += [item.owner, *item.given[is_own:]]
            else:
                pending += item.controls() if item.blocks else item.operands
                pending += item.walk() if item.has_function else ()
                pending += [item.block.owner] if item.block else []
    return found


def ops_of(part: Slice) -> list[Node]:
    return sorted((each for each in part if isinstance(each, Node)), key=position_of)


def invariant_ops(var: Var, loop: Node) -> list[Node] | None:
    """The ops in `loop` that compute `var`, if all are pure and give the same in each iteration.

    Neither an MMA's result nor a tile in shared memory, which the loop may write, is invariant.
    """
    pending, found = [var], set[Node]()
    while pending:
        node = (each := pending.pop()).node
        if is_in_shared_memory(each):
            return None
        if (node is loop or loop in node.ancestors()) and node not in found:
            if node.blocks or not node.is_pure or node.name == "tile.mma":
                return None
            found.add(node)
            pending += node.operands
    return sorted(found, key=position_of)


def rematerializable(nodes: list[Node]) -> set[Var]:
    """The tiles that are cheaper to compute again, in any layout, than to convert."""
    sizes: dict[Var, int] = {}
    for node in (each for each in nodes if each.definition.is_cheap(each)):
        operands = [each for each in node.operands if each.is_tile]
        if all(each in sizes for each in operands):
            size = 1 + sum(sizes[each] for each in operands)
            sizes |= {node.result: size} if size <= _MOST_REMATERIALIZED_OPS else {}
    return set(sizes)


def _host_ops(var: Var) -> set[Node] | None:
    pending, found = [var], set[Node]()
    while pending:
        if (node := pending.pop().node).block and node not in found:
            if not node.is_pure or node.name.startswith(("isa.", "tile.")):
                return None
            found.add(node)
            pending += node.operands
    return found


def is_known_on_host(var: Var) -> bool:
    """Whether it is computed from the kernel's arguments alone, so that host code can do so too."""
    return _host_ops(var) is not None


def copy_host_value(var: Var, at: InsertionPoint, copies: dict[Var, Var]) -> Var:
    """Compute a value that `is_known_on_host` again. `copies` has those that are there already."""
    needed = sorted(_host_ops(var) or (), key=position_of)
    at.clone([node for node in needed if node.result not in copies], copies)
    return copies.get(var, var)


def is_host_check(node: Node) -> bool:
    """Of an op in the kernel's body: whether it is a check that the host makes for the kernel."""
    is_check = node.name in ("cute.require", "tile.require_disjoint")
    return is_check and all(map(is_known_on_host, node.operands))


def program_of(kernel: Kernel) -> list[Node]:
    """The ops of the kernel's body after the host's checks, which canonicalize has put first."""
    nodes = kernel.body.nodes
    return nodes[max((at + 1 for at, x in enumerate(nodes) if is_host_check(x)), default=0) :]


def stages_of(node: Node) -> int:
    """As `loop_stages`, unless it is a load that asks for fewer."""
    count = loop_stages(node)
    return min(count, int(node.get("most_stages", count)))


def loop_stages(node: Node) -> int:
    """The stage count of the innermost pipelined loop around it, or 1 for a load that `stays`."""
    if node.get("stays"):
        return 1
    return int(next(filter(None, (each.get("stages") for each in node.ancestors())), 1))


def accumulator_chain(gemm: Node) -> list[CarriedValue]:
    """What carries a GEMM's result, and nothing else, round to be its `acc` in the next iteration.

    The values of any branches come first, and the loop's last. It is empty if anything else
    reads the accumulator inside the loop.
    """
    chain, var, acc, readers = list[CarriedValue](), gemm.result, gemm["acc"], [gemm]
    while var.users == [end := var.block.nodes[-1]] and end.carries:
        chain.append(carried := end.carries[end.operands.index(var)])
        if carried.owner.name in LOOPS:
            is_argument = acc.carried is carried and acc is not carried.targets[0]
            is_only_use = sorted(map(id, acc.users)) == sorted(map(id, readers))
            return chain if is_argument and is_only_use and carried.owner.name == "scf.for" else []
        if set(carried.given) != {var, acc}:
            break
        readers += [source for source, _ in carried.sources if source is not end]
        var = carried.targets[0]
    return []
