"""The assign-roles pass.

Afterwards each op reads tiles of its own role only, except that a view may be of another role's
tile. assign-memory puts the tiles under such views into buffers, and specialize-warps makes those
the stages of pipelines. Scalars have no role: each role computes those that it needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations, product
from typing import NoReturn

from cute.dialects.ir.builder import current
from cute.dialects.ir.context import line_of
from cute.dialects.ir.types import TileType
from cute.errors import ArgumentError, LaunchError, TraceError
from cute.tile.analysis import views
from cute.tile.analysis.effects import Effect, effects_of, has_effects
from cute.tile.analysis.hoisting import is_scalar_op, may_wait, require_disjoint
from cute.tile.analysis.hoisting import waits_of_every_role as repeated_waits
from cute.tile.analysis.roles import COMPUTE, REQUEST, RoleRequest, role_of, user_roles
from cute.tile.analysis.slices import backward_slice, ops_of, rematerializable
from cute.tile.analysis.uniformity import UNIFORM_WRITES
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, erase_unused, replace_operand
from cute.tile.ir.graph import CarriedValue, Kernel, Node, Var

_OF_THE_BLOCK = ("tile.pin", "tile.to_threads", "tile.from_threads", *UNIFORM_WRITES.values())
"""Ops that the user has laid out for the block's own threads."""
_FOR_ALL_THREADS = ("isa.barrier_arrive", "isa.cluster_", "isa.set_max_reg", "tile.all_gather")
_WARPGROUP = 4


def assign_roles(kernel: Kernel, backend: TileBackend) -> None:
    """Give each tile op the warp role that the user asked for, and check that it can have it."""
    requests: dict[str, RoleRequest] = {}
    for node in [each for each in kernel.ops() if REQUEST in each.named]:
        request = RoleRequest.parse(node.named.pop(REQUEST))
        if (first := requests.setdefault(request.name, request)) != request:
            node.set_location()
            raise ArgumentError(
                f"one role is described in two ways: `{first}` and `{request}`",
                fix="keep what `tile.role` returns in a variable, and enter that each time.",
            )
        if not (node.name in _OF_THE_BLOCK or node.get("split") or _reads_a_scalar(node)):
            node.named["role"] = request.name
    if not requests:
        return
    _declare(kernel, requests)
    _move_to_readers(kernel)
    _unify_carried(kernel)
    _localize_operands(kernel)
    _check_independent(kernel)


def _reads_a_scalar(node: Node) -> bool:
    source = node["x"].node if node.name == "tile.item" else node
    return source.name == "tile.load" and is_scalar_op(source)


def _declare(kernel: Kernel, requests: dict[str, RoleRequest]) -> None:
    target = current().target
    threads = {name: each.warps * target.warp_size for name, each in requests.items()}
    total = kernel.threads + sum(threads.values())
    if (
        kernel.threads % (group := _WARPGROUP * target.warp_size)
        or total > target.max_block_threads
    ):
        raise LaunchError(
            f"a block of {kernel.threads} threads cannot have roles of {threads} threads more",
            fix=f"launch a multiple of {group}, with at most {target.max_block_threads} in all.",
        )
    kernel.named |= {f"threads.{name}": count for name, count in threads.items()}
    kernel.named |= {"roles": ", ".join(map(str, requests.values())), "block_threads": total}


def _set_role(node: Node, role: str) -> None:
    node.named.pop("role", None)
    node.named |= {} if role == COMPUTE else {"role": role}


def _move_to_readers(kernel: Kernel) -> None:
    """A load or a shared tile that one role uses belongs to that role, wherever it is written."""
    for node in kernel.ops("tile.load", "tile.alloc_shared"):
        readers = list(views.readers(node.result))
        roles = {role_of(x if x.is_tile_op else node) for x in readers}
        if node.name == "tile.alloc_shared" and len(roles) > 1:
            stranger = next(x for x in readers if role_of(x) != role_of(readers[0]))
            _refuse(
                stranger,
                f"the roles {sorted(roles)} all use one `tile.shared`",
                "use it in one role. To pass data on, use a tile that the other role made.",
            )
        is_free = node.name != "tile.load" or not (node.role or node["memory"].is_tile)
        if len(roles) == 1 and is_free:
            _set_role(node, *roles)


def _copy_for(role: str, var: Var, before: Node, cheap: set[Var]) -> Var:
    """A tile of `role` that equals `var`: its cheap ops again, or a view of the other role's."""
    at = InsertionPoint(before, var.node.location)
    if not (var in cheap or views.is_view(var.node)):
        made = at.add("tile.reshape", TileType(var.dtype, var.shape), x=var)
    else:
        tiles = (each for each in var.node.operands if each.is_tile)
        values = {x: _local(role, x, before, cheap) for x in tiles}
        at.clone([var.node], values)
        made = values[var].node
    _set_role(made, role)
    return made.result


