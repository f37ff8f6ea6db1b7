"""`cute opt`: from the text of a module to PTX or a CUBIN, with no Python source at hand."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from pathlib import Path

from cute.dialects.ir.context import has_tiles
from cute.dialects.ir.settings import Settings
from cute.dialects.targets.backend import backend_for
from cute.dialects.targets.stages import apart, to_lowered
from cute.errors import ArgumentError
from cute.isa.target import named
from cute.tile.lowering import lower_tiles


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
        text = apart(lower_tiles, text, target)
    backend = backend_for(target)
    if options.emit == "lowered":
        output = apart(to_lowered, text, target).encode()
    elif options.emit == "ptx":
        output = apart(backend.to_assembly, text).encode()
    else:
        output = backend.assemble(apart(backend.to_assembly, text), Settings.in_text(text)).code
    if options.output:
        options.output.write_bytes(output)
    else:
        sys.stdout.buffer.write(output)
