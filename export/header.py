"""The C header of a bundle."""

from __future__ import annotations

import re
from typing import Any

from cute.core.numeric import DTYPES
from cute.dialects.targets.host.exported.signature import (
    CParameter,
    Signature,
    c_parameters,
    is_float,
)

_SUFFIXES = {"shape": "extent{}", "strides": "stride{}"}
_TEMPLATE = """\
/* Written by opencute. Link with {name}.so, or with {name}.o and -lm -ldl -lpthread. */
#ifndef OPENCUTE_{name}_H
#define OPENCUTE_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* {summary}
 * Returns 0, or else -1 and sets {name}_last_error(). Strides count elements. */
int {name}_launch({parameters});

/* Why this thread's last failed call failed. The text lasts until another fails. */
const char *{name}_last_error(void);

#ifdef __cplusplus
}}
#endif

#endif
"""
_ON_GPU = "Checks its arguments and queues its kernels on the current GPU, without waiting."
_ON_CPU = "Checks its arguments and runs its kernels on the CPU, to their end."
_OF_VARIANTS = (
    "Runs the variant that takes these tensors, on their device. A GPU is not waited for."
)


def _number_type(dtype: str) -> str:
    return "double" if is_float(dtype) else "int64_t"


def _leaves(leaves: list[Any]) -> str:
    return f"({', '.join('?' if isinstance(each, dict) else str(each) for each in leaves)})"


def _note(argument: dict[str, Any], parameter: CParameter) -> str:
    if argument["kind"] == "stream":
        return "a CUDA or HIP stream"
    if parameter.role == "tensor":
        return "a DLTensor" + ", which is written" * bool(argument["written"])
    if parameter.role in ("shape", "strides"):
        leaf = argument[parameter.role][parameter.mode]
        multiple = leaf["multiple_of"]
        return f"{leaf['bits']} bits" + (f", a multiple of {multiple}" if multiple > 1 else "")
    dtype = DTYPES[argument["dtype"]]
    notes = [f"{dtype} in pairs" if dtype.memory_bits < 8 else str(dtype)]
    notes += [f"{key} {_leaves(argument[key])}" for key in ("shape", "strides") if key in argument]
    if "alignment" in argument:
        notes.append(f"aligned to {argument['alignment']} bytes")
    return ", ".join(notes)


def _declare(signature: Signature, parameter: CParameter) -> tuple[str, str, str]:
    """A parameter's type, name and comment.

    A suffix keeps a user's name from being a keyword or macro.
    """
    if parameter.role == "stream":
        return "void *", "stream", "a CUDA or HIP stream; null for the default one"
    if parameter.role == "result":
        assert signature.result
        return f"{_number_type(signature.result)} *", "result", str(DTYPES[signature.result])
    argument = signature.arguments[parameter.argument]
    stem = "_".join(re.findall("[A-Za-z0-9]+", argument["name"])).lower()
    name = f"{stem}_{_SUFFIXES.get(parameter.role, parameter.role).format(parameter.mode)}"
    if parameter.role == "data":
        kind = "void *" if argument["written"] else "const void *"
    elif parameter.role == "tensor":
        kind = "const void *"
    elif parameter.role == "value":
        kind = "void *" if argument["kind"] == "stream" else f"{_number_type(argument['dtype'])} "
    else:
        kind = "int64_t "
    return kind, name if name[0].isalpha() else f"argument{name}", _note(argument, parameter)


def header_for(name: str, signature: Signature, on_gpu: bool) -> str:
    declared = [_declare(signature, each) for each in c_parameters(signature, on_gpu)]
    names, lines = [label for _, label, _ in declared], []
    for index, (kind, label, note) in enumerate(declared):
        unique = label if names.count(label) == 1 else f"{label}_{index}"
        lines.append(f"\n    {kind}{unique}{',' * (index + 1 < len(declared))} /* {note} */")
    summary = _ON_GPU if on_gpu else _ON_CPU
    if any(each.role == "tensor" for each in c_parameters(signature, on_gpu)):
        summary = _OF_VARIANTS
    return _TEMPLATE.format(name=name, summary=summary, parameters="".join(lines) or "void")
