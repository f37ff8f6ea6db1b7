"""One variant's host function for one architecture, as bitcode to link into an export."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import NamedTuple

from cute.dialects.lowering.driver import lowering, operations
from cute.dialects.targets import machine, portable
from cute.dialects.targets.binary import Binary
from cute.dialects.targets.host.exported.drivers import DRIVERS
from cute.dialects.targets.host.function import CpuMaker, Host, parameters_of
from cute.isa.target import Target

DRIVER = "/"
"""Stands for the library of the GPU's driver. No library of the user's can have this name."""


class Import(NamedTuple):
    """A function to find when the code runs: in `library`, or in the process if that is empty."""

    library: str
    symbol: str
    result: str
    parameters: list[str]


class Build(NamedTuple):
    """`imports` is keyed by the names under which the function `entry` calls them."""

    target: Target
    entry: str
    bitcode: bytes
    imports: dict[str, Import]
    argument_count: int


def _types(function_type: object) -> tuple[str, list[str]]:
    result, *parameters = re.findall(r"\w+", str(function_type).removeprefix("!llvm.func"))
    return result, ["!llvm.ptr" if each == "ptr" else each for each in parameters]


def compile_variant(
    entry: str, text: str, target: Target, device_type: int, binary: Binary | None, cpu: CpuMaker
) -> Build:
    with lowering(text, target) as (source, builder):
        host = Host(source, device_type, binary, entry=entry, cpu=cpu)
        count = len(parameters_of(host.function))
        host.build()
        symbols = DRIVERS[target.vendor].symbols
        places = {name: (DRIVER, name) for name in host.native.imports if re.match(symbols, name)}
        for alias, (symbol, library) in host.foreign.items():
            places[alias] = (PurePath(library).name, symbol)
        imports = {
            name: Import(*places[name], *_types(op.attributes["function_type"].value))
            for op in operations(builder.module.body)
            if (name := op.attributes["sym_name"].value) in places
        }
        return Build(
            target, entry, portable.optimised(machine.llvm_text(), 1, entry), imports, count
        )
