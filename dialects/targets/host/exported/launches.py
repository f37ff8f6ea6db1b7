"""A launch plan: the host function's driver calls, as data that any program can replay.

The host function is built as usual, but with marker ops in place of its checks and driver calls. So
the plan cannot disagree with the code.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from string import Formatter
from typing import Any

from cute.core.numeric import Boolean, Int64
from cute.core.tensor import PointerType, Tensor
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import truth
from cute.dialects.ir.types import TensorType
from cute.dialects.lowering.driver import find_ops, lowering, operations
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.host.arguments import Arguments
from cute.dialects.targets.host.device import Device, LaunchOptions, Parameters, TensorMap
from cute.dialects.targets.host.exported.drivers import DRIVERS
from cute.dialects.targets.host.exported.steps import NotDescribable, Operand, Steps, bits_of
from cute.dialects.targets.host.function import Host
from cute.dialects.targets.native import Native
from cute.dialects.targets.nvidia.cuda import tensor_map_codes
from cute.errors import CuteError
from cute.isa.nvidia import tma
from cute.isa.target import Target
from cute.runtime import dlpack

_MARKER = "cute.require"
_Describe = Callable[[Steps, Operand], dict[str, Any] | None]


def _word(x: Any) -> Any:
    return value_of(x, Int64).ir


class _Markers(Native):
    """Emits marker ops.

    Each has a manifest list, and a function that builds its entry from its predicate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.items: list[tuple[str, _Describe]] = []
        self.is_unpacking = True

    def mark(self, group: str, describe: _Describe) -> None:
        number, true = str(len(self.items)), value_of(True, Boolean)
        self.builder.emit(_MARKER, condition=true, values=[], error="", message=number)
        self.items.append((group, describe))

    def check(
        self, condition: Any, error: type[CuteError] | str, message: str, *values: Any
    ) -> None:
        if truth(condition) is True or (self.is_unpacking and truth(condition) is False):
            return
        holds, is_unpacking = value_of(condition, Boolean).ir, self.is_unpacking
        parts = Formatter().parse(message)
        text = "".join(plain + "_" * (field is not None) for plain, field, *_ in parts)

        def describe(steps: Steps, when: Operand) -> dict[str, Any] | None:
            try:
                return {"when": when, "holds": steps.operand(holds), "message": text}
            except NotDescribable:
                # It checks a type, a rank or a device, which the signature already states.
                if is_unpacking:
                    return None
                raise

        self.mark("checks", describe)


