"""`cute opt`: from the text of a module to PTX or a CUBIN, with no Python source at hand."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from pathlib import Path

from cute.dialects.ir.context import has_tiles
from cute.dialects.ir.settings import Settings
from cute.dialects.targets import nvptx, ptxas
from cute.errors import ArgumentError
from cute.isa.target import named
from cute.tile.lowering import lower_tiles

_STAGES = {"lowered": nvptx.to_lowered, "ptx": nvptx.to_ptx, "cubin": nvptx.to_ptx}


def run(options: Namespace) -> None:
    target = named(options.arch)
    source = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
    text = source.decode("utf-8-sig", errors="replace")
    if not re.search(r'^\s*"?gpu\.func', text, re.MULTILINE):
        raise ArgumentError(
            f"{options.file} holds no kernel",
            fix="save `compiled.mlir`, as UTF-8, of a function that launches one.",
        )
    if has_tiles(text):
        text = nvptx.apart(lower_tiles, text, target)
    result = nvptx.apart(_STAGES[options.emit], text, target)
    output = (
        ptxas.assemble(result, target, Settings.in_text(text)).cubin
        if options.emit == "cubin"
        else result.encode()
    )
    if options.output:
        options.output.write_bytes(output)
    else:
        sys.stdout.buffer.write(output)
