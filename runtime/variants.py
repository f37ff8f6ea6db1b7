"""The rules by which a call selects one of a bundle's variants, from their manifest entries.

The native entry point and the Python code that allocates results both apply them. So they are
written with operators that work alike on ints, run-time integers and PyTorch's symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from cute.core.numeric import DTYPES
from cute.errors import ArgumentError
from cute.runtime import dlpack

Description = dict[str, Any]
"""An item of a manifest's "variants"."""

_MAX_LISTING = 2600
"""In characters. A native error message has a fixed size."""


def _fits(actual: Any, wanted: Any) -> Any:
    if not isinstance(wanted, dict):
        return actual == wanted
    is_multiple = actual % wanted["multiple_of"] == 0
    if wanted["bits"] == 64:
        return is_multiple
    return is_multiple & (actual >= -(2**31)) & (actual < 2**31)


def conditions(
    variant: Description, layouts: Mapping[int, tuple[Sequence[Any], Sequence[Any]]]
) -> Iterator[Any]:
    """What must hold of the extents and strides in `layouts`, which are by argument position."""
    for at, (extents, strides) in layouts.items():
        argument, is_empty = variant["arguments"][at], False
        for extent, wanted in zip(extents, argument["shape"], strict=True):
            yield _fits(extent, wanted)
            is_empty = is_empty | (extent == 0)
        # The stride of a mode of extent 1, or of an empty tensor, is arbitrary.
        unused = [is_empty | (extent == 1) for extent in extents]
        for skip, stride, wanted in zip(unused, strides, argument["strides"], strict=True):
            yield skip | _fits(stride, wanted)
        span = 1
        for mode in variant["compact"].get(str(at), ()):
            yield unused[mode] | (strides[mode] == span)
            span = span * extents[mode]
    for at, mode, other, other_mode in variant["equal"]:
        if at in layouts and other in layouts:
            yield layouts[at][0][mode] == layouts[other][0][other_mode]


def specificity(variant: Description) -> tuple[int, ...]:
    """A sort key. A variant that takes only some of the calls that another takes sorts higher."""
    tensors = [each for each in variant["arguments"] if each["kind"] == "tensor"]
    leaves = [leaf for each in tensors for leaf in (*each["shape"], *each["strides"])]
    dynamic = [leaf for leaf in leaves if isinstance(leaf, dict)]
    return (
        len(leaves) - len(dynamic),
        prod(leaf["multiple_of"] for leaf in dynamic) * prod(x["alignment"] for x in tensors),
        len(variant["equal"]) + len(variant["compact"]),
        sum(leaf["bits"] == 32 for leaf in dynamic),
    )


def _leaves_text(leaves: Sequence[Any]) -> str:
    def text(leaf: Any) -> str:
        if not isinstance(leaf, dict):
            return str(leaf)
        return f"?{{div={leaf['multiple_of']}}}" if leaf["multiple_of"] > 1 else "?"

    return f"({','.join(map(text, leaves))})"


def summary(variant: Description) -> str:
    """One line that shows the tensors that a variant takes, and where it runs."""
    tensors = [
        f"{each['name']}: {DTYPES[each['dtype']]} "
        f"{_leaves_text(each['shape'])}:{_leaves_text(each['strides'])}"
        f"{' compact' * (str(at) in variant['compact'])} align={each['alignment']}"
        for at, each in enumerate(variant["arguments"])
        if each["kind"] == "tensor"
    ]
    return f"{', '.join(tensors)} on {', '.join(variant['architectures']) or variant['device']}"


def listing(variants: Sequence[Description]) -> str:
    lines = ["The variants are:"]
    for index, each in enumerate(variants):
        if sum(map(len, lines)) + len(line := f"  {summary(each)}") > _MAX_LISTING:
            lines.append(f"  and {len(variants) - index} more, which the manifest lists.")
            break
        lines.append(line)
    return "\n".join(lines)


def select(
    bundle: str, variants: Sequence[Description], inputs: Mapping[int, dlpack.Array]
) -> list[Description]:
    """The variants that take `inputs`, whatever their addresses and their GPU.

    Extents and strides count pairs of 4-bit elements, as the manifest's do.
    """

    def takes(variant: Description) -> bool:
        for at, array in inputs.items():
            wanted, is_on_cpu = variant["arguments"][at], array.device[0] == dlpack.CPU
            if (
                dlpack.code_of(array.dtype) not in dlpack.codes_for(DTYPES[wanted["dtype"]])
                or len(array.shape) != len(wanted["shape"])
                or is_on_cpu != (variant["device"] == "cpu")
            ):
                return False
        return all(conditions(variant, {at: (x.shape, x.strides) for at, x in inputs.items()}))

    if chosen := list(filter(takes, variants)):
        return chosen
    given = (
        f"{variants[0]['arguments'][at]['name']}: {x.dtype} "
        f"{_leaves_text(x.shape)}:{_leaves_text(x.strides)} on {dlpack.name_of(x.device)}"
        for at, x in inputs.items()
    )
    raise ArgumentError(
        f"no variant of {bundle} takes {', '.join(given)}\n{listing(variants)}",
        fix="pass tensors like one of those, or export a variant for these.",
    )
