"""The sizes and arguments of each launch, when the host function is called as it was compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cute.core.numeric import Integer
from cute.core.tensor import PointerType
from cute.core.tuples import round_up
from cute.dialects.ir import types
from cute.dialects.ir.builder import Function, current
from cute.dialects.ir.functions import function_body
from cute.dialects.ir.packing import Handle
from cute.dialects.ir.types import TensorType
from cute.dialects.lowering.driver import Translator, segments
from cute.dialects.lowering.views import POINTER, part_types, parts_of
from cute.dialects.targets.host.function import host_function_of, parameters_of
from cute.explain import lanes
from cute.explain.lanes import Lanes, exactly, unknown
from cute.explain.operations import Known, bits_of, filled
from cute.explain.sampling import Sampler, Threads
from cute.runtime import dlpack
from cute.tile.ir import text as ir_text
from cute.tile.ir.graph import Node, Var

_ARRAY_SPACING = 1 << 44
_KEPT_ALIGNMENT = {dlpack.CPU: 16, dlpack.CUDA: 256, dlpack.ROCM: 256}
"""The alignment of the device's allocations. Higher address bits are arbitrary."""
_SAMPLED = ((0, 1, 2, 3, 4, 5, 6, 7), (0, 4, 2, 6, 1, 5, 3, 7), (0, 3, 5, 6, 7, 4, 2, 1))
"""Blocks' coordinates along x, y and z, in orders that keep them off any diagonal."""

Coordinates = tuple[int, ...]


