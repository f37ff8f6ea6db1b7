"""A host function's arguments as the manifest lists them, and as its C entry takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.core.leaves import SymInt
from cute.core.numeric import DTYPES, Float
from cute.core.tensor import PointerType
from cute.dialects.ir.context import new_context, parse_module
from cute.dialects.ir.types import StreamType, TensorType, pattern_of
from cute.dialects.targets.host.arguments import packed_mode
from cute.dialects.targets.host.function import host_function_of, parameters_of


class Signature(NamedTuple):
    """`result` is the short name of an element type."""

    arguments: list[dict[str, Any]]
    result: str | None


class CParameter(NamedTuple):
    """`role` is "data", "shape", "strides" or "value" for a part of the argument `index`. It is
    "result" or "stream" for a parameter that only C has. Where the variants of a bundle differ, a
    tensor has no stated type, and is one parameter with the role "tensor"."""

    role: str
    argument: int = -1
    mode: int = 0


def _leaf(leaf: int | SymInt, per_item: int) -> Any:
    if not isinstance(leaf, SymInt):
        return leaf // per_item
    return {"bits": leaf.width, "multiple_of": max(leaf.divisibility // per_item, 1)}


def _describe(kind: Any) -> dict[str, Any]:
    if isinstance(kind, StreamType):
        return {"kind": "stream"}
    if isinstance(kind, PointerType):
        return {"kind": "pointer", "dtype": kind.dtype.short_name, "alignment": kind.alignment}
    if not isinstance(kind, TensorType):
        return {"kind": "scalar", "dtype": kind.short_name}
    layout, pointer = pattern_of(kind.layout), kind.iterator
    assert isinstance(pointer, PointerType)
    # A caller has an array of pairs of 4-bit elements, so that is what is described.
    packed, pair = (packed_mode(layout), 2) if pointer.is_packed else (None, 1)
    modes = list(enumerate(layout.leaves()))
    return _describe(pointer) | {
        "kind": "tensor",
        "shape": [_leaf(extent, pair if mode == packed else 1) for mode, (extent, _) in modes],
        "strides": [_leaf(stride, 1 if mode == packed else pair) for mode, (_, stride) in modes],
    }


def signature_of(text: str) -> Signature:
    with new_context():
        module = parse_module(text)
        function = host_function_of(module)
        arguments = [{"name": name, **_describe(kind)} for name, kind in parameters_of(function)]
        return Signature(arguments, function.attributes["cute.result"].value or None)


def is_float(dtype: str) -> bool:
    return issubclass(DTYPES[dtype], Float)


def role_of(argument: dict[str, Any]) -> str:
    """The role of an argument's first C parameter."""
    if "alignment" in argument:
        return "data"
    return "tensor" if argument["kind"] == "tensor" else "value"


def c_parameters(signature: Signature, on_gpu: bool) -> list[CParameter]:
    found = []
    for index, argument in enumerate(signature.arguments):
        found.append(CParameter(role_of(argument), index))
        found += [
            CParameter(role, index, mode)
            for role in ("shape", "strides")
            for mode, leaf in enumerate(argument.get(role, ()))
            if isinstance(leaf, dict)
        ]
    has_stream = any(argument["kind"] == "stream" for argument in signature.arguments)
    found += [CParameter("result")] * bool(signature.result)
    return found + [CParameter("stream")] * (on_gpu and not has_stream)