class _Recorder(Device):
    def __init__(self, markers: _Markers, fixed_shared_bytes: Callable[[str], int]) -> None:
        super().__init__(markers)
        self._fixed_shared_bytes = fixed_shared_bytes
        self._markers, self._maps = markers, dict[Any, Callable[[Steps], dict[str, Any]]]()

    def enter(self, arguments: Arguments, state: Any) -> None:
        self._markers.is_unpacking = False

    def _encode(self, descriptor: Any, contents: TensorMap) -> None:
        if contents.kind.corners:
            raise NotDescribable("it uses TMA's im2col mode")
        address, codes = _word(contents.address), tensor_map_codes(contents)
        lists = contents.extents, contents.strides, contents.kind.box
        extents, strides, box = (list(map(_word, each)) for each in lists)
        self._last_map = lambda steps: {
            "address": steps.operand(address),
            "extents": list(map(steps.operand, extents)),
            "strides": list(map(steps.operand, strides)),
            "box": list(map(steps.operand, box)),
            **codes,
        }

    def encode_tensor_map(self, kind: tma.TensorMapType, tensor: Tensor) -> Value:
        descriptor = super().encode_tensor_map(kind, tensor)
        self._maps[descriptor.ir] = self._last_map
        return descriptor

    def _parameter(self, steps: Steps, value: Value, is_map: bool) -> dict[str, Any]:
        if not is_map:
            return {"bytes": max(bits_of(value.ir) // 8, 1), "value": steps.operand(value.ir)}
        if value.ir not in self._maps:
            raise NotDescribable("it chooses a TMA descriptor at run time")
        return {"tensor_map": self._maps[value.ir](steps)}

    def _start(
        self,
        name: str,
        sizes: list[Any],
        shared_bytes: Any,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        dynamic = shared_bytes - self._fixed_shared_bytes(name)
        words = list(map(_word, [*[*sizes, 1, 1, 1][:9], dynamic]))

        def describe(steps: Steps, when: Operand) -> dict[str, Any]:
            numbers = list(map(steps.operand, words))
            return {
                "kernel": name,
                "when": when,
                "grid": numbers[:3],
                "block": numbers[3:6],
                "cluster": numbers[6:9],
                "shared_bytes": numbers[9],
                "stream": steps.operand(options.stream.ir) if options.stream else None,
                "use_pdl": options.use_pdl,
                "cooperative": options.cooperative,
                "parameters": [self._parameter(steps, *each) for each in parameters],
            }

        self._markers.mark("launches", describe)


class _MarkedHost(Host):
    def __init__(self, source: Any, binary: Binary) -> None:
        driver = DRIVERS[current().target.vendor]
        super().__init__(source, dlpack.DEVICE_TYPES[driver.device], binary)
        self.native = self.markers = _Markers()
        self.device = _Recorder(self.markers, partial(driver.fixed_shared_bytes, binary.report))
        self.inputs: dict[Any, Operand] = {}
        self._count = 0

    def _unpack(self, arguments: Arguments, slot: Any, name: str, kind: Any) -> list[Value]:
        parts, index = super()._unpack(arguments, slot, name, kind), self._count
        self._count += 1
        if isinstance(kind, TensorType):
            passed = arguments.tensors[-1]
            self.inputs[_word(passed.address)] = f"{index}.data"
            for role, leaves in {"shape": passed.extents, "strides": passed.strides}.items():
                self.inputs |= {_word(x): f"{index}.{role}.{mode}" for mode, x in enumerate(leaves)}
        elif isinstance(kind, PointerType):
            self.inputs[parts[0].ir.owner.operands[0]] = f"{index}.data"
        else:
            self.inputs[parts[0].ir] = f"{index}.value"
        return parts


def _collect(
    block: Any, when: Operand, markers: _Markers, steps: Steps, found: dict[str, Any]
) -> None:
    for op in operations(block):
        if op.name == _MARKER and not op.attributes["error"].value:
            group, describe = markers.items[int(op.attributes["message"].value)]
            found[group] += filter(None, [describe(steps, when)])
        elif any(not each.attributes["error"].value for each in find_ops(op, _MARKER)):
            if op.name != "scf.if":
                raise NotDescribable("it launches or checks in a loop")
            for region, test in zip(op.regions, ("ne", "eq"), strict=True):
                taken = steps.step(test, 1, steps.operand(op.operands[0]), 0)
                inner = taken if when == 1 else steps.step("and", 1, when, taken)
                for each in region.blocks:
                    _collect(each, inner, markers, steps, found)


def describe_launches(text: str, target: Target, binary: Binary) -> dict[str, Any]:
    """The plan's "steps", "checks" and "launches"; or, under "beyond", why there is none."""
    with lowering(text, target) as (source, _):
        host, found = _MarkedHost(source, binary), dict[str, Any](checks=[], launches=[])
        if find_ops(host.function, ("cute.call", "cute.print")):
            return {"beyond": "it prints or calls a C function"}
        host.build()
        steps = Steps(host.inputs)
        functions = (op for op in operations(current().module.body) if op.name == "llvm.func")
        try:
            for block in (block for op in functions for block in op.regions[0].blocks):
                _collect(block, 1, host.markers, steps, found)
        except NotDescribable as reason:
            return {"beyond": str(reason)}
        return {"steps": steps.listed, **found}
