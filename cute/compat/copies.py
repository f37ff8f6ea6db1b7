"""`cute.copy` as CuTe DSL has it, where a plain copy's atom need not have the tensors' type."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute import algorithm
from cute.atom.copy import CopyAtom
from cute.core.tensor import Tensor
from cute.dialects.ir.types import CopyType
from cute.isa.copy import VectorCopy

__all__ = ["copy"]


def copy(atom: Any, src: Any, dst: Any, **options: Any) -> None:
    record = atom.type.record if isinstance(atom, CopyAtom) else None
    is_plain = isinstance(src, Tensor) and src.in_memory and options.get("pred") is None
    if is_plain and isinstance(record, VectorCopy) and record.widen:
        dtype = src.element_type
        atom = CopyAtom(atom.op, CopyType(replace(record, bits=max(dtype.memory_bits, 8)), dtype))
    algorithm.copy(atom, src, dst, **options)
