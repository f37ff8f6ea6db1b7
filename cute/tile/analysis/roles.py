"""Which warp role runs each op, and holds each tile.

Until specialize-warps, the kernel is one sequential program in which an op names its role in the
attribute `role`. An op without it belongs to the block's own threads.
"""

from __future__ import annotations

from typing import NamedTuple

from cute.tile.analysis import views
from cute.tile.ir.graph import Block, Kernel, Node, Var

COMPUTE, LOAD, MMA, EVERY_ROLE = "compute", "load", "mma", "all"
SCALES = "mma.scales"
"""No user's role can have this name, as it is no identifier."""
RESERVED_NAMES = (COMPUTE, LOAD, MMA, EVERY_ROLE)
REQUEST = "requested_role"
"""The attribute that tracing gives the ops inside `tile.role`. Only assign-roles reads it."""


class RoleRequest(NamedTuple):
    """The arguments of `tile.role`. With 0 `registers`, the compiler chooses."""

    name: str
    warps: int
    registers: int
    stages: int

    def __str__(self) -> str:
        return f"{self.name} warps={self.warps} registers={self.registers} stages={self.stages}"

    @classmethod
    def parse(cls, text: str) -> RoleRequest:
        name, *counts = text.split()
        return cls(name, *(int(each.partition("=")[2]) for each in counts))


def user_roles(kernel: Kernel) -> dict[str, RoleRequest]:
    """Those that assign-roles has accepted, by name."""
    requests = map(RoleRequest.parse, filter(None, kernel.get("roles", "").split(", ")))
    return {each.name: each for each in requests}


def role_of(item: Node | Var) -> str:
    return (item if isinstance(item, Node) else item.origin).role or COMPUTE


def readers_by_role(var: Var) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for reader in views.readers(var):
        found.setdefault(role_of(reader if reader.is_tile_op else var), []).append(reader)
    return found


def crosses_roles(var: Var) -> bool:
    """Whether a role reads the tile that did not make it."""
    return bool(var.node.kernel.get("roles")) and bool(readers_by_role(var).keys() - {role_of(var)})


def user_programs(kernel: Kernel) -> list[Block]:
    """After specialize-warps: the program of each of the user's roles, and of the block's own."""
    names = user_roles(kernel)
    roles = (each for each in kernel.ops("tile.role") if each["name"] in names)
    return [*(each.blocks[0] for each in roles), kernel.main_block]
