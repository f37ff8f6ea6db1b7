"""Testing a call's tensors against a variant of a bundle, and reporting that none fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cute.core.numeric import DTYPES, Boolean, Int32, Int64
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.control import only_if, unless
from cute.dialects.targets import native as c
from cute.dialects.targets.host import arguments as ffi
from cute.dialects.targets.host.exported.environment import Environment
from cute.errors import ArgumentError
from cute.runtime import dlpack
from cute.runtime.variants import Description, conditions, listing

_DESCRIBE = "entry.describe"
_SHOWN_RANK, _TEXT_BYTES = 6, 400


def _tensors(arguments: Sequence[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((at, each) for at, each in enumerate(arguments) if each["kind"] == "tensor")


def define_test(native: Environment, name: str, variant: Description) -> None:
    """Define ``name(slots)``, which returns 1 if `variant` takes those tensors, or else 0."""

    def require(condition: Any) -> None:
        with unless(Boolean(condition)):
            native.leave(0)

    device_type = dlpack.DEVICE_TYPES[variant["device"]]
    with native.function(name, ["i64"], "i32") as (slots,):
        layouts = {}
        for at, argument in _tensors(variant["arguments"]):
            slot, rank = scalar(slots, Int64) + at * ffi.ANY_BYTES, len(argument["shape"])
            require(ffi.is_tensor(slot))
            tensor = ffi.DLTensor.in_slot(slot)
            is_alike = tensor.holds(DTYPES[argument["dtype"]]) & (tensor.rank == rank)
            require(is_alike & (tensor.device_type == device_type))
            extents, _ = layouts[at] = tensor.layout(rank)
            is_aligned = tensor.address % argument["alignment"] == 0
            for extent in extents:
                is_aligned |= extent == 0
            require(is_aligned)
        fits = Boolean(True)
        for condition in conditions(variant, layouts):
            fits &= condition
        native.end(value_of(Int32(fits), Int32))


def define_describe(native: Environment) -> None:
    """Define a function that writes the type, layout and alignment of a slot's tensor as text."""
    with native.function(_DESCRIBE, ["i64", "i64"], "i32") as words:
        slot, text = (scalar(each, Int64) for each in words)
        native.format(text, _TEXT_BYTES, "no tensor")
        with only_if(ffi.is_tensor(slot)):
            tensor, names = ffi.DLTensor.in_slot(slot), ffi.Arguments(native, "", dlpack.CPU)
            dtype = names.name_of_type(tensor.type_code)
            device = names.name_of(tensor.device_type, dlpack.DEVICE_NAMES)
            native.format(text, _TEXT_BYTES, "{} of {} dimensions", dtype, tensor.rank)
            alignment = (tensor.address | 256) & -(tensor.address | 256)
            for rank in range(_SHOWN_RANK + 1):
                with only_if(tensor.rank == rank):
                    (extents, strides), fields = tensor.layout(rank), ",".join(["{}"] * rank)
                    pattern = f"{{}} ({fields}):({fields}) align={{}} on {{}}"
                    shown = dtype, *extents, *strides, alignment, device
                    native.format(text, _TEXT_BYTES, pattern, *shown)
        native.end(value_of(0, Int32))


def fail(native: Environment, bundle: str, variants: Sequence[Description], slots: Any) -> None:
    """Raise an error that shows the call's tensors and lists the variants."""
    given, texts = [], []
    for at, argument in _tensors(variants[0]["arguments"]):
        texts.append(c.stack(_TEXT_BYTES))
        native.call(_DESCRIBE, slots + at * ffi.ANY_BYTES, texts[-1])
        given.append(f"{c.literal(argument['name'])}: {{}}")
    message = f"no variant of {bundle} takes {', '.join(given)}\n{c.literal(listing(variants))}"
    fix = "\nFix: pass tensors like one of those, or export a variant for these."
    native.fail(ArgumentError, message + fix, *map(c.Text, texts))