class Launch(NamedTuple):
    grid: list[Lanes]
    block: list[Lanes]
    cluster: tuple[int, ...]
    shared_bytes: Lanes
    arguments: list[Known]

    @property
    def threads(self) -> int | None:
        extents = [each.number for each in self.block]
        return None if None in extents else prod(filter(None, extents))

    def first_blocks(self) -> list[Coordinates]:
        """Every block of a small grid; otherwise a sample that varies along each axis, as alignment
        does.
        """
        count = len(_SAMPLED[0])
        extents = [count if each.number is None else max(each.number, 1) for each in self.grid]
        if prod(extents) <= count:
            return list(np.ndindex(*extents))
        return list(dict.fromkeys(map(tuple, np.transpose(_SAMPLED) % extents)))

    def last_block(self) -> Coordinates:
        return tuple(max(each.number or 1, 1) - 1 for each in self.grid)

    def _indices(self, blocks: Sequence[Coordinates]) -> Any:
        """Each thread's index in its block, as (warp, lane). The blocks' warps are concatenated."""
        assert self.threads
        size = current().target.warp_size
        one = np.arange(round_up(self.threads, size)).reshape(-1, size)
        return np.tile(one, (len(blocks), 1))

    def active(self, blocks: Sequence[Coordinates]) -> Any:
        """A block's last warp may be short."""
        return self._indices(blocks) < self.threads

    def special_registers(self, blocks: Sequence[Coordinates]) -> dict[str, Lanes]:
        rest = self._indices(blocks)
        places = np.repeat(blocks, len(rest) // len(blocks), 0).T[:, :, None]
        found = {"laneid": exactly(rest[:1]), "dynamic_smem_size": self.shared_bytes}
        rank, ranks = 0, 1
        for axis, at, grid, extent, size in zip(
            "xyz", places, self.grid, self.block, self.cluster, strict=True
        ):
            rest, thread = np.divmod(rest, extent.values)
            rank, ranks = rank + at % size * ranks, ranks * size
            numbers = {
                "tid": thread,
                "ctaid": at,
                "cluster.ctaid": at % size,
                "clusterid": at // size,
            }
            clusters = lanes.apply("div", grid, exactly(size), 32)
            found |= {f"{name}.{axis}": exactly(each) for name, each in numbers.items()}
            found |= {
                f"ntid.{axis}": extent,
                f"nctaid.{axis}": grid,
                f"nclusterid.{axis}": clusters,
            }
        return found | {"cluster.ctarank": exactly(rank)}


def _parts(position: int, name: str, kind: Any, example: Any) -> Iterator[Lanes]:
    """The builtin values of one argument.

    Its `example` is an array's description, a scalar, or None.
    """
    if not isinstance(kind, TensorType | PointerType):
        is_known = isinstance(example, Integer)
        yield (
            exactly(np.uint64(int(example) % 2**64))
            if is_known
            else unknown([f"the argument `{name}`"], is_uniform=True)
        )
        return
    offset = example.address % _KEPT_ALIGNMENT[example.device[0]] if example else 0
    yield exactly((position + 1) * _ARRAY_SPACING + offset)
    if isinstance(kind, TensorType):
        layout = types.pattern_of(kind.layout)
        for role, field in {"shape": "shape", "stride": "strides"}.items():
            for mode, leaf in enumerate(getattr(layout, role)):
                if type(leaf) is not int and example:
                    yield exactly(getattr(example, field)[mode])
                elif type(leaf) is not int:
                    symbol = unknown([f"`{name}.{role}[{mode}]`"], is_uniform=True)
                    yield symbol._replace(step=leaf.divisibility & -leaf.divisibility)


def _lower_host(function: Any) -> Any:
    """Lower only the host's arithmetic.

    A launch becomes a call of the kernel, with its sizes first.
    """
    builder, body = current(), function.regions[0].blocks[0]

    def opaque(op: Any, operands: list[Any]) -> Any:
        kind = types.from_text(text := str(op.result.type))
        value = builder.value("llvm.mlir.undef", POINTER if kind else text)
        return Handle(value, kind) if kind else value

    def launch(op: Any, operands: list[Any]) -> None:
        _, *sizes, shared_bytes, arguments, _ = segments(op, operands)
        views = [view for group in (*sizes[:6], shared_bytes, arguments) for view in group]
        words, name = (
            [x for view in views for x in parts_of(view)],
            op.attributes["kernel"].value[-1],
        )
        builder.emit("isa.call", "i32", words=words, symbol=name, source="", types="")

    def leave_out(op: Any, operands: list[Any]) -> None:
        return None

    def finish(op: Any, operands: list[Any]) -> None:
        builder.operation("llvm.return")

    overrides = {"cute.require": leave_out, "cute.print": leave_out, "func.return": finish}
    translator = Translator(
        overrides | {"cute.make_tensor_map": opaque, "cute.call": opaque, "gpu.launch_func": launch}
    )
    parts = [part for each in body.arguments for part in part_types(str(each.type))]
    signature = {"sym_name": '"host"', "function_type": f"!llvm.func<void ({', '.join(parts)})>"}
    lowered = builder.operation("llvm.func", attributes=signature, regions=1)
    with function_body(lowered, Function(is_kernel=True), parts) as arguments:
        translator.bind(body.arguments, arguments)
        translator.block(body)
    return lowered


def _unreached(var: Var) -> Known:
    if var.node.name == "arith.constant" and var.type[0] == "i":
        return exactly(var.node.attribute("value"))
    return filled(var, unknown(["a launch that these arguments do not reach"], is_uniform=True))


def first_launches(module: Any, examples: Sequence[Any]) -> dict[str, list[Any]]:
    """For each kernel that is launched: the grid, the block, the shared bytes, the arguments."""
    function = host_function_of(module)
    root, found = ir_text.read(_lower_host(function)), dict[Node, list[Any]]()
    calls = {node: node.operands for node in root.walk() if node.name == "isa.call"}
    parameters = enumerate(zip(parameters_of(function), examples, strict=True))
    parts = (
        x for at, ((name, kind), example) in parameters for x in _parts(at, name, kind, example)
    )
    arguments: list[Known] = [
        part._replace(values=lanes.wrapped(part.values, bits_of(var)))
        for part, var in zip(parts, root.blocks[0].arguments, strict=True)
    ]

    def note(call: Node, threads: Threads, operands: list[Any]) -> None:
        found.setdefault(call, operands)

    Sampler(root, calls).run(arguments, {}, lanes.ALL_LANES, note)
    return {
        call.attribute("symbol"): found.get(call) or list(map(_unreached, call.operands))
        for call in calls
    }


def launch_of(kernel: Node, operands: list[Any]) -> Launch:
    attributes = kernel.op.attributes
    cluster = tuple(attributes["cute.cluster"]) if "cute.cluster" in attributes else (1, 1, 1)
    return Launch(operands[:3], operands[3:6], cluster, operands[6], operands[7:])
