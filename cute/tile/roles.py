"""Warp roles that the user writes."""

from __future__ import annotations

from dataclasses import dataclass

from cute.arch.operands import immediate
from cute.dialects.ir.builder import current
from cute.errors import ArgumentError, TraceError
from cute.tile.analysis.roles import REQUEST, RESERVED_NAMES, RoleRequest
from cute.tile.memory import stage_count
from cute.tile.values import block_threads


@dataclass(frozen=True)
class Role:
    """What `role` returns. It can be entered more than once."""

    _request: RoleRequest

    def __enter__(self) -> None:
        block_threads()
        if outer := current().tile_attributes.get(REQUEST):
            raise TraceError(
                f"the role {self._request.name!r} is inside {RoleRequest.parse(outer).name!r}",
                fix="end one `with` before the other begins.",
            )
        current().tile_attributes[REQUEST] = str(self._request)

    def __exit__(self, *_: object) -> None:
        del current().tile_attributes[REQUEST]


def role(name: str, warps: int = 4, *, registers: int | None = None, stages: int = 1) -> Role:
    """Run the tile ops in a ``with`` statement on warps of their own (warp specialization).

    The kernel is still written, and still behaves, as one sequential program. Each role runs ahead
    as far as its inputs allow. A tile that one role makes and another uses passes through shared
    memory, and scalars are computed by each role that needs them. Roles take effect on GPUs that
    have TMA and no tensor memory, such as Hopper. Elsewhere the block's own threads run every op.

    Args:
        name: An identifier. The statements that give the same name share their warps.
        warps: How many warps to add to the block for this role: a multiple of 4.
        registers: The number of registers per thread, a multiple of 8. By default, the remaining
            registers are divided equally among the other roles and the block's own threads.
        stages: The number of buffers for each tile that this role exchanges with another.

    Returns:
        A context manager.

    Raises:
        ArgumentError: If the name is reserved, or a count is out of range.
    """
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise ArgumentError(
            f"the role's name {name!r:.80} is not an identifier", fix='pass one such as "softmax".'
        )
    if name in RESERVED_NAMES:
        raise ArgumentError(
            f"the compiler uses the role {name!r} itself",
            fix=f"choose a name other than {', '.join(RESERVED_NAMES)}.",
        )
    return Role(
        RoleRequest(
            name,
            immediate(warps, "`warps`", range(4, 29, 4)),
            0 if registers is None else immediate(registers, "`registers`", range(24, 257, 8)),
            stage_count(stages),
        )
    )
