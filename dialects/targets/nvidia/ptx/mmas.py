"""Instructions of the tensor cores."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import DType, Float32, Int8, Int32
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.vectors import elements
from cute.dialects.targets.nvidia.ptx.assembly import (
    lowers,
    vector_assembly,
)
from cute.isa.nvidia.mma import WarpgroupMma, WarpMma
from cute.isa.record import parse_record


@lowers
def wgmma_wait(pending: int) -> None:
    current().operation("nvvm.wgmma.wait.group.sync.aligned", attributes={"group": f"{pending:d}"})


def _ptx_type(dtype: DType) -> str:
    return f"s{dtype.width}" if dtype in (Int8, Int32) else dtype.short_name


@lowers
def mma(result: str, a: Value, b: Value, c: Value, metadata: Value | None, atom: str) -> Value:
    record: WarpMma = parse_record(atom)
    types = ".".join(map(_ptx_type, (record.c, record.a, record.b, record.c)))
    opcode, last = ("mma.sp::ordered_metadata", ", %metadata, 0") if metadata else ("mma", "")
    text = f"{opcode}.sync.aligned.m{record.m}n{record.n}k{record.k}.row.col.{types}"
    registers = {"a": elements(a), "b": elements(b), "c": elements(c)}
    return vector_assembly(
        f"{text} {{%out}}, {{%a}}, {{%b}}, {{%c}}{last};",
        result,
        pure=True,
        metadata=metadata,
        **registers,
    )


def accumulator_registers(record: WarpgroupMma) -> tuple[str, ...]:
    return ("f32" if record.c is Float32 else "i32",) * (record.n * record.c.width // 64)


def wgmma(first: int, tag: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text of one wgmma for `assembly`, and its operands, whose names end in `tag`.

    The accumulator is the results from number `first` on.
    """
    record: WarpgroupMma = parse_record(given["atom"])
    a, types = given["a"], ".".join(map(_ptx_type, (record.c, record.a, record.b)))
    results = ", ".join(f"${first + index}" for index in range(len(accumulator_registers(record))))
    settings = [f"%accumulate{tag}"] + ["1", "1"] * (record.c is not Int32)
    settings = [f"%metadata{tag}", "0"] * record.is_sparse + settings
    if record.a.width == 16:
        majors = [record.a_major] * (not record.a_in_registers) + [record.b_major]
        settings += [str(int(major == "MN")) for major in majors]
    text = (
        f"wgmma.mma_async{'.sp' * record.is_sparse}.sync.aligned"
        f".m{record.m}n{record.n}k{record.k}.{types} "
        f"{{{results}}}, {f'{{%a{tag}}}' if a.lanes else f'%a{tag}'}, %b{tag}, "
        f"{', '.join(settings)};"
    )
    operands = {
        "a": elements(a) if a.lanes else a,
        "b": given["b"],
        "accumulate": given["accumulate"],
        "metadata": given["metadata"],
    }
    return text, {name + tag: value for name, value in operands.items()}