def _local(role: str, var: Var, before: Node, cheap: set[Var]) -> Var:
    is_own = role_of(var) == role and not (var in cheap or views.is_view(var.node))
    return var if is_own else _copy_for(role, var, before, cheap)


def _makers(var: Var, cheap: set[Var], seen: set[CarriedValue]) -> Iterator[Node]:
    """The ops that compute what a loop or branch carries, from the last."""
    if var.carried is None:
        yield from () if var in cheap else (var.node,)
    elif var.carried not in seen:
        seen.add(var.carried)
        for each in reversed(var.carried.given):
            yield from _makers(each, cheap, seen)


def _unify_carried(kernel: Kernel) -> None:
    """A carried tile stays in the registers of the role that last computes it."""
    cheap = rematerializable(kernel.ops())
    carried = dict.fromkeys(each for node in kernel.ops() for each in node.carries.values())
    makers = {x: next(_makers(x.targets[0], cheap, set()), None) for x in carried}
    roles = {x: role_of(op) if op else COMPUTE for x, op in makers.items() if x.targets[0].is_tile}
    for each, role in roles.items():
        for node, at in each.sources:
            given = node.operands[at]
            root = views.root_of(given)
            own = {roles[x.carried] if x.carried else role_of(x) for x in (given, root)}
            if own != {role}:
                copy = InsertionPoint(node, given.node.location).add(
                    "tile.pointwise", given.kind, function="convert", a=given
                )
                _set_role(copy, role)
                node.operands[at] = copy.result


def _localize_operands(kernel: Kernel) -> None:
    """Cheap tiles are computed again by each role, and the others are read through a view."""
    cheap = rematerializable(kernel.ops())
    for node in [each for each in kernel.ops() if each.is_tile_op]:
        for var in dict.fromkeys(each for each in node.operands if each.is_tile):
            is_view = views.is_view(node) and var not in cheap
            if role_of(var) != role_of(node) and not (is_view and not views.is_view(var.node)):
                replace_operand(node, var, _copy_for(role_of(node), var, node, cheap))
    erase_unused(kernel, lambda node: node.is_tile_op and node.is_pure)


def _refuse(node: Node, message: str, fix: str) -> NoReturn:
    node.set_location()
    raise TraceError(message, fix=fix)


def _program_of(role: str, kernel: Kernel) -> list[Node]:
    """The role's ops, and those that compute their scalars and their control flow."""
    nodes = [x for x in kernel.ops() if (x.is_tile_op and not _reads_a_scalar(x)) or has_effects(x)]
    tiles = {var for node in nodes for var in node.operands if var.is_tile}
    own = (each for each in nodes if role_of(each) == role)
    program, exclusive = ops_of(backward_slice(own, kernel, given=tiles)), set(nodes)
    for node in (each for each in reversed(program) if each in exclusive and role_of(each) != role):
        _refuse(
            node,
            f"the role {role!r} needs this scalar, which only {role_of(node)!r} can compute",
            "keep it a tile, as with `keepdims=True`; or compute it in the role that uses it.",
        )
    return program


def _check_independent(kernel: Kernel) -> None:
    """Only tiles order the roles, so none may access memory that another writes."""
    for node in kernel.ops():
        is_named_barrier = node.name == "isa.barrier_sync" and (
            len(node.operands) > 1 or node.operands[0].node.attribute("value") != 0
        )
        if is_named_barrier or node.name.startswith(_FOR_ALL_THREADS):
            _refuse(
                node,
                "a kernel with roles cannot use clusters' or named barriers, nor move registers",
                "remove the `tile.role` statements, or this.",
            )
    effects: dict[str, list[Effect]] = {
        role: [each for node in _program_of(role, kernel) for each in effects_of(node)]
        for role in (COMPUTE, *user_roles(kernel))
    }
    repeated = repeated_waits(kernel)
    for wait in (x for x in kernel.ops() if may_wait(x) and x not in repeated):
        if others := [role for role, own in effects.items() if own and role != role_of(wait)]:
            _refuse(
                wait,
                f"only one role would wait here, but {others[0]!r} accesses memory too",
                "load and store in the role that waits, and pass tiles to the others.",
            )
    for ours, theirs in permutations(effects.values(), 2):
        for write, other in product((each for each in ours if each.writes), theirs):
            if write.is_shared != other.is_shared:
                continue
            if not (write.argument and other.argument) or write.argument is other.argument:
                _refuse(
                    write.node,
                    "another role may access the memory that this writes\n"
                    f"That is at {line_of(other.node.location)}.",
                    "access each tensor that is written in one role only.",
                )
            require_disjoint(write.node, [(other.argument, write.argument)])
