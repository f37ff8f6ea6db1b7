"""How a compiled function is called, as a manifest's "signature" says it."""

from __future__ import annotations

import json
from typing import Any

from cute.compiler.compiled import CompiledFunction
from cute.core.leaves import SymInt
from cute.dialects.targets.host.exported.signature import signature_of
from cute.errors import ArgumentError
from cute.export.binding import canonical_text, literal_of
from cute.frontend.parameters import Adapted, Constant, Fields, Parameter, Passed


def _form(parameter: Parameter, positions: dict[int, int]) -> dict[str, Any]:
    if isinstance(parameter, Passed):
        return {"argument": positions[id(parameter)]}
    if isinstance(parameter, Constant):
        return {"constant": canonical_text(parameter.value)}
    if isinstance(parameter, Adapted):
        return _form(parameter.members[0], positions) | {
            "adapter": parameter.container.__qualname__
        }
    members = {
        canonical_text(key): _form(each, positions) for key, each in parameter.members.items()
    }
    if None in members or len(members) < len(parameter.members):
        raise ArgumentError(
            f"a bundle cannot tell the keys {list(parameter.members)!r:.100} apart",
            fix="key the dict with strings or numbers.",
        )
    return {"fields" if isinstance(parameter, Fields) else "items": members}


def _parameters(compiled: CompiledFunction) -> list[dict[str, Any]]:
    positions = {id(each): position for position, each in enumerate(compiled._passed)}
    return [
        {
            "name": name,
            "kind": each.kind.name.lower(),
            "left_out": name not in compiled._signatures.short.parameters,
            **({} if each.default is each.empty else {"default": literal_of(each.default)}),
            "form": _form(compiled._parameters[name], positions),
        }
        for name, each in compiled._signatures.full.parameters.items()
    ]


def interface_of(compiled: CompiledFunction) -> dict[str, Any]:
    program = compiled._program
    arguments, result = signature_of(program.trace.mlir)
    for position, argument in enumerate(arguments):
        if "alignment" in argument:
            argument["written"] = position in program.written
    if (constant := literal_of(program.trace.result)) is None:
        raise ArgumentError(
            f"{compiled.__name__} returns {program.trace.result!r:.100}, which no bundle can hold",
            fix="return nothing, a number, a string, or a tuple of those.",
        )
    described = {
        "arguments": arguments,
        "result": result,
        "constant_result": constant,
        "outputs": [each._asdict() for each in compiled._outputs],
        "parameters": _parameters(compiled),
    }
    return dict(json.loads(json.dumps(described)))


def relations_of(compiled: CompiledFunction) -> dict[str, Any]:
    """A variant's "equal" and "compact": what it requires of its tensors beyond their types."""
    first_uses: dict[object, list[int]] = {}
    equal, compact = [], {}
    for position, tensor in enumerate(compiled._passed):
        if not tensor.shape or tensor.kind.iterator.is_packed:  # The manifest counts its pairs.
            continue
        if any(isinstance(tensor.shape[mode], SymInt) for mode in tensor.order[:-1]):
            compact[str(position)] = list(tensor.order)
        for mode, extent in enumerate(tensor.shape):
            here = [position, mode]
            if isinstance(extent, SymInt) and first_uses.setdefault(extent.key, here) != here:
                equal.append([*first_uses[extent.key], *here])
    return {"equal": equal, "compact": compact}
