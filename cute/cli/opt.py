"""`cute opt`: run passes on the text of a module, or compile it, with no Python source at hand."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from cute.dialects.ir.context import has_tiles
from cute.dialects.ir.settings import Settings
from cute.dialects.targets.backend import backend_for
from cute.dialects.targets.stages import run_in_subprocess, to_lowered
from cute.errors import ArgumentError
from cute.isa.target import Target, named
from cute.tile.compiler import LAST_PASS, pass_summaries, run_through


def _last_of(passes: str, target: Target) -> str:
    known, given = list(pass_summaries(target)), passes.replace(",", " ").split()
    if unknown := [name for name in given or [passes] if name not in known]:
        raise ArgumentError(
            f"{target.name} has no pass named {unknown[0]!r:.80}",
            fix=f"name some of {', '.join(known)}.",
        )
    if given != (ordered := sorted(set(given), key=known.index)):
        raise ArgumentError(
            f"the passes {', '.join(given)} are repeated or out of order",
            fix=f"write --passes {','.join(ordered)}.",
        )
    return given[-1]


def _print_module(name: str, text: str) -> None:
    print(f"// -----// IR Dump After {name} //----- //\n{text}", file=sys.stderr, flush=True)


def run(options: Namespace) -> None:
    target = named(options.arch)
    if options.list_passes:
        for name, summary in pass_summaries(target).items():
            print(f"{name:23} {summary}")
        return
    emit = options.emit or ("ptx" if options.passes is None else "mlir")
    last = LAST_PASS if options.passes is None else _last_of(options.passes, target)
    source = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
    text = source.decode("utf-8-sig", errors="replace")
    if not re.search(r'^\s*"?gpu\.func', text, re.MULTILINE):
        raise ArgumentError(
            f"{options.file} holds no kernel",
            fix="save `compiled.mlir`, as UTF-8, of a function that launches one.",
        )
    if has_tiles(text):
        through = last if emit == "mlir" else LAST_PASS
        text = run_in_subprocess(
            run_through, text, target, through, options.print_after_all and _print_module
        )
    backend = backend_for(target)
    assembly = partial(run_in_subprocess, backend.to_assembly, text)
    if emit == "mlir":
        output = text.encode()
    elif emit == "lowered":
        output = run_in_subprocess(to_lowered, text, target).encode()
    elif emit in ("assembly", "ptx"):
        output = assembly().encode()
    else:
        output = backend.to_binary(text, assembly, Settings.in_text(text)).code
    if options.output:
        options.output.write_bytes(output)
    else:
        sys.stdout.buffer.write(output)
